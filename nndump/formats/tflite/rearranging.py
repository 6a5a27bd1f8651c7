"""Operators that move values.

Their inputs that give shapes and positions become parameters. Where those depend on the values in a request, they stay
inputs, of a layer whose type begins with `Dynamic`.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.operands import Operand
from nndump.formats.tflite.steps import (
    NoCounterpart,
    Step,
    Translator,
    hybrid_weights,
    integers,
    is_fixed,
    is_hybrid,
    operand,
    operands,
    pairs,
    positive_axis,
    real_number,
    single,
    whole,
)

_MASKS = {
    "begin_mask": "BeginMask",
    "end_mask": "EndMask",
    "shrink_axis_mask": "ShrinkAxisMask",
    "ellipsis_mask": "EllipsisMask",
    "new_axis_mask": "NewAxisMask",
}


def new_shape(op: Operator) -> tuple[int, ...]:
    """What a RESHAPE asks for, which may hold a -1. Old models give it in the options, with [0] for a scalar."""
    if len(operands(op)) > 1 and operand(op, 1).rank == 1 and not operand(op, 1).info.scalar:
        return integers(op, 1)
    asked: tuple[int, ...] = op.options["NewShape"]
    return () if asked == (0,) else asked


def _reshape(op: Operator) -> Step:
    result = op.outputs[0]
    if shape := result.layer_info.known_shape:
        return single("Reshape", op, shape=shape)
    if result.complex:
        raise NoCounterpart
    if op.name == "RESHAPE" and len(operands(op)) > 1:
        return whole("DynamicReshape", op)
    if result.info.shape is None or result.info.shape.count(None) > 1:
        raise NoCounterpart
    return single("Reshape", op, shape=tuple(-1 if size is None else size for size in result.info.shape))


def _transpose(op: Operator) -> Step:
    return single("Transpose", op, axes=tuple(positive_axis(axis, operand(op, 0)) for axis in integers(op, 1)))


def _pad(op: Operator) -> Step:
    value = real_number(op, 2) if len(operands(op)) > 2 else 0.0
    return _padding(op, "Constant", value)


def _mirror_pad(op: Operator) -> Step:
    mode = "Symmetric" if op.options.get("Mode") else "Reflect"
    return _padding(op, mode, 0.0)


def _padding(op: Operator, mode: str, value: float) -> Step:
    if not is_fixed(op, 1):
        return Step("DynamicPad", operands(op)[:2], {"mode": mode, "value": value})
    return single("Pad", op, padding=pairs(op, 1), mode=mode, value=value)


def _join(kind: str, op: Operator) -> Step:
    return Step(kind, operands(op), {"axis": positive_axis(op.options.get("Axis", 0), op.outputs[0])})


def _splitter(x: Operand, axis: int, lengths: list[int]) -> Step:
    if sum(lengths) != x.shape[axis]:
        raise NoCounterpart
    starts = accumulate(lengths[:-1], initial=0)
    origins = tuple(tuple(start * (each == axis) for each in range(len(x.shape))) for start in starts)
    sizes = tuple((*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in lengths)
    return Step("Splitter", (x,), {"origins": origins, "sizes": sizes})


def _split(data_position: int, axis_position: int, op: Operator) -> Step:
    x = operand(op, data_position)
    axis = positive_axis(integers(op, axis_position)[0], x)
    return _splitter(x, axis, [output.shape[axis] for output in op.outputs])


def _unpack(op: Operator) -> Step:
    x = operand(op, 0)
    step = _splitter(x, positive_axis(op.options.get("Axis", 0), x), [1] * len(op.outputs))
    views = zip(op.outputs, step.params["sizes"], strict=True)
    return replace(step, outputs=tuple(replace(output.info, shape=size, scalar=False) for output, size in views))


def _slice(op: Operator) -> Step:
    if not is_fixed(op, 1, 2) or not operand(op, 0).shape:
        return whole("DynamicSlice", op)
    begin = integers(op, 1)
    asked = zip(begin, integers(op, 2), operand(op, 0).shape, strict=True)
    size = tuple(length - start if wanted == -1 else wanted for start, wanted, length in asked)
    return single("Slice", op, begin=begin, size=size)


def _masks(op: Operator) -> dict[str, int]:
    return {name: op.options.get(option, 0) for name, option in _MASKS.items()}


def strided_params(op: Operator) -> dict[str, Any]:
    begin, end = integers(op, 1), integers(op, 2)
    if op.options.get("Offset"):  # The end counts from the beginning.
        begin = tuple(start + size * (start < 0) for start, size in zip(begin, operand(op, 0).shape, strict=False))
        end = tuple(start + length for start, length in zip(begin, end, strict=True))
    return {"begin": begin, "end": end, "stride": integers(op, 3), **_masks(op)}


def _strided_slice(op: Operator) -> Step:
    if is_fixed(op, 1, 2, 3) or op.options.get("Offset"):
        return single("StridedSlice", op, **strided_params(op))
    return whole("DynamicStridedSlice", op, **_masks(op))


def _gather(op: Operator) -> Step:
    params = {"axis": positive_axis(op.options.get("Axis", 0), operand(op, 0))}
    if shared := op.options.get("BatchDims"):
        params["batch_dims"] = shared if shared > 0 else shared + operand(op, 1).rank
    return whole("Gather", op, **params)


def _embedding(op: Operator) -> Step:
    table = operand(op, 1)
    if table.value and is_hybrid(op.outputs[0], table):
        value = hybrid_weights(table.value)
        table = table if value is table.value else replace(table, info=value.info, value=value)
    return Step("Gather", (table, operand(op, 0)), {"axis": 0})


def _tile(op: Operator) -> Step:
    return single("Tile", op, multiples=integers(op, 1)) if is_fixed(op, 1) else whole("DynamicTile", op)


def _fill(op: Operator) -> Step:
    if operand(op, 1).value is None:
        return Step("BroadcastTo", (operand(op, 1), operand(op, 0)))
    return single("Fill", op, value=real_number(op, 1))


def _one_hot(op: Operator) -> Step:
    (depth,) = integers(op, 1)
    axis = positive_axis(op.options.get("Axis", 0), op.outputs[0])
    return single("OneHot", op, depth=depth, axis=axis, on=real_number(op, 2), off=real_number(op, 3))


def _resize(method: str, op: Operator) -> Step:
    _, height, width, _ = op.outputs[0].shape
    if not is_fixed(op, 1) and 1 in (height, width):
        raise NoCounterpart  # The size is computed, and 1 is what a file stores for a size that it does not know.
    corners, half = (bool(op.options.get(name)) for name in ("AlignCorners", "HalfPixelCenters"))
    geometry = {"size": (height, width), "align_corners": corners, "half_pixel": half}
    return single("Resize", op, method=method, **geometry, layout="NHWC")


def _depth_move(kind: str, op: Operator) -> Step:
    return single(kind, op, block_size=op.options["BlockSize"], layout="NHWC")


def _batch_move(kind: str, margins: str, op: Operator) -> Step:
    return single(kind, op, block_shape=integers(op, 1), **{margins: pairs(op, 2)}, layout="NHWC")


TRANSLATORS: dict[str, Translator] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _reshape,
    "EXPAND_DIMS": _reshape,
    "TRANSPOSE": _transpose,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "CONCATENATION": partial(_join, "Concat"),
    "PACK": partial(_join, "Stack"),
    "SPLIT": partial(_split, 1, 0),
    "SPLIT_V": partial(_split, 0, 2),
    "UNPACK": _unpack,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": _embedding,
    "GATHER_ND": partial(whole, "GatherNd"),
    "REVERSE_V2": partial(whole, "ReverseV2"),
    "RESIZE_BILINEAR": partial(_resize, "Bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "NearestNeighbor"),
    "SPACE_TO_DEPTH": partial(_depth_move, "SpaceToDepth"),
    "DEPTH_TO_SPACE": partial(_depth_move, "DepthToSpace"),
    "SPACE_TO_BATCH_ND": partial(_batch_move, "SpaceToBatchNd", "padding"),
    "BATCH_TO_SPACE_ND": partial(_batch_move, "BatchToSpaceNd", "crops"),
    "TILE": _tile,
    "FILL": _fill,
    "BROADCAST_TO": partial(whole, "BroadcastTo"),
    "BROADCAST_ARGS": partial(whole, "BroadcastShapes"),
    "DENSIFY": partial(single, "Identity"),
    "SELECT": lambda op: whole("Select", op, by_row=operand(op, 0).rank == 1),
    "SELECT_V2": partial(whole, "Select", by_row=False),
    "WHERE": partial(whole, "Where"),
    "TOPK_V2": partial(whole, "TopK"),
    "ONE_HOT": _one_hot,
    "RANGE": partial(whole, "Range"),
    "DYNAMIC_UPDATE_SLICE": partial(whole, "UpdateSlice"),
    "SCATTER_ND": lambda op: Step("ScatterAdd", (operand(op, 1), operand(op, 0), operand(op, 2))),
    "SPARSE_TO_DENSE": partial(whole, "SparseToDense"),
    "NON_MAX_SUPPRESSION_V4": partial(whole, "NonMaxSuppression"),
    "NON_MAX_SUPPRESSION_V5": partial(whole, "NonMaxSuppression"),
    "SHAPE": partial(single, "Shape"),
    "RANK": partial(single, "Rank"),
}
