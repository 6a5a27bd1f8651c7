"""A .tflite file's main subgraph as plain objects, checked but still in TFLite's own terms."""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nndump.core import Array, DataType, FormatError, Quantization, Tensor, TensorInfo
from nndump.core.limits import MAX_ELEMENTS, MAX_LAYERS, MAX_RANK

_TYPES = {
    "FLOAT32": DataType.FLOAT32,
    "FLOAT16": DataType.FLOAT16,
    "BFLOAT16": DataType.BFLOAT16,
    "FLOAT64": DataType.FLOAT64,
    "UINT8": DataType.QASYMM_U8,
    "INT8": DataType.QASYMM_S8,
    "INT4": DataType.QASYMM_S8,
    "INT16": DataType.QSYMM_S16,
    "INT32": DataType.SIGNED32,
    "INT64": DataType.SIGNED64,
    "BOOL": DataType.BOOLEAN,
}


@dataclass(frozen=True, eq=False)
class Operand:
    index: int
    name: str
    info: TensorInfo  # With no dtype if the graph model has no such type or quantization.
    constant: bool
    variable: bool  # State that an operator keeps between requests.
    value: Tensor | None  # Absent from a constant too if it is sparse or has no dtype.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.known_shape or ()


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # "CONV_2D", or a custom operator's own code.
    inputs: tuple[Operand | None, ...]  # None is an optional input that was left out.
    outputs: tuple[Operand, ...]
    options: Mapping[str, Any]  # By the schema's accessor names, such as "StrideW".


@dataclass(frozen=True)
class Subgraph:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    operators: tuple[Operator, ...]


class _Invalid(Exception):
    """A field that can be read but cannot be true."""


def decode(path: Path) -> Subgraph:
    import tflite

    data = path.read_bytes()
    if data[4:8] != b"TFL3":
        cause = "is not a TFLite model: it lacks the identifier TFL3." if data else "is empty."
        raise FormatError(path, cause, "byte 4" if data else None)
    with _reading(path, "model table"):
        model = tflite.Model.GetRootAs(data)
        if not model.SubgraphsLength():
            raise _Invalid("has no subgraph")
        main = model.Subgraphs(0)
        tensors, operators = main.TensorsLength(), main.OperatorsLength()
        if operators > MAX_LAYERS or tensors > 8 * MAX_LAYERS:
            raise _Invalid(f"claims {operators:,} operators and {tensors:,} tensors, over the limit")
    operands, decoded = [], []
    for index in range(tensors):
        with _reading(path, f"tensor {index}"):
            operands.append(_operand(index, main.Tensors(index), model, data))
    for index in range(operators):
        with _reading(path, f"operator {index}"):
            decoded.append(_operator(main.Operators(index), model, operands))
    with _reading(path, "subgraph 0"):
        inputs, outputs = (tuple(_look_up(operands, i) for i in _vector(main, name)) for name in ("Inputs", "Outputs"))
        if not outputs:
            raise _Invalid("has no outputs")
    return Subgraph(inputs, outputs, tuple(decoded))


@contextmanager
def _reading(path: Path, position: str) -> Iterator[None]:
    try:
        yield
    except _Invalid as error:
        raise FormatError(path, f"{error}; the file is probably corrupt.", position) from error
    except (struct.error, TypeError, ValueError, IndexError, OverflowError) as error:
        # The generated accessors check nothing themselves, so this is how a bad offset shows.
        raise FormatError(
            path, "an offset points outside the file, which is cut short or corrupt.", position
        ) from error


@cache
def _names(enum: str) -> dict[int, str]:
    import tflite

    return {value: name for name, value in vars(getattr(tflite, enum)).items() if isinstance(value, int)}


def _vector(table: Any, field: str) -> list[Any]:
    return getattr(table, f"{field}AsNumpy")().tolist() if getattr(table, f"{field}Length")() else []


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _look_up(operands: list[Operand], index: int) -> Operand:
    if not 0 <= index < len(operands):
        raise _Invalid(f"refers to tensor {index}, of {len(operands)}")
    return operands[index]


def _operand(index: int, tensor: Any, model: Any, data: bytes) -> Operand:
    if tensor.ShapeLength() > MAX_RANK:
        raise _Invalid(f"has rank {tensor.ShapeLength():,}, over the limit of {MAX_RANK}")
    shape = tuple(_vector(tensor, "Shape"))
    if min(shape, default=0) < 0 or math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise _Invalid(f"has shape {list(shape)}, which is negative or over the limit of {MAX_ELEMENTS:,} elements")
    type_name = _names("TensorType").get(tensor.Type(), "")
    info = _info(shape, _TYPES.get(type_name), tensor.Quantization())
    stored = _stored_bytes(tensor.Buffer(), model, data)
    constant = bool(stored.size) or not info.size
    readable = constant and info.dtype is not None and tensor.Sparsity() is None
    value = _value(stored, info, packed=type_name == "INT4") if readable else None
    return Operand(index, _text(tensor.Name()), info, constant, bool(tensor.IsVariable()), value)


