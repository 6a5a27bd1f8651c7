"""Dynamic-range layers: the weights have 8 bits, and each float input is rounded to 8 bits of its own range."""

import numpy as np

from nndump.core import Array, FloatArray, Layer
from nndump.core.ops import spec
from nndump.replay.layers.base import choose


def _nearest(values: Array) -> Array:
    return np.asarray(np.trunc(values + np.copysign(0.5, values, dtype=np.float64)))


def _symmetric(rows: Array) -> tuple[Array, Array]:
    reach = np.abs(rows).max(axis=1, keepdims=True, initial=0)
    return _nearest(rows * (np.float32(127) / reach)), reach / np.float32(127)


def _asymmetric(rows: Array) -> tuple[Array, Array]:
    low = rows.min(axis=1, keepdims=True, initial=0).astype(np.float64)
    scale = (rows.max(axis=1, keepdims=True, initial=0) - low) / 255
    zero_point = _nearest(-128 - low / scale).astype(np.float32)
    scale = scale.astype(np.float32)
    return _nearest(zero_point + rows * (1 / scale)).clip(-128, 127) - zero_point, scale


def as_rows(layer: Layer, x: FloatArray) -> FloatArray:
    """With one row for each run of values that share a scale: an image, or a vector that is multiplied."""
    if spec(layer).windowed:
        return x.reshape(len(x), -1)
    flattens = layer.type == "FullyConnected" and "weights" in layer.weights
    return x.reshape(-1, layer.weights["weights"].shape[1] if flattens else x.shape[-1])


def as_multiplied(layer: Layer, x: FloatArray) -> FloatArray:
    """The values that the weights meet."""
    if "input_quantization" not in layer.params:
        return x
    quantize = choose(layer, "input_quantization", {"Symmetric": _symmetric, "Asymmetric": _asymmetric})
    steps, scale = quantize(as_rows(layer, x).astype(np.float32))  # Kernels do this in float32, which decides ties.
    return np.where(scale == 0, 0.0, steps * scale.astype(np.float64)).reshape(x.shape)
