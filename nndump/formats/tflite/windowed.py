"""Operators with weights or a sliding window. TFLite's SAME and VALID become explicit padding."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nndump.core import DataType, Quantization, Tensor
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.operands import Operand
from nndump.formats.tflite.steps import (
    NoCounterpart,
    Step,
    Translator,
    hybrid_weights,
    input_quantization,
    is_hybrid,
    operand,
    single,
)

_SAME = 0


def _padding(op: Operator, image: Operand, reach: tuple[int, int]) -> tuple[int, ...]:
    """(top, bottom, left, right) for windows that span `reach`. An odd element goes after."""
    padding: list[int] = []
    for size, span, stride in zip(image.shape[1:3], reach, _stride(op), strict=True):
        total = max(0, (size - 1) // stride * stride + span - size) if op.options["Padding"] == _SAME else 0
        padding += total // 2, total - total // 2
    return tuple(padding)


def _stride(op: Operator) -> tuple[int, int]:
    return op.options["StrideH"], op.options["StrideW"]


def _scaled_bias(bias: Tensor, x: Operand, weights: Operand) -> Tensor:
    """An integer bias counts in steps of the input's scale times the weights'."""
    of_input, of_weights = x.info.quantization, weights.info.quantization
    if bias.dtype not in (DataType.SIGNED32, DataType.SIGNED64) or not of_input or not of_weights:
        return bias
    if len(of_weights.scales) not in (1, bias.data.size) or len(bias.shape) != 1:
        raise NoCounterpart
    with np.errstate(all="ignore"):
        scales = np.array(of_weights.scales, np.float32) * np.float32(of_input.scales[0])
    quantization = Quantization(tuple(scales.tolist()), 0, None if of_weights.axis is None else 0)
    return Tensor(bias.data, replace(bias.info, quantization=quantization))


def _weighted(
    kind: str, x: Operand, weights: Operand, rest: tuple[Operand | None, ...], asymmetric: bool, **params: Any
) -> Step:
    """`asymmetric` is how LiteRT rounds a float input if the weights are quantized."""
    bias = rest[0] if rest else None
    computed = tuple(each for each in (weights, bias) if each and each.value is None)
    held = {"weights": weights.value} if weights.value else {}
    if is_hybrid(x, weights):
        held = {name: hybrid_weights(tensor) for name, tensor in held.items()}
        params |= input_quantization(asymmetric)
    if bias and bias.value:
        held["bias"] = _scaled_bias(bias.value, x, weights)
    elif bias and x.info.quantization:
        raise NoCounterpart  # A computed integer bias would arrive without its scale.
    return Step(kind, (x, *computed), params, held)


def _convolution(kind: str, op: Operator) -> Step:
    x, weights = operand(op, 0), operand(op, 1)
    dilation = op.options["DilationHFactor"], op.options["DilationWFactor"]
    _, height, width, _ = weights.shape
    padding = _padding(op, x, ((height - 1) * dilation[0] + 1, (width - 1) * dilation[1] + 1))
    params = {"padding": padding, "stride": _stride(op), "dilation": dilation, "layout": "NHWC"}
    scales = set(weights.info.quantization.scales) if weights.info.quantization else ()
    plain = kind == "Convolution2d" and len(scales) == 1 and weights.shape[3] == x.shape[3]
    return _weighted(kind, x, weights, op.inputs[2:], not plain, **params)


def _transpose_convolution(op: Operator) -> Step:
    weights, x, result = operand(op, 1), operand(op, 2), op.outputs[0]
    _, height, width, _ = weights.shape
    # The padding is that of the convolution which would take the result back to the input.
    padding = _padding(op, result, (height, width))
    params = {"padding": padding, "stride": _stride(op), "layout": "NHWC"}
    return _weighted("TransposeConvolution2d", x, weights, op.inputs[3:], True, **params)


def _fully_connected(op: Operator) -> Step:
    if op.options.get("WeightsFormat"):
        raise NoCounterpart
    weights = operand(op, 1)
    params = {} if weights.value else {"transpose_weights": True}
    asymmetric = bool(op.options.get("AsymmetricQuantizeInputs"))
    return _weighted("FullyConnected", operand(op, 0), weights, op.inputs[2:], asymmetric, **params)


def _pooling(method: str, op: Operator) -> Step:
    size = op.options["FilterHeight"], op.options["FilterWidth"]
    window = {"size": size, "padding": _padding(op, operand(op, 0), size), "stride": _stride(op)}
    return single("Pooling2d", op, method=method, **window, rounding="Floor", padding_method="Exclude", layout="NHWC")


TRANSLATORS: dict[str, Translator] = {
    "CONV_2D": partial(_convolution, "Convolution2d"),
    "DEPTHWISE_CONV_2D": partial(_convolution, "DepthwiseConvolution2d"),
    "TRANSPOSE_CONV": _transpose_convolution,
    "FULLY_CONNECTED": _fully_connected,
    "AVERAGE_POOL_2D": partial(_pooling, "Average"),
    "MAX_POOL_2D": partial(_pooling, "Max"),
    "L2_POOL_2D": partial(_pooling, "L2"),
}
