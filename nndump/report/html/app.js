// What is selected, and the controls that change it.

const state = {
  network: null,
  items: null,
  key: null,
  request: null, // Stays as the selection moves, so that neighbouring layers can be compared.
  slot: 0,
  coloring: null,
  matches: [],
  drawing: null,
  graph: null, // The drawing, or the list while the selection is a layer that was not drawn.
  mark: null, // Moves the chart's cursor.
};

function openNetwork(index) {
  const network = DATA.networks[index];
  const template = $(`#drawing-${index}`);
  Object.assign(state, { network, request: network.request, key: null, graph: null });
  state.items = new Map(network.items.map((item) => [item.key, item]));
  $("#panel").replaceChildren();
  $("#bench").classList.toggle("no-graph", !template && network.items.length < 2);
  $("#graph-note").textContent = network.graph_note;
  $("#chart-card").hidden = !network.points.length;
  $$("#networks button").forEach((button, at) => button.setAttribute("aria-pressed", at === Number(index)));
  $("#search").value = "";
  state.matches = [];
  state.drawing = template && new Drawing($("#graph"), network.items, select, template);
  showGraph(state.drawing);
  drawChart();
  select(network.focus);
}

/** With no drawing, a list. */
function showGraph(drawing) {
  state.graph = drawing ?? new LayerList($("#graph"), state.network.items, select);
  if (!state.graph.element.isConnected) $("#graph").replaceChildren(state.graph.element);
  $("#graph-card").classList.toggle("listed", !drawing);
  paint();
  dim();
}

function paint(wanted = state.coloring) {
  const ways = colorings(state.network.items, state.request);
  state.coloring = wanted in ways ? wanted : Object.keys(ways)[0];
  const way = ways[state.coloring];
  for (const button of $$("#coloring button")) {
    button.hidden = !(button.value in ways);
    button.setAttribute("aria-pressed", button.value === state.coloring);
  }
  $("#coloring").hidden = Object.keys(ways).length < 2;
  for (const [key, node] of state.graph.nodes) {
    const item = state.items.get(key);
    const color = way?.color(item);
    node.style.setProperty("--node", color ? css(color) : "");
    node.style.setProperty("--node-ink", color ? inkOn(color) : "");
    node.dataset.state = item.state ?? "";
    node.toggleAttribute("data-missing", Boolean(item.missing));
  }
  $("#graph").dataset.coloring = state.coloring ?? "";
  $("#legend").replaceChildren(...(way?.legend.filter(Boolean) ?? []));
}

function select(key, { reveal = true } = {}) {
  const item = state.items.get(key);
  if (!item) return;
  const place = item.near ?? key;
  state.graph.nodes.get(state.key)?.classList.remove("selected");
  if (state.drawing && state.network.graph_note) {
    const drawn = state.drawing.nodes.has(place);
    if (drawn !== (state.graph === state.drawing)) showGraph(drawn ? state.drawing : null);
  }
  state.graph.nodes.get(key)?.classList.add("selected");
  Object.assign(state, { key, slot: 0 });
  $("#announcer").textContent = item.title;
  drawPanel();
  state.mark?.(item.fused_to ?? key);
  // Last, because the graph's frame is as tall as the panel.
  state.graph.pin(place, state.network.items.filter((each) => each.state === "origin").map((each) => each.key));
  if (reveal) state.graph.reveal(place);
}

/** Show another request, or another output of the selection. */
function choose(choice) {
  const focused = document.activeElement.id;
  Object.assign(state, choice);
  paint();
  drawChart();
  drawPanel();
  if (focused in choice) $(`#${focused}`)?.focus();
}

function drawPanel() {
  const item = state.items.get(state.key);
  $("#panel").replaceChildren();
  $("#peek").replaceChildren();
  if (!item) return;
  fill($("#panel"), {}, panelFor(item, state.items.get(item.symptom), state.network.requests, state, choose));
  const pills = statusPills(item, viewsIn(item, state.request)[0]);
  fill($("#peek"), {}, [html("b", {}, item.title), pills, html("span", { class: "link" }, "Details ↓")]);
  peek();
}

/** In a narrow or low window the panel is under the graph and out of sight, so a bar shows what was selected. */
function peek() {
  const [graph, title] = [$("#graph"), $("#panel h3")].map((element) => element?.getBoundingClientRect());
  $("#peek").hidden = !title || graph.top > innerHeight * 0.75 || title.bottom < innerHeight;
}

function drawChart() {
  const ofErrors = DATA.chart === "error";
  const measured = (point) => {
    const item = state.items.get(point.key);
    const view = viewsIn(item, state.request).find((each) => each.slot === point.slot);
    return { ...view, ...point, fault: view && (view.fault || item.state === "origin" || null) };
  };
  const points = ofErrors ? state.network.points.map(measured) : state.network.points;
  const titleOf = (point) => state.items.get(point.key).title;
  state.mark = points.length ? (ofErrors ? errorChart : timeChart)($("#chart"), points, select, titleOf) : null;
  state.mark?.(state.items.get(state.key)?.fused_to ?? state.key);
  for (const key of $$("[data-series]")) key.hidden = points.every((point) => point[key.dataset.series] == null);
  const label = new Map(state.network.requests).get(state.request);
  if (ofErrors) $("#chart-request").textContent = label ? `, in ${label.toLowerCase()}` : "";
}

