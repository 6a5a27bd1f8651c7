"""Layers that sum products: convolutions, fully connected and matrix multiplication."""

import math

import numpy as np

from nndump.core import FloatArray, Layer
from nndump.replay.layers.base import (
    Kernel,
    UnsupportedLayer,
    affordable,
    channels_first,
    declared_shape,
    expect,
    expect_nhwc,
    from_nhwc,
    image,
    padded,
    require,
    weight,
)
from nndump.replay.layers.hybrid import as_multiplied

# Patches are gathered this many values at a time, which bounds memory and stays near the cache.
_BAND = 2**19


def weights_and_bias(layer: Layer, computed: tuple[FloatArray, ...]) -> tuple[FloatArray, FloatArray | None]:
    """Constant or computed, in the layout of constant ones. `computed` is the inputs after the first."""
    if "weights" in layer.weights or not computed:
        weights = weight(layer, "weights")
    else:
        weights, computed = computed[0], computed[1:]
        if layer.type == "FullyConnected":
            weights = weights if layer.params.get("transpose_weights") else weights.T
        elif layer.type != "DepthwiseConvolution2d" and channels_first(layer):
            weights = np.moveaxis(weights, 1, -1)
    if "bias" in layer.weights:
        return weights, weight(layer, "bias")
    return weights, computed[-1] if computed else None


def _biased(sums: FloatArray, bias: FloatArray | None) -> FloatArray:
    if bias is not None:
        if bias.size != sums.shape[-1]:
            raise UnsupportedLayer(f"it has {bias.size} biases for {sums.shape[-1]} channels")
        sums += bias.reshape(-1)
    return sums


def _misfit(weights: FloatArray, x: FloatArray) -> UnsupportedLayer:
    return UnsupportedLayer(f"weights of shape {list(weights.shape)} do not fit an input of shape {list(x.shape)}")


def _samples(layer: Layer, x: FloatArray) -> FloatArray:
    """A convolution's input, as NHWC."""
    return as_multiplied(layer, image(layer, x))


