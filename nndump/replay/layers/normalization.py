"""Softmax and the normalizations."""

import numpy as np

from nndump.core import FloatArray, Layer
from nndump.replay.layers.base import Kernel, choose, from_nhwc, image, require, to_nhwc, weight
from nndump.replay.layers.pooling import Windows


def _logits(layer: Layer, x: FloatArray) -> FloatArray:
    scaled: FloatArray = x * layer.params["beta"]
    scaled -= scaled.max(axis=layer.params["axis"], keepdims=True)
    return scaled


def softmax(layer: Layer, x: FloatArray) -> FloatArray:
    powers = np.exp(_logits(layer, x))
    powers /= powers.sum(axis=layer.params["axis"], keepdims=True)
    return powers


def log_softmax(layer: Layer, x: FloatArray) -> FloatArray:
    logits = _logits(layer, x)
    logits -= np.log(np.exp(logits).sum(axis=layer.params["axis"], keepdims=True))
    return logits


def batch_normalization(layer: Layer, x: FloatArray) -> FloatArray:
    x = to_nhwc(layer, x)
    mean, variance, beta, gamma = (weight(layer, name).ravel() for name in ("mean", "variance", "beta", "gamma"))
    require(mean.size == variance.size == beta.size == gamma.size == x.shape[-1], "its weights do not fit its channels")
    return from_nhwc(layer, (x - mean) * (gamma / np.sqrt(variance + layer.params["eps"])) + beta)


def instance_normalization(layer: Layer, x: FloatArray) -> FloatArray:
    x = image(layer, x)
    require(x.size, "its input is empty")
    centred = x - x.mean(axis=(1, 2), keepdims=True)
    deviation = np.sqrt(np.square(centred).mean(axis=(1, 2), keepdims=True) + layer.params["eps"])
    return from_nhwc(layer, centred * (layer.params["gamma"] / deviation) + layer.params["beta"])


def l2_channels(layer: Layer, x: FloatArray) -> FloatArray:
    """With channels last. Arm NN gives an input of lower rank leading axes of size 1."""
    return to_nhwc(layer, x.reshape((1,) * (4 - x.ndim) + x.shape))


def l2_normalization(layer: Layer, x: FloatArray) -> FloatArray:
    values = l2_channels(layer, x)
    squares = np.square(values).sum(axis=-1, keepdims=True)
    return from_nhwc(layer, values / np.sqrt(np.maximum(squares, layer.params["eps"]))).reshape(x.shape)


def local_response_normalization(layer: Layer, x: FloatArray) -> FloatArray:
    x = image(layer, x)
    choose(layer, "method", {"LocalBrightness": None})
    require(layer.params["size"] >= 0, "its window size is negative")
    squares = x * x
    for axis in choose(layer, "channels", {"Across": (3,), "Within": (1, 2)}):
        length = x.shape[axis]
        radius = min(layer.params["size"] // 2, length)
        squares = Windows(2 * radius + 1, 1, radius, radius, length).fold(squares, axis, length, np.add, 0.0)
    return from_nhwc(layer, x * (layer.params["k"] + layer.params["alpha"] * squares) ** -layer.params["beta"])


KERNELS: dict[str, Kernel] = {
    "Softmax": softmax,
    "LogSoftmax": log_softmax,
    "BatchNormalization": batch_normalization,
    "InstanceNormalization": instance_normalization,
    "L2Normalization": l2_normalization,
    "Normalization": local_response_normalization,
}