/** The entry after the one at `at`, or the one before it, going round. From no entry, the first or the last. */
function next(entries, at, direction) {
  return at < 0 ? entries.at(Math.min(direction, 0)) : entries.at((at + direction) % entries.length);
}

function stepThrough(keys, direction) {
  select(next(keys, keys.indexOf(state.key), direction));
}

function nextFault(direction) {
  const at = DATA.faults.findIndex(({ network, key }) => DATA.networks[network] === state.network && key === state.key);
  if (DATA.faults.length) go(next(DATA.faults, at, direction));
  else select(state.network.focus);
}

/** Every word must be there, in any order. A number alone is a layer's number, or a whole number in its title. */
function matcher(query) {
  const tests = query.split(/\s+/).map((word) => {
    if (!/^#?\d+$/.test(word)) return (item) => `${item.title} ${item.terms ?? ""} ${item.backend ?? ""}`.toLowerCase().includes(word);
    const whole = new RegExp(`(?<![\\da-z])${word}(?!\\d)`, "i");
    return (item) => whole.test(item.title);
  });
  return (item) => tests.every((test) => test(item));
}

const query = () => $("#search").value.trim().toLowerCase();

function search() {
  state.matches = query() ? state.network.items.filter(matcher(query())).map((item) => item.key) : [];
  if (state.matches.length && !state.matches.includes(state.key)) select(state.matches[0]);
  dim();
}

function dim() {
  const [found, searching] = [new Set(state.matches), query() !== ""];
  for (const [key, node] of state.graph.nodes) node.classList.toggle("dimmed", searching && !found.has(key));
  $("#matches").textContent = searching ? `${found.size.toLocaleString("en")} found` : "";
}

function clearSearch() {
  $("#search").value = "";
  search();
}

function reset() {
  clearSearch();
  state.drawing?.reset();
  choose({ request: state.network.request });
  select(state.network.focus);
}

/** Up and down follow the wiring; left and right go through every layer in running order. */
function walk(key) {
  const { items } = state.network;
  const direction = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[key];
  const wired = {
    ArrowUp: state.items.get(state.key)?.inputs?.find((input) => state.items.has(input)),
    ArrowDown: items.find((item) => item.inputs?.includes(state.key))?.key,
  }[key];
  if (wired && state.graph instanceof Drawing) select(wired);
  else if (direction) stepThrough(items.map((item) => item.key), direction);
  return Boolean(direction);
}

/** `handle` says whether the key was its own. */
function onKeys(element, handle) {
  element.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey && !event.altKey && handle(event)) event.preventDefault();
  });
}

function listenToBench() {
  onKeys($("#graph"), ({ key, shiftKey }) => state.graph.press(key, shiftKey) || walk(key));
  onKeys($("#chart"), ({ key }) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (direction) stepThrough([...new Set(state.network.points.map((point) => point.key))], direction);
    return direction;
  });
  onKeys($("#search"), ({ key, shiftKey }) => {
    if (key === "Enter") stepThrough(state.matches, shiftKey ? -1 : 1);
    if (key !== "Escape") return false;
    clearSearch();
    $("#graph").focus({ preventScroll: true });
    return true;
  });
  onKeys(document, ({ key, target }) => {
    if (target.matches("input")) return false;
    if (key === "/") $("#search").focus();
    else if (key === "f" || key === "F") nextFault(key === "f" ? 1 : -1);
    else return false;
    return true;
  });
  $("#search").oninput = search;
  $("#home").onclick = reset;
  $("#peek").onclick = showPanel;
  for (const button of $$("#zoom [value]")) button.onclick = () => state.graph.press(button.value);
  for (const button of $$("#coloring button")) button.onclick = () => paint(button.value);
  for (const link of $$("button[data-network]")) link.onclick = () => follow(link.dataset);
  window.onscroll = peek;
  window.onresize = () => {
    drawChart();
    peek();
  };
}

function go({ network, key, request }) {
  if (DATA.networks[network] !== state.network) openNetwork(network);
  if (request != null) choose({ request: Number(request) });
  select(key);
}

function follow(target) {
  go(target);
  if (target.key) showPanel();
}

function showPanel() {
  $("#panel").focus({ preventScroll: true });
  $("#panel").scrollIntoView({ block: $("#panel").offsetHeight < innerHeight ? "nearest" : "start" });
}

function repaint() {
  if (!state.network) return;
  paint();
  drawPanel();
}

$("#theme").onclick = () => {
  document.documentElement.dataset.theme = dark() ? "light" : "dark";
  repaint();
};
matchMedia("(prefers-color-scheme: dark)").onchange = repaint;
if ($("#bench")) {
  openNetwork(DATA.first);
  listenToBench();
}
