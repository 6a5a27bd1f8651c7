"""Layers that copy, select or rearrange values."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nndump.core import Array, DataType, FloatArray, Layer, Port
from nndump.core.graph import strided_index
from nndump.ops.base import affordable, blank, choose, expect, fixed, integers, padded, require, same_shape, weight
from nndump.ops.builder import GraphBuilder
from nndump.ops.cases import IMAGES, RANKS, CaseBuilder, Cases, alone, cases
from nndump.ops.forms.axes import ALONG_AXES, JOINING, PADDING, SLICING, STACKING, STRIDING, TILING, TRANSPOSING
from nndump.ops.gradients import by_movement, passed_on
from nndump.ops.record import FREE, LOOK_UP, MOVE, Kernel, Op, Operands, Shape, register


def _declared_rank(layer: Layer) -> int | None:
    info = layer.outputs[0]
    return None if info.shape is None else len(info.shape)


def pad(layer: Layer, x: FloatArray) -> FloatArray:
    padding = layer.params["padding"]
    require(len(padding) == x.ndim, "its padding does not fit the rank of its input")
    expect(layer, tuple(before + size + after for size, (before, after) in zip(x.shape, padding, strict=True)))
    modes = {
        "Constant": lambda: padded(x, padding, layer.params.get("value", 0.0)),
        "Reflect": lambda: np.pad(x, padding, "reflect"),
        "Symmetric": lambda: np.pad(x, padding, "symmetric"),
        "Edge": lambda: np.pad(x, padding, "edge"),
        "Wrap": lambda: np.pad(x, padding, "wrap"),
    }
    return choose(layer, "mode", modes)()


def concat(layer: Layer, *parts: FloatArray) -> FloatArray:
    affordable((sum(part.size for part in parts),))
    return np.concatenate([np.atleast_1d(part) for part in parts], axis=layer.params["axis"])


def stack(layer: Layer, *parts: FloatArray) -> FloatArray:
    affordable((sum(part.size for part in parts),))
    stacked = np.stack(parts, axis=layer.params["axis"])
    # Scalars arrive with the shape (1,).
    return stacked.ravel() if parts[0].shape == (1,) and _declared_rank(layer) == 1 else stacked


def _box(x: FloatArray, begin: tuple[int, ...], size: tuple[int, ...]) -> FloatArray:
    require(len(begin) == len(size) == x.ndim, "its slice does not fit the rank of its input")
    box = x[tuple(slice(start, start + length) for start, length in zip(begin, size, strict=True))]
    require(min(begin) >= 0 and box.shape == tuple(size), "its slice reaches outside its input")
    return box


def splitter(layer: Layer, x: FloatArray) -> tuple[FloatArray, ...]:
    return tuple(_box(x, *view) for view in zip(layer.params["origins"], layer.params["sizes"], strict=True))


def strided_slice(layer: Layer, x: FloatArray) -> FloatArray:
    return np.asarray(x[strided_index(layer.params)])


def tile(layer: Layer, x: FloatArray) -> FloatArray:
    multiples = layer.params["multiples"]
    expect(layer, tuple(size * times for size, times in zip(x.shape, multiples, strict=True)))
    return np.tile(x, multiples)


def channel_shuffle(layer: Layer, x: FloatArray) -> FloatArray:
    axis = layer.params["axis"]
    grouped = x.reshape(*x.shape[:axis], layer.params["groups"], -1, *x.shape[axis + 1 :])
    return grouped.swapaxes(axis, axis + 1).reshape(x.shape)


def as_parameter(name: str, values: FloatArray, rank: int) -> Any:
    """An input's values as the parameter of this name. An axis may count from the end, and be named twice."""
    whole = integers(values)
    if name == "axes":
        return tuple(dict.fromkeys(range(rank)[axis] for axis in whole.ravel()))
    return range(rank)[whole.item()] if name == "axis" else whole.tolist()


def given(kernel: Kernel, *names: str) -> Kernel:
    """`kernel` for a layer whose inputs after the first give these parameters."""

    def dynamic(layer: Layer, x: FloatArray, *others: FloatArray) -> FloatArray | tuple[FloatArray, ...]:
        params = {name: as_parameter(name, values, x.ndim) for name, values in zip(names, others, strict=True)}
        return kernel(replace(layer, params={**layer.params, **params}), x)

    return dynamic


