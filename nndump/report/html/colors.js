// Scales that stay distinct under colour blindness: each runs from light to dark, and none sets red against green.

const dark = () => getComputedStyle(document.documentElement).getPropertyValue("--dark").trim() === "1";

// [in the light theme, in the dark theme]
const VIRIDIS = ["440154", "414487", "2a788e", "22a884", "7ad151", "fde725"];
const SCALES = {
  value: [VIRIDIS, VIRIDIS],
  signed: [
    ["08458c", "5b9fd4", "f4f4f2", "f0994a", "a63603"],
    ["a5d3ff", "3575b5", "1d222b", "b8621f", "ffc88f"],
  ],
  error: [
    ["fffaf2", "ffeccf", "fdd09b", "f9a85d"],
    ["25272c", "40342a", "6b4524", "96561c"],
  ],
  time: [
    ["f6f9fe", "b5d2f0", "5b9fd4", "12529c"],
    ["222833", "24476f", "2f70b3", "9fd0ff"],
  ],
};
const OKABE_ITO = ["56b4e9", "e69f00", "009e73", "cc79a7", "f0e442", "0072b2", "d55e00"];

const channels = (hex) => [0, 2, 4].map((at) => parseInt(hex.slice(at, at + 2), 16));
const css = (rgb) => `rgb(${rgb.join(" ")})`;
const inkOn = ([red, green, blue]) => (0.3 * red + 0.59 * green + 0.11 * blue > 128 ? "#14181f" : "#ffffff");
const category = (index) => channels(OKABE_ITO[index % OKABE_ITO.length]);

/** A function from a share, 0 to 1, to [red, green, blue]. */
function scale(name) {
  const stops = SCALES[name][Number(dark())].map(channels);
  return (share) => {
    const at = clamp(share, 0, 1) * (stops.length - 1);
    const below = Math.min(Math.floor(at), stops.length - 2);
    return stops[below].map((from, channel) => Math.round(from + (stops[below + 1][channel] - from) * (at - below)));
  };
}

function ramp(name, low, high) {
  const bar = html("i");
  bar.style.background = `linear-gradient(to right, ${SCALES[name][Number(dark())].map((hex) => `#${hex}`)})`;
  return html("span", { class: "ramp" }, low, bar, high);
}

function swatch(kind, label, color = null) {
  return html("span", { class: "key" }, html("i", { class: kind, style: color && `background: ${color}` }), label);
}

/** The ways to colour a network that its data allows. Each gives a layer's colour, if it has one, and a legend. */
function colorings(items) {
  const has = (test) => items.some(test);
  const backends = [...new Set(items.map((item) => item.backend).filter(Boolean))].sort();
  const [slowest] = items.filter((item) => item.share).sort((a, b) => b.share - a.share);
  const [errorScale, timeScale] = [scale("error"), scale("time")];
  const measured = has((item) => item.error != null);
  const ways = {};
  if (has((item) => item.views?.length || item.state)) {
    ways.error = {
      color: (item) => (item.error == null ? null : errorScale(1 + Math.log10(item.error) / 3)),
      legend: [
        has((item) => item.state === "origin") && swatch("origin", "origin"),
        has((item) => item.state === "suspect") && swatch("suspect", "possible origin"),
        has((item) => item.state === "after" && item.error == null) && swatch("after", "after the fault"),
        measured && html("span", { class: "key" }, "error", ramp("error", "0.1%", "100%")),
      ],
    };
  }
  if (slowest) {
    ways.time = {
      color: (item) => (item.share == null ? null : timeScale(item.share / slowest.share)),
      legend: [html("span", { class: "key" }, "share of the total", ramp("time", "0", percent(slowest.share)))],
    };
  }
  if (backends.length) {
    ways.backend = {
      color: (item) => (item.backend ? category(backends.indexOf(item.backend)) : null),
      legend: backends.map((name, index) => swatch("", name, css(category(index)))),
    };
  }
  return ways;
}
