"""Layers that copy, select or rearrange values."""

from types import EllipsisType

import numpy as np

from nndump.core import Array, FloatArray, Layer
from nndump.replay.layers.base import Kernel, affordable, choose, expect, padded, require, weight


def _integers(x: FloatArray) -> Array:
    require(np.isfinite(x).all(), "an index or size is not a number")
    return x.astype(np.int64)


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
    def masked(name: str, position: int) -> bool:
        return bool(layer.params.get(f"{name}_mask", 0) >> position & 1)

    index: list[slice | int | EllipsisType | None] = []
    ranges = zip(layer.params["begin"], layer.params["end"], layer.params["stride"], strict=True)
    for position, (begin, end, stride) in enumerate(ranges):
        start = None if masked("begin", position) else begin
        if masked("ellipsis", position):
            index.append(...)
        elif masked("new_axis", position):
            index.append(None)
        elif masked("shrink_axis", position):
            index.append(start or 0)
        else:
            index.append(slice(start, None if masked("end", position) else end, stride))
    return np.asarray(x[tuple(index)])


def gather(layer: Layer, x: FloatArray, indices: FloatArray) -> FloatArray:
    axis = layer.params["axis"]
    if indices.shape == (1,) and _declared_rank(layer) == x.ndim - 1:  # The index is a scalar.
        indices = indices.reshape(())
    affordable((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return x.take(_integers(indices), axis)


def gather_nd(layer: Layer, x: FloatArray, indices: FloatArray) -> FloatArray:
    affordable((*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    return np.asarray(x[tuple(np.moveaxis(_integers(indices), -1, 0))])


def tile(layer: Layer, x: FloatArray) -> FloatArray:
    multiples = layer.params["multiples"]
    expect(layer, tuple(size * times for size, times in zip(x.shape, multiples, strict=True)))
    return np.tile(x, multiples)


def fill(layer: Layer, sizes: FloatArray) -> FloatArray:
    shape = tuple(_integers(sizes).ravel().tolist())
    expect(layer, shape or (1,))
    return np.full(shape, layer.params["value"], np.float64)


def channel_shuffle(layer: Layer, x: FloatArray) -> FloatArray:
    axis = layer.params["axis"]
    grouped = x.reshape(*x.shape[:axis], layer.params["groups"], -1, *x.shape[axis + 1 :])
    return grouped.swapaxes(axis, axis + 1).reshape(x.shape)


KERNELS: dict[str, Kernel] = {
    "Constant": lambda layer: weight(layer, "value"),
    "Reshape": lambda layer, x: x.reshape(layer.params["shape"]),
    "Permute": lambda layer, x: x.transpose(layer.params["axes"]),
    "Transpose": lambda layer, x: x.transpose(layer.params["axes"]),
    "Pad": pad,
    "Concat": concat,
    "Stack": stack,
    "Splitter": splitter,
    "Slice": lambda layer, x: _box(x, layer.params["begin"], layer.params["size"]),
    "StridedSlice": strided_slice,
    "Gather": gather,
    "GatherNd": gather_nd,
    "ReverseV2": lambda layer, x, axes: np.flip(x, tuple(_integers(axes).ravel())),
    "Tile": tile,
    "Fill": fill,
    "ChannelShuffle": channel_shuffle,
    "Shape": lambda layer, x: np.array(x.shape),
    "Rank": lambda layer, x: np.array(x.ndim),
}
