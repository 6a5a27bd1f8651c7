"""Convolutions: plain, grouped, depthwise and transposed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nndump.core import Array, FloatArray, Layer, Port, Tensor
from nndump.ops.base import (
    affordable,
    channels_first,
    declared_shape,
    expect,
    from_nhwc,
    image,
    laid_out,
    padded,
    require,
    to_nhwc,
)
from nndump.ops.builder import GraphBuilder
from nndump.ops.cases import IMAGES, CaseBuilder, cases
from nndump.ops.forms.products import CONVOLUTION, DEPTHWISE, TRANSPOSED
from nndump.ops.gradients import as_laid_out, channels_last, times
from nndump.ops.record import Cost, Gradients, Op, Operands, Rounding, Shape, Traits, register, traits
from nndump.ops.weighted import (
    as_multiplied,
    biased,
    drawn_weights,
    filter_shape,
    filter_terms,
    misfit,
    product_cost,
    weights_of,
)
from nndump.ops.windows import NO_PADDING, PADDINGS, Canvas, in_nhwc, padded_as, padding_apart, same_padding, spans

# Patches are gathered this many values at a time, which bounds memory and stays near the cache.
_BAND = 2**19
_BEYOND_PLAIN = ("groups", "dilation", "output_padding")  # Of a transposed convolution.
_WINOGRAD_KERNELS = (3, 5, 7)
_WINOGRAD_CHANNELS = 8  # The fewest input channels, on GpuAcc. CpuAcc asks for 16.


def _samples(layer: Layer, x: FloatArray) -> FloatArray:
    """A convolution's input, as NHWC."""
    return as_multiplied(layer, image(layer, x))


def _grid(layer: Layer, x: Array, kernel: Sequence[int]) -> tuple[int, int]:
    """How many rows and columns of windows an NHWC input has."""
    top, bottom, left, right = layer.params["padding"]
    stride, dilation = layer.params["stride"], layer.params.get("dilation", (1, 1))
    require(min(*stride, *dilation, *kernel) > 0, "a stride, dilation or kernel size is 0")
    height, width = spans(kernel, dilation)
    rows = (top + x.shape[1] + bottom - height) // stride[0] + 1
    columns = (left + x.shape[2] + right - width) // stride[1] + 1
    require(rows > 0 and columns > 0, "its kernel is larger than its padded input")
    return rows, columns


def patches_of(layer: Layer, x: FloatArray, kernel: tuple[int, ...], channels_out: int) -> FloatArray:
    """A view [N, out H, out W, kernel H, kernel W, C] of what each output element reads."""
    top, bottom, left, right = layer.params["padding"]
    stride_y, stride_x = layer.params["stride"]
    dilation_y, dilation_x = layer.params.get("dilation", (1, 1))
    (batch, _, _, channels), (rows, columns) = x.shape, _grid(layer, x, kernel)
    expect(layer, laid_out(layer, batch, rows, columns, channels_out))
    x = np.ascontiguousarray(padded(x, ((0, 0), (top, bottom), (left, right), (0, 0))))
    n, h, w, c = x.strides
    strides = (n, h * stride_y, w * stride_x, h * dilation_y, w * dilation_x, c)
    return np.ndarray((batch, rows, columns, *kernel, channels), x.dtype, x, 0, strides)


