"""Judges the unpaired layers on a link: a rewrite that changes nothing, or a layer that is missing or extra."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nndump.analysis.networks.kinds import TRANSPOSES, carries, clamp_bounds
from nndump.analysis.networks.links import Link, Linker, Route
from nndump.analysis.networks.probing import View, random_values, run, seen_as, views_between
from nndump.core import FloatArray, Graph, Layer, Port, TensorInfo
from nndump.core.graph import PAD_FOLDING

_REWRITE_TOLERANCE = 0.02  # A rewrite's constants, such as a hard swish's 1/3, may be quantized.
_FOLDABLE = frozenset({"BatchNormalization", "Addition", "Multiplication"})


@dataclass(frozen=True)
class Arrival:
    """How an operand reaches the candidate's layer."""

    link: Link
    view: View = None
    missing: tuple[Layer, ...] = ()  # Of the reference.
    extra: tuple[Layer, ...] = ()  # Of the candidate.
    pads: tuple[Layer | None, Layer | None] = (None, None)  # A Pad on either side that counts as the layer's padding.
    turned: tuple[tuple[Layer, ...], tuple[Layer, ...]] = ((), ())  # On either side, what gave rise to the view.

    @property
    def sound(self) -> bool:
        return self.link.joined and not self.missing and not self.extra


def arrive(linker: Linker, link: Link, users: tuple[Layer, Layer], views: Mapping[Port, View]) -> Arrival:
    if not link.joined or link.constant:
        return Arrival(link)
    reference, candidate = linker.reference, linker.candidate
    missing, extra = _computing(reference, link.expected), _computing(candidate, link.actual)
    for layer in list(missing):
        if twin := next((other for other in extra if _same_activation(layer, other)), None):
            missing.remove(layer)
            extra.remove(twin)
    missing = [layer for layer in missing if not _saturates(layer, candidate, link.actual)]
    extra = [layer for layer in extra if not _saturates(layer, reference, link.expected)]
    pads = _take_pad(missing, users[0]), _take_pad(extra, users[1])
    if candidate.structure_only != reference.structure_only:
        # A DOT is the optimized graph, in which these may have become part of the layer before.
        model_side = missing if candidate.structure_only else extra
        dot, route = (candidate, link.actual) if candidate.structure_only else (reference, link.expected)
        if dot[route.source.layer].name.startswith("fused-"):
            model_side[:] = [layer for layer in model_side if layer.type not in _FOLDABLE]
    if missing or extra:
        if found := _probe_rewrite(linker, link, views):
            return Arrival(link, found[0])
        return Arrival(link, None, tuple(missing), tuple(extra), pads)
    return replace(_follow_moves(linker, link, views.get(link.actual.source)), pads=pads)


def fused_activation(layer: Layer) -> Layer | None:
    """A DOT's fused activation as a layer of its own, under its host's id."""
    if "fused_function" not in layer.params:
        return None
    return replace(layer, type="Activation", inputs=(Port(layer.id),), params=layer.fused_params, weights={})


def _computing(graph: Graph, route: Route) -> list[Layer]:
    layers = [fused_activation(graph[route.source.layer])]
    for layer in route.via:
        layers += [None if carries(layer) else layer, fused_activation(layer)]
    return [layer for layer in layers if layer]


def _same_activation(first: Layer, second: Layer) -> bool:
    if not first.type == second.type == "Activation" or first.params.get("function") != second.params.get("function"):
        return False
    shared = first.params.keys() & second.params.keys() & {"a", "b"}
    return all(np.isclose(first.params[key], second.params[key], rtol=1e-4) for key in shared)


def _saturates(layer: Layer, other: Graph, route: Route) -> bool:
    """Whether the side that lacks this clamp needs none, since its tensor cannot hold what the clamp removes."""
    bounds = clamp_bounds(layer)
    if bounds is None:
        return False
    infos = [other.info(route.source), *(info for step in route.via for info in step.outputs)]
    return any(covers(bounds, info) for info in infos)


