// What is selected, and the controls that change it.

const state = { network: null, items: null, graph: null, mark: null, key: null, view: 0, coloring: null, matches: [] };

function openNetwork(index) {
  const network = DATA.networks[index];
  const template = $(`#drawing-${index}`);
  state.network = network;
  state.items = new Map(network.items.map((item) => [item.key, item]));
  $("#panel").replaceChildren();
  $("#bench").classList.toggle("no-graph", !template && network.items.length < 2);
  $("#graph-card").classList.toggle("listed", !template);
  $("#graph-note").textContent = network.graph_note;
  $("#chart-card").hidden = !network.points.length;
  $("#bench-note").textContent = network.note;
  $$("#networks button").forEach((button, at) => button.setAttribute("aria-pressed", at === Number(index)));
  state.graph = new (template ? Drawing : LayerList)($("#graph"), network.items, select, template);
  $("#search").value = "";
  search();
  paint();
  drawChart();
  select(network.focus);
}

function paint(wanted = state.coloring) {
  const ways = colorings(state.network.items);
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
  }
  $("#graph").dataset.coloring = state.coloring ?? "";
  $("#legend").replaceChildren(...(way?.legend.filter(Boolean) ?? []));
}

function select(key, { view = null, reveal = true } = {}) {
  if (!state.items.has(key)) return;
  state.graph.nodes.get(state.key)?.classList.remove("selected");
  state.graph.nodes.get(key)?.classList.add("selected");
  state.key = key;
  state.view = view ?? state.items.get(key).view ?? 0;
  $("#announcer").textContent = state.items.get(key).title;
  drawPanel();
  state.mark?.(key);
  // Last, because the graph's frame is as tall as the panel.
  if (reveal) state.graph.reveal(state.items.get(key).near ?? key);
}

function drawPanel() {
  const showView = (view) => {
    select(state.key, { view, reveal: false });
    $("#view").focus();
  };
  const item = state.items.get(state.key);
  $("#panel").replaceChildren();
  if (item) fill($("#panel"), {}, panelFor(item, state.view, showView, state.items.get(item.symptom)));
}

function drawChart() {
  const { points } = state.network;
  const chart = ["time", "work"].includes(DATA.chart) ? timeChart : errorChart;
  state.mark = points.length ? chart($("#chart"), points, select, (point) => state.items.get(point.key).title) : null;
  state.mark?.(state.key);
  for (const key of $$("[data-series]")) key.hidden = points.every((point) => point[key.dataset.series] == null);
}

/** Select the next of `keys` after the selection, or the one before it. */
function stepThrough(keys, direction) {
  const at = keys.indexOf(state.key);
  select(at < 0 ? keys.at(Math.min(direction, 0)) : keys.at((at + direction) % keys.length));
}

function search() {
  const query = $("#search").value.trim().toLowerCase();
  const fits = (item) => `${item.title} ${item.backend ?? ""}`.toLowerCase().includes(query);
  state.matches = query ? state.network.items.filter(fits).map((item) => item.key) : [];
  const found = new Set(state.matches);
  for (const [key, node] of state.graph.nodes) node.classList.toggle("dimmed", query !== "" && !found.has(key));
  $("#matches").textContent = query && `${found.size} found`;
  if (found.size && !found.has(state.key)) select(state.matches[0]);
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
  onKeys($("#search"), ({ key, shiftKey }) => key === "Enter" && stepThrough(state.matches, shiftKey ? -1 : 1));
  onKeys(document, ({ key, target }) => {
    if (target.matches("input, select")) return false;
    if (key === "/") $("#search").focus();
    if (key === "f") select(state.network.focus);
    return key === "/";
  });
  $("#search").oninput = search;
  $("#home").onclick = () => select(state.network.focus);
  for (const button of $$("#zoom [value]")) button.onclick = () => state.graph.press(button.value);
  for (const button of $$("#coloring button")) button.onclick = () => paint(button.value);
  for (const link of $$("[data-network]")) link.onclick = () => follow(link.dataset);
  window.onresize = drawChart;
}

function follow({ network, key, view }) {
  if (DATA.networks[network] !== state.network) openNetwork(network);
  if (!key) return;
  select(key, { view: view ? Number(view) : null });
  $("#panel").focus({ preventScroll: true });
  $("#panel").scrollIntoView({ block: "nearest" });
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
