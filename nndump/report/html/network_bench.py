"""One compared network as a graph, a chart and a panel."""

from functools import partial

from nndump.analysis.placing import (
    beyond_band,
    bound_layers,
    channel_axes,
    constant_layers,
    drawn_layer,
    relative,
    tensor_error,
)
from nndump.analysis.results import LayerRef, LayerResult, NetworkResult, Role, TensorResult, Verdict
from nndump.core import Layer
from nndump.report.comparison_words import layer_name
from nndump.report.html.layers import drawing, layer_items, layer_key, parameters
from nndump.report.html.parts import MAX_ROWS, Bench, Item, Target, for_script
from nndump.report.html.values import Wanted
from nndump.report.html.views import layer_view, tensor_values, tensor_view
from nndump.report.terminal import printable

MAX_REQUESTS = 8

_MANY_REQUESTS = f"Thinned for size: the page keeps a tensor's values for its worst {MAX_REQUESTS} requests."
_NO_LAYERS = "No layer values were compared, so error is measured only at the inputs and outputs."
_WEIGHTS = "No input feeds this layer, so its values are weights. The page holds none."
_MAYBE_WEIGHTS = "With no network these values cannot be told from weights, so the page leaves them out."
_WITHHELD = "Tensor values were left out of this page."


def by_severity(tensor: TensorResult) -> tuple[int, float]:
    error = tensor_error(tensor) if tensor.verdict is Verdict.DIFFERENT else 0
    return -tensor.verdict.severity, -(error or 0)


