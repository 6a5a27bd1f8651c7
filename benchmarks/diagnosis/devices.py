"""What stands in for the phone. None of it shares code with nndump's replay."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import backends
from benchmarks.diagnosis.model import Model
from tests.tflite_writer import Operator, Stored

Values = dict[str, np.ndarray]
"""Stored values by tensor name."""

_LONGEST_SUM = 64  # Additions to a float16 sum in a large layer. One for each term would take minutes in numpy.


@dataclass(frozen=True)
class Device:
    backend: str  # As the DOT names it.
    run: Callable[[Model, list[np.ndarray]], Values]


def _litert(backend: str, model: Model, inputs: list[np.ndarray]) -> Values:
    # Every tensor is made an output, since XNNPACK keeps no others.
    tensors = [op.outputs[0] for op in model.operators]
    arrays = backends.run(backend, model.to_bytes(tensors), inputs)
    return {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}


def _half(model: Model, inputs: list[np.ndarray]) -> Values:
    """Every tensor is float16, and so is the running sum of every convolution and matrix product."""
    values = {tensor.name: _rounded(array) for tensor, array in zip(model.inputs, inputs, strict=True)}
    with np.errstate(all="ignore"):
        for op in model.operators:
            operands = [_rounded(tensor.data) if tensor.constant else values[tensor.name] for tensor in op.inputs]
            result = _sum_of_products(op, operands) if op.name in TERMS else in_floats(op, operands)
            values[op.outputs[0].name] = _rounded(result).reshape(op.outputs[0].data.shape)
    return values


def _rounded(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(np.float32) if values.dtype.kind == "f" else values


def in_floats(op: Operator, operands: list[np.ndarray]) -> np.ndarray:
    """One operator in float32, whatever its own type, on real operands."""
    inputs = [
        Stored(tensor.name, array.astype(np.float32)) if array.dtype.kind == "f" else tensor
        for tensor, array in zip(op.inputs, operands, strict=True)
    ]
    (output,), fed = op.outputs, [tensor for tensor in inputs if not tensor.constant]
    result = Stored(output.name, output.data.astype(np.float32)) if output.scales else output
    model = Model(fed, [Operator(op.name, inputs, [result], op.options)], [result])
    return _litert("reference", model, [tensor.data for tensor in fed])[output.name]


def _sum_of_products(op: Operator, operands: list[np.ndarray]) -> np.ndarray:
    total = operands[2] if len(operands) > 2 else np.float32(0)
    for term in TERMS[op.name](op, *operands[:2]):
        total = _rounded(total + term)
    return total


def _matrix_terms(left: np.ndarray, right: np.ndarray) -> Iterator[np.ndarray]:
    length = left.shape[-1]
    step = -(-length // _LONGEST_SUM) if left.size * right.shape[-1] > 5e6 else 1
    for start in range(0, length, step):
        yield left[..., start : start + step] @ right[..., start : start + step, :]


def same_padding(op: Operator, kernel: tuple[int, ...]) -> list[tuple[int, int]]:
    """The rows and the columns that the operator adds before and after its input."""
    padding = []
    for axis, letter in enumerate("HW"):
        reach = (kernel[axis] - 1) * op.options.get(f"dilation{letter}Factor", 1) + 1
        covered = (op.outputs[0].data.shape[axis + 1] - 1) * op.options[f"stride{letter}"] + reach
        total = max(covered - op.inputs[0].data.shape[axis + 1], 0)
        padding.append((total // 2, total - total // 2))
    return padding


def _taps(op: Operator, x: np.ndarray, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each position in the kernel, the input that it sees and its weights."""
    padded = np.pad(x, [(0, 0), *same_padding(op, weights.shape[1:3]), (0, 0)])
    _, height, width, _ = op.outputs[0].data.shape
    for row, column in np.ndindex(weights.shape[1:3]):
        top, left = row * op.options["dilationHFactor"], column * op.options["dilationWFactor"]
        seen = padded[:, top :: op.options["strideH"], left :: op.options["strideW"]]
        yield seen[:, :height, :width], weights[:, row, column]


def _convolution_terms(op: Operator, x: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    for seen, tap in _taps(op, x, weights):
        yield from _matrix_terms(seen.reshape(-1, seen.shape[3]), tap.T)


def _depthwise_terms(op: Operator, x: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    return (np.repeat(seen, op.options["depthMultiplier"], 3) * tap for seen, tap in _taps(op, x, weights))


TERMS = {
    "CONV_2D": _convolution_terms,
    "DEPTHWISE_CONV_2D": _depthwise_terms,
    "FULLY_CONNECTED": lambda op, x, weights: _matrix_terms(x, weights.T),
    "BATCH_MATMUL": lambda op, x, y: _matrix_terms(x, y.swapaxes(-1, -2) if op.options.get("adjY") else y),
}

DEVICES = {
    "reference": Device("CpuRef", partial(_litert, "reference")),
    "builtin": Device("CpuAcc", partial(_litert, "builtin")),
    "xnnpack": Device("CpuAcc", partial(_litert, "xnnpack")),
    "half": Device("GpuAcc", _half),
}
