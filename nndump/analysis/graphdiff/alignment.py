"""Which layers and tensors of two networks correspond, which parameters differ, and how alike that makes them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nndump.analysis import thresholds
from nndump.analysis.graphdiff.matching import match
from nndump.analysis.graphdiff.operands import Linker
from nndump.analysis.graphdiff.outline import (
    BOUNDARY,
    TRANSPOSES,
    Pair,
    carries,
    clamp_bounds,
    converts,
    distance,
    inner,
    outline,
    title,
)
from nndump.analysis.graphdiff.rewrites import LayerPair, Operand, View, ViewTracker, covers
from nndump.core import Graph, Layer, Port
from nndump.core.graph import PAD_FOLDING, PLUMBING


@dataclass(frozen=True)
class Alignment:
    """Layers with no partner are not faults in themselves: `find_changes` says which of them matter."""

    pairs: Mapping[int, int]  # Reference layer id -> candidate layer id.
    only_reference: tuple[int, ...]  # With `partition`, this includes the rest of the model.
    only_candidate: tuple[int, ...]
    ports: Mapping[Port, Port]
    """Candidate tensor -> the reference tensor that should hold the same real values, in the same order.

    Their shapes are equal, except that a network's inputs and outputs may be reshaped.
    """
    similarity: float  # 1 for the same network, about 0.5 with other weights, and near 0 for an unrelated one.
    partition: bool = False
    layer_pairs: tuple[LayerPair, ...] = field(default=(), repr=False)
    views: Mapping[Port, View] = field(default_factory=dict, repr=False)  # Candidate tensors held transposed.


def align(reference: Graph, candidate: Graph, *, partition: bool = False) -> Alignment:
    """Match by structure and weights. With `partition`, the candidate may be any part of the reference."""
    expected, actual = outline(reference), outline(candidate)
    if partition and not inner(actual):
        expected, actual = (outline(graph, lambda layer: layer.type in PLUMBING) for graph in (reference, candidate))
    matched = match(expected, actual, partition)
    linker = Linker(reference, candidate, {one.layer.id: other.layer.id for one, other in matched}, partition)
    tracker = ViewTracker(linker)
    layer_pairs = []
    for layer in candidate:
        if layer.id in linker.partners:
            partner = reference[linker.partners[layer.id]]
            layer_pairs.append(tracker.follow(partner, layer, linker.links(partner, layer)))
    for layer in candidate.outputs if partition else ():
        if link := linker.exit(layer):
            layer_pairs.append(tracker.follow(None, layer, (link,)))
    pairs = _with_carriers(linker, layer_pairs)
    partners = set(pairs.values())
    return Alignment(
        pairs,
        tuple(layer.id for layer in reference if layer.id not in pairs and layer.type not in PLUMBING),
        tuple(layer.id for layer in candidate if layer.id not in partners and layer.type not in PLUMBING),
        _ports(linker, layer_pairs, tracker.views),
        similarity(matched, layer_pairs, None if partition else len(inner(expected)), len(inner(actual))),
        partition,
        tuple(layer_pairs),
        tracker.views,
    )


def _twins(operand: Operand) -> list[tuple[Layer, Layer]]:
    """The layers on a sound link, if they are the same on both sides."""
    link = operand.link
    reference, candidate = (
        [layer for layer in way.via if layer.type not in PLUMBING] for way in (link.expected, link.actual)
    )
    if len(reference) != len(candidate):
        reference, candidate = ([layer for layer in side if not converts(layer)] for side in (reference, candidate))
    steps = [[(layer.outputs[0].shape, layer.params.get("axes")) for layer in side] for side in (reference, candidate)]
    return list(zip(reference, candidate, strict=True)) if operand.sound and steps[0] == steps[1] else []


def _with_carriers(linker: Linker, layer_pairs: list[LayerPair]) -> dict[int, int]:
    """The pairs, with the Constants, moves and conversions that lie between them."""
    pairs, taken = dict(linker.pairs), set(linker.partners)
    for operand in (operand for pair in layer_pairs for operand in pair.operands):
        link = operand.link
        found = [(one.id, other.id) for one, other in _twins(operand) if carries(one) and carries(other)]
        if link.constant:
            found.append((link.expected.source.layer, link.actual.source.layer))
        for reference, candidate in found:
            if reference not in pairs and candidate not in taken:
                pairs[reference] = candidate
                taken.add(candidate)
    return pairs


def _ports(linker: Linker, layer_pairs: list[LayerPair], views: Mapping[Port, View]) -> dict[Port, Port]:
    reference, candidate = linker.reference, linker.candidate
    found = [both for pair in layer_pairs for both in _own_outputs(pair, views)]
    found += [both for pair in layer_pairs for operand in pair.operands for both in _on_link(pair, operand, views)]
    edges = {Port(layer.id) for layer in candidate.inputs} | {layer.inputs[0] for layer in candidate.outputs}
    ports = {}
    for actual, expected in [*found, *linker.bound.items()]:
        one, other = reference.info(expected), candidate.info(actual)
        if one.shape == other.shape or None in (one.size, other.size) or (actual in edges and one.size == other.size):
            ports[actual] = expected
    for layer in candidate:
        if converts(layer) and layer.inputs[0] in ports:
            ports.setdefault(Port(layer.id), ports[layer.inputs[0]])
    return ports


def _own_outputs(pair: LayerPair, views: Mapping[Port, View]) -> Iterator[tuple[Port, Port]]:
    if pair.reference:
        for slot in range(min(len(pair.reference.outputs), len(pair.candidate.outputs))):
            if Port(pair.candidate.id, slot) not in views:
                yield Port(pair.candidate.id, slot), Port(pair.reference.id, slot)


def _on_link(pair: LayerPair, operand: Operand, views: Mapping[Port, View]) -> Iterator[tuple[Port, Port]]:
    expected, actual = operand.link.expected, operand.link.actual
    if operand.link.constant:
        yield actual.source, expected.source
    if actual.source not in views:
        yield from ((Port(other.id), Port(one.id)) for one, other in _twins(operand))
    if operand.sound and operand.view is None and not operand.link.constant and not any(operand.pads):
        # Where an activation is fused or left to saturation, the tensor before it already holds its result.
        absorbed = [layer for layer in expected.via if layer.type == "Activation"]
        unturned = actual.source not in views and not any(layer.type in TRANSPOSES for layer in expected.via)
        if absorbed and unturned and all(map(carries, actual.via)):
            yield actual.source, Port(absorbed[-1].id)
        yield actual.end, expected.end
    elif pair.reference is None:
        yield actual.end, expected.end


def similarity(matched: list[Pair], layer_pairs: list[LayerPair], reference: int | None, candidate: int) -> float:
    """The last two count each side's computing layers. Of a partition's reference, None: the rest does not count."""
    operands = [operand for pair in layer_pairs for operand in pair.operands]
    if not operands:
        return 0.0
    wiring = sum(operand.sound for operand in operands) / len(operands)
    return _structure(matched, layer_pairs, reference, candidate) * (1 + wiring) / 2 * _weights(matched)


def _structure(matched: list[Pair], layer_pairs: list[LayerPair], reference: int | None, candidate: int) -> float:
    altered = {pair.candidate.id for pair in layer_pairs if pair.reference and changed_parameters(pair.reference, pair)}
    shared = sum(
        (1.0 if one.sizes == other.sizes or None in one.sizes + other.sizes else thresholds.OTHER_SIZE)
        * (
            1.0
            if other.layer.id not in altered
            else thresholds.OTHER_PARAMETERS
            if one.kind == other.kind
            else thresholds.OTHER_KIND
        )
        for one, other in matched
        if one.layer.type not in BOUNDARY
    )
    # Activations that are fused or left to saturation, and other rewrites, are no difference.
    sound = [operand.link for pair in layer_pairs for operand in pair.operands if operand.sound]
    candidate -= len({layer.id for link in sound for layer in link.actual.via if not carries(layer)})
    rewritten = len({layer.id for link in sound for layer in link.expected.via if not carries(layer)})
    total = candidate + (candidate if reference is None else reference - rewritten)
    if total <= 0:
        return float(all(one.sizes == other.sizes for one, other in matched))
    return min(1.0, 2 * shared / total)


def _weights(matched: list[Pair]) -> float:
    """About 0.5 for unrelated weights."""
    gaps = [distance(one.sample, other.sample) for one, other in matched]
    gaps += [distance(one.bias, other.bias) for one, other in matched]
    known = [gap for gap in gaps if gap is not None]
    return 1 - thresholds.OTHER_WEIGHTS * sum(known) / len(known) if known else 1.0


_NAMES = {
    "half_pixel": "half-pixel",
    "align_corners": "align-corners",
    "eps": "epsilon",
    "layout": "data layout",
}


def changed_parameters(reference: Layer, pair: LayerPair) -> list[str]:
    """One clause for each difference. What only one side states, as against a DOT, is not compared."""
    candidate = pair.candidate
    pads = pair.operands[0].pads if pair.operands else (None, None)
    if (pair.equivalent and not any(pads)) or _same_clamp(reference, candidate):
        return []
    if reference.type != candidate.type or (reference.type == "Activation" and title(reference) != title(candidate)):
        return [] if _same_operation(reference, candidate) else [f"computes {title(candidate)}, not {title(reference)}"]
    expected, actual = _effective(reference, pads[0]), _effective(candidate, pads[1])
    ignored = {"binding", "layout"} if pair.relaid else {"binding"}
    if reference.type in PAD_FOLDING and not pair.relaid and reference.outputs[0].shape == candidate.outputs[0].shape:
        ignored |= _idle(reference, expected, actual)
    elif pair.relaid and reference.type != "Pooling2d" and _leading(expected) == _leading(actual):
        ignored.add("padding")
    return [
        _clause(key, value, actual[key])
        for key, value in expected.items()
        if key in actual and key not in ignored and not key.startswith("fused_") and not _equal(value, actual[key])
    ]


def _same_clamp(reference: Layer, candidate: Layer) -> bool:
    """Whether two clamps differ only outside the range that the candidate's tensor can hold."""
    first, second = clamp_bounds(reference), clamp_bounds(candidate)
    if first is None or second is None:
        return False
    low = -math.inf if first[0] == second[0] else max(first[0], second[0])
    high = math.inf if first[1] == second[1] else min(first[1], second[1])
    return covers((low, high), candidate.outputs[0])


