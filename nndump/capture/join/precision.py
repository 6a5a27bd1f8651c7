"""What the optimizer's float16 option did to each layer, as the DOT's conversions show it.

The option turns the whole network to float16, weights included. Where a backend has no float16 kernel for a layer, the
optimizer then puts conversions around it and widens its weights again, and drops conversions that undo each other.
"""

from dataclasses import replace
from typing import NamedTuple

from nndump.core import DataType, Graph, Layer
from nndump.core.graph import MOVES, PLUMBING


class _Flow(NamedTuple):
    """The value that leaves a node."""

    origin: Layer  # The node that computed it, behind any Debug layers, copies and conversions.
    conversion: str = ""  # The type of the last conversion since then.
    rounded: bool = False  # It has been float16 since then.


def with_precision(joined: Graph, optimized: Graph) -> Graph:
    """The layers, which have their guids, with `half` and `half_weights`."""
    flows = _flows(optimized)
    float_ends = {
        layer.guid for layer in (*joined.inputs, *joined.outputs) if joined.bound_info(layer).dtype is DataType.FLOAT32
    }
    reduced = _option_was_on(joined, optimized, flows, float_ends)
    wide = _wide_nodes(optimized, flows, float_ends)

    def marked(layer: Layer) -> Layer:
        if not reduced or layer.type in ("Input", "Output") or not _uses_float32(joined, layer):
            return replace(layer, half=False, half_weights=False)
        half = layer.guid not in wide or _was_removed_in_half(layer, joined, optimized, flows)
        return replace(layer, half=half, half_weights=not half and bool(layer.weights))

    return Graph(map(marked, joined))


def _flows(optimized: Graph) -> dict[int, _Flow]:
    flows: dict[int, _Flow] = {}
    for node in optimized:
        flow = flows[node.inputs[0].layer] if node.type in PLUMBING and node.inputs else _Flow(node)
        if node.type in PLUMBING and node.type.startswith("Convert"):
            flow = _Flow(flow.origin, node.type, flow.rounded or node.type == "ConvertFp32ToFp16")
        flows[node.id] = flow
    return flows


def _option_was_on(joined: Graph, optimized: Graph, flows: dict[int, _Flow], float_ends: set[int | None]) -> bool:
    if all(info.dtype is not DataType.FLOAT16 for layer in joined for info in layer.outputs):
        return any(flow.conversion for flow in flows.values())
    # A model with float16 of its own has conversions anyway, but only the option puts them at its float32 ends.
    at_input = any(flow.rounded and flow.origin.id in float_ends for flow in flows.values())
    results = [flows[port.layer] for node in optimized.outputs if node.id in float_ends for port in node.inputs]
    return at_input or any(flow.conversion == "ConvertFp16ToFp32" for flow in results)


def _wide_nodes(optimized: Graph, flows: dict[int, _Flow], float_ends: set[int | None]) -> set[int]:
    """Those that compute in float32."""
    wide: set[int] = set()

    def is_wide(flow: _Flow) -> bool:
        return flow.conversion == "ConvertFp16ToFp32" if flow.conversion else flow.origin.id in wide

    for node in optimized:
        # A constant is widened in place, so it shows nothing of its reader.
        operands = [flows[port.layer] for port in node.inputs if flows[port.layer].origin.type != "Constant"]
        if node.id in float_ends or (operands and is_wide(operands[0])):
            wide.add(node.id)
    return wide


def _was_removed_in_half(layer: Layer, joined: Graph, optimized: Graph, flows: dict[int, _Flow]) -> bool:
    """A backend that removes a float16 Reshape or Permute before a float32 node leaves the conversions beside it."""
    if not (layer.fused and layer.type in MOVES and layer.guid is not None):
        return False
    source = joined[layer.inputs[0].layer].guid
    arriving = [flows[port.layer] for port in optimized[layer.guid].inputs]
    return any(flow.conversion and flow.origin.id == source for flow in arriving)


def _uses_float32(model: Graph, layer: Layer) -> bool:
    return any(info.dtype is DataType.FLOAT32 for info in (*layer.outputs, *map(model.info, layer.inputs)))