def _slice_to_end(layer: Layer, x: FloatArray) -> FloatArray:
    """A size of -1 takes all that is left."""
    begin = layer.params["begin"]
    asked = zip(begin, layer.params["size"], x.shape, strict=True)
    return _box(x, begin, tuple(length - start if size == -1 else size for start, size, length in asked))


def reshape(layer: Layer, x: FloatArray) -> FloatArray:
    return x.reshape(layer.params["shape"])


def variable(layer: Layer, computed: FloatArray | None = None) -> FloatArray:
    """What it holds as the request begins. The first value may be computed."""
    return weight(layer, "value") if computed is None else computed


def moving(name: str, kernel: Kernel, found: Cases | None, **parts: Any) -> Op:
    """An operator that only moves values. Its kernel, run on blank arrays, gives its shapes."""

    def shape(layer: Layer, *inputs: Array) -> list[Shape]:
        data = len(inputs) if parts.get("traits", MOVE).operands is not Operands.INDEXED else 1
        results = kernel(layer, *(blank(x.shape) for x in inputs[:data]), *map(fixed, inputs[data:]))
        return [np.shape(result) for result in (results if isinstance(results, tuple) else (results,))]

    return replace(Op(name, MOVE, kernel, None, shape, FREE, by_movement, found), **parts)


