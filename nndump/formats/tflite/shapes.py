"""Works out each operator's output shapes from its inputs, as LiteRT does when it loads a model or resizes an input.

The shapes in a file cannot be relied on: a size that is left to run time is stored as 1. Converters compute such sizes
with SHAPE and a little integer arithmetic, so that arithmetic is done here too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nndump.core import Array
from nndump.core.graph import strided_index
from nndump.formats.tflite import custom
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.operands import Operand, allowed
from nndump.formats.tflite.rearranging import new_shape, strided_params
from nndump.formats.tflite.steps import IMPOSSIBLE, NoCounterpart, fixed, integers, is_fixed, operand, operands, pairs

Shape = tuple[int, ...]
Rule = Callable[[Operator], Shape | tuple[int | None, ...] | list[Any]]
"""Gives the shape of every output, or a list with that of each. A scalar's is ()."""

_MOST_VALUES = 64  # Enough for any shape, padding or counter.


def infer(op: Operator, *, resized: bool) -> Operator:
    """The operator with what is known of its outputs. `resized` says that the model's inputs are not as stored."""
    try:
        found = _RULES[op.name](op)
        shapes = found if isinstance(found, list) else [found] * len(op.outputs)
        if not all(allowed(tuple(1 if size is None else size for size in shape)) for shape in shapes):
            return op
        op = replace(op, outputs=tuple(each.shaped(shape) for each, shape in zip(op.outputs, shapes, strict=True)))
    except NoCounterpart:
        return replace(op, outputs=tuple(_left_open(each, op, resized) for each in op.outputs))
    except IMPOSSIBLE:
        # There is no rule, or the parameters are wrong. For inputs as stored, the stored shape is the likeliest.
        settled = not resized and all(each.info.known_shape for each in operands(op))
        return op if settled else replace(op, outputs=tuple(_left_open(each, op, resized) for each in op.outputs))
    return _evaluated(op)


def _left_open(output: Operand, op: Operator, resized: bool) -> Operand:
    """For an output whose size may depend on the values in a request."""
    if output.signature:
        return output.shaped(tuple(None if size < 0 else size for size in output.signature))
    if output.info.scalar or (not resized and all(each.info.known_shape for each in operands(op))):
        return output
    return output.shaped((None,) * output.rank)


def _evaluated(op: Operator) -> Operator:
    if op.name not in _VALUES or len(op.outputs) != 1 or op.options.get("FusedActivationFunction"):
        return op
    (output,) = op.outputs
    info = output.info
    if not info.dtype or info.quantization or info.size is None or info.size > _MOST_VALUES:
        return op
    if op.name not in ("SHAPE", "RANK") and any(each.info.quantization for each in operands(op)):
        return op
    try:
        with np.errstate(all="ignore"):
            values = np.asarray(_VALUES[op.name](op)).astype(info.dtype.numpy).reshape(output.shape)
    except (NoCounterpart, *IMPOSSIBLE):
        return op
    return replace(op, outputs=(replace(output, known=values),))


def _of(op: Operator, position: int = 0) -> Shape:
    found = operand(op, position).info
    if found.known_shape is None:
        raise NoCounterpart
    return () if found.scalar else found.known_shape


def _broadcast(op: Operator) -> Shape:
    return np.broadcast_shapes(*(_of(op, position) for position in range(len(op.inputs))))


def _blank(op: Operator) -> Array:
    """An array of the first input's shape that takes no memory."""
    return np.empty(_of(op), np.dtype([]))


def _with(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with these sizes in place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _inserted(shape: Shape, axis: int, size: int) -> Shape:
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], size, *shape[axis:])


