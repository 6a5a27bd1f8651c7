"""Bilinear and nearest-neighbour resizing, one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nndump.core import Array, FloatArray, Layer, Port
from nndump.ops.base import affordable, choose, expect, from_nhwc, image, laid_out, require, to_nhwc
from nndump.ops.cases import IMAGES, CaseBuilder, cases
from nndump.ops.forms.moves import RESIZING
from nndump.ops.gradients import as_laid_out, channels_last
from nndump.ops.interpolation import NEAREST, nearest_pixels, source_positions
from nndump.ops.record import CURVE, MOVE, Cost, Gradients, Kinds, Op, Shape, register
from nndump.ops.windows import in_nhwc

_PART = 2**18  # Elements.


def _positions(layer: Layer, old: int, new: int) -> Array:
    """Where output pixels fall in the input. Kernels work this out in float32, and that decides ties."""
    corners = layer.params.get("align_corners") and new > 1
    scale = np.float32(old - 1) / np.float32(new - 1) if corners else np.float32(old) / np.float32(new)
    return (np.arange(new, dtype=np.float32) + np.float32(0.5 if layer.params.get("half_pixel") else 0)) * scale


def coordinates_of(layer: Layer) -> str:
    """What its two flags say, as `ResizeNd` names it."""
    if layer.params.get("align_corners"):
        return "AlignCorners"
    return "HalfPixel" if layer.params.get("half_pixel") else "Asymmetric"


def _nearest(layer: Layer, x: FloatArray, axis: int, size: int) -> FloatArray:
    if "nearest" in layer.params:
        exact = source_positions(coordinates_of(layer), x.shape[axis], size)
        return x.take(nearest_pixels(layer, exact), axis, mode="clip")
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


_METHODS = {"Bilinear": _linear, "NearestNeighbor": _nearest}


def _shape(layer: Layer, x: Array) -> Shape:
    x, (height, width) = image(layer, x), layer.params["size"]
    require(height > 0 and width > 0 and x.size, "it resizes from or to nothing")
    return laid_out(layer, len(x), height, width, x.shape[3])


def resize(layer: Layer, x: FloatArray) -> FloatArray:
    expect(layer, _shape(layer, x))
    x, (height, width) = image(layer, x), layer.params["size"]
    affordable((len(x), height, *x.shape[2:]))
    along = choose(layer, "method", _METHODS)
    return from_nhwc(layer, along(layer, along(layer, x, 1, height), 2, width))


def _backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    """Each axis is a matrix, which resizing an identity gives."""
    x, gradient = to_nhwc(layer, inputs[0]), channels_last(layer, gradient)
    for axis in (2, 3):
        old, new = x.shape[axis - 1], gradient.shape[axis]
        matrix = (
            choose(layer, "method", _METHODS)(layer, np.eye(old).reshape(1, old, 1, old), 1, new)
            .reshape(new, old)
            .astype(np.float32)
        )
        stacked = gradient.reshape(*gradient.shape[:axis], new, -1)
        gradient = (matrix.T @ stacked).reshape(*gradient.shape[:axis], old, *gradient.shape[axis + 1 :])
    return [as_laid_out(layer, gradient)]


def _cost(layer: Layer, inputs: Sequence[Shape], output: Shape) -> Cost:
    return Cost(0, 9 * math.prod(output) * (layer.params.get("method") == "Bilinear"))  # Three interpolations.


def _case(
    net: CaseBuilder, shape: Shape, method: str, factor: tuple[float, float], grid: str, nearest: str | None
) -> Port:
    more: dict[str, Any] = {"method": "NearestNeighbor", "nearest": nearest} if nearest else {"method": method}
    size = round(shape[1] * factor[0]), round(shape[2] * factor[1])
    x, corners, centres = net.values(shape), grid == "corners", grid == "centres"
    return net.own(x, size=size, align_corners=corners, half_pixel=centres, layout="NHWC", **more)


_FACTORS = ((2, 2), (0.6, 0.6), (1.6, 2.3), (1, 3), (0.15, 0.15), (4, 4))
_SHAPES = (*IMAGES, (1, 1, 1, 8))
_GRIDS = ("plain", "corners", "centres")
_CASES = cases(_case, shape=_SHAPES, method=tuple(_METHODS), factor=_FACTORS, grid=_GRIDS, nearest=(None, *NEAREST))
_TRAITS = replace(CURVE, sum_length=lambda layer, inputs: 4, keeps_scale=True)
_KINDS = Kinds("method", {"NearestNeighbor": MOVE})
register(
    Op("Resize", _TRAITS, resize, in_nhwc, _shape, _cost, _backward, _CASES, _KINDS, rare=("nearest",), forms=RESIZING)
)
