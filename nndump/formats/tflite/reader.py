"""Wires a .tflite file's operators into a Graph. An operator's layer has the operator's index as its id."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from nndump.core import DataType, FormatError, Graph, Layer, NndumpError, Port, Tensor, TensorInfo
from nndump.core.graph import Operator as Origin
from nndump.formats.tflite import arithmetic, rearranging, windowed
from nndump.formats.tflite.decoding import Operand, Operator, Subgraph, decode
from nndump.formats.tflite.steps import NoCounterpart, Step, operands

_TRANSLATORS = windowed.TRANSLATORS | arithmetic.TRANSLATORS | rearranging.TRANSLATORS
_FUSED = {0: None, 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}


def read_tflite(path: Path) -> Graph:
    """The main subgraph, as the NNAPI driver would convert it."""
    return _read(path)[0]


def tensor_ports(path: Path) -> dict[int, Port]:
    """Where in `read_tflite`'s graph each tensor that an operator writes is, by the tensor's index."""
    return _read(path)[1]


def _read(path: Path) -> tuple[Graph, dict[int, Port]]:
    subgraph = decode(path)
    try:
        wiring = _Wiring(subgraph)
        graph = Graph(wiring.layers())
    except NndumpError as error:
        raise FormatError(path, str(error), "subgraph 0") from error
    written = (operand.index for op in wiring.operators.values() for operand in op.outputs)
    return graph, {index: wiring.ports[index] for index in written}


def _fold_dequantized_constants(subgraph: Subgraph) -> dict[int, Operator]:
    """Operators by index. Models store small weights behind a DEQUANTIZE, which the driver does once, at load."""
    outputs = {operand.index for operand in subgraph.outputs}
    folded: dict[int, Operand] = {}
    operators = {}
    for index, op in enumerate(subgraph.operators):
        op = replace(op, inputs=tuple(each and folded.get(each.index, each) for each in op.inputs))
        if op.name == "DEQUANTIZE" and len(op.inputs) == len(op.outputs) == 1:
            stored, result = op.inputs[0] and op.inputs[0].value, op.outputs[0]
            if stored and stored.shape == result.shape and result.index not in outputs:
                info = replace(result.info, dtype=DataType.FLOAT32, quantization=None)
                value = Tensor(stored.dequantize().astype("float32", copy=False), info)
                folded[result.index] = replace(result, info=info, constant=True, value=value)
                continue
        operators[index] = op
    return operators


def _translate(op: Operator) -> tuple[Step, Mapping[str, Any] | None]:
    """The operator's layer, and the parameters of its fused activation."""
    try:
        fused = _FUSED[op.options.get("FusedActivationFunction", 0)]
        return _TRANSLATORS[op.name](op), arithmetic.ACTIVATIONS[fused] if fused else None
    except (NoCounterpart, LookupError, ValueError, ZeroDivisionError):
        # Unknown operators, and known ones with computed or impossible parameters, are kept for others to name.
        return Step(op.name, operands(op), dict(op.options)), None


def _declared(op: Operator, step: Step) -> tuple[TensorInfo, ...]:
    if step.type != op.name:
        return step.outputs or tuple(each.info for each in op.outputs)
    # Converters store no shape for a custom operator's outputs, such as a detector's, which looks like a scalar.
    return tuple(replace(each.info, shape=None, scalar=False) if each.info.scalar else each.info for each in op.outputs)


class _Wiring:
    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.operators = _fold_dequantized_constants(subgraph)
        self.ports: dict[int, Port] = {}
        self._ids = count(len(subgraph.operators))

    def layers(self) -> list[Layer]:
        layers = [self._input(operand, binding) for binding, operand in enumerate(self.subgraph.inputs)]
        # Every output is placed before any input is looked up, so that a loop is reported as one.
        steps = {index: _translate(op) for index, op in self.operators.items()}
        followers = {index: self._place_outputs(index, *steps[index]) for index in steps}
        for index, (step, _) in steps.items():
            op = self.operators[index]
            # An unknown operator may also name scratch memory and state, which nothing writes.
            read = [each for each in step.inputs if step.type != op.name or each.constant or each.index in self.ports]
            inputs = tuple(self._source(each, layers) for each in read)
            outputs = _declared(op, step)
            name = op.outputs[0].name if op.outputs else ""
            made = Layer(index, step.type, name, inputs, outputs, step.params, step.weights), *followers[index]
            layers += (replace(layer, operator=Origin(index, op.name)) for layer in made)
        for binding, operand in enumerate(self.subgraph.outputs):
            source = self._source(operand, layers)
            layers.append(Layer(next(self._ids), "Output", operand.name, (source,), params={"binding": binding}))
        return layers

    def _input(self, operand: Operand, binding: int) -> Layer:
        layer = Layer(next(self._ids), "Input", operand.name, (), (operand.info,), {"binding": binding})
        self._place(operand, Port(layer.id))
        return layer

    def _place(self, operand: Operand, port: Port) -> None:
        if operand.index in self.ports:
            raise NndumpError(f"tensor {operand.index} is written twice; the file is probably corrupt.")
        self.ports[operand.index] = port

    def _place_outputs(self, index: int, step: Step, activation: Mapping[str, Any] | None) -> list[Layer]:
        """Note where the operator's outputs are, and give the layers that come between them and its own layer."""
        followers = []
        for slot, operand in enumerate(self.operators[index].outputs):
            port = Port(index, slot)
            if activation or step.outputs:
                kind, params = ("Activation", activation) if activation else ("Reshape", {"shape": operand.shape})
                followers.append(Layer(next(self._ids), kind, operand.name, (port,), (operand.info,), dict(params)))
                port = Port(followers[-1].id)
            self._place(operand, port)
        return followers

    def _source(self, operand: Operand, layers: list[Layer]) -> Port:
        """Where an operand comes from. A constant's layer is added to `layers` when first needed."""
        if operand.index not in self.ports:
            weights = {"value": operand.value} if operand.value else {}
            # State that an operator changes in place has no writer either, and no value that could be replayed.
            if not operand.constant and not operand.variable:
                raise NndumpError(f"tensor {operand.index} is read but never written; the file is probably corrupt.")
            layers.append(Layer(next(self._ids), "Constant", operand.name, (), (operand.info,), weights=weights))
            self.ports[operand.index] = Port(layers[-1].id)
        return self.ports[operand.index]