def _same_operation(reference: Layer, candidate: Layer) -> bool:
    types = {reference.type, candidate.type}
    if reference.outputs[0].size != candidate.outputs[0].size:
        return False
    if types == {"FullyConnected", "Convolution2d"}:
        return not any(reference.params.get("padding", ()) + candidate.params.get("padding", ()))
    # A DOT does not say enough of a Mean to run it.
    return types == {"Mean", "Pooling2d"} and "axes" not in {*reference.params, *candidate.params}


def _effective(layer: Layer, pad: Layer | None) -> dict[str, Any]:
    params = dict(layer.params)
    if pad and "padding" in params:
        if "padding" not in pad.params:
            del params["padding"]
            return params
        rows, columns = pad.params["padding"][2:] if params.get("layout") == "NCHW" else pad.params["padding"][1:3]
        if not any(params["padding"]) and "padding_method" in params:
            params["padding_method"] = "IgnoreValue"
        params["padding"] = tuple(sum(both) for both in zip(params["padding"], (*rows, *columns), strict=True))
    return params


def _leading(params: dict[str, Any]) -> Any:
    return params.get("padding", ())[::2]


def _idle(layer: Layer, expected: dict[str, Any], actual: dict[str, Any]) -> set[str]:
    """The parameters of a window whose difference has no effect, given outputs of the same shape."""
    idle = {"rounding"}
    averages = layer.type == "Pooling2d" and expected.get("method") != "Max"
    if not averages or not any(expected.get("padding", ()) + actual.get("padding", ())):
        idle.add("padding_method")
    # The padding after the last row and column only sets the size of the output.
    if _leading(expected) == _leading(actual) and not (averages and expected.get("padding_method") == "IgnoreValue"):
        idle.add("padding")
    shape = layer.outputs[0].shape or ()
    extents = {"stride": shape[2:] if expected.get("layout") == "NCHW" else shape[1:3]}
    if "weights" in layer.weights:
        extents["dilation"] = layer.weights["weights"].shape[1:3]
    for key, sizes in extents.items():
        steps = list(zip(sizes, expected.get(key, ()), actual.get(key, ()), strict=False))
        if steps and all(size == 1 or first == second for size, first, second in steps):
            idle.add(key)
    return idle


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, float) and isinstance(second, int | float):
        # A DOT prints six decimals.
        printed = round(first, 6) == second or round(second, 6) == first
        return (printed and bool(first) == bool(second)) or math.isclose(first, second, rel_tol=1e-5)
    return bool(first == second)


def _clause(key: str, expected: Any, actual: Any) -> str:
    name = _NAMES.get(key, key.replace("_", " "))
    if isinstance(expected, bool):
        return f"{name} is {'on' if actual else 'off'}, not {'on' if expected else 'off'}"
    if key == "padding" and len(expected) == len(actual) == 4 and isinstance(expected[0], int):
        top, bottom, left, right = expected
        side = "is on the wrong side: " if actual == (bottom, top, right, left) else "is "
        return f"padding (top, bottom, left, right) {side}{_text(actual)}, not {_text(expected)}"
    return f"{name} is {_text(actual)}, not {_text(expected)}"


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_text, value)) + ")"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