def _correlate(patches: FloatArray, weights: FloatArray) -> FloatArray:
    matrix = weights.reshape(len(weights), -1).T  # [kernel H * kernel W * I, O]
    if patches.size <= _BAND or patches.flags.c_contiguous:
        return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:3], -1)
    affordable(patches.shape[2:])
    sums = np.empty((*patches.shape[:3], len(weights)), patches.dtype)
    rows = max(1, _BAND // math.prod(patches.shape[2:]))
    for sample, sample_sums in zip(patches, sums, strict=True):
        for row in range(0, len(sample), rows):
            band = sample[row : row + rows].reshape(-1, len(matrix))
            np.matmul(band, matrix, out=sample_sums[row : row + rows].reshape(len(band), -1))
    return sums


def convolution(layer: Layer, x: FloatArray, *computed: FloatArray) -> FloatArray:
    x = _samples(layer, x)
    weights = weights_of(layer, computed)
    if weights.ndim != 4 or not weights.size or not x.size:
        raise misfit(weights.shape, x)
    groups, stray = divmod(x.shape[3], weights.shape[3])
    if stray or len(weights) % groups:
        raise misfit(weights.shape, x)
    patches = patches_of(layer, x, weights.shape[1:3], len(weights))
    if groups == 1:
        sums = _correlate(patches, weights)
    else:
        sums = np.concatenate(list(map(_correlate, np.split(patches, groups, -1), np.split(weights, groups))), -1)
    return from_nhwc(layer, biased(layer, sums, computed))


def _correlate_channels(patches: FloatArray, weights: FloatArray) -> FloatArray:
    batch, rows, columns, height, width, channels = patches.shape
    if channels > 128 or patches.strides[2] != channels * patches.itemsize:
        return np.asarray(np.einsum("nhwijc,ijc->nhwc", patches, weights))
    # With stride 1, columns and channels are one run of memory, and einsum is up to 3 times faster along it.
    affordable((height, width, columns, channels))
    lines = patches.transpose(0, 1, 3, 4, 2, 5).reshape(batch, rows, height, width, -1)
    sums: FloatArray = np.einsum("nhijc,ijc->nhc", lines, np.tile(weights, columns))
    return sums.reshape(batch, rows, columns, channels)


def depthwise_convolution(layer: Layer, x: FloatArray, *computed: FloatArray) -> FloatArray:
    x = _samples(layer, x)
    weights = weights_of(layer, computed)
    if weights.ndim != 4 or len(weights) != 1 or weights.shape[3] % x.shape[3]:
        raise misfit(weights.shape, x)
    channels = weights.shape[3]
    if channels != x.shape[3]:
        affordable((*x.shape[:3], channels))
        x = np.repeat(x, channels // x.shape[3], axis=3)
    patches = patches_of(layer, x, weights.shape[1:3], channels)
    return from_nhwc(layer, biased(layer, _correlate_channels(patches, weights[0]), computed))


def transpose_convolution(layer: Layer, x: FloatArray, *computed: FloatArray) -> FloatArray:
    x = _samples(layer, x)
    weights, groups = weights_of(layer, computed), layer.params.get("groups", 1)
    if weights.ndim != 4 or weights.shape[3] * groups != x.shape[3] or len(weights) % groups:
        raise misfit(weights.shape, x)
    top, _, left, _ = layer.params["padding"]
    (stride_y, stride_x), dilation = layer.params["stride"], layer.params.get("dilation", (1, 1))
    require(min(stride_y, stride_x, *dilation) > 0 and min(top, left) >= 0, "a stride is 0 or its padding is negative")
    (batch, height, width, _), channels = x.shape, len(weights)
    span_y, span_x = spans(weights.shape[1:3], dilation)
    full_y, full_x = (height - 1) * stride_y + span_y, (width - 1) * stride_x + span_x
    rows, columns = transposed_size(layer, (height, width), weights.shape[1:3])
    if shape := declared_shape(layer):
        # Up to `stride` output sizes convolve back to one input size, and only the declared shape says which is meant.
        wanted_y, wanted_x = shape[2:] if channels_first(layer) else shape[1:3]
        rows = wanted_y if 0 < wanted_y - rows < stride_y else rows
        columns = wanted_x if 0 < wanted_x - columns < stride_x else columns
    expect(layer, laid_out(layer, batch, rows, columns, channels))
    canvas = (batch, max(full_y, top + rows), max(full_x, left + columns), channels)
    affordable(canvas)
    sums = np.zeros(canvas)
    pixels = x.reshape(-1, groups, weights.shape[3]).swapaxes(0, 1)  # [group, pixel, I]
    for i, j in np.ndindex(weights.shape[1:3]):
        reached = sums[:, i * dilation[0] :: stride_y, j * dilation[1] :: stride_x][:, :height, :width]
        filters = weights[:, i, j].reshape(groups, -1, weights.shape[3])
        reached += (pixels @ filters.mT).swapaxes(0, 1).reshape(reached.shape)
    return from_nhwc(layer, biased(layer, sums[:, top : top + rows, left : left + columns], computed))


def transposed_size(layer: Layer, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
    """The height and width that a transposed convolution's parameters make of these."""
    params = layer.params
    lost = np.reshape(params["padding"], (2, 2)).sum(1) - params.get("output_padding", 0)
    axes = zip(size, params["stride"], spans(kernel, params.get("dilation", (1, 1))), lost.tolist(), strict=True)
    return [(length - 1) * step + span - cropped for length, step, span, cropped in axes]


def _as_plain_transposed(builder: GraphBuilder, layer: Layer) -> Port:
    """Zeros in its weights stand for dilation and groups, and its declared shape for the output padding."""
    if not any(name in layer.params for name in _BEYOND_PLAIN):
        return in_nhwc(builder, layer)
    require("weights" in layer.weights and not layer.weights["weights"].info.blocks, "it has no simpler form")
    weights, groups = layer.weights["weights"], layer.params.get("groups", 1)
    (outputs, *kernel, inputs), (down, across) = weights.shape, layer.params.get("dilation", (1, 1))
    zero = weights.info.quantization.zero_point if weights.info.quantization else 0
    affordable(shape := (outputs, *spans(kernel, (down, across)), inputs * groups))
    spread = np.full(shape, zero, weights.data.dtype)
    for group, (part, own) in enumerate(zip(np.split(spread, groups), np.split(weights.data, groups), strict=True)):
        part[:, ::down, ::across, group * inputs :][..., :inputs] = own
    params = {name: value for name, value in layer.params.items() if name not in _BEYOND_PLAIN}
    return builder.put(
        replace(layer, params=params, weights={**layer.weights, "weights": Tensor(spread, weights.info)})
    )


def may_be_winograd(layer: Layer) -> bool:
    """Whether the Compute Library can choose Winograd's method for it, and no profile shows that it did not.

    That rounds several times as much as a plain sum. In float16 it takes the fast-math option, which no DOT shows.
    """
    weights = layer.weights.get("weights")
    if layer.type != "Convolution2d" or weights is None or layer.winograd is False:
        return False
    if weights.dtype.is_quantized or len(weights.shape) != 4:
        return False
    _, height, width, channels = weights.shape
    dense = layer.params.get("stride") == layer.params.get("dilation") == (1, 1)
    return dense and max(height, width) in _WINOGRAD_KERNELS and channels >= _WINOGRAD_CHANNELS


def _overlapping_filters(layer: Layer, inputs: Sequence[Array]) -> int:
    _, height, width, channels = filter_shape(layer, inputs)
    rows, columns = layer.params["stride"]
    return int(math.ceil(height / rows) * math.ceil(width / columns) * channels)


def _shape(layer: Layer, *inputs: Array) -> Shape:
    x, filters = image(layer, inputs[0]), filter_shape(layer, inputs)
    return laid_out(layer, len(x), *_grid(layer, x, filters[1:3]), filters[traits(layer).channel_axis])


def _transposed_shape(layer: Layer, *inputs: Array) -> Shape:
    """The smallest that fits. A layer that is to have a larger one declares it."""
    x, (channels, *kernel, _) = image(layer, inputs[0]), filter_shape(layer, inputs)
    return laid_out(layer, len(x), *transposed_size(layer, x.shape[1:3], kernel), channels)


def _cost(layer: Layer, inputs: Sequence[Shape], output: Shape, *, transposed: bool = False) -> Cost | None:
    if len(inputs[0]) != 4 or len(output) != 4:
        return None
    channel = 1 if layer.params.get("layout") == "NCHW" else 3
    if "weights" in layer.weights or len(inputs) > 1:
        weights = math.prod(layer.weights["weights"].shape if "weights" in layer.weights else inputs[1])
    elif "kernel" in layer.params:  # A DOT prints the kernel's size, and has no weights.
        weights = math.prod(layer.params["kernel"]) * inputs[0][channel] * output[channel]
    else:
        return None
    walked = inputs[0] if transposed else output  # Every weight is used once at each of its places.
    return product_cost(layer, inputs, output, weights * (math.prod(walked) // walked[channel]))


def _convolution_backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    x, gradient = to_nhwc(layer, inputs[0]), channels_last(layer, gradient)
    weights = weights_of(layer, inputs[1:]).astype(np.float32)
    depthwise = traits(layer).weight_axes == "1HWC"
    if (
        weights.shape[1:3] == (1, 1)
        and gradient.shape[2:4] == x.shape[1:3]
        and weights.shape[3] == x.shape[3]
        and not depthwise
    ):
        return [as_laid_out(layer, times(gradient, weights[:, 0, 0]))]
    groups = 1 if depthwise else x.shape[3] // weights.shape[3]
    image = Canvas(layer, x.shape[1:3], gradient.shape[2:4], weights.shape[1:3])
    canvas = image.blank(gradient, weights.shape[3] * groups)
    for i, j, reached in image.taps(canvas):
        if depthwise:
            reached += gradient * weights[0, i, j]
            continue
        parts = zip(
            np.split(reached, groups, -1), np.split(gradient, groups, -1), np.split(weights, groups), strict=True
        )
        for part, own, filters in parts:
            part += times(own, filters[:, i, j])
    found = image.inside(canvas)
    if found.shape[-1] > x.shape[3]:
        found = found.reshape(*found.shape[:-1], x.shape[3], -1).sum(-1)
    return [as_laid_out(layer, found)]


def _transposed_backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    require("groups" not in layer.params, "it has no gradient in groups")
    x, gradient = to_nhwc(layer, inputs[0]), channels_last(layer, gradient)
    weights = weights_of(layer, inputs[1:]).astype(np.float32)
    image = Canvas(layer, gradient.shape[2:4], x.shape[1:3], weights.shape[1:3])
    canvas = image.blank(gradient, gradient.shape[-1])
    image.inside(canvas)[...] = gradient
    return [as_laid_out(layer, np.add.reduce([times(part, weights[:, i, j]) for i, j, part in image.taps(canvas)]))]


def _case(net: CaseBuilder, shape: Shape, kernel: Shape, padding: str, bias: bool, **params: Any) -> Port:
    if "multiplier" in params:
        channels = shape[3] * params.pop("multiplier")
        filters = (1, *kernel, channels)
    else:
        groups = params.pop("groups")
        shape, channels = (*shape[:3], shape[3] * groups), params.pop("channels") * groups
        filters = (channels, *kernel, shape[3] // groups)
    sides = padded_as(padding, shape[1:3], spans(kernel, params["dilation"]), params["stride"])
    weights = drawn_weights(net, filters, channels, bias)
    return net.own(net.values(shape), weights=weights, **sides, **params, layout="NHWC")


def _transposed_case(
    net: CaseBuilder, shape: Shape, kernel: Shape, padding: str, bias: bool, stride: Shape, **more: Any
) -> Port:
    groups, plain = more["groups"], {"groups": 1, "dilation": (1, 1), "output_padding": (0, 0)}
    channels = more.pop("channels")
    x = net.values((*shape[:3], shape[3] * groups))
    weights = drawn_weights(net, (channels * groups, *kernel, shape[3]), channels * groups, bias)
    if rare := {name: value for name, value in more.items() if value != plain[name]}:
        stride = max(stride[0], 1 + more["output_padding"][0]), stride[1]
        return net.own(x, weights=weights, padding=NO_PADDING, stride=stride, layout="NHWC", **rare)
    size = [length * step - (padding == "short" and step > 1) for length, step in zip(shape[1:3], stride, strict=True)]
    output = net.info(x).shaped(None if padding == "valid" else (shape[0], *size, channels))
    sides = NO_PADDING if padding == "valid" else same_padding(size, kernel, stride)
    return net.own(x, output=output, weights=weights, padding=sides, stride=stride, layout="NHWC")


_CHOICES: dict[str, Sequence[Any]] = {
    "shape": IMAGES,
    "kernel": ((3, 3), (1, 1), (2, 2), (5, 5), (1, 3)),
    "stride": ((1, 1), (2, 2), (1, 2), (3, 3)),
    "bias": (True, False),
}
_DILATIONS = ((1, 1), (2, 2), (1, 2))
_FILTERS = Traits(Rounding.MULTIPLIER, Operands.FIXED, filter_terms, windowed=True, weight_axes="OHWI")
_PLAIN = Op(
    "Convolution2d",
    _FILTERS,
    convolution,
    padding_apart,
    _shape,
    _cost,
    _convolution_backward,
    cases(_case, **_CHOICES, padding=PADDINGS, dilation=_DILATIONS, channels=(3, 1, 8, 17), groups=(1, 2)),
    forms=CONVOLUTION,
)
register(
    _PLAIN,
    replace(
        _PLAIN,
        name="DepthwiseConvolution2d",
        traits=replace(_FILTERS, weight_axes="1HWC"),
        kernel=depthwise_convolution,
        cases=cases(_case, **_CHOICES, padding=PADDINGS, dilation=_DILATIONS, multiplier=(1, 2, 3)),
        forms=DEPTHWISE,
    ),
    Op(
        "TransposeConvolution2d",
        replace(_FILTERS, sum_length=_overlapping_filters),
        transpose_convolution,
        _as_plain_transposed,
        _transposed_shape,
        partial(_cost, transposed=True),
        _transposed_backward,
        cases(
            _transposed_case,
            **_CHOICES,
            padding=("same", "valid", "short"),
            channels=(3, 1, 8, 17),
            groups=(1, 2),
            dilation=_DILATIONS,
            output_padding=((0, 0), (1, 0)),
        ),
        rare=_BEYOND_PLAIN,
        forms=TRANSPOSED,
    ),
)