def _info(stored_shape: tuple[int, ...], dtype: DataType | None, parameters: Any) -> TensorInfo:
    shape, scalar = stored_shape or (1,), not stored_shape
    # A bias's own scales are ignored by every runtime, and the operator that uses it supplies them.
    scales = _vector(parameters, "Scale") if parameters and dtype and dtype.is_quantized else []
    if not any(scales):
        return TensorInfo(shape, dtype, scalar=scalar)
    if not all(0 <= scale < math.inf for scale in scales):
        raise _Invalid("has a quantization scale that is negative or not finite")
    zero_points = set(_vector(parameters, "ZeroPoint")) or {0}
    if len(zero_points) > 1 or parameters.DetailsType():
        return TensorInfo(shape, scalar=scalar)
    (zero_point,) = zero_points
    if abs(zero_point) >= 2**31:
        raise _Invalid(f"has zero point {zero_point}")
    if len(scales) == 1:
        return TensorInfo(shape, dtype, Quantization.per_tensor(scales[0], zero_point), scalar)
    axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
    if not 0 <= axis < len(shape) or shape[axis] != len(scales):
        raise _Invalid(f"has {len(scales):,} scales on axis {axis} of shape {list(shape)}")
    symmetric = dtype is DataType.QASYMM_S8 and not zero_point
    return TensorInfo(shape, DataType.QSYMM_S8 if symmetric else dtype, Quantization(tuple(scales), zero_point, axis))


def _stored_bytes(index: int, model: Any, data: bytes) -> Array:
    if index >= max(model.BuffersLength(), 1):
        raise _Invalid(f"refers to buffer {index}, of {model.BuffersLength()}")
    buffer = model.Buffers(index) if index else None  # Buffer 0 means none.
    if buffer and buffer.Offset() > 1:  # Large models keep their weights after the flatbuffer.
        return np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset())
    return np.asarray(buffer.DataAsNumpy()) if buffer and buffer.DataLength() else np.empty(0, np.uint8)


def _value(stored: Array, info: TensorInfo, *, packed: bool) -> Tensor:
    assert info.dtype is not None and info.size is not None and info.nbytes is not None  # noqa: PT018
    needed = (info.size + 1) // 2 if packed else info.nbytes
    if stored.size != needed:
        raise _Invalid(f"holds {stored.size:,} bytes, and {info.dtype} {info.shape_text} needs {needed:,}")
    if packed:  # Two signed values a byte, the low half first.
        stored = (np.stack([stored << 4, stored], axis=1).view(np.int8) >> 4).ravel()[: info.size]
    values = stored != 0 if info.dtype is DataType.BOOLEAN else stored.view(info.dtype.numpy)
    return Tensor(values.reshape(info.known_shape), info)


def _operator(operator: Any, model: Any, operands: list[Operand]) -> Operator:
    if operator.OpcodeIndex() >= model.OperatorCodesLength():
        raise _Invalid(f"refers to operator code {operator.OpcodeIndex()}, of {model.OperatorCodesLength()}")
    inputs = tuple(None if index == -1 else _look_up(operands, index) for index in _vector(operator, "Inputs"))
    outputs = tuple(_look_up(operands, index) for index in _vector(operator, "Outputs"))
    return Operator(_operator_name(model.OperatorCodes(operator.OpcodeIndex())), inputs, outputs, _options(operator))


def _operator_name(code: Any) -> str:
    name = _names("BuiltinOperator").get(code.BuiltinCode(), f"BUILTIN_{code.BuiltinCode()}")
    custom = _text(code.CustomCode())
    if name != "CUSTOM" or not custom:
        return name
    # A custom operator called "Tile" or "ADD" must not pass for the layer or operator of that name.
    return f"CUSTOM:{custom}" if custom.isalnum() or custom.isupper() else custom


def _options(operator: Any) -> dict[str, Any]:
    import tflite

    kind = getattr(tflite, _names("BuiltinOptions").get(operator.BuiltinOptionsType(), ""), None)
    table = operator.BuiltinOptions()
    if kind is None or table is None:
        return {}
    options = kind()
    options.Init(table.Bytes, table.Pos)
    values = {name: getattr(options, name)() for name in _scalar_fields(kind.__name__)}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


@cache
def _scalar_fields(table: str) -> tuple[str, ...]:
    import tflite

    members = vars(getattr(tflite, table)).items()
    getters = (name for name, member in members if hasattr(member, "__code__") and member.__code__.co_argcount == 1)
    return tuple(name for name in getters if not name.endswith(("AsNumpy", "Length", "IsNone")))
