"""Matches logged layers to the nodes of a DOT."""

from collections.abc import Mapping

from nndump.capture.dumps import shapes_agree
from nndump.capture.layer_logs import Logged
from nndump.core import Graph, Layer, TensorInfo
from nndump.core.graph import PLUMBING


def same_shapes(logged: Logged, layer: Layer) -> bool:
    return all(
        slot < len(layer.outputs) and shapes_agree(TensorInfo(shape), layer.outputs[slot])
        for slot, shape in logged.shapes.items()
    )


def _same_node(logged: Logged, node: Layer) -> bool:
    # A DOT names no slots, so of a layer with several outputs only the name can be checked.
    return logged.name.split() == node.name.split() and (
        len(logged.shapes) > 1 or max(logged.shapes) > 0 or same_shapes(logged, node)
    )


def match_same_guids(layers: Mapping[int, Logged], dot: Graph) -> dict[int, int]:
    """Logged guid -> node guid, if the log is from the process that wrote the DOT; else nothing."""
    nodes = {node.id: node for node in dot if node.type not in ("Debug", "Output")}
    shared = [guid for guid in layers if guid in nodes]
    named = any(node.name for node in dot)  # Before 19.11 a DOT has no names.
    agree = _same_node if named else same_shapes
    if not all(agree(layers[guid], nodes[guid]) for guid in shared):
        return {}
    # Every process counts from 0, so a few equal guids prove nothing unless this graph was printing.
    sure = len(shared) == len(layers) or any(node.type == "Debug" for node in dot)
    return {guid: guid for guid in shared} if sure and all(node.id in layers for node in dot.inputs) else {}


def match_relative_guids(layers: Mapping[int, Logged], dot: Graph, inputs: list[Logged]) -> dict[int, int]:
    """The same, for another process that optimized the network alike: it made the same layers in the same order."""
    mine = [layer for _, layer in sorted(layers.items()) if not layer.is_plumbing and layer not in inputs]
    nodes = sorted((node for node in dot if node.type not in {*PLUMBING, "Input", "Output"}), key=lambda node: node.id)
    if len(mine) != len(nodes) or len(inputs) != len(dot.inputs) or not all(map(_same_node, mine, nodes)):
        return {}
    return {layer.guid: node.id for layer, node in zip([*inputs, *mine], [*dot.inputs, *nodes], strict=True)}
