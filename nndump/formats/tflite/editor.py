"""Edits one subgraph of a .tflite file. Operators that are not changed keep their tables, understood or not."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nndump.core import Graph, Layer, Tensor
from nndump.formats.editor import CannotEdit, Editor, Piece
from nndump.formats.tflite.calls import INITIALIZER, resource_of, self_contained
from nndump.formats.tflite.decoding import subgraphs_of
from nndump.formats.tflite.made_up import may_hide_values, with_made_up_weights
from nndump.formats.tflite.reader import read_subgraph
from nndump.formats.tflite.stored import Body, File, Node, Stored, new_stored, write_new
from nndump.formats.tflite.writer import Lowering, Template


class TfliteEditor(Editor):
    def __init__(self, path: Path, signature: str | None = None) -> None:
        subgraphs = subgraphs_of(path)
        number = subgraphs.signatures[signature] if signature else 0
        graph, ports = read_subgraph(subgraphs, number)
        self.file = File(subgraphs, number)
        self.ports = {self.file.operands[index]: port for index, port in ports.items()}
        self.writers = {operand: op for op in self.file.main.operators for operand in op.outputs}
        self._operands = {port: operand for operand, port in reversed(self.ports.items())}
        positions = {layer.id: layer.operator.position for layer in graph if layer.operator}
        super().__init__(path, graph, positions, self._operands)

    def _running_order(self, layers: Mapping[int, Sequence[Layer]]) -> Iterable[int]:
        return sorted(layers)

    @property
    def opaque(self) -> bool:
        return any(map(may_hide_values, (self.file.main, *self.file.called.values())))

    @property
    def cuts_hold_the_source(self) -> bool:
        return any(subgraph.opaque for subgraph in (self.file.main, *self.file.called.values()))

    def piece(self, positions: Iterable[int], *, exposed: bool = False) -> Piece:
        piece = super().piece(positions, exposed=exposed)
        if self._has_later_tensors and not all(body.is_movable for body in self._cut([piece])):
            raise CannotEdit("an operator or a tensor is stored in a way that is newer than nndump")
        return piece

    @cached_property
    def _has_later_tensors(self) -> bool:
        return not all(body.is_movable for body in (self.file.main, *self.file.called.values()))

    def cut(self, pieces: Sequence[Piece]) -> bytes:
        return write_new(self._cut(pieces), self.file.subgraphs.data)

    def made_up(self, piece: Piece, random: np.random.Generator) -> bytes:
        return write_new(with_made_up_weights(self._cut([piece]), random))

    def _cut(self, pieces: Sequence[Piece]) -> list[Body]:
        inputs: list[Stored] = []
        operators, outputs = [], []
        for piece in pieces:
            # A tensor at which one piece ends and the next starts must be two tensors.
            own = {port: self._copy(self._operands[port]) for port in piece.inputs}
            copies = {operand: own[port] for operand, port in self.ports.items() if port in own}
            chosen = [self.file.main.operators[position] for position in piece.positions]
            for op in self.with_suppliers(chosen, copies):
                copies |= {operand: self._copy(operand) for operand in op.outputs}
                operators.append(op.rewired(copies))
            inputs += own.values()
            outputs += [copies[self._operands[port]] for port in piece.outputs]
        initializers = [op for op in self.file.main.operators if op.name == INITIALIZER]
        return self_contained(Body(inputs, [*initializers, *operators], outputs), self.file.called)

    def _copy(self, operand: Stored) -> Stored:
        """Files may store stale shapes, which a runtime corrects from the model's inputs: those are cut away here."""
        info = self.graph.info(self.ports[operand]) if operand in self.ports else None
        if not info or not info.size or info.scalar or np.array_equal(operand.table["Shape"], info.known_shape or ()):
            return replace(operand)
        return replace(operand, table=operand.table | {"Shape": info.shape, "ShapeSignature": None})

    def with_suppliers(self, operators: Sequence[Node], given: Iterable[Stored]) -> list[Node]:
        """These operators, and those that unpack their weights or fetch their state."""
        chosen = set(operators)
        present = {*given, *(operand for op in operators for operand in op.outputs)}
        frozen: dict[Stored, Stored] = {}
        for op in reversed(self.file.main.operators):
            for operand in op.inputs if op in chosen else ():
                if operand not in self.writers or operand in present:
                    continue
                if constant := self._shape_from_outside(self.writers[operand], present):
                    frozen.setdefault(operand, constant)
                else:
                    chosen.add(self.writers[operand])
        return [op.rewired(frozen) for op in self.file.main.operators if op in chosen]

    def _shape_from_outside(self, op: Node, present: set[Stored]) -> Stored | None:
        """A SHAPE's result as a constant. To compute it would take every layer that leads to its input."""
        source = op.inputs[0] if op.name == "SHAPE" and op.inputs else None
        if not source or source in present or source not in self.ports or op.outputs[0] not in self.ports:
            return None
        shape, info = self.graph.info(self.ports[source]).known_shape, self.graph.info(self.ports[op.outputs[0]])
        if shape is None or not info.dtype or info.size != len(shape):
            return None
        return new_stored(info, Tensor(np.array(shape, info.dtype.numpy), info))

    def _template(self, layer: Layer) -> Template | None:
        if not layer.operator:
            return None
        own = [each for each in self.graph if each.operator == layer.operator]
        if [each.type for each in own[1:]] not in ([], ["Activation"]):
            raise CannotEdit(f"nndump cannot write a changed {layer.operator.name}")
        op = self.file.main.operators[layer.operator.position]
        return Template(op, own[0], self.ports) if own[0].type == layer.type else None

    def build(self, graph: Graph) -> bytes:
        main, *called = Lowering(graph, self._template).bodies()
        read = (operand for op in main.operators for operand in op.inputs)
        suppliers = self.with_suppliers([self.writers[operand] for operand in read if operand in self.writers], ())
        operators = [*suppliers, *main.operators]
        if called or any(op.calls or resource_of(op) for op in operators):
            raise CannotEdit("nndump cannot write a changed operator that calls a subgraph or uses a variable")
        supplied = (self.ports[operand] for op in suppliers for operand in op.outputs if operand in self.ports)
        if any(port.layer in self._varying for port in supplied):
            raise CannotEdit("nndump cannot write a changed operator whose parameters are computed")
        return write_new([replace(main, operators=operators)], self.file.subgraphs.data)

    @property
    def omissions(self) -> set[str]:
        return self.file.omissions

    def with_omissions(self) -> dict[str, bytes]:
        return self.file.with_omissions()

    def replace(self, replacements: Mapping[int, Graph]) -> bytes:
        operators = []
        for position, op in enumerate(self.file.main.operators):
            if position not in replacements:
                operators.append(op)
                continue
            graph = replacements[position]
            inputs = [self._operands[port] for port in self.inputs_of(position)]
            outputs = [self._operands[port] for port in self.outputs_of(position)]
            body, *called = Lowering(graph, self._template, inputs, outputs).bodies()
            if called:
                raise CannotEdit("nndump cannot write a changed operator that uses a variable")
            operators += body.operators
        read = {*self.file.main.outputs, *(operand for op in operators for operand in op.inputs)}
        # Weights that were replaced need no longer be unpacked.
        operators = [op for op in operators if op.name != "DEQUANTIZE" or not read.isdisjoint(op.outputs)]
        return self.file.write_with(operators)
