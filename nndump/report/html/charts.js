// Error, or time, along the network: one column a layer, in running order.

const PLOT = { height: 164, left: 58, right: 10, top: 10, bottom: 22 };

/** Draws into `host`, and returns a function that moves the cursor to an item. */
function alongNetwork(host, points, select, describe, draw) {
  const width = host.clientWidth;
  const step = (width - PLOT.left - PLOT.right) / points.length;
  const x = (index) => PLOT.left + (index + 0.5) * step;
  const floor = PLOT.height - PLOT.bottom;
  const rule = (y, label) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y, y2: y }),
    svg("text", { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" }, label),
  ];
  const tick = (point, at) => svg("text", { x: x(at), y: PLOT.height - 4, "text-anchor": "middle" }, point.tick);
  // A missing layer always has its label, and its neighbours make room.
  const gaps = points.flatMap((point, at) => (point.missing ? [at] : []));
  const clear = (at) => gaps.every((gap) => Math.abs(gap - at) * step > 40);
  const ticks = points.map((point, at) => (point.missing || (at % Math.ceil(46 / step) === 0 && clear(at))) && tick(point, at));
  const cursor = svg("path", { class: "cursor", "stroke-width": clamp(step, 3, 52) });
  const under = ({ clientX }) => {
    const at = Math.floor((clientX - host.getBoundingClientRect().x - PLOT.left) / step);
    return points[clamp(at, 0, points.length - 1)];
  };
  host.onclick = (event) => select(under(event).key);
  host.onpointermove = (event) => (host.title = describe(under(event)));
  host.replaceChildren(svg("svg", { width, height: PLOT.height }, cursor, draw({ x, step, floor, rule }), ticks));
  return (key) => {
    const columns = points.map((point, at) => (point.key === key ? `M${x(at)} ${PLOT.top - 6}V${floor + 4}` : ""));
    cursor.setAttribute("d", columns.join(""));
  };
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
    if (value === Infinity) return PLOT.top;
    return bottom - Math.max(0, (Math.log10(value) - low) / (high - low)) * (bottom - top);
  };
  const ticks = [[floor, "0"], ...(overflows ? [[PLOT.top, "NaN, ∞"]] : [])];
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 5)) {
    ticks.push([y(10 ** power), percent(10 ** power)]);
  }
  return { y, ticks };
}

function errorChart(host, points, select, titleOf) {
  const describe = (point) => {
    const known = ["local", "accumulated", "band"].filter((name) => point[name] != null);
    return [titleOf(point), ...known.map((name) => `${name} ${percent(point[name])}`)].join("\n");
  };
  return alongNetwork(host, points, select, describe, ({ x, step, floor, rule }) => {
    const series = (name) => points.flatMap((point, at) => (point[name] == null ? [] : [[at, Number(point[name])]]));
    const [local, accumulated, band] = ["local", "accumulated", "band"].map(series);
    const { y, ticks } = logAxis([...local, ...accumulated, ...band].map(([, value]) => value), floor);
    const dots = local.map(([at, value]) => `M${x(at)} ${y(value)}h0`).join("");
    const diamond = (at, value) => svg("path", { class: "fault", d: `M${x(at)} ${y(value) - 7}l7 7l-7 7l-7 -7z` });
    return [
      svg("path", {
        class: "band",
        d: band.map(([at, value]) => `M${x(at) - step / 2} ${floor}V${y(value)}h${step}V${floor}z`).join(""),
      }),
      ticks.flatMap((tick) => rule(...tick)),
      svg("polyline", { class: "line", points: accumulated.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
      svg("path", { class: "dots", d: dots, "stroke-width": clamp(step * 0.7, 2.5, 6.5) }),
      points.map((point, at) => point.missing && svg("path", { class: "missing", d: `M${x(at)} ${PLOT.top}V${floor}` })),
      points.map((point, at) => point.fault && diamond(at, Number(point.local || point.accumulated || 0))),
    ];
  });
}

function timeChart(host, points, select, titleOf) {
  const describe = (point) => `${titleOf(point)}\n${percent(point.share)} of the total`;
  return alongNetwork(host, points, select, describe, ({ x, step, floor, rule }) => {
    const most = points.reduce((a, point) => Math.max(a, point.share), 0) || 1;
    const y = (share) => floor - (share / most) * (floor - PLOT.top);
    const thick = clamp(step * 0.72, 1, 36);
    const bar = ({ share, compute }, at) => {
      const box = { x: x(at) - thick / 2, width: thick, y: y(share), height: floor - y(share) };
      return svg("rect", { class: compute ? "compute" : "overhead", ...box });
    };
    return [[0, most / 2, most].flatMap((share) => rule(y(share), percent(share))), points.map(bar)];
  });
}
