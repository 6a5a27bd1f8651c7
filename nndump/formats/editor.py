"""What editing is in any format: a model is a list of operators, and a piece is some of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nndump.core import Graph, Layer, NndumpError, Port, TensorInfo
from nndump.ops import GraphBuilder, UnsupportedLayer, moves_only, op


class CannotEdit(NndumpError):
    """The format cannot hold this edit. The message is the reason alone."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Some operators of a model, as a model of their own. Its ports are those of the whole model's graph."""

    positions: tuple[int, ...]  # In running order.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    graph: Graph  # The layers keep their ids.


class Editor(ABC):
    """An operator is what the file hands to a device as one step. A .tflite's may be several layers of the graph."""

    def __init__(self, path: Path, graph: Graph, positions: Mapping[int, int], stored: Iterable[Port]) -> None:
        """`positions` gives the operator of each layer that has one, and `stored` the ports that are tensors."""
        self.path = path
        self.graph = graph
        self.suffix = path.suffix.lower()  # A format whose suffix has two parts sets it anew.
        self._stored = set(stored)
        self._positions = positions
        # What follows from constants alone is a weight, and goes wherever its reader goes.
        self._varying = graph.downstream(*(layer.id for layer in graph.inputs))
        layers: dict[int, list[Layer]] = {}
        for layer in graph:
            if layer.id in positions:
                layers.setdefault(positions[layer.id], []).append(layer)
        self.operators: dict[int, tuple[Layer, ...]] = {
            position: tuple(layers[position])
            for position in self._running_order(layers)
            if any(layer.id in self._varying for layer in layers[position])
        }

    def _running_order(self, layers: Mapping[int, Sequence[Layer]]) -> Iterable[int]:
        return layers

    def position_of(self, layer: Layer) -> int | None:
        return self._positions.get(layer.id)

    def main_layer(self, position: int) -> Layer:
        """The one that does an operator's work, and not one that fetches its state or arranges its operands."""
        layers = self.operators[position]
        working = (layer for layer in layers if layer.inputs and not moves_only(layer))
        return next(working, layers[0])

    def inputs_of(self, *positions: int) -> tuple[Port, ...]:
        """The tensors that these operators read from others, constants aside."""
        read = (port for position in positions for layer in self.operators[position] for port in layer.inputs)
        inside = set(positions)
        outer = (port for port in read if self._positions.get(port.layer) not in inside)
        return tuple(dict.fromkeys(port for port in outer if port.layer in self._varying))

    def outputs_of(self, position: int) -> tuple[Port, ...]:
        ports = (Port(layer.id, slot) for layer in self.operators[position] for slot in range(len(layer.outputs)))
        return tuple(port for port in ports if port in self._stored)

    def can_bind(self, port: Port) -> bool:
        """Whether a tensor can be made an input or an output, which needs its type and shape."""
        info = self.graph.info(port)
        return bool(info.dtype and info.size)

    def piece(self, positions: Iterable[int], *, exposed: bool = False) -> Piece:
        """It ends at the model's outputs and at what it does not read itself; if `exposed`, at every tensor too."""
        chosen = set(positions)
        ordered = tuple(position for position in self.operators if position in chosen)
        read = {port for position in ordered for port in self.inputs_of(position)}
        inputs = self.inputs_of(*ordered)
        final = {layer.inputs[0] for layer in self.graph.outputs}
        written = (port for position in ordered for port in self.outputs_of(position))
        outputs = tuple(
            port for port in written if port in final or (self.can_bind(port) and (exposed or port not in read))
        )
        if not inputs or not outputs or not all(map(self.can_bind, inputs)):
            raise CannotEdit("a tensor at its edge has no fixed type or shape")
        if not self._stored.issuperset(inputs):
            raise CannotEdit("it reads a variable that another operator has written")
        own = (layer.id for position in ordered for layer in self.operators[position])
        graph = self.graph.subgraph(inputs, outputs, own)
        assert graph is not None
        return Piece(ordered, inputs, outputs, graph)

    def whole_operator(self, position: int) -> Piece:
        """One operator with all of its outputs, as `replace` takes it."""
        piece = self.piece([position], exposed=True)
        if piece.outputs != self.outputs_of(position):
            raise CannotEdit("an output has no fixed type or shape")
        return piece

    @abstractmethod
    def cut(self, pieces: Sequence[Piece]) -> bytes:
        """A model of these pieces side by side, unconnected. Its inputs and outputs are theirs, in order.

        It has the weights, variables and subgraphs that they need, and no name or anything else of this model.
        """

    @abstractmethod
    def made_up(self, piece: Piece, random: np.random.Generator) -> bytes:
        """The `cut` of a piece with other values in place of all its weights, even if `build` cannot write it."""

    @abstractmethod
    def build(self, graph: Graph) -> bytes:
        """A model of a piece's graph that has been changed. Layers from this model keep the options that they had."""

    @abstractmethod
    def replace(self, replacements: Mapping[int, Graph]) -> bytes:
        """The whole model, with graphs in place of operators. Each has the ends of its `whole_operator`."""

    @property
    def omissions(self) -> set[str]:
        """Names that the file leaves out, as its format allows. What `replace` writes has them all."""
        return set()

    def with_omissions(self) -> dict[str, bytes]:
        """For each omission that the format allows, a copy of the model that has it."""
        return {}

    @property
    @abstractmethod
    def opaque(self) -> bool:
        """Whether the file has bytes of unknown meaning, which may be weights."""

    @property
    def cuts_hold_the_source(self) -> bool:
        """Whether it has tables of a later schema. A cut can keep one only inside a copy of the whole file."""
        return self.opaque


def in_writable_form(graph: Graph, check: Callable[[Layer, Sequence[TensorInfo]], object]) -> Graph:
    """With its expansion in place of each layer for which `check`, given the layer's inputs, raises CannotEdit."""
    builder, pending = GraphBuilder(graph), [layer.id for layer in graph]
    for layer_id in pending:
        layer, known = builder.layers[layer_id], len(builder.layers)
        try:
            for name in op(layer).rare:
                if name in layer.params:
                    raise CannotEdit(f"the format has no {layer.type} with `{name}`")
            check(layer, [builder.info(port) for port in layer.inputs])
        except CannotEdit as refusal:
            try:
                results = builder.expand(layer)
            except UnsupportedLayer:
                raise refusal from None
            pending += list(builder.layers)[known:]
            builder.redirect(dict(zip(builder.ports(Port(layer_id)), results, strict=True)))
            del builder.layers[layer_id]
    return Graph(builder.layers.values()) if len(pending) > len(graph) else graph