def _shuffled_by_transposing(builder: GraphBuilder, layer: Layer) -> Port:
    (x,), axis, groups = layer.inputs, layer.params["axis"], layer.params["groups"]
    shape = builder.shape(x)
    grouped = builder.reshape(x, (math.prod(shape[:axis]), groups, shape[axis] // groups, math.prod(shape[axis + 1 :])))
    return builder.reshape(builder.transpose(grouped, 0, 2, 1, 3), shape)


def _padded_by_gathering(builder: GraphBuilder, layer: Layer) -> Port:
    (x,), padding = layer.inputs, layer.params["padding"]
    require(layer.params["mode"] != "Constant" and any(map(any, padding)), "it has no simpler form")
    for axis, (size, sides) in enumerate(zip(builder.shape(x), padding, strict=True)):
        if any(sides):
            row = replace(layer, outputs=(layer.outputs[0].shaped(None),), params={**layer.params, "padding": (sides,)})
            places = builder.constant(pad(row, np.arange(size, dtype=np.float64)), DataType.SIGNED32)
            x = builder.add("Gather", x, places, output=row.outputs, axis=axis)
    return x


def _sliced_apart(builder: GraphBuilder, layer: Layer) -> list[Port]:
    views = zip(layer.outputs, layer.params["origins"], layer.params["sizes"], strict=True)
    return [builder.add("Slice", *layer.inputs, output=info, begin=begin, size=size) for info, begin, size in views]


def _dynamic_slice_shape(layer: Layer, x: Array, begin: Array, size: Array) -> Shape:
    """A start that varies does not change the shape, unless a size is -1."""
    lengths = integers(fixed(size))
    return tuple(
        np.where(lengths < 0, np.subtract(x.shape, fixed(begin)), lengths) if -1 in lengths else lengths.tolist()
    )


def _on_axis(rank: int, axis: int, value: Any, others: Any) -> tuple[Any, ...]:
    return tuple(value if each == range(rank)[axis] else others for each in range(rank))


def _chosen_axes(shape: Shape, axes: Shape) -> set[int]:
    """Each counts from the last if it is negative, and none stands for all."""
    return {range(len(shape))[axis] for axis in axes or range(len(shape))}


def _pad_case(net: CaseBuilder, shape: Shape, axes: Shape, sides: Shape, mode: str, value: float) -> Port:
    chosen = _chosen_axes(shape, axes)
    require(mode == "Constant" or min(shape[axis] for axis in chosen) > max(sides), "it has too little to mirror")
    padding = tuple(sides if axis in chosen else (0, 0) for axis in range(len(shape)))
    return net.own(net.values(shape), padding=padding, mode=mode, value=value * (mode == "Constant"))


def _join_case(net: CaseBuilder, shape: Shape, axis: int, parts: int, constant: str, uneven: int = 0) -> Port:
    grown = np.add(shape, _on_axis(len(shape), axis, uneven, 0)).tolist() if uneven else shape
    fixed = {"first": 0, "second": 1, "last": parts - 1}.get(constant)
    inputs = [net.values(grown if part else shape, constant=part == fixed) for part in range(parts)]
    return net.own(*inputs, axis=range(len(shape) + (net.kind == "Stack"))[axis])


def _split_case(net: CaseBuilder, shape: Shape, axis: int, lengths: Shape) -> Port:
    def sized(length: int) -> Shape:
        return tuple(new or old for new, old in zip(_on_axis(len(shape), axis, length, 0), shape, strict=True))

    x = net.values(sized(sum(lengths)))
    origins = tuple(_on_axis(len(shape), axis, sum(lengths[:part]), 0) for part in range(len(lengths)))
    return net.own(
        x, output=[net.info(x).shaped(None)] * len(lengths), origins=origins, sizes=tuple(map(sized, lengths))
    )


def _slice_case(net: CaseBuilder, shape: Shape, axes: Shape, start: int) -> Port:
    chosen = _chosen_axes(shape, axes)
    begin = tuple(min(start, size - 1) * (axis in chosen) for axis, size in enumerate(shape))
    x, size = (
        net.values(shape),
        tuple(max(1, shape[axis] - first - (axis in chosen)) for axis, first in enumerate(begin)),
    )
    if net.kind == "Slice":
        return net.own(x, begin=begin, size=size)
    return net.own(x, net.given(np.array(begin, np.int32)), net.whole(size))


def _strided_case(
    net: CaseBuilder, shape: Shape, axes: Shape, stride: int, skipped: int, from_end: bool, **masks: Any
) -> Port:
    """The signs of the bounds are a choice of their own, or a bug of the stride's sign could be laid to them."""
    spans = [(size, min(skipped, size - 1), size - 1 - (size > 2 + skipped)) for size in shape]
    if stride > 0:
        bounds = [
            (first - size * from_end, last + 1 - size * (from_end and last + 1 < size)) for size, first, last in spans
        ]
    else:
        bounds = [(last - size * from_end, first - 1 - size * (from_end or not first)) for size, first, last in spans]
    chosen = _chosen_axes(shape, axes)
    steps = ((*bounds[axis], stride) if axis in chosen else (0, size, 1) for axis, size in enumerate(shape))
    begin, end, strides = zip(*steps, strict=True)
    masks = {"ellipsis_mask": 0, "new_axis_mask": 0} | masks
    return net.own(net.values(shape), begin=begin, end=end, stride=strides, **masks)


def _transpose_case(net: CaseBuilder, axes: Shape, sizes: Shape) -> Port:
    return net.own(net.values(sizes[: len(axes)]), axes=axes)


def _reshape_case(net: CaseBuilder, before: Shape, shape: Shape) -> Port:
    return net.own(net.values(before), shape=shape)


def _tile_case(net: CaseBuilder, shape: Shape, axes: Shape, times: int) -> Port:
    chosen = _chosen_axes(shape, axes)
    return net.own(net.values(shape), multiples=tuple(times if axis in chosen else 1 for axis in range(len(shape))))


def _transposed(layer: Layer, x: FloatArray) -> FloatArray:
    return x.transpose(layer.params["axes"])


_AXES = (-1, 1, 0, 2)
_SHAPES = ((1, 7, 6, 10), (2, 7, 6, 5), (1, 42, 10), (7, 60), (420,), (2, 3, 2, 7, 5))
_JOINING = cases(_join_case, shape=RANKS, axis=_AXES, parts=(2, 3, 5), constant=("none", "second", "first", "last"))
_SOME_AXES = ((), (1,), (-1,), (1, 2))
_SLICING = cases(_slice_case, shape=RANKS, axes=_SOME_AXES, start=(1, 0, 4))
_ORDERS = (
    *((0, 3, 1, 2), (0, 2, 3, 1), (0, 2, 1, 3), (0, 1, 3, 2), (1, 0, 2, 3), (3, 2, 1, 0)),
    *((0, 2, 1), (1, 0, 2), (2, 0, 1), (1, 0), (0, 3, 1, 4, 2), (0, 2, 1, 3, 4)),
)
_TURNING = cases(_transpose_case, axes=_ORDERS, sizes=((1, 7, 6, 5, 3), (2, 7, 6, 5, 3), (1, 8, 8, 8, 2)))
_PADS = {"axes": ((1, 2), (-1,), (0,), (1,), (1, 2, 3)), "sides": ((1, 2), (0, 1), (2, 0)), "value": (0.0, 1.5)}
_MODES = ("Constant", "Reflect", "Symmetric", "Edge", "Wrap")
_STEPS = {"axes": _SOME_AXES, "skipped": (1, 0), "from_end": (False, True), "stride": (1, 2, -1)}
_MASKS = {"begin_mask": (0, 2), "end_mask": (0, 2), "shrink_axis_mask": (0, 2, 1)}
_JOINS = replace(MOVE, operands=Operands.ORDERED)
_SIZES = cases(partial(alone, gives=DataType.SIGNED32), shape=RANKS)
register(
    moving("Constant", lambda layer: weight(layer, "value"), None, shape=lambda layer: layer.weights["value"].shape),
    moving("Variable", variable, None, shape=None),
    moving("Assign", lambda layer, *values: values, None),
    moving("Identity", lambda layer, *values: values, cases(alone, shape=RANKS)),
    moving("Reshape", reshape, cases(_reshape_case, before=_SHAPES, shape=_SHAPES[::-1][1:]), gradient=passed_on),
    moving("Permute", _transposed, _TURNING, forms=TRANSPOSING),
    moving("Transpose", _transposed, _TURNING, forms=TRANSPOSING),
    moving("Pad", pad, cases(_pad_case, shape=RANKS, **_PADS, mode=_MODES), expand=_padded_by_gathering, forms=PADDING),
    moving("Concat", concat, cases(_join_case, **_JOINING.choices, uneven=(0, 2, 13)), traits=_JOINS, forms=JOINING),
    moving("Stack", stack, _JOINING, traits=_JOINS, forms=STACKING),
    moving(
        "Splitter",
        splitter,
        cases(_split_case, shape=RANKS, axis=_AXES, lengths=((4, 4), (3, 3, 3), (2, 5), (1, 1, 1, 1, 1))),
        expand=_sliced_apart,
        forms=ALONG_AXES,
    ),
    moving("Slice", lambda layer, x: _box(x, layer.params["begin"], layer.params["size"]), _SLICING, forms=SLICING),
    moving(
        "StridedSlice",
        strided_slice,
        cases(_strided_case, shape=RANKS, **_STEPS, **_MASKS),
        forms=STRIDING,
    ),
    moving(
        "ReverseV2",
        lambda layer, x, axes: np.flip(x, tuple(integers(axes).ravel())),
        cases(lambda net, shape, axis: net.own(net.values(shape), net.whole([axis])), shape=IMAGES, axis=(3, 1, 0)),
        traits=LOOK_UP,
        shape=same_shape,
    ),
    moving(
        "Tile",
        tile,
        cases(_tile_case, shape=RANKS, axes=((-1,), (1,), (0,), (1, -1), (1, 2)), times=(3, 2)),
        forms=TILING,
    ),
    moving(
        "ChannelShuffle",
        channel_shuffle,
        cases(alone, shape=((1, 7, 6, 12), (2, 6, 5, 6)), axis=(3,), groups=(2, 3)),
        expand=_shuffled_by_transposing,
    ),
    moving("DynamicReshape", given(reshape, "shape"), None, traits=LOOK_UP),
    moving("DynamicPad", given(pad, "padding"), None, traits=LOOK_UP),
    moving("DynamicSlice", given(_slice_to_end, "begin", "size"), _SLICING, traits=LOOK_UP, shape=_dynamic_slice_shape),
    moving("DynamicStridedSlice", given(strided_slice, "begin", "end", "stride"), None, traits=LOOK_UP),
    moving("DynamicTile", given(tile, "multiples"), None, traits=LOOK_UP),
    moving("Shape", lambda layer, x: np.array(x.shape), _SIZES, gradient=None),
    moving("Rank", lambda layer, x: np.array(x.ndim), _SIZES, gradient=None),
)
