"""Gives a model's layers their guids, backends and precision, if the DOT is the model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nndump.capture.join.likeness import differences, same_shape
from nndump.capture.join.tracing import Place, trace
from nndump.core import DataType, Graph, Layer, NndumpError
from nndump.core.graph import MOVES, PLUMBING
from nndump.core.wording import count

_UNTELLING = PLUMBING | {"Input", "Output", "Constant", *MOVES}
_STRAY_SHARE = 0.25  # Rewrites that are not known here touch a few layers. Another model differs in most.


def join(model: Graph, optimized: Graph) -> Graph:
    """The model, with what `optimized` adds to it. Raises NndumpError if that was made from another model."""
    _pair_ends(model, optimized, "Input")
    places = trace(model, optimized, _pair_ends(model, optimized, "Output"))
    halves = _half_layers(model, optimized, places)
    joined = Graph(_placed(layer, places.get(layer.id), layer.id in halves) for layer in model)
    _refuse_strays(joined, optimized)
    return joined


def disagreements(joined: Graph, optimized: Graph) -> list[str]:
    """A clause for each layer or node of a join that the other file lacks or describes differently."""
    return [*_changed(joined, optimized), *_unplaced(joined), *_unclaimed(joined, optimized)]


def _placed(layer: Layer, place: Place | None, half: bool) -> Layer:
    if place is None:
        return replace(layer, guid=None, backend=None, fused=False, half=half)
    node, params = place.node, layer.params
    last_axis = len(layer.outputs[0].shape or ()) - 1 if layer.outputs else -1
    if layer.type == node.type == "Softmax" and "axis" in node.params and params.get("axis") == last_axis:
        params = {**params, "axis": node.params["axis"]}  # Before 21.11 the .armnn has no field for it.
    return replace(layer, params=params, guid=node.id, backend=node.backend, fused=place.fused, half=half)


def _pair_ends(model: Graph, optimized: Graph, kind: str) -> list[tuple[Layer, Layer]]:
    """By name, then in order, among those of the same shape."""
    ours, theirs = (model.inputs, optimized.inputs) if kind == "Input" else (model.outputs, optimized.outputs)
    # The optimizer may drop an input that nothing reads.
    needed = [layer for layer in ours if kind == "Output" or model.consumers(layer.id)]
    if not len(needed) <= len(theirs) <= len(ours):
        raise NndumpError(f"the model has {count(len(ours), kind.lower())} and the DOT has {len(theirs)}.")
    free, pairs = list(ours), []
    names = {layer.name for layer in ours} - {""}
    for node in sorted(theirs, key=lambda node: node.name not in names):
        shape = optimized.bound_info(node)
        fitting = [layer for layer in free if same_shape(model.bound_info(layer), shape)]
        if not fitting:
            raise NndumpError(f"the DOT has an {kind.lower()} of shape {shape.shape_text} that the model lacks.")
        layer = next((layer for layer in fitting if node.name and layer.name == node.name), fitting[0])
        free.remove(layer)
        pairs.append((layer, node))
    return pairs


def _half_layers(model: Graph, optimized: Graph, places: Mapping[int, Place]) -> set[int]:
    """The option turns the whole network to float16. A backend without that type gets float32 islands."""
    ends = [layer for layer in (*model.inputs, *model.outputs) if model.bound_info(layer).dtype is DataType.FLOAT32]
    float_ends = {places[layer.id].node.id for layer in ends if layer.id in places}
    origin: dict[int, Layer] = {}  # The node behind any Debug layers and copies.
    wide: set[int] = set()
    reduced = False
    for node in optimized:
        sources = [origin[port.layer] for port in node.inputs]
        passes = node.type in PLUMBING and not node.type.startswith("Convert") and sources
        origin[node.id] = sources[0] if passes else node
        if node.type == "ConvertFp32ToFp16":
            reduced |= any(source.id in float_ends for source in sources)
        elif node.type == "Output":
            reduced |= node.id in float_ends and any(source.type == "ConvertFp16ToFp32" for source in sources)
        elif node.type == "ConvertFp16ToFp32" or node.id in float_ends or (sources and sources[0].id in wide):
            wide.add(node.id)
    # Where the islands reach both ends, only conversions in the middle are left to show the option.
    declared = {info.dtype for layer in model for info in layer.outputs}
    reduced |= DataType.FLOAT16 not in declared and any(node.type.startswith("ConvertFp") for node in optimized)
    return {
        layer.id
        for layer in model
        if reduced and layer.type not in ("Input", "Output") and _uses_float32(model, layer)
        if layer.id not in places or places[layer.id].node.id not in wide
    }


def _uses_float32(model: Graph, layer: Layer) -> bool:
    return any(info.dtype is DataType.FLOAT32 for info in (*layer.outputs, *map(model.info, layer.inputs)))


def _refuse_strays(joined: Graph, optimized: Graph) -> None:
    total = max(len(_telling(joined)), len(_telling(optimized)))
    changed, unplaced, unclaimed = _changed(joined, optimized), _unplaced(joined), _unclaimed(joined, optimized)
    strays = len(changed) + max(len(unplaced), len(unclaimed))
    if strays > max(1, _STRAY_SHARE * total) or 0 < strays == total:
        example = [*changed, *unplaced, *unclaimed][0]
        raise NndumpError(f"the DOT and the model differ in {strays} of {count(total, 'layer')}: {example}.")


def _telling(graph: Graph) -> Sequence[Layer]:
    return [layer for layer in graph if layer.type not in _UNTELLING]


def _changed(joined: Graph, optimized: Graph) -> list[str]:
    clauses = []
    padded: set[int] = set()  # Layers that read a Pad, with nothing between but what the optimizer may remove.
    for layer in joined:
        if layer.type == "Pad" or (layer.type in MOVES and layer.id in padded):
            padded.update(consumer.id for consumer in joined.consumers(layer.id))
    for layer in _telling(joined):
        if layer.guid is not None:
            for key, ours, theirs in differences(layer, optimized[layer.guid], padded=layer.id in padded)[:1]:
                clauses.append(f"{layer.label} has {key} {ours} in the model and {theirs} in the DOT")
    return clauses


def _unplaced(joined: Graph) -> list[str]:
    """Layers that feed no output do not count: the optimizer may drop them."""
    live = {layer.id for layer in joined.outputs}
    for layer in reversed(joined.layers):
        if layer.id in live:
            live.update(port.layer for port in layer.inputs)
    return [f"{layer.label} is not in the DOT" for layer in _telling(joined) if layer.guid is None and layer.id in live]


def _unclaimed(joined: Graph, optimized: Graph) -> list[str]:
    claimed = {layer.guid for layer in joined}
    # Arm's backends reduce one axis at a time, so a Reduce may become a chain of them.
    chained = {port.layer for node in optimized if node.type == "Reduce" for port in node.inputs}
    claimed |= {guid for guid in chained if optimized[guid].type == "Reduce"}
    return [f"{node.label} is not in the model" for node in _telling(optimized) if node.id not in claimed]
