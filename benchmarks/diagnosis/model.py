"""A .tflite model as plain operators, which faults can edit and devices can run."""

from dataclasses import dataclass, replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from benchmarks import backends
from tests.tflite_writer import Operator, Stored, serialize, unpack

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_FUSED = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}


@dataclass(frozen=True)
class Model:
    inputs: list[Stored]
    operators: list[Operator]
    outputs: list[Stored]

    @classmethod
    def parse(cls, data: bytes, *, fused: bool = False) -> "Model":
        """Unless left `fused`, activations become operators with their producer's quantization, as in the driver."""
        model = unpack(data)
        graph = model.subgraphs[0]
        tensors = [_tensor(tensor, model.buffers[tensor.buffer].data) for tensor in graph.tensors]
        operators = []
        for op in graph.operators:
            name = _OPERATORS[model.operatorCodes[op.opcodeIndex].builtinCode]
            inputs, output = [tensors[index] for index in op.inputs], tensors[op.outputs[0]]
            options = dict(vars(op.builtinOptions)) if op.builtinOptions else {}
            if not fused and (activation := _FUSED.get(options.pop("fusedActivationFunction", 0))):
                inner = replace(output, name=f"{output.name}_linear")
                operators += [Operator(name, inputs, [inner], options), Operator(activation, [inner], [output])]
            else:
                operators.append(Operator(name, inputs, [output], options))
        return cls([tensors[index] for index in graph.inputs], operators, [tensors[index] for index in graph.outputs])

    def to_bytes(self, outputs: list[Stored] | None = None) -> bytes:
        return serialize(self.inputs, self.operators, outputs or self.outputs)

    def after(self, op: Operator) -> "Model":
        """The later operators, whose inputs are whatever they read of earlier ones."""
        later = self.operators[[each is op for each in self.operators].index(True) + 1 :]
        made = [each.outputs[0] for each in later]
        read = dict.fromkeys(tensor for each in later for tensor in each.inputs)
        return Model([tensor for tensor in read if not tensor.constant and tensor not in made], later, made)

    def replacing(self, old: Operator, new: list[Operator]) -> "Model":
        return replace(self, operators=[each for op in self.operators for each in (new if op is old else [op])])


def bindings(data: bytes) -> tuple[list[Stored], list[Stored]]:
    """The inputs and the outputs of any model, with the shapes and types that LiteRT gives them."""

    def described(details: dict) -> Stored:
        scale, zero_point = details["quantization"]
        zeros = np.zeros(details["shape"], details["dtype"])
        return Stored(details["name"], zeros, scales=(scale,) if scale else (), zero_point=zero_point)

    try:
        running = backends.interpreter("builtin", data)
    except (RuntimeError, ValueError) as error:
        raise backends.UnsupportedError(f"LiteRT cannot load the model: {str(error).splitlines()[0]}") from None
    return list(map(described, running.get_input_details())), list(map(described, running.get_output_details()))


def _tensor(tensor, buffer) -> Stored:
    dtype, shape = np.dtype(_TYPES[tensor.type]), tuple(tensor.shape)
    constant = buffer is not None
    data = np.frombuffer(bytes(buffer), dtype).reshape(shape) if constant else np.zeros(shape, dtype)
    stored = Stored(tensor.name.decode(), data, constant)
    if grid := tensor.quantization:
        return replace(
            stored, scales=tuple(grid.scale), zero_point=int(grid.zeroPoint[0]), axis=grid.quantizedDimension
        )
    return stored
