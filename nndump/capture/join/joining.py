"""Gives a model's layers their guids, backends and precision, if the DOT is the model's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nndump.capture.join.likeness import REDUCTIONS, differences, ends_chain, is_unknown_name, same_shape
from nndump.capture.join.precision import with_precision
from nndump.capture.join.tracing import Place, trace
from nndump.core import Graph, Layer, NndumpError
from nndump.core.graph import MOVES, PLUMBING
from nndump.core.wording import count

_UNTELLING = PLUMBING | {"Input", "Output", "Constant", *MOVES}
_STRAY_SHARE = 0.25  # Rewrites that are not known here touch a few layers. Another model differs in most.


def join(model: Graph, optimized: Graph) -> Graph:
    """The model, with what `optimized` adds to it. Raises NndumpError if that was made from another model."""
    _pair_ends(model, optimized, "Input")
    places = trace(model, optimized, _pair_ends(model, optimized, "Output"))
    joined = with_precision(Graph(_placed(layer, places.get(layer.id)) for layer in model), optimized)
    _refuse_strays(joined, optimized)
    return joined


def disagreements(joined: Graph, optimized: Graph) -> list[str]:
    """A clause for each layer or node of a join that the other file lacks or describes differently."""
    changed = [clause for clause, _ in _changed(joined, optimized)]
    return [*changed, *_unplaced(joined), *_unclaimed(joined, optimized)]


def contradictions(joined: Graph, optimized: Graph) -> list[str]:
    """The disagreements that no optimizer explains: a layer that it kept has another parameter in the DOT."""
    return [clause for clause, understood in _changed(joined, optimized) if understood]


def _placed(layer: Layer, place: Place | None) -> Layer:
    if place is None:
        return replace(layer, guid=None, backend=None, fused=False)
    node, params = place.node, layer.params
    last_axis = len(layer.outputs[0].shape or ()) - 1 if layer.outputs else -1
    if layer.type == node.type == "Softmax" and "axis" in node.params and params.get("axis") == last_axis:
        params = {**params, "axis": node.params["axis"]}  # Before 21.11 the .armnn has no field for it.
    return replace(layer, params=params, guid=node.id, backend=node.backend, fused=place.fused)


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


def _refuse_strays(joined: Graph, optimized: Graph) -> None:
    total = max(len(_telling(joined)), len(_telling(optimized)))
    changed = contradictions(joined, optimized)
    unplaced, unclaimed = _unplaced(joined), _unclaimed(joined, optimized)
    strays = len(changed) + max(len(unplaced), len(unclaimed))
    if strays > max(1, _STRAY_SHARE * total) or 0 < strays == total:
        example = [*changed, *unplaced, *unclaimed][0]
        raise NndumpError(f"the DOT and the model differ in {strays} of {count(total, 'layer')}: {example}.")


def _telling(graph: Graph) -> Sequence[Layer]:
    return [layer for layer in graph if layer.type not in _UNTELLING]


def _changed(joined: Graph, optimized: Graph) -> Iterator[tuple[str, bool]]:
    """A clause for each layer whose node has another parameter, and whether the DOT's value is understood."""
    padded: set[int] = set()  # Layers that read a Pad, with nothing between but what the optimizer may remove.
    for layer in joined:
        if layer.type == "Pad" or (layer.type in MOVES and layer.id in padded):
            padded.update(consumer.id for consumer in joined.consumers(layer.id))
    for layer in _telling(joined):
        if layer.guid is not None:
            found = differences(layer, optimized[layer.guid], padded=layer.id in padded)
            found.sort(key=lambda difference: is_unknown_name(difference[2]))
            for key, stated, printed in found[:1]:
                clause = f"{layer.label} has {key} {stated} in the model and {printed} in the DOT"
                yield clause, not is_unknown_name(printed)


def _unplaced(joined: Graph) -> list[str]:
    """Layers that feed no output do not count: the optimizer may drop them."""
    live = {layer.id for layer in joined.outputs}
    for layer in reversed(joined.layers):
        if layer.id in live:
            live.update(port.layer for port in layer.inputs)
    return [f"{layer.label} is not in the DOT" for layer in _telling(joined) if layer.guid is None and layer.id in live]


def _unclaimed(joined: Graph, optimized: Graph) -> list[str]:
    claimed = {layer.guid for layer in joined}
    if any(layer.guid is not None and ends_chain(layer, optimized[layer.guid]) for layer in joined):
        claimed |= {node.id for node in optimized if node.type in REDUCTIONS}
    return [f"{node.label} is not in the model" for node in _telling(optimized) if node.id not in claimed]
