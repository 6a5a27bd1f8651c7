"""What the layers that sum products share: their weights, their bias, and inputs that are rounded on the way.

In a dynamic-range layer the weights are quantized, and each float input is rounded to 8 bits of its own range.
"""

import math
from collections.abc import Sequence

import numpy as np

from nndump.core import Array, DataType, FloatArray, Layer, Quantization, Tensor, TensorInfo
from nndump.ops.base import UnsupportedLayer, blank, channels_first, choose, weight
from nndump.ops.cases import CaseBuilder
from nndump.ops.record import Cost, Shape, traits

ROUNDING, UNROUNDED = "input_quantization", "Unrounded"  # The parameter that says how, and its value for not at all.


def computed_weights(layer: Layer, weights: Array) -> Array:
    """In the layout of constant ones."""
    axes = traits(layer).weight_axes
    if axes == "OI":
        return weights if layer.params.get("transpose_weights") else weights.T
    return np.moveaxis(weights, 1, -1) if axes == "OHWI" and channels_first(layer) else weights


def weights_of(layer: Layer, computed: Sequence[FloatArray]) -> FloatArray:
    """`computed` is the inputs after the first."""
    is_constant = "weights" in layer.weights or not computed
    return weight(layer, "weights") if is_constant else computed_weights(layer, computed[0])


def filter_shape(layer: Layer, inputs: Sequence[Array]) -> Shape:
    """In the order of `weight_axes`, whether the weights are constant or computed."""
    return (layer.weights.get("weights") or computed_weights(layer, blank(inputs[1].shape))).shape


def filter_terms(layer: Layer, inputs: Sequence[Array]) -> int:
    shape = filter_shape(layer, inputs)
    return math.prod(shape) // max(shape[traits(layer).channel_axis], 1)


def bias_of(layer: Layer, computed: Sequence[FloatArray]) -> FloatArray | None:
    if "bias" in layer.weights:
        return weight(layer, "bias")
    if len(computed) <= ("weights" not in layer.weights):
        return None
    return computed[-1] * np.array(layer.params["bias_scales"]) if "bias_scales" in layer.params else computed[-1]


def biased(layer: Layer, sums: FloatArray, computed: Sequence[FloatArray]) -> FloatArray:
    if (bias := bias_of(layer, computed)) is not None:
        if bias.size != sums.shape[-1]:
            raise UnsupportedLayer(f"it has {bias.size} biases for {sums.shape[-1]} channels")
        sums += bias.reshape(-1)
    return sums


def bias_info(source: TensorInfo, weights: TensorInfo) -> TensorInfo:
    """The type of a bias that suits this input and these weights. Kernels work its scales out in float32."""
    if not source.step or not weights.quantization:
        return TensorInfo(None, source.dtype)
    with np.errstate(all="ignore"):
        scales = np.array(weights.quantization.scales, np.float32) * np.float32(source.step)
    dtype = DataType.SIGNED64 if source.dtype is DataType.QSYMM_S16 else DataType.SIGNED32
    axis = None if weights.quantization.axis is None else 0
    return TensorInfo(None, dtype, Quantization(tuple(scales.tolist()), 0, axis))


def misfit(weights: Shape, x: Array) -> UnsupportedLayer:
    return UnsupportedLayer(f"weights of shape {list(weights)} do not fit an input of shape {list(x.shape)}")


def product_cost(layer: Layer, inputs: Sequence[Shape], output: Shape, macs: int) -> Cost:
    has_bias = "bias" in layer.weights or len(inputs) > 2 or bool(layer.params.get("bias_enabled"))
    return Cost(macs, 2 * macs + math.prod(output) * (has_bias + ("fused_function" in layer.params)))


def drawn_weights(net: CaseBuilder, shape: Shape, channels: int, bias: bool) -> dict[str, Tensor]:
    """For a case, of a size that keeps the output near the input's. Channels differ in it, so their scales do too."""
    reach = math.sqrt(3 * channels / math.prod(shape))
    gains = net.drawn((channels,), 0.4, 1.5).data.reshape(-1 if shape[0] != channels else (-1, *[1] * len(shape[1:])))
    weights = {"weights": Tensor(net.drawn(shape, -reach, reach).data * gains)}
    return weights | ({"bias": net.drawn((channels,), -net.gain, net.gain)} if bias else {})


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


def _per_tensor(rows: Array) -> tuple[Array, Array]:
    """As ONNX's DynamicQuantizeLinear."""
    low = rows.min(initial=0)
    scale = (rows.max(initial=0) - low) / np.float32(255)
    zero_point = np.rint(-low / scale)
    return (np.rint(rows / scale) + zero_point).clip(0, 255) - zero_point, np.asarray(scale)


def _asymmetric_to_even(rows: Array) -> tuple[Array, Array]:
    """XNNPACK's: all in float32, and the zero point is added after the rounding."""
    low, high = rows.min(axis=1, keepdims=True, initial=0), rows.max(axis=1, keepdims=True, initial=0)
    factor = np.float32(255) / (high - low)
    from_low = (low * factor - 128) + (high * factor + 127) > 0
    zero_point = np.rint(np.where(from_low, -128 - low * factor, 127 - high * factor).clip(-128, 127))
    return (np.rint(rows * factor) + zero_point).clip(-128, 127) - zero_point, 1 / factor


_ROUNDINGS = {
    "Symmetric": _symmetric,
    "Asymmetric": _asymmetric,
    "AsymmetricToEven": _asymmetric_to_even,
    "AsymmetricToEvenByPixel": _asymmetric_to_even,
    "PerTensor": _per_tensor,
}


def _is_pointwise(layer: Layer, x: FloatArray) -> bool:
    """A convolution that a backend may run as a fully connected layer on each pixel."""
    is_dense = layer.weights["weights"].shape[1:] == (1, 1, x.shape[-1]) and layer.params.get("layout") != "NCHW"
    return is_dense and tuple(layer.params["stride"]) == (1, 1) and not any(layer.params["padding"])


def as_rows(layer: Layer, x: FloatArray) -> FloatArray:
    """With one row for each run of values that share a scale: an image, or a vector that is multiplied."""
    if layer.params.get("input_quantization") == "PerTensor":
        return x.reshape(1, -1)
    if layer.params.get(ROUNDING) == "AsymmetricToEvenByPixel" and _is_pointwise(layer, x):
        return x.reshape(-1, x.shape[-1])
    if traits(layer).windowed:
        return x.reshape(len(x), -1)
    flattens = traits(layer).weight_axes == "OI" and "weights" in layer.weights
    return x.reshape(-1, layer.weights["weights"].shape[1] if flattens else x.shape[-1])


def as_multiplied(layer: Layer, x: FloatArray) -> FloatArray:
    """The values that the weights meet."""
    if layer.params.get(ROUNDING, UNROUNDED) == UNROUNDED:
        return x
    quantize = choose(layer, ROUNDING, _ROUNDINGS)
    steps, scale = quantize(as_rows(layer, x).astype(np.float32))  # Kernels do this in float32, which decides ties.
    return np.where(scale == 0, 0.0, steps * scale.astype(np.float64)).reshape(x.shape)
