"""Layers that copy, select or rearrange values."""

from dataclasses import replace

import numpy as np

from nndump.core import FloatArray, Layer
from nndump.core.graph import strided_index
from nndump.replay.layers.base import Kernel, affordable, choose, expect, integers, padded, require, weight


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
    }
    return choose(layer, "mode", modes)()


def concat(layer: Layer, *parts: FloatArray) -> FloatArray:
    affordable((sum(part.size for part in parts),))
    return np.concatenate(parts, axis=layer.params["axis"])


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


def _dynamic(kernel: Kernel, *names: str) -> Kernel:
    """`kernel` for a layer whose inputs after the first give these parameters."""

    def dynamic(layer: Layer, x: FloatArray, *given: FloatArray) -> FloatArray | tuple[FloatArray, ...]:
        params = {name: integers(values).tolist() for name, values in zip(names, given, strict=True)}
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


KERNELS: dict[str, Kernel] = {
    "Constant": lambda layer: weight(layer, "value"),
    "Variable": variable,
    **dict.fromkeys(("Assign", "Identity"), lambda layer, *values: values),
    "Reshape": reshape,
    "Permute": lambda layer, x: x.transpose(layer.params["axes"]),
    "Transpose": lambda layer, x: x.transpose(layer.params["axes"]),
    "Pad": pad,
    "Concat": concat,
    "Stack": stack,
    "Splitter": splitter,
    "Slice": lambda layer, x: _box(x, layer.params["begin"], layer.params["size"]),
    "StridedSlice": strided_slice,
    "ReverseV2": lambda layer, x, axes: np.flip(x, tuple(integers(axes).ravel())),
    "Tile": tile,
    "DynamicReshape": _dynamic(reshape, "shape"),
    "DynamicPad": _dynamic(pad, "padding"),
    "DynamicSlice": _dynamic(_slice_to_end, "begin", "size"),
    "DynamicStridedSlice": _dynamic(strided_slice, "begin", "end", "stride"),
    "DynamicTile": _dynamic(tile, "multiples"),
    "ChannelShuffle": channel_shuffle,
    "Shape": lambda layer, x: np.array(x.shape),
    "Rank": lambda layer, x: np.array(x.ndim),
}
