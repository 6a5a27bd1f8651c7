// Error, or time, along the network: one column a layer, in running order.

const PLOT = { height: 164, left: 58, right: 10, top: 10, bottom: 22 };

function alongNetwork(width, points, selected, select, describe, draw) {
  const step = (width - PLOT.left - PLOT.right) / points.length;
  const x = (index) => PLOT.left + (index + 0.5) * step;
  const floor = PLOT.height - PLOT.bottom;
  const column = (index, kind) => {
    const thick = Math.max(step, 3);
    return { class: kind, x: x(index) - thick / 2, width: thick, y: PLOT.top - 6, height: floor - PLOT.top + 10 };
  };
  const rule = (y, label) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y, y2: y }),
    svg("text", { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" }, label),
  ];
  const every = Math.ceil(46 / step);
  const labels = points.map(
    (point, index) =>
      index % every === 0 && svg("text", { x: x(index), y: PLOT.height - 4, "text-anchor": "middle" }, point.tick),
  );
  const targets = points.map((point, index) =>
    svg("rect", { ...column(index, "target"), click: () => select(point.key) }, svg("title", {}, describe(point))),
  );
  const cursor = points.map((point, index) => point.key === selected && svg("rect", column(index, "cursor")));
  return svg("svg", { width, height: PLOT.height }, cursor, draw({ x, step, floor, rule }), labels, targets);
}

/** A log axis of whole decades, with a row below it for exact zeros and one above it for NaN and infinity. */
function logAxis(values, floor) {
  const finite = values.filter((value) => value > 0 && Number.isFinite(value));
  const high = Math.ceil(Math.log10(finite.reduce((a, b) => Math.max(a, b), finite[0] ?? 1)));
  const least = Math.floor(Math.log10(finite.reduce((a, b) => Math.min(a, b), 10 ** (high - 2))));
  const low = Math.max(least, Math.min(high - 8, -9));
  const overflows = values.includes(Infinity);
  const [top, bottom] = [PLOT.top + (overflows ? 18 : 0), floor - 18];
  const y = (value) => {
    if (!value) return floor;
    return value === Infinity ? PLOT.top : bottom - Math.max(0, (Math.log10(value) - low) / (high - low)) * (bottom - top);
  };
  const ticks = [[floor, "0"], ...(overflows ? [[PLOT.top, "NaN, ∞"]] : [])];
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 5)) {
    ticks.push([y(10 ** power), percent(10 ** power)]);
  }
  return { y, ticks };
}

function errorChart(width, points, selected, select) {
  const describe = (point) =>
    [state.items.get(point.key).title, ...["local", "accumulated", "band"].map((name) => point[name] != null && `${name} ${percent(point[name])}`)]
      .filter(Boolean)
      .join("\n");
  return alongNetwork(width, points, selected, select, describe, ({ x, step, floor, rule }) => {
    const series = (name) => points.flatMap((point, at) => (point[name] == null ? [] : [[at, Number(point[name])]]));
    const [local, accumulated, band] = ["local", "accumulated", "band"].map(series);
    const { y, ticks } = logAxis([...local, ...accumulated, ...band].map(([, value]) => value), floor);
    const radius = clamp(step / 3, 1.2, 3.2);
    const diamond = (at, value) => svg("path", { class: "fault", d: `M${x(at)} ${y(value) - 7}l7 7l-7 7l-7 -7z` });
    return [
      svg("path", {
        class: "band",
        d: band.map(([at, value]) => `M${x(at) - step / 2} ${floor}V${y(value)}h${step}V${floor}z`).join(""),
      }),
      ticks.flatMap((tick) => rule(...tick)),
      svg("polyline", { class: "line", points: accumulated.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
      local.map(([at, value]) => svg("circle", { class: "dot", cx: x(at), cy: y(value), r: radius })),
      points.map((point, at) => point.fault && diamond(at, Number(point.local || point.accumulated))),
    ];
  });
}

function timeChart(width, points, selected, select) {
  const describe = (point) => `${state.items.get(point.key).title}\n${percent(point.share)} of the time`;
  return alongNetwork(width, points, selected, select, describe, ({ x, step, floor, rule }) => {
    const most = points.reduce((a, point) => Math.max(a, point.share), 0) || 1;
    const y = (share) => floor - (share / most) * (floor - PLOT.top);
    const thick = clamp(step * 0.72, 1, 36);
    const bar = ({ share, compute }, at) => {
      const box = { x: x(at) - thick / 2, width: thick, y: y(share), height: floor - y(share) };
      return svg("rect", { class: compute ? "dot" : "overhead", ...box });
    };
    return [[0, most / 2, most].flatMap((share) => rule(y(share), percent(share))), points.map(bar)];
  });
}
