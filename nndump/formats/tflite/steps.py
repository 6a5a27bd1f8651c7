"""What an operator becomes in the graph model, and how its parameter inputs are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nndump.core import Array, DataType, Tensor, TensorInfo
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.operands import Operand


@dataclass(frozen=True)
class Step:
    """A layer that is not wired up yet."""

    type: str
    inputs: tuple[Operand, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    outputs: tuple[TensorInfo, ...] | None = None  # Given if they are not simply the operator's.
    slots: tuple[int, ...] | None = None  # The output that each of the operator's is, if they are not in order.
    state: Mapping[int, int] = field(default_factory=dict)  # Input slot -> the output that is written back to it.


Translator = Callable[[Operator], Step]


class NoCounterpart(Exception):
    """This use of an operator has no layer in the graph model, so it keeps its TFLite name."""


IMPOSSIBLE = (LookupError, ValueError, TypeError, ArithmeticError)
"""How parameters that cannot be true show themselves."""


def optional(op: Operator, position: int) -> Operand | None:
    return op.inputs[position] if position < len(op.inputs) else None


def operand(op: Operator, position: int) -> Operand:
    found = optional(op, position)
    if found is None:
        raise NoCounterpart
    return found


def operands(op: Operator) -> tuple[Operand, ...]:
    return tuple(found for found in op.inputs if found is not None)


def constant(op: Operator, position: int) -> Tensor:
    value = operand(op, position).value
    if value is None:
        raise NoCounterpart
    return value


def is_fixed(op: Operator, *positions: int) -> bool:
    """Whether these inputs are the same in every request."""
    found = [operand(op, position) for position in positions]
    return all(each.value is not None or each.known is not None for each in found)


def fixed(op: Operator, position: int) -> Array:
    """The stored values of an input that is constant, or that follows from shapes and constants."""
    found = operand(op, position)
    values = constant(op, position).data if found.known is None else found.known
    return values.reshape(()) if found.info.scalar else values


def integers(op: Operator, position: int) -> tuple[int, ...]:
    values = fixed(op, position)
    if values.dtype.kind not in "iu":
        raise NoCounterpart
    return tuple(values.ravel().tolist())


def pairs(op: Operator, position: int) -> tuple[tuple[int, int], ...]:
    flat = integers(op, position)
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def real_number(op: Operator, position: int) -> float:
    return float(constant(op, position).real.item())


def positive_axis(axis: int, tensor: Operand) -> int:
    return range(tensor.rank)[axis]


def single(kind: str, op: Operator, **params: Any) -> Step:
    """A layer that reads only the operator's first input."""
    return Step(kind, (operand(op, 0),), params)


def whole(kind: str, op: Operator, **params: Any) -> Step:
    """A layer that reads all the operator's inputs."""
    return Step(kind, operands(op), params)


def is_hybrid(x: Operand, weights: Operand) -> bool:
    """Whether 8-bit weights meet a float input, as in a dynamic-range model."""
    return x.info.dtype is DataType.FLOAT32 and weights.info.quantization is not None


def hybrid_weights(weights: Tensor) -> Tensor:
    """Early converters labelled them uint8. The kernels read them as int8, with no zero point."""
    quantization = weights.info.quantization
    if weights.dtype is not DataType.QASYMM_U8 or not quantization:
        return weights
    info = replace(weights.info, dtype=DataType.QASYMM_S8, quantization=replace(quantization, zero_point=0))
    return Tensor(weights.data.view(np.int8), info)


def input_quantization(asymmetric: object) -> dict[str, str]:
    """The parameter of a hybrid layer."""
    return {"input_quantization": "Asymmetric" if asymmetric else "Symmetric"}
