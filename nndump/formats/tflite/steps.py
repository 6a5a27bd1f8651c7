"""What an operator becomes in the graph model, and how its parameter inputs are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nndump.core import Tensor, TensorInfo
from nndump.formats.tflite.decoding import Operand, Operator


@dataclass(frozen=True)
class Step:
    """A layer that is not wired up yet."""

    type: str
    inputs: tuple[Operand, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    outputs: tuple[TensorInfo, ...] | None = None  # Given if each must be reshaped to become the operator's output.


Translator = Callable[[Operator], Step]


class NoCounterpart(Exception):
    """This use of an operator has no Arm NN layer, so it keeps its TFLite name."""


def operand(op: Operator, position: int) -> Operand:
    found = op.inputs[position] if position < len(op.inputs) else None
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


def integers(op: Operator, position: int) -> tuple[int, ...]:
    value = constant(op, position)
    if value.dtype.is_float:
        raise NoCounterpart
    return tuple(value.data.ravel().tolist())


def pairs(op: Operator, position: int) -> tuple[tuple[int, int], ...]:
    flat = integers(op, position)
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def real_number(op: Operator, position: int) -> float:
    return float(constant(op, position).real.item())


def positive_axis(axis: int, tensor: Operand) -> int:
    return range(len(tensor.shape))[axis]


def single(kind: str, op: Operator, **params: Any) -> Step:
    """A layer that reads only the operator's first input."""
    return Step(kind, (operand(op, 0),), params)
