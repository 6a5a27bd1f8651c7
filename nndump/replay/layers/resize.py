"""Bilinear and nearest-neighbour resizing, one axis at a time."""

import numpy as np

from nndump.core import Array, FloatArray, Layer
from nndump.replay.layers.base import Kernel, affordable, choose, expect_nhwc, from_nhwc, image, require

_PART = 2**18  # Elements.


def _positions(layer: Layer, old: int, new: int) -> Array:
    """Where output pixels fall in the input. Kernels work this out in float32, and that decides ties."""
    corners = layer.params.get("align_corners") and new > 1
    scale = np.float32(old - 1) / np.float32(new - 1) if corners else np.float32(old) / np.float32(new)
    return (np.arange(new, dtype=np.float32) + np.float32(0.5 if layer.params.get("half_pixel") else 0)) * scale


def _nearest(layer: Layer, x: FloatArray, axis: int, size: int) -> FloatArray:
    positions = _positions(layer, x.shape[axis], size).astype(np.float64)
    chosen = np.floor(positions + 0.5 if layer.params.get("align_corners") else positions)
    return x.take(chosen.astype(np.intp), axis, mode="clip")


def _linear(layer: Layer, x: FloatArray, axis: int, size: int) -> FloatArray:
    positions = _positions(layer, x.shape[axis], size) - np.float32(0.5 if layer.params.get("half_pixel") else 0)
    below = np.floor(positions).astype(np.intp)
    share = (positions - below).reshape((-1,) + (1,) * (3 - axis))
    blended = x.take(below, axis, mode="clip")
    blended *= 1 - share
    # In parts, since a resized tensor is often the largest of all, and a second one would set the peak of memory.
    length = max(size * _PART // max(blended.size, 1), 1)
    for start in range(0, size, length):
        part = slice(start, start + length)
        blended[(slice(None),) * axis + (part,)] += x.take(below[part] + 1, axis, mode="clip") * share[part]
    return blended


def resize(layer: Layer, x: FloatArray) -> FloatArray:
    x = image(layer, x)
    height, width = layer.params["size"]
    require(height > 0 and width > 0 and x.size, "it resizes from or to nothing")
    expect_nhwc(layer, len(x), height, width, x.shape[3])
    affordable((len(x), height, *x.shape[2:]))
    along = choose(layer, "method", {"Bilinear": _linear, "NearestNeighbor": _nearest})
    return from_nhwc(layer, along(layer, along(layer, x, 1, height), 2, width))


KERNELS: dict[str, Kernel] = {"Resize": resize}
