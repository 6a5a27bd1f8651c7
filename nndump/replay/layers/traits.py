"""How much rounding a layer can add: how long its sums are, and whether it does arithmetic at all."""

import math
from collections.abc import Sequence

from nndump.core import FloatArray, Layer
from nndump.core.graph import PLUMBING
from nndump.replay.layers import blocks, movement
from nndump.replay.layers.base import image
from nndump.replay.layers.linear import matmul_operand, weights_and_bias
from nndump.replay.layers.normalization import l2_channels

_MOVERS = frozenset({*movement.KERNELS, *blocks.KERNELS, *PLUMBING, "Maximum", "Minimum"})
_MOVING_CHOICES = {
    "Activation": ("function", ("ReLu", "BoundedReLu")),
    "Pooling2d": ("method", ("Max",)),
    "Reduce": ("operation", ("Max", "Min")),
    "Resize": ("method", ("NearestNeighbor",)),
}


def moves_only(layer: Layer) -> bool:
    """Whether each output is a copy of an input value or of a constant. It may still be stored at another scale."""
    if layer.type in _MOVING_CHOICES:
        parameter, choices = _MOVING_CHOICES[layer.type]
        return layer.params.get(parameter) in choices
    return layer.type in _MOVERS


def sum_length(layer: Layer, inputs: Sequence[FloatArray]) -> int:
    """The most terms accumulated for one output element, bias aside, or 1. For a layer that `compute` accepts."""
    return 1 if moves_only(layer) else max(1, _terms(layer, inputs))


def _terms(layer: Layer, inputs: Sequence[FloatArray]) -> int:
    params, x = layer.params, inputs[0]
    match layer.type:
        case "Convolution2d" | "FullyConnected":
            return math.prod(weights_and_bias(layer, tuple(inputs[1:]))[0].shape[1:])
        case "DepthwiseConvolution2d":
            return math.prod(weights_and_bias(layer, tuple(inputs[1:]))[0].shape[1:3])
        case "TransposeConvolution2d":
            _, height, width, channels = weights_and_bias(layer, tuple(inputs[1:]))[0].shape
            return int(math.ceil(height / params["stride"][0]) * math.ceil(width / params["stride"][1]) * channels)
        case "BatchMatMul":
            return int(matmul_operand(layer, x, "x").shape[-1])
        case "Pooling2d":
            return int(math.prod(params["size"]))
        case "Mean" | "Reduce":
            return int(math.prod(x.shape[axis] for axis in params["axes"]))
        case "Softmax" | "LogSoftmax":
            return int(x.shape[params["axis"]])
        case "InstanceNormalization":
            return math.prod(image(layer, x).shape[1:3])
        case "L2Normalization":
            return int(l2_channels(layer, x).shape[-1])
        case "Normalization":
            return int(params["size"] ** (2 if params["channels"] == "Within" else 1))
        case "Resize":
            return 4
    return 1
