"""Layers that reduce a window or whole axes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nndump.core import FloatArray, Layer
from nndump.replay.layers.base import Kernel, choose, expect_nhwc, from_nhwc, image, padded, require

_LOWEST = float(np.finfo(np.float32).min)


class Windows(NamedTuple):
    """Where windows lie along one axis."""

    size: int
    stride: int
    before: int
    after: int
    length: int  # Of the input.

    def how_many(self, ceiling: bool) -> int:
        room = self.before + self.length + self.after - self.size
        steps = -(-room // self.stride) if ceiling else room // self.stride
        # Rounding up never adds a window that starts beyond the input.
        return steps if ceiling and steps * self.stride >= self.before + self.length else steps + 1

    def covered(self, number: int, with_padding: bool) -> FloatArray:
        """How many elements each window covers."""
        starts = np.arange(number, dtype=np.float64) * self.stride - self.before
        low, high = (-self.before, self.length + self.after) if with_padding else (0, self.length)
        return np.asarray((starts + self.size).clip(low, high) - starts.clip(low, high))

    def fold(self, x: FloatArray, axis: int, number: int, combine: np.ufunc, neutral: float) -> FloatArray:
        span = (number - 1) * self.stride + 1
        padding = [(0, 0)] * x.ndim
        padding[axis] = (self.before, max(0, span - 1 + self.size - self.before - self.length))
        x = padded(x, padding, neutral).swapaxes(0, axis)
        result: FloatArray = combine(x[: span : self.stride], neutral)
        for offset in range(1, self.size):
            combine(result, x[offset : offset + span : self.stride], out=result)
        return result.swapaxes(0, axis)


def pooling_windows(layer: Layer, x: FloatArray) -> tuple[Windows, Windows]:
    """Along the height and the width of an NHWC input."""
    _, height, width, _ = x.shape
    top, bottom, left, right = layer.params["padding"]
    size_y, size_x = layer.params["size"]
    stride_y, stride_x = layer.params["stride"]
    if stride_y == stride_x == 0:  # Arm NN's way to ask for one window.
        stride_y, stride_x = top + height + bottom, left + width + right
    require(min(size_y, size_x, stride_y, stride_x) > 0, "a stride or window size is 0")
    return Windows(size_y, stride_y, top, bottom, height), Windows(size_x, stride_x, left, right, width)


def pooling(layer: Layer, x: FloatArray) -> FloatArray:
    x = image(layer, x)
    down, across = pooling_windows(layer, x)
    ceiling = choose(layer, "rounding", {"Floor": False, "Ceiling": True})
    rows, columns = down.how_many(ceiling), across.how_many(ceiling)
    require(rows > 0 and columns > 0, "its window is larger than its padded input")
    expect_nhwc(layer, len(x), rows, columns, x.shape[3])

    def fold(values: FloatArray, combine: np.ufunc, neutral: float) -> FloatArray:
        return across.fold(down.fold(values, 1, rows, combine, neutral), 2, columns, combine, neutral)

    def area(with_padding: bool) -> FloatArray:
        return np.outer(down.covered(rows, with_padding), across.covered(columns, with_padding))[..., None]

    def average(values: FloatArray) -> FloatArray:
        counts_padding = choose(layer, "padding_method", {"IgnoreValue": True, "Exclude": False})
        return fold(values, np.add, 0.0) / np.maximum(area(counts_padding), 1)

    def maximum() -> FloatArray:
        # Arm NN skips NaN, and gives 0 for a window that holds only padding.
        largest = fold(x, np.fmax, _LOWEST)
        return np.where(area(False) > 0, largest, 0.0) if any(layer.params["padding"]) else largest

    methods: dict[str, Callable[[], FloatArray]] = {
        "Max": maximum,
        "Average": lambda: average(x),
        "L2": lambda: np.sqrt(average(x * x)),
    }
    return from_nhwc(layer, choose(layer, "method", methods)())


def _over_axes(layer: Layer, x: FloatArray, reduction: Callable[..., FloatArray]) -> FloatArray:
    return reduction(x, axis=tuple(layer.params["axes"]), keepdims=bool(layer.params["keep_dims"]))


def mean(layer: Layer, x: FloatArray) -> FloatArray:
    require(x.size, "its input is empty")
    return _over_axes(layer, x, np.mean)


def reduce(layer: Layer, x: FloatArray) -> FloatArray:
    operations: dict[str, np.ufunc] = {"Sum": np.add, "Max": np.fmax, "Min": np.fmin, "Prod": np.multiply}
    return _over_axes(layer, x, choose(layer, "operation", operations).reduce)


def arg_min_max(layer: Layer, x: FloatArray) -> FloatArray:
    search = choose(layer, "function", {"Min": x.argmin, "Max": x.argmax})
    return np.asarray(search(axis=layer.params["axis"]), np.float64)


def cumulative_sum(layer: Layer, x: FloatArray) -> FloatArray:
    order = -1 if layer.params["reverse"] else 1
    sums = x.swapaxes(0, layer.params["axis"])[::order].cumsum(axis=0)
    if layer.params["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return sums[::order].swapaxes(0, layer.params["axis"])


KERNELS: dict[str, Kernel] = {
    "Pooling2d": pooling,
    "Mean": mean,
    "Reduce": reduce,
    "ArgMinMax": arg_min_max,
    "CumulativeSum": cumulative_sum,
}