def patches_of(layer: Layer, x: FloatArray, kernel: tuple[int, ...], channels_out: int) -> FloatArray:
    """A view [N, out H, out W, kernel H, kernel W, C] of what each output element reads."""
    top, bottom, left, right = layer.params["padding"]
    stride_y, stride_x = layer.params["stride"]
    dilation_y, dilation_x = layer.params.get("dilation", (1, 1))
    require(min(stride_y, stride_x, dilation_y, dilation_x, *kernel) > 0, "a stride, dilation or kernel size is 0")
    batch, height, width, channels = x.shape
    rows = (top + height + bottom - (kernel[0] - 1) * dilation_y - 1) // stride_y + 1
    columns = (left + width + right - (kernel[1] - 1) * dilation_x - 1) // stride_x + 1
    require(rows > 0 and columns > 0, "its kernel is larger than its padded input")
    expect_nhwc(layer, batch, rows, columns, channels_out)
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
    weights, bias = weights_and_bias(layer, computed)
    if weights.ndim != 4 or not weights.size or not x.size:
        raise _misfit(weights, x)
    groups, stray = divmod(x.shape[3], weights.shape[3])
    if stray or len(weights) % groups:
        raise _misfit(weights, x)
    patches = patches_of(layer, x, weights.shape[1:3], len(weights))
    if groups == 1:
        sums = _correlate(patches, weights)
    else:
        sums = np.concatenate(list(map(_correlate, np.split(patches, groups, -1), np.split(weights, groups))), -1)
    return from_nhwc(layer, _biased(sums, bias))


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
    weights, bias = weights_and_bias(layer, computed)
    if weights.ndim != 4 or len(weights) != 1 or weights.shape[3] % x.shape[3]:
        raise _misfit(weights, x)
    channels = weights.shape[3]
    if channels != x.shape[3]:
        affordable((*x.shape[:3], channels))
        x = np.repeat(x, channels // x.shape[3], axis=3)
    patches = patches_of(layer, x, weights.shape[1:3], channels)
    return from_nhwc(layer, _biased(_correlate_channels(patches, weights[0]), bias))


def transpose_convolution(layer: Layer, x: FloatArray, *computed: FloatArray) -> FloatArray:
    x = _samples(layer, x)
    weights, bias = weights_and_bias(layer, computed)
    if weights.ndim != 4 or weights.shape[3] != x.shape[3]:
        raise _misfit(weights, x)
    top, bottom, left, right = layer.params["padding"]
    stride_y, stride_x = layer.params["stride"]
    require(min(stride_y, stride_x) > 0 and min(top, left) >= 0, "a stride is 0 or its padding is negative")
    batch, height, width, _ = x.shape
    channels, kernel_y, kernel_x, _ = weights.shape
    full_y, full_x = (height - 1) * stride_y + kernel_y, (width - 1) * stride_x + kernel_x
    rows, columns = full_y - top - bottom, full_x - left - right
    if shape := declared_shape(layer):
        # Up to `stride` output sizes convolve back to one input size, and only the declared shape says which is meant.
        wanted_y, wanted_x = shape[2:] if channels_first(layer) else shape[1:3]
        rows = wanted_y if 0 < wanted_y - rows < stride_y else rows
        columns = wanted_x if 0 < wanted_x - columns < stride_x else columns
    expect_nhwc(layer, batch, rows, columns, channels)
    canvas = (batch, max(full_y, top + rows), max(full_x, left + columns), channels)
    affordable(canvas)
    sums = np.zeros(canvas)
    pixels = x.reshape(-1, x.shape[3])
    for i, j in np.ndindex(kernel_y, kernel_x):
        reached = sums[:, i::stride_y, j::stride_x][:, :height, :width]
        reached += (pixels @ weights[:, i, j].T).reshape(reached.shape)
    return from_nhwc(layer, _biased(sums[:, top : top + rows, left : left + columns], bias))


def fully_connected(layer: Layer, x: FloatArray, *computed: FloatArray) -> FloatArray:
    weights, bias = weights_and_bias(layer, computed)
    if weights.ndim != 2 or not weights.size or x.size % weights.shape[1]:
        raise _misfit(weights, x)
    declared = layer.outputs[0].shape
    keeps_rank = declared is not None and len(declared) != 2  # TFLite's keep_num_dims.
    shape = (*x.shape[:-1], len(weights)) if keeps_rank else (x.size // weights.shape[1], len(weights))
    expect(layer, shape)
    x = as_multiplied(layer, x)
    return _biased(x.reshape(-1, weights.shape[1]) @ weights.T, bias).reshape(shape)


def _adjugate(x: FloatArray) -> FloatArray:
    """Arm NN's "adjoint" is the transposed matrix of cofactors. Through the SVD, singular matrices have one too."""
    require(x.shape[-1] == x.shape[-2], "it takes the adjoint of a matrix that is not square")
    u, singular, vt = np.linalg.svd(x)
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1.0, singular[..., None, :]).prod(-1)
    signed = others * np.linalg.det(u @ vt)[..., None]
    return np.asarray((vt.mT * signed[..., None, :]) @ u.mT)


def matmul_operand(layer: Layer, values: FloatArray, side: str) -> FloatArray:
    require(values.ndim >= 2, "an input is not a matrix")
    if layer.params.get(f"transpose_{side}"):
        return values.mT
    return _adjugate(values) if layer.params.get(f"adjoint_{side}") else values


def batch_matmul(layer: Layer, x: FloatArray, y: FloatArray) -> FloatArray:
    x, y = matmul_operand(layer, x, "x"), matmul_operand(layer, y, "y")
    require(x.shape[-1] == y.shape[-2], "its matrices have different inner sizes")
    expect(layer, (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]))
    return as_multiplied(layer, x) @ y


KERNELS: dict[str, Kernel] = {
    "Convolution2d": convolution,
    "DepthwiseConvolution2d": depthwise_convolution,
    "TransposeConvolution2d": transpose_convolution,
    "FullyConnected": fully_connected,
    "BatchMatMul": batch_matmul,
}