class NetworkBench:
    """Gathers a network's items. `wanted` lists the views that may be given values."""

    def __init__(self, index: int, network: NetworkResult, values: bool) -> None:
        self.index, self.network, self.values = index, network, values
        graph, side = network.graph, network.candidate or network.reference
        self.name = f"Network {side.id}" if side else "Loose tensors"
        self.items = layer_items(graph)
        self.constants = constant_layers(graph) if graph else set()
        self.axes = channel_axes(graph) if graph else {}
        self.bound = bound_layers(graph) if graph else {}
        self.wanted: list[Wanted] = []
        self.targets: dict[int, Target] = {}  # By the id() of a TensorResult, which may equal another.
        self.tensors = sorted(network.tensors, key=by_severity)[:MAX_ROWS]
        self.logged = {row.layer.candidate_guid: self.item(row.layer) for row in network.layers}
        self._mark_findings()
        # With no network, logged layers are also among the tensors, which say more of them.
        as_tensors = set() if graph else {tensor.candidate.guid for tensor in self.tensors if tensor.candidate} - {None}
        # Layers of one request are read together, so that it is replayed once.
        for layer in sorted(network.layers, key=lambda layer: layer.request or 0):
            if layer.layer.candidate_guid not in as_tensors:
                self._add_layer(layer)
        for tensor in self.tensors:
            self._add_tensor(tensor)

    def item(self, layer: LayerRef) -> Item:
        """The layer's item. One that is not in the graph gets an item of its own."""
        drawn = drawn_layer(self.network, layer)
        key = layer_key(drawn.id) if drawn else f"other-{layer.reference_guid}-{layer_name(layer)}"
        return self.items.setdefault(key, {"key": key, "title": printable(layer_name(layer))})

    def _mark_findings(self) -> None:
        graph = self.network.graph
        blamed = [finding.layer for finding in self.network.findings if finding.layer]
        origins = [drawn.id for layer in blamed if (drawn := drawn_layer(self.network, layer))]
        for layer_id in graph.downstream(*origins) if graph else ():
            self.items.get(layer_key(layer_id), {})["state"] = "after"
        suspects = [other.layer for finding in self.network.findings for other in finding.candidates if other.layer]
        for state, layers in (("suspect", suspects), ("origin", blamed)):
            for layer in layers:
                self._mark(layer, state)

    def _mark(self, layer: LayerRef, state: str) -> None:
        item, drawn, graph = self.item(layer), drawn_layer(self.network, layer), self.network.graph
        if "state" not in item or item["state"] == "after":
            own = parameters(drawn) if drawn else []
            theirs = [fact for fact in parameters(layer.reference) if fact not in own] if layer.reference else []
            item["groups"] = [*item.get("groups", ()), *([("In the reference", theirs)] if theirs else [])]
        item |= {"state": state, "symptom": self._symptom(drawn)}
        if graph and not drawn:
            stray = next((row.layer for row in self.network.layers if beyond_band(row)), None)
            item |= {"note": "This layer is not in the graph that is drawn.", "near": stray and self.item(stray)["key"]}

    def _add_layer(self, layer: LayerResult) -> None:
        item, drawn = self.item(layer.layer), drawn_layer(self.network, layer.layer)
        view = layer_view(layer, several_outputs=layer.slot > 0 or bool(drawn and len(drawn.outputs) > 1))
        error = layer.local_error if layer.accumulated_error is None else layer.accumulated_error
        self._add_view(item, view, relative(error, layer))
        if read := layer.values:
            rank = 0 if item.get("state") == "origin" else 1 if layer.verdict is Verdict.DIFFERENT else 2
            axis = self.axes[drawn.id] if drawn else -1
            refusal = _MAYBE_WEIGHTS if drawn is None else _WEIGHTS if drawn.id in self.constants else ""
            self._want(Wanted(view, lambda: (*read(), None), rank, axis, layer.step), refusal)

    def _add_tensor(self, tensor: TensorResult) -> None:
        layer, reference, candidate = self.bound.get(tensor.name), tensor.reference, tensor.candidate
        guid = candidate.guid if candidate and not layer else None
        key = layer_key(layer.id) if layer else f"tensor-{tensor.name}"
        key = self.logged[guid]["key"] if guid is not None and guid in self.logged else key
        item = self.items.setdefault(key, {"key": key, "title": printable(tensor.name)})
        first = "view" not in item
        self.targets[id(tensor)] = Target(self.index, key, len(item.get("views", ())))
        item.setdefault("view", self.targets[id(tensor)].view)
        view = tensor_view(tensor)
        self._add_view(item, view, tensor_error(tensor))
        if not (reference and candidate):
            return
        if first and not layer:
            item["groups"] = [
                (role, [("type", str(side.info))])
                for role, side in (("Reference", reference), ("Candidate", candidate))
            ]
        rank = 3 if not first else 1 if tensor.verdict is Verdict.SAME else 0
        logged = not layer and (guid, reference.guid) != (None, None)
        refusal = _MAYBE_WEIGHTS if logged else _WEIGHTS if layer and layer.id in self.constants else ""
        refusal = refusal or (_MANY_REQUESTS if len(item["views"]) > MAX_REQUESTS else "")
        axis, step = self.axes[layer.id] if layer else -1, candidate.info.step or reference.info.step
        self._want(Wanted(view, partial(tensor_values, reference, candidate), rank, axis, step), refusal)

    def _add_view(self, item: Item, view: Item, error: float | None) -> None:
        item.setdefault("views", []).append(view)
        if error is not None:
            item["error"] = max(item.get("error", 0), round(min(error, 1.0), 6))

    def _want(self, wanted: Wanted, refusal: str) -> None:
        if reason := refusal if self.values else _WITHHELD:
            wanted.view["notes"].append(reason)
        else:
            self.wanted.append(wanted)

    def _point(self, layer: LayerResult) -> Item:
        item = self.item(layer.layer)
        errors = {"local": layer.local_error, "accumulated": layer.accumulated_error, "band": layer.band}
        point: Item = {name: for_script(relative(error, layer)) for name, error in errors.items()}
        number = layer.layer.candidate.number if layer.layer.candidate else layer.layer.candidate_guid
        tick = "" if number is None else f"#{number}"
        return point | {"key": item["key"], "tick": tick, "fault": item.get("state") == "origin" or None}

    def _focus(self) -> str:
        """The first origin, or else the worst tensor: an input only if it is wrong, since the rest follows from it."""
        marked = [key for state in ("origin", "suspect") for key in self.items if self.items[key].get("state") == state]
        inputs = [tensor for tensor in self.tensors if tensor.role is Role.INPUT]
        outputs = [tensor for tensor in self.tensors if tensor.role is not Role.INPUT]
        wrong = [tensor for tensor in inputs if tensor.verdict is Verdict.DIFFERENT]
        return next(iter([*marked, *(self.targets[id(tensor)].key for tensor in wrong + outputs), *self.items]), "")

    def _symptom(self, layer: Layer | None) -> str | None:
        """The key of the worst output: of those that the layer feeds, if it is in the graph."""
        graph = self.network.graph
        if graph is None:
            return None
        fed = graph.downstream(layer.id) - {layer.id} if layer else {output.id for output in graph.outputs}
        outputs = (self.bound.get(tensor.name) for tensor in self.tensors)
        return next((layer_key(output.id) for output in outputs if output and output.id in fed), None)

    def bench(self) -> Bench:
        network, focus = self.network, self._focus()
        svg, graph_note = drawing(network.graph, focus)
        points = [self._point(layer) for layer in network.layers]
        note = _NO_LAYERS if network.graph and not points else ""
        return Bench(f"{self.name}: {network.verdict}", list(self.items.values()), focus, points, svg, graph_note, note)
