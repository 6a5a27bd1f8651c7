"""Operators that move values. Their constant inputs that give shapes and positions become parameters."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

from nndump.formats.tflite.decoding import Operand, Operator
from nndump.formats.tflite.steps import (
    NoCounterpart,
    Step,
    Translator,
    integers,
    operand,
    operands,
    pairs,
    positive_axis,
    real_number,
    single,
)

_MASKS = {
    "begin_mask": "BeginMask",
    "end_mask": "EndMask",
    "shrink_axis_mask": "ShrinkAxisMask",
    "ellipsis_mask": "EllipsisMask",
    "new_axis_mask": "NewAxisMask",
}


def _reshape(op: Operator) -> Step:
    return single("Reshape", op, shape=op.outputs[0].shape)


def _transpose(op: Operator) -> Step:
    return single("Transpose", op, axes=tuple(positive_axis(axis, operand(op, 0)) for axis in integers(op, 1)))


def _pad(op: Operator) -> Step:
    value = real_number(op, 2) if len(operands(op)) > 2 else 0.0
    return single("Pad", op, padding=pairs(op, 1), mode="Constant", value=value)


def _mirror_pad(op: Operator) -> Step:
    mode = "Symmetric" if op.options.get("Mode") else "Reflect"
    return single("Pad", op, padding=pairs(op, 1), mode=mode, value=0.0)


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
    begin = integers(op, 1)
    asked = zip(begin, integers(op, 2), operand(op, 0).shape, strict=True)
    size = tuple(length - start if wanted == -1 else wanted for start, wanted, length in asked)
    return single("Slice", op, begin=begin, size=size)


def _strided_slice(op: Operator) -> Step:
    if op.options.get("Offset"):
        raise NoCounterpart
    masks = {name: op.options.get(option, 0) for name, option in _MASKS.items()}
    return single("StridedSlice", op, begin=integers(op, 1), end=integers(op, 2), stride=integers(op, 3), **masks)


def _gather(op: Operator) -> Step:
    if op.options.get("BatchDims"):
        raise NoCounterpart
    return Step("Gather", operands(op), {"axis": positive_axis(op.options.get("Axis", 0), operand(op, 0))})


def _resize(method: str, op: Operator) -> Step:
    _, height, width, _ = op.outputs[0].shape
    if operand(op, 1).value is None and 1 in (height, width):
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
    "EMBEDDING_LOOKUP": lambda op: Step("Gather", (operand(op, 1), operand(op, 0)), {"axis": 0}),
    "GATHER_ND": lambda op: Step("GatherNd", operands(op)),
    "REVERSE_V2": lambda op: Step("ReverseV2", operands(op)),
    "RESIZE_BILINEAR": partial(_resize, "Bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "NearestNeighbor"),
    "SPACE_TO_DEPTH": partial(_depth_move, "SpaceToDepth"),
    "DEPTH_TO_SPACE": partial(_depth_move, "DepthToSpace"),
    "SPACE_TO_BATCH_ND": partial(_batch_move, "SpaceToBatchNd", "padding"),
    "BATCH_TO_SPACE_ND": partial(_batch_move, "BatchToSpaceNd", "crops"),
    "TILE": lambda op: single("Tile", op, multiples=integers(op, 1)),
    "FILL": lambda op: single("Fill", op, value=real_number(op, 1)),
    "SHAPE": partial(single, "Shape"),
    "RANK": partial(single, "Rank"),
}