def covers(bounds: tuple[float, float], info: TensorInfo) -> bool:
    (low, high), step = info.real_range, info.step or 0.0
    return low >= bounds[0] - step / 2 and high <= bounds[1] + step / 2


def _take_pad(layers: list[Layer], user: Layer) -> Layer | None:
    """Remove a Pad that could equally be written as its user's padding."""
    if not layers or layers[-1].type != "Pad" or user.type not in PAD_FOLDING:
        return None
    params = layers[-1].params
    if params.get("mode", "Constant") != "Constant" or (params.get("value") and user.params.get("method") != "Max"):
        return None
    others = (0, 1) if user.params.get("layout") == "NCHW" else (0, 3)
    padding = params.get("padding", ((0, 0),) * 4)
    return layers.pop() if len(padding) == 4 and not any(any(padding[axis]) for axis in others) else None


def _follow_moves(linker: Linker, link: Link, view: View) -> Arrival:
    turned = tuple(
        tuple(layer for layer in way.via if layer.type in TRANSPOSES) for way in (link.expected, link.actual)
    )
    if view is None and not any(turned):
        return Arrival(link)
    shape = linker.reference.info(link.expected.source).known_shape
    start = None if shape is None else np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    expected = _moved(link.expected, start)
    actual = _moved(link.actual, seen_as(start, view, linker.candidate.info(link.actual.source)))
    if expected is None or actual is None:
        return Arrival(link)
    if found := views_between(expected, actual, 0.0):
        return Arrival(link, found[0], turned=(turned[0], turned[1]))
    return Arrival(link, None, turned[0], turned[1])


def _moved(route: Route, values: FloatArray | None) -> FloatArray | None:
    for layer in route.via:
        shape = layer.outputs[0].known_shape
        if values is None or shape is None or layer.outputs[0].size != values.size:
            return None
        if layer.type not in TRANSPOSES:
            values = values.reshape(shape)
        elif sorted(layer.params.get("axes", ())) == list(range(values.ndim)):
            values = values.transpose(layer.params["axes"])
        else:
            return None
    return values


def _probe_rewrite(linker: Linker, link: Link, views: Mapping[Port, View]) -> list[View]:
    """Run all that lies unpaired before the operand, on both sides, from the same values."""
    reference, candidate = linker.reference, linker.candidate
    if fused_activation(reference[link.expected.source.layer]) or fused_activation(candidate[link.actual.source.layer]):
        return []
    theirs, sources = region(reference, link.expected.end, linker.pairs, set(linker.bound.values()))
    ours, needed = region(candidate, link.actual.end, linker.partners, linker.bound)
    # A few values could all miss a clamp, so small tensors get several tries.
    found: list[View] = []
    for attempt in range(1 + 64 // (reference.info(link.expected.end).size or 64)):
        given = {port: random_values(reference.info(port), attempt * 64 + n) for n, port in enumerate(sources)}
        ours_given = {
            port: seen_as(given.get(linker.counterpart(port) or Port(-1)), views.get(port), candidate.info(port))
            for port in needed
        }
        expected, actual = run(theirs, given, link.expected.end), run(ours, ours_given, link.actual.end)
        if expected is None or actual is None:
            return []
        tolerance = _REWRITE_TOLERANCE if theirs and ours and candidate.info(link.actual.end).quantization else 1e-3
        if not (found := views_between(expected, actual, tolerance)):
            break
    return found


def region(graph: Graph, end: Port, paired: Container[int], cuts: Container[Port]) -> tuple[list[Layer], list[Port]]:
    """The unpaired layers that a tensor is computed by, in running order, and the tensors that they start from."""
    layers: dict[int, Layer] = {}
    sources: dict[Port, None] = {}
    pending = [(end, False)]
    while pending:
        port, ready = pending.pop()
        layer = graph[port.layer]
        if layer.id in paired or port in cuts or layer.type == "Input":
            sources[port] = None
        elif ready:
            layers[layer.id] = layer
        elif layer.id not in layers:
            pending += [(port, True), *((earlier, False) for earlier in layer.inputs)]
    return list(layers.values()), list(sources)
