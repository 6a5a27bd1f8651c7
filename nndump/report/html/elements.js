// Building the page. Text is only ever added as text nodes, so no name from a user's file can become markup.

const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function figure(value, digits = 3) {
  const size = Math.abs(value);
  if (!Number.isFinite(size)) return "not finite";
  if (size && (size < 1e-4 || size >= 1e7)) return Number(Number(value).toPrecision(digits)).toExponential();
  return String(Number(Number(value).toPrecision(digits)));
}

const percent = (share) => (Number.isFinite(Number(share)) ? `${figure(share * 100, 2)}%` : "not finite");
const pill = (words, tone) => html("span", { class: `pill ${tone}` }, words);
const note = (text) => html("p", { class: "note" }, text);

const passes = (tone) => tone === "same" || tone === "noise";

/** What was measured at an item in one request: a view for each of its outputs. */
const viewsIn = (item, request) => (item?.views ?? []).filter((view) => view.request == null || view.request === request);