def _windows(op: Operator, window: Sequence[int], channels: int) -> Shape:
    batch, *sizes, _ = _of(op)
    counts = []
    for axis, size, taps in zip("DHW"[-len(window) :], sizes, window, strict=True):
        reach = (taps - 1) * op.options.get(f"Dilation{axis}Factor", 1) + 1 if op.options["Padding"] else 1
        counts.append((size - reach) // op.options[f"Stride{axis}"] + 1)
    return (batch, *counts, channels)


def _fully_connected(op: Operator) -> Shape:
    units, depth = _of(op, 1)
    return (*_of(op)[:-1], units) if op.options.get("KeepNumDims") else (math.prod(_of(op)) // depth, units)


def _batch_matmul(op: Operator) -> Shape:
    x, y = _of(op), _of(op, 1)
    rows = x[-1] if op.options.get("AdjX") else x[-2]
    columns = y[-2] if op.options.get("AdjY") else y[-1]
    return (*np.broadcast_shapes(x[:-2], y[:-2]), rows, columns)


def _reduction(op: Operator) -> Shape:
    shape = _of(op)
    axes = {range(len(shape))[axis] for axis in integers(op, 1)} if shape else set()
    if op.options.get("KeepDims"):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _squeeze(op: Operator) -> Shape:
    return _blank(op).squeeze(op.options.get("SqueezeDims") or None).shape


def _concatenation(op: Operator) -> Shape:
    axis = op.options.get("Axis", 0)
    return _with(_of(op) or (1,), axis, sum((_of(op, position) or (1,))[axis] for position in range(len(op.inputs))))


def _split(op: Operator) -> Shape:
    (axis,) = integers(op, 0)
    return _with(_of(op, 1), axis, _of(op, 1)[axis] // len(op.outputs))


def _split_v(op: Operator) -> list[Shape]:
    lengths, (axis,) = integers(op, 1), integers(op, 2)
    rest = _of(op)[axis] - sum(length for length in lengths if length != -1)
    return [_with(_of(op), axis, rest if length == -1 else length) for length in lengths]


def _slice(op: Operator) -> Shape:
    sizes = integers(op, 2)
    if -1 not in sizes:
        return sizes
    asked = zip(integers(op, 1), sizes, _of(op), strict=True)
    return tuple(length - start if size == -1 else size for start, size, length in asked)


def _box(op: Operator) -> Array:
    ranges = zip(integers(op, 1), _slice(op), strict=True)
    return fixed(op, 0)[tuple(slice(start, start + size) for start, size in ranges)]


def _strided(op: Operator, x: Array) -> Array:
    return np.asarray(x[strided_index(strided_params(op))])


def _gather(op: Operator) -> Shape:
    indices = _of(op, 1)
    return _with(_of(op), op.options.get("Axis", 0), *indices[op.options.get("BatchDims", 0) :])


def _pad(op: Operator) -> Shape:
    return tuple(size + sum(margins) for size, margins in zip(_of(op), pairs(op, 1), strict=True))


def _space_to_depth(op: Operator) -> Shape:
    (batch, height, width, channels), block = _of(op), op.options["BlockSize"]
    return batch, height // block, width // block, channels * block * block


def _depth_to_space(op: Operator) -> Shape:
    (batch, height, width, channels), block = _of(op), op.options["BlockSize"]
    return batch, height * block, width * block, channels // (block * block)


def _space_to_batch(op: Operator) -> Shape:
    (batch, *sizes, channels), block = _of(op), integers(op, 1)
    axes = zip(sizes, block, pairs(op, 2), strict=True)
    return (batch * math.prod(block), *((size + sum(margins)) // step for size, step, margins in axes), channels)


def _batch_to_space(op: Operator) -> Shape:
    (batch, *sizes, channels), block = _of(op), integers(op, 1)
    axes = zip(sizes, block, pairs(op, 2), strict=True)
    return (batch // math.prod(block), *(size * step - sum(margins) for size, step, margins in axes), channels)


def _range(op: Operator) -> Shape:
    start, limit, delta = (fixed(op, position).reshape(()) for position in range(3))
    with np.errstate(all="ignore"):
        return (math.ceil(abs((limit - start) / delta)),)


def _lstm(op: Operator) -> Shape | list[Shape]:
    if op.options.get("KernelType"):  # The basic kernel is given its state, and has two scratch outputs.
        batch, units = _of(op, 4)
        return [(batch, units), (batch, units), (batch, _of(op, 2)[1]), (batch, 4 * units)]
    return (*_of(op)[:-1], _of(op, 8)[1])


def _suppression(op: Operator) -> list[Any]:
    most = integers(op, 2) if is_fixed(op, 2) else (None,)
    return [most] * (len(op.outputs) - 1) + [()]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    **_each("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU ELU GELU HARD_SWISH LOGISTIC TANH", _of),
    **_each("ABS CEIL COS EXP FLOOR LOG LOGICAL_NOT NEG ROUND RSQRT SIGN SIN SQRT SQUARE ZEROS_LIKE", _of),
    **_each("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION CUMSUM ADD_N", _of),
    **_each("CAST QUANTIZE DEQUANTIZE DENSIFY FAKE_QUANT COMPLEX_ABS REAL IMAG", _of),
    **_each("REVERSE_V2 DYNAMIC_UPDATE_SLICE", _of),
    **_each("ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POW ATAN2 MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE", _broadcast),
    **_each("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR SELECT_V2", _broadcast),
    **_each("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL ARG_MAX ARG_MIN", _reduction),
    **_each(
        "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
        lambda op: _windows(op, (op.options["FilterHeight"], op.options["FilterWidth"]), _of(op)[3]),
    ),
    **_each("PAD PADV2 MIRROR_PAD", _pad),
    **_each("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", lambda op: (_of(op)[0], *integers(op, 1), _of(op)[3])),
    **_each("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", _lstm),
    **_each("RNN UNIDIRECTIONAL_SEQUENCE_RNN", lambda op: (*_of(op)[:-1], _of(op, 1)[0])),
    **_each("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", _suppression),
    "SVDF": lambda op: (_of(op)[0], _of(op, 1)[0] // op.options["Rank"]),
    "CONV_2D": lambda op: _windows(op, _of(op, 1)[1:3], _of(op, 1)[0]),
    "DEPTHWISE_CONV_2D": lambda op: _windows(op, _of(op, 1)[1:3], _of(op, 1)[3]),
    "CONV_3D": lambda op: _windows(op, _of(op, 1)[:3], _of(op, 1)[4]),
    "TRANSPOSE_CONV": lambda op: integers(op, 0),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "RESHAPE": lambda op: _blank(op).reshape(new_shape(op)).shape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda op: _inserted(_of(op), integers(op, 1)[0], 1),
    "TRANSPOSE": lambda op: _blank(op).transpose(integers(op, 1)).shape,
    "CONCATENATION": _concatenation,
    "PACK": lambda op: _inserted(_of(op), op.options.get("Axis", 0), len(op.inputs)),
    "UNPACK": lambda op: _with(_of(op), op.options.get("Axis", 0)),
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SLICE": _slice,
    "STRIDED_SLICE": lambda op: _strided(op, _blank(op)).shape,
    "GATHER": _gather,
    "GATHER_ND": lambda op: (*_of(op, 1)[:-1], *_of(op)[_of(op, 1)[-1] :]),
    "EMBEDDING_LOOKUP": lambda op: (*_of(op), *_of(op, 1)[1:]),
    "SPACE_TO_DEPTH": _space_to_depth,
    "DEPTH_TO_SPACE": _depth_to_space,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "TILE": lambda op: tuple(size * times for size, times in zip(_of(op), integers(op, 1), strict=True)),
    "FILL": lambda op: integers(op, 0),
    "BROADCAST_TO": lambda op: integers(op, 1),
    "BROADCAST_ARGS": lambda op: max(_of(op), _of(op, 1)),
    "SCATTER_ND": lambda op: integers(op, 2),
    "SPARSE_TO_DENSE": lambda op: integers(op, 1),
    "SEGMENT_SUM": lambda op: (max(integers(op, 1)) + 1 if is_fixed(op, 1) else None, *_of(op)[1:]),
    **_each(
        "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN",
        lambda op: (*integers(op, 2), *_of(op)[len(_of(op, 1)) :]),
    ),
    "SELECT": lambda op: _of(op, 1),
    "WHERE": lambda op: (None, len(_of(op))),
    "ONE_HOT": lambda op: _inserted(_of(op), op.options.get("Axis", 0), integers(op, 1)[0]),
    "TOPK_V2": lambda op: (*_of(op)[:-1], *integers(op, 1)),
    "RANGE": _range,
    "RFFT2D": lambda op: (*_of(op)[:-2], integers(op, 1)[0], integers(op, 1)[1] // 2 + 1),
    "SHAPE": lambda op: (len(_of(op)),),
    "RANK": lambda op: (),
    custom.DETECTION: custom.detection_shapes,
}


def _all(op: Operator) -> list[Array]:
    return [fixed(op, position) for position in range(len(op.inputs))]


def _applying(function: Callable[..., Any]) -> Callable[[Operator], Any]:
    return lambda op: function(*_all(op))


_VALUES: dict[str, Callable[[Operator], Any]] = {
    "SHAPE": _of,
    "RANK": lambda op: len(_of(op)),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST"), lambda op: fixed(op, 0)),
    "STRIDED_SLICE": lambda op: _strided(op, fixed(op, 0)),
    "SLICE": _box,
    "GATHER": lambda op: fixed(op, 0).take(fixed(op, 1), op.options.get("Axis", 0)),
    "TRANSPOSE": lambda op: fixed(op, 0).transpose(integers(op, 1)),
    "PACK": lambda op: np.stack(_all(op), op.options.get("Axis", 0)),
    "CONCATENATION": lambda op: np.concatenate(_all(op), op.options.get("Axis", 0)),
    "REDUCE_PROD": lambda op: fixed(op, 0).prod(integers(op, 1)),
    "BROADCAST_ARGS": lambda op: np.broadcast_shapes(integers(op, 0), integers(op, 1)),
    "FILL": _applying(np.full),
    "RANGE": _applying(lambda *ends: np.arange(*(each.item() for each in ends))),
    "SELECT": _applying(np.where),
    "SELECT_V2": _applying(np.where),
    "ADD": _applying(np.add),
    "SUB": _applying(np.subtract),
    "MUL": _applying(np.multiply),
    "DIV": _applying(np.divide),
    "FLOOR_DIV": _applying(np.floor_divide),
    "FLOOR_MOD": _applying(np.mod),
    "MAXIMUM": _applying(np.maximum),
    "MINIMUM": _applying(np.minimum),
    "NEG": _applying(np.negative),
    "FLOOR": _applying(np.floor),
    "CEIL": _applying(np.ceil),
    "EQUAL": _applying(np.equal),
    "NOT_EQUAL": _applying(np.not_equal),
    "LESS": _applying(np.less),
    "LESS_EQUAL": _applying(np.less_equal),
    "GREATER": _applying(np.greater),
    "GREATER_EQUAL": _applying(np.greater_equal),
    "LOGICAL_AND": _applying(np.logical_and),
    "LOGICAL_OR": _applying(np.logical_or),
}
