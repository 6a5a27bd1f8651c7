"""Runs layers backwards: from how some figures depend on a layer's output to how they depend on its inputs.

A gradient has one more axis than its tensor, the first, with an entry for each figure. Rounding is left out. Gradients
only steer a search, so they are in float32, and a layer that has none here is merely searched without them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nndump.core import Array, DataType, FloatArray, Layer, TensorInfo
from nndump.core.graph import PLUMBING
from nndump.core.ops import Operands, moves_only, spec
from nndump.replay.layers import UnsupportedLayer, compute
from nndump.replay.layers.base import channels_first, to_nhwc
from nndump.replay.layers.linear import weights_and_bias
from nndump.replay.layers.pooling import pooling_windows

Gradients = Sequence[Array | None]
"""For each input. None where there is none, as for indices and computed weights."""

Backward = Callable[[Layer, Sequence[FloatArray], FloatArray, Array], Gradients]
"""Takes a layer, its inputs, its output and the output's gradient."""


def backward(
    layer: Layer, inputs: Sequence[FloatArray], outputs: Sequence[FloatArray], gradients: Gradients
) -> Gradients:
    """`gradients` has one for each output, or None for an output that nothing depends on."""
    pairs = zip(outputs, gradients, layer.outputs, strict=True)
    live = [None if gradient is None else unsaturated(info, values, gradient) for values, gradient, info in pairs]
    found: Gradients = ()
    try:
        with np.errstate(all="ignore"):
            if (rule := _RULES.get(layer.type)) and live[0] is not None:
                found = rule(layer, inputs, outputs[0], live[0])
            elif moves_only(layer) and not spec(layer).discontinuous:
                found = _movement(layer, inputs, live)
    except (UnsupportedLayer, ValueError, KeyError):
        found = ()  # A form that the rule was not written for, such as a faulty stand-in with another shape.
    return [*found, *[None] * (len(inputs) - len(found))]


def unsaturated(info: TensorInfo, values: FloatArray, gradient: Array) -> Array:
    """A value at the end of its quantized range does not follow small changes."""
    if not (step := info.step) or not info.dtype or not info.dtype.is_quantized:
        return gradient
    low, high = info.real_range
    return np.asarray(gradient * ((values > low + step / 2) & (values < high - step / 2)))


def _plain(layer: Layer) -> Layer:
    return replace(layer, outputs=(TensorInfo(None, DataType.FLOAT32),) * len(layer.outputs))


def _summed_to(shape: tuple[int, ...], gradient: Array) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - 1 - len(shape)) + shape
    stretched = tuple(axis + 1 for axis, size in enumerate(padded) if size < gradient.shape[axis + 1])
    return (gradient.sum(stretched) if stretched else gradient).reshape(len(gradient), *shape)


