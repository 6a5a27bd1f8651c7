"""Cuts a network at the tensors that were observed.

Each segment is replayed from observed inputs and compared with observed outputs, so an error made before it drops
out. With a full layer log a segment is one layer; with a stock driver's files it is the whole network.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from nndump.core import DataType, Graph, Layer, Port, TensorInfo
from nndump.core.ops import moves_only, spec


@dataclass(frozen=True)
class Segment:
    graph: Graph
    layers: tuple[Layer, ...]  # In running order.
    targets: tuple[Port, ...]  # The observed outputs.

    @cached_property
    def sources(self) -> tuple[Port, ...]:
        """The observed tensors that it reads."""
        inside = {layer.id for layer in self.layers}
        return tuple(dict.fromkeys(port for layer in self.layers for port in layer.inputs if port.layer not in inside))

    @property
    def discontinuous(self) -> bool:
        """A hair's difference at a near tie makes a large one."""
        return any(spec(layer).discontinuous for layer in self.layers)

    @property
    def sole_layer(self) -> Layer | None:
        """The layer that must be at fault if the segment is: the only one, or the main one of a fused group."""
        working = [layer for layer in self.layers if layer.type != "Constant"] or list(self.layers)
        guids = {layer.guid for layer in working}
        # To NNAPI, and to a log from a runtime that fuses them, a layer and its activation are one operation.
        one_operation = len(working) == 1 or (len(working) == 2 and working[1].type == "Activation")
        if not one_operation and (len(guids) != 1 or None in guids):
            return None
        return next((layer for layer in working if not moves_only(layer)), working[0])


def stored_info(graph: Graph, port: Port) -> TensorInfo:
    """The tensor as the device held it."""
    info = graph.info(port)
    return replace(info, dtype=DataType.FLOAT16) if graph[port.layer].half and info.dtype is DataType.FLOAT32 else info


def cut(graph: Graph, known: Collection[Port], targets: Iterable[Port]) -> list[Segment]:
    """The segments that lead from `known` tensors to `targets`, in running order. No two share a layer."""
    wanted: dict[int, list[Port]] = defaultdict(list)
    for port in dict.fromkeys(targets):
        wanted[port.layer].append(port)
    leader = {layer_id: layer_id for layer_id in wanted}

    def group_of(layer_id: int) -> int:
        while leader[layer_id] != layer_id:
            leader[layer_id] = leader[leader[layer_id]]
            layer_id = leader[layer_id]
        return layer_id

    for layer in reversed(graph.layers):
        for port in layer.inputs if layer.id in leader else ():
            if port not in known and graph[port.layer].type != "Input":
                leader.setdefault(port.layer, port.layer)
                leader[group_of(port.layer)] = group_of(layer.id)

    groups: dict[int, list[Layer]] = defaultdict(list)
    for layer in graph:
        if layer.id in leader and layer.type != "Input":
            groups[group_of(layer.id)].append(layer)
    return [
        Segment(graph, tuple(layers), tuple(port for layer in layers for port in wanted.get(layer.id, ())))
        for layers in groups.values()
    ]
