"""Weights as each release stores them, to the graph model's layouts and back."""

from dataclasses import replace

import numpy as np

from nndump.core import Array, Layer, NndumpError, Quantization, Tensor, TensorInfo

WEIGHTED = ("Convolution2d", "DepthwiseConvolution2d", "TransposeConvolution2d", "FullyConnected", "Convolution3d")


def from_file(layer: Layer, weights: Tensor, *, old_depthwise: bool) -> Tensor:
    rank = {"FullyConnected": 2, "Convolution3d": 5}.get(layer.type, 4)
    if len(weights.shape) != rank:
        raise NndumpError(f"its weights have the shape {weights.info.shape_text}, where {rank} axes are needed")
    if layer.type == "DepthwiseConvolution2d":
        return _depthwise_from_file(weights, old_depthwise)
    if layer.type == "FullyConnected" and not layer.params["transpose_weights"]:
        return _transposed(checked(weights), (1, 0))
    if layer.params.get("layout") == "NCHW":
        return _transposed(checked(weights), (0, 2, 3, 1))
    return checked(weights)


def to_file(layer: Layer, weights: Tensor, source: TensorInfo, *, old_depthwise: bool) -> Tensor:
    channels_first = layer.params.get("layout") == "NCHW"
    if layer.type != "DepthwiseConvolution2d":
        return _transposed(weights, (0, 3, 1, 2)) if channels_first else weights
    if not old_depthwise:
        return weights
    _, height, width, outputs = weights.shape
    channels = source.shape[1 if channels_first else -1] if source.shape else None
    return _with_axis(weights, weights.data.reshape(height, width, channels or outputs, -1).transpose(3, 2, 0, 1), 0)


def _depthwise_from_file(weights: Tensor, old: bool) -> Tensor:
    data, quantization = weights.data, weights.info.quantization
    if old:
        multiplier, channels, height, width = weights.shape
        data = data.transpose(2, 3, 1, 0).reshape(1, height, width, -1)
        # One scale for each output channel is usual, whichever axis the file names.
        if (
            quantization
            and quantization.axis in (0, 1)
            and len(quantization.scales) == weights.shape[quantization.axis]
        ):
            grid = np.broadcast_to(quantization.scale_array(2), (multiplier, channels))
            spread = replace(quantization, scales=tuple(grid.T.ravel().tolist()))
            weights = Tensor(weights.data, replace(weights.info, quantization=spread))
    return checked(_with_axis(weights, data, 3))


def bias_from_file(bias: Tensor, source: TensorInfo, weights: TensorInfo) -> Tensor:
    flat = Tensor(bias.data.reshape(-1), TensorInfo(None, bias.dtype, bias_quantization(bias.info, source, weights)))
    return checked(_with_axis(flat, flat.data, 0))


def bias_quantization(bias: TensorInfo, source: TensorInfo, weights: TensorInfo) -> Quantization | None:
    """NNAPI gives a per-channel bias the scale 0, which stands for the input's scale times each of the weights'."""
    stated = bias.quantization
    if not stated or any(stated.scales):
        return stated and replace(stated, axis=None if stated.axis is None else 0)
    if not (source.quantization and weights.quantization):
        return None
    scales = np.float32(source.quantization.scales[0]) * np.array(weights.quantization.scales, np.float32)
    return Quantization(tuple(scales.tolist()), 0, None if len(scales) == 1 else 0)


def checked(tensor: Tensor) -> Tensor:
    check_scales(tensor.info)
    return tensor


def check_scales(info: TensorInfo) -> None:
    if info.quantization and info.shape and (axis := info.quantization.axis) is not None:
        scales = len(info.quantization.scales)
        if axis >= len(info.shape) or info.shape[axis] not in (scales, None):
            raise NndumpError(f"a tensor of shape {info.shape_text} has {scales} scales on axis {axis}")


def _transposed(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    axis = tensor.info.quantization.axis if tensor.info.quantization else None
    return _with_axis(tensor, tensor.data.transpose(axes), axes.index(axis or 0))


def _with_axis(tensor: Tensor, data: Array, axis: int) -> Tensor:
    quantization = tensor.info.quantization
    if quantization and quantization.axis is not None:
        quantization = replace(quantization, axis=axis)
    return Tensor(data, TensorInfo(data.shape, tensor.dtype, quantization))