def _elementwise(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    """The slope is measured, so any function will do."""
    found = []
    for position, x in enumerate(inputs):
        step = 1e-6 * (np.abs(x) + 1e-3)
        above, below = (
            compute(layer, [*inputs[:position], x + by, *inputs[position + 1 :]])[0] for by in (step, -step)
        )
        slope = np.nan_to_num((above - below) / (2 * step), posinf=0.0, neginf=0.0)
        found.append(_summed_to(x.shape, gradient * slope.astype(np.float32)))
    return found


def _activation(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    if not moves_only(layer):
        return _elementwise(layer, inputs, output, gradient)
    return [gradient * (output == inputs[0])]


def _movement(layer: Layer, inputs: Sequence[FloatArray], gradients: Gradients) -> Gradients:
    """Runs the layer on the elements' own numbers, which shows where each one goes. Padding has the number 0."""
    moved = inputs[:1] if spec(layer).operands is Operands.INDEXED else inputs
    elements = np.concatenate([[0.0], *(x.ravel() for x in moved)])
    ends = np.cumsum([1, *(x.size for x in moved)])[:-1]
    numbers = np.split(np.arange(len(elements), dtype=float), ends)[1:]
    numbered = [own.reshape(x.shape) for own, x in zip(numbers, moved, strict=True)]
    blank = replace(layer, params={**layer.params, "value": 0.0})
    figures = len(next(gradient for gradient in gradients if gradient is not None))
    total = np.zeros((figures, len(elements)), np.float32)
    runs = compute(blank, [*numbered, *inputs[len(moved) :]]), compute(blank, inputs)
    for sources, values, gradient in zip(*runs, gradients, strict=True):
        places = sources.ravel().astype(np.intp).clip(0, len(elements) - 1)
        if not np.array_equal(elements[places], values.ravel(), equal_nan=True):
            return ()  # Some input is no data, but a shape or an index.
        for row, weights in zip(total, () if gradient is None else gradient, strict=False):
            row += np.bincount(places, weights.ravel(), len(elements))
    return [part.reshape(figures, *x.shape) for part, x in zip(np.split(total, ends, 1)[1:], moved, strict=True)]


def _channels_last(layer: Layer, gradient: Array) -> Array:
    return np.moveaxis(gradient, 2, -1) if channels_first(layer) else gradient


def _as_laid_out(layer: Layer, gradient: Array) -> Array:
    return np.moveaxis(gradient, -1, 2) if channels_first(layer) else gradient


class _Canvas:
    """A padded image, [figure, N, H, W, C], on which each tap of a window reaches one grid of pixels."""

    def __init__(self, layer: Layer, size: Sequence[int], windows: Sequence[int], taps: Sequence[int]) -> None:
        self._size, self._windows, self._taps = size, windows, taps
        self._stride = [step or 1 for step in layer.params["stride"]]
        self._dilation = layer.params.get("dilation", (1, 1))
        self._before = layer.params["padding"][::2]

    def blank(self, like: Array, channels: int) -> Array:
        spans = zip(self._size, self._before, self._windows, self._stride, self._taps, self._dilation, strict=True)
        size = [
            max(before + length, count * stride + taps * step) for length, before, count, stride, taps, step in spans
        ]
        return np.zeros((*like.shape[:2], *size, channels), like.dtype)

    def taps(self, canvas: Array) -> Iterator[tuple[int, int, Array]]:
        for i, j in np.ndindex(*self._taps):
            grid = canvas[:, :, i * self._dilation[0] :: self._stride[0], j * self._dilation[1] :: self._stride[1]]
            yield i, j, grid[:, :, : self._windows[0], : self._windows[1]]

    def inside(self, canvas: Array) -> Array:
        (top, left), (height, width) = self._before, self._size
        return canvas[:, :, top : top + height, left : left + width]


def _times(gradient: Array, matrix: Array) -> Array:
    """As one matrix product, which is several times faster than numpy's loop over the leading axes."""
    return np.asarray(gradient.reshape(-1, len(matrix)) @ matrix).reshape(*gradient.shape[:-1], -1)


def _convolution(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    x, gradient = to_nhwc(layer, inputs[0]), _channels_last(layer, gradient)
    weights = weights_and_bias(layer, tuple(inputs[1:]))[0].astype(np.float32)
    depthwise = layer.type == "DepthwiseConvolution2d"
    if (
        weights.shape[1:3] == (1, 1)
        and gradient.shape[2:4] == x.shape[1:3]
        and weights.shape[3] == x.shape[3]
        and not depthwise
    ):
        return [_as_laid_out(layer, _times(gradient, weights[:, 0, 0]))]
    groups = 1 if depthwise else x.shape[3] // weights.shape[3]
    image = _Canvas(layer, x.shape[1:3], gradient.shape[2:4], weights.shape[1:3])
    canvas = image.blank(gradient, weights.shape[3] * groups)
    for i, j, reached in image.taps(canvas):
        if depthwise:
            reached += gradient * weights[0, i, j]
            continue
        parts = zip(
            np.split(reached, groups, -1), np.split(gradient, groups, -1), np.split(weights, groups), strict=True
        )
        for part, own, filters in parts:
            part += _times(own, filters[:, i, j])
    found = image.inside(canvas)
    if found.shape[-1] > x.shape[3]:
        found = found.reshape(*found.shape[:-1], x.shape[3], -1).sum(-1)
    return [_as_laid_out(layer, found)]


def _transposed(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    x, gradient = to_nhwc(layer, inputs[0]), _channels_last(layer, gradient)
    weights = weights_and_bias(layer, tuple(inputs[1:]))[0].astype(np.float32)
    image = _Canvas(layer, gradient.shape[2:4], x.shape[1:3], weights.shape[1:3])
    canvas = image.blank(gradient, gradient.shape[-1])
    image.inside(canvas)[...] = gradient
    return [_as_laid_out(layer, np.add.reduce([_times(part, weights[:, i, j]) for i, j, part in image.taps(canvas)]))]


def _pooling(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    x, output, gradient = to_nhwc(layer, inputs[0]), to_nhwc(layer, output), _channels_last(layer, gradient)
    down, across = pooling_windows(layer, x)
    image = _Canvas(layer, x.shape[1:3], output.shape[1:3], (down.size, across.size))
    canvas = image.blank(gradient, x.shape[3])
    if layer.params["method"] == "Max":
        padded = image.blank(x[None], x.shape[3]) - np.inf
        image.inside(padded)[...] = x
        largest = np.max([part for _, _, part in image.taps(padded)], axis=0)
        winners = np.array([part == largest for _, _, part in image.taps(padded)])
        shares = (winners / winners.sum(0)).astype(np.float32)
        for (_, _, reached), share in zip(image.taps(canvas), shares, strict=True):
            reached += gradient * share
    else:
        counted = layer.params["padding_method"] == "IgnoreValue"
        areas = np.outer(down.covered(output.shape[1], counted), across.covered(output.shape[2], counted))
        gradient = gradient / np.maximum(areas, 1).astype(np.float32)[..., None]
        is_l2 = layer.params["method"] == "L2"
        gradient = gradient / np.where(output == 0, np.inf, output).astype(np.float32) if is_l2 else gradient
        for _, _, reached in image.taps(canvas):
            reached += gradient
        if is_l2:
            image.inside(canvas)[...] *= x
    return [_as_laid_out(layer, image.inside(canvas))]


def _resize(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    """Each axis is a matrix, which resizing an identity gives."""
    x, gradient = to_nhwc(layer, inputs[0]), _channels_last(layer, gradient)
    for axis in (2, 3):
        old, new = x.shape[axis - 1], gradient.shape[axis]
        along = replace(_plain(layer), params={**layer.params, "size": (new, 1), "layout": "NHWC"})
        matrix = compute(along, [np.eye(old).reshape(1, old, 1, old)])[0].reshape(new, old).astype(np.float32)
        stacked = gradient.reshape(*gradient.shape[:axis], new, -1)
        gradient = (matrix.T @ stacked).reshape(*gradient.shape[:axis], old, *gradient.shape[axis + 1 :])
    return [_as_laid_out(layer, gradient)]


def _fully_connected(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    weights = weights_and_bias(layer, tuple(inputs[1:]))[0].astype(np.float32)
    return [_times(gradient, weights).reshape(len(gradient), *inputs[0].shape)]


def _matmul(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    turned = [bool(layer.params.get(f"transpose_{side}")) for side in "xy"]
    x, y = (values.mT if turn else values for values, turn in zip(inputs, turned, strict=True))
    found = (
        _summed_to(x.shape, gradient @ y.mT.astype(np.float32)),
        _summed_to(y.shape, x.mT.astype(np.float32) @ gradient),
    )
    return [one.mT if turn else one for one, turn in zip(found, turned, strict=True)]


def _reduction(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    x, operation = inputs[0], layer.params.get("operation", "Mean")
    kept = tuple(1 if axis in layer.params["axes"] else size for axis, size in enumerate(x.shape))
    if operation in ("Max", "Min"):
        slope: Array = x == (np.max if operation == "Max" else np.min)(x, tuple(layer.params["axes"]), keepdims=True)
    elif operation == "Prod":
        return ()
    else:
        slope = np.full(x.shape, output.size / x.size if operation == "Mean" else 1.0, np.float32)
    return [gradient.reshape(len(gradient), *kept) * slope]


def _softmax(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    axis = layer.params["axis"] + 1
    shares = compute(replace(layer, type="Softmax"), inputs)[0].astype(np.float32)
    weighted = gradient * shares if layer.type == "Softmax" else gradient
    return [layer.params["beta"] * (weighted - shares * weighted.sum(axis, keepdims=True))]


def _normalization(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    """Roughly: as if the divisor did not depend on the values."""
    x = inputs[0]
    if layer.type == "InstanceNormalization":
        pixels = (2, 3) if channels_first(layer) else (1, 2)
        slope = layer.params["gamma"] / np.sqrt(x.var(pixels, keepdims=True) + layer.params["eps"])
    else:
        slope = np.nan_to_num(output / x, posinf=0.0, neginf=0.0)
    return [gradient * slope.astype(np.float32)]


def _unchanged(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    return [gradient.reshape(len(gradient), *inputs[0].shape)]


def _sum(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    return [_summed_to(x.shape, gradient) for x in inputs]


_ELEMENTWISE = ("Subtraction", "Multiplication", "Division", "Maximum", "Minimum", "Prelu", "BatchNormalization")
_RULES: dict[str, Backward] = {
    **dict.fromkeys((*_ELEMENTWISE, "ElementwiseUnary", "ElementwiseBinary", "Select"), _elementwise),
    **dict.fromkeys(("Reshape", "Quantize", "Dequantize", "FakeQuantize", *PLUMBING), _unchanged),
    **dict.fromkeys(("Addition", "AddN"), _sum),
    **dict.fromkeys(("Convolution2d", "DepthwiseConvolution2d"), _convolution),
    **dict.fromkeys(("Mean", "Reduce"), _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("L2Normalization", "InstanceNormalization", "Normalization"), _normalization),
    "Activation": _activation,
    "TransposeConvolution2d": _transposed,
    "FullyConnected": _fully_connected,
    "BatchMatMul": _matmul,
    "Pooling2d": _pooling,
    "Resize": _resize,
}
