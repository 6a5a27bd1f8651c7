"""What a correct backend may do to a value: the seeded rounding errors from which the noise band is measured."""

import math
from collections.abc import Container
from functools import lru_cache

import numpy as np

from nndump.core import DataType, FloatArray, Layer, TensorInfo
from nndump.replay.layers import moves_only, sum_length
from nndump.replay.rounding import round_output, storage_type

# Standard deviations, in steps of a quantized output. Requantizing in fixed point moves a value a fraction of a step.
# Kernels that use tables, or divide in integers, are coarser and may truncate, which moves all values the same way.
_EXACT_JITTER, _EXACT_BIAS = 0.15, 0.03
_COARSE_JITTER, _COARSE_BIAS = 0.25, 0.25
_EXACT = {"Addition", "Subtraction", "Multiplication", "Quantize", "BatchMatMul", "FullyConnected"}

# In units of a float's last place. Winograd transforms and polynomial approximations cost float32 about five bits.
_FLOAT32_JITTER, _HALF_JITTER = 32.0, 0.3
# A running sum is rounded at each of n terms, which adds up to sqrt(n / 2) roundings of 0.22 of the last place.
_ACCUMULATION = 0.22 / math.sqrt(2)

_POOL_SLACK = 1 << 16


@lru_cache(maxsize=4)
def _normals(size: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal(size + _POOL_SLACK)


class Jitter:
    """One imaginary correct backend. Pass it to `replay` as `finish`.

    `strength` scales its errors. Layers whose ids are in `half` err as float16 does, whatever they are declared as.
    """

    def __init__(self, seed: int, strength: float = 1.0, half: Container[int] = ()) -> None:
        self._random = np.random.default_rng(seed)
        self._strength = strength
        self._half = half

    def noise(self, shape: tuple[int, ...]) -> FloatArray:
        """Normal noise. Drawing afresh would cost more than the convolutions, so it is a random window on a pool."""
        size, start = math.prod(shape), int(self._random.integers(_POOL_SLACK))
        return _normals(1 << max(size.bit_length() | 3, 15))[start : start + size].reshape(shape)

    def as_printed(self, values: FloatArray, digits: int | None) -> FloatArray:
        """Values that would have printed much the same to this many significant digits."""
        if digits is None:
            return values
        return values * (1 + self._strength * 0.3 * 10.0 ** (1 - digits) * self.noise(values.shape))

    def __call__(self, layer: Layer, slot: int, inputs: list[FloatArray], exact: FloatArray) -> FloatArray:
        if layer.type != "Constant":
            exact = exact + self._strength * self._error(layer, slot, inputs, exact)
        return round_output(layer, slot, exact)

    def _error(self, layer: Layer, slot: int, inputs: list[FloatArray], exact: FloatArray) -> FloatArray | float:
        dtype, quantization = storage_type(layer, slot), layer.outputs[slot].quantization
        if dtype.is_quantized and quantization:
            precise = moves_only(layer) or layer.type in _EXACT or "Convolution" in layer.type
            jitter, bias = (_EXACT_JITTER, _EXACT_BIAS) if precise else (_COARSE_JITTER, _COARSE_BIAS)
            step = quantization.scale_array(exact.ndim)
            # Values that sit on the grid are only being copied, and no backend changes those.
            if moves_only(layer):
                jitter /= 3
            return self.noise(exact.shape) * (jitter * step) + self._random.normal() * bias * step
        if not dtype.is_float or moves_only(layer):
            return 0.0
        if layer.id in self._half:
            dtype = DataType.FLOAT16
        terms = sum_length(layer, inputs)
        places = (_FLOAT32_JITTER if dtype is DataType.FLOAT32 else _HALF_JITTER) + _ACCUMULATION * math.sqrt(terms - 1)
        return places * dtype.epsilon * _magnitude(layer, inputs, exact, terms) * self.noise(exact.shape)


def _magnitude(layer: Layer, inputs: list[FloatArray], exact: FloatArray, terms: int) -> FloatArray:
    """The size of the numbers that were rounded on the way, which cancellation makes larger than the result."""
    finite = np.nan_to_num(exact, nan=0.0, posinf=0.0, neginf=0.0)
    if terms == 1 or layer.type == "Softmax":
        return np.abs(finite)
    partial: FloatArray | float = rms(finite) ** 2
    if "weights" in layer.weights:
        weights = layer.weights["weights"].real
        outputs_last = layer.type == "DepthwiseConvolution2d"
        rows = weights.reshape(-1, weights.shape[-1]).T if outputs_last else weights.reshape(len(weights), -1)
        partial = np.einsum("ij,ij->i", rows, rows) * rms(inputs[0]) ** 2
        if "bias" in layer.weights:
            partial = partial + layer.weights["bias"].real.reshape(-1) ** 2
        if layer.params.get("layout") == "NCHW":
            partial = np.reshape(partial, (-1, 1, 1))
    return np.sqrt(finite * finite + partial)


def rms(values: FloatArray) -> float:
    """The root mean square of the finite values."""
    with np.errstate(all="ignore"):
        total = float(np.vdot(values, values))
        if not math.isfinite(total):
            values = values[np.isfinite(values)]
            total = float(np.vdot(values, values))
    return math.sqrt(total / values.size) if values.size else 0.0


def last_place(info: TensorInfo, expected: FloatArray, digits: int | None = None) -> FloatArray | float:
    """The error that is always allowed: one step of a quantized type, or the last places of a float."""
    if info.dtype and info.dtype.is_quantized and info.quantization:
        return info.quantization.scale_array(expected.ndim) * 1.001
    if not info.dtype or not info.dtype.is_float:
        return 0.0
    relative = 2 * info.dtype.epsilon + (0.5 * 10.0 ** (1 - digits) if digits else 0.0)
    # Mobile GPUs flush subnormal float16 values to zero.
    flushed = 2.0**-14 if info.dtype is DataType.FLOAT16 else 2.0**-126
    size = np.nan_to_num(np.abs(expected), posinf=0.0)
    allowed: FloatArray = relative * size + info.dtype.epsilon * rms(expected) + np.where(size < flushed, size, 0.0)
    return allowed
