"""Layers in which an output element depends on one element of each input."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nndump.core import Array, DataType, FloatArray, Layer
from nndump.core.graph import PLUMBING
from nndump.replay.layers.base import Kernel, choose, expect

_erf = np.frompyfunc(math.erf, 1, 1)

# Each takes the values and Arm NN's `a` and `b`. fmax turns NaN into the bound, as Arm NN's clamps do.
_ACTIVATIONS: dict[str, Callable[[FloatArray, float, float], Any]] = {
    "ReLu": lambda x, a, b: np.fmax(x, 0.0),
    "BoundedReLu": lambda x, a, b: _clamp(x, b, a),
    "LeakyReLu": lambda x, a, b: np.where(x > 0, x, a * x),
    "SoftReLu": lambda x, a, b: np.logaddexp(0.0, x),
    "Sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "TanH": lambda x, a, b: a * np.tanh(b * x),
    "Linear": lambda x, a, b: a * x + b,
    "Abs": lambda x, a, b: np.abs(x),
    "Sqrt": lambda x, a, b: np.sqrt(x),
    "Square": lambda x, a, b: x * x,
    "Elu": lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)),
    "HardSwish": lambda x, a, b: x * _clamp(x + 3, 0, 6) / 6,
    "Gelu": lambda x, a, b: x * (1 + np.asarray(_erf(x / math.sqrt(2)), np.float64)) / 2,
    "GeluTanh": lambda x, a, b: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
}
_UNARY: dict[str, Callable[[FloatArray], Array]] = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Exp": np.exp,
    "Log": np.log,
    "LogicalNot": np.logical_not,
    "Neg": np.negative,
    "Round": np.rint,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Zero": np.zeros_like,
}
Binary = Callable[[FloatArray, FloatArray], Array]
_ARITHMETIC: dict[str, Binary] = {
    "SqDiff": lambda x, y: np.square(x - y),
    "Power": np.power,
    "FloorDiv": lambda x, y: np.floor(x / y),
    "FloorMod": np.mod,
    "Atan2": np.arctan2,
}
_COMPARISONS: dict[str, Binary] = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_LOGICAL: dict[str, Binary] = {"LogicalAnd": np.logical_and, "LogicalOr": np.logical_or}


def _clamp(x: FloatArray, low: float, high: float) -> FloatArray:
    raised = np.fmax(x, low)
    return np.fmin(raised, high, out=raised)


def activation(layer: Layer, x: FloatArray) -> FloatArray:
    function = choose(layer, "function", _ACTIVATIONS)
    return np.asarray(function(x, layer.params.get("a", 0.0), layer.params.get("b", 0.0)))


def _broadcasting(operation: Binary | dict[str, Binary]) -> Kernel:
    """A kernel for one operation, or for those that the layer's `operation` picks from."""

    def kernel(layer: Layer, x: FloatArray, y: FloatArray) -> FloatArray:
        if x.shape != y.shape:
            expect(layer, np.broadcast_shapes(x.shape, y.shape))
        return (choose(layer, "operation", operation) if isinstance(operation, dict) else operation)(x, y)

    return kernel


def division(layer: Layer, x: FloatArray, y: FloatArray) -> FloatArray:
    """An integer quotient is truncated when it is stored, unless it is floored here."""
    expect(layer, np.broadcast_shapes(x.shape, y.shape))
    return np.floor(x / y) if layer.params.get("rounding") == "Floor" else x / y


def fake_quantize(layer: Layer, x: FloatArray) -> FloatArray:
    """Rounds to a grid of `bits` between `min` and `max`, which is shifted to have 0 on it."""
    steps = 2 ** min(layer.params["bits"], 32) - 1
    scale = (layer.params["max"] - layer.params["min"]) / steps
    zero_point = min(max(math.floor(0.5 - layer.params["min"] / scale), 0), steps)
    return np.asarray((np.floor(x / scale + zero_point + 0.5).clip(0, steps) - zero_point) * scale)


def cast(layer: Layer, x: FloatArray) -> FloatArray:
    """Reads and sets stored values, whatever they stand for."""
    info = layer.outputs[0]
    if "input_scale" in layer.params:
        x = np.rint(x / layer.params["input_scale"]) + layer.params["input_zero_point"]
    if info.dtype is DataType.BOOLEAN:
        return np.asarray(x != 0, np.float64)
    if info.quantization:
        steps: FloatArray = np.trunc(x) - info.quantization.zero_point
        return steps * info.quantization.scale_array(x.ndim)
    return x


def unchanged(layer: Layer, x: FloatArray) -> FloatArray:
    """Only the type changes, and rounding to it is not a kernel's work."""
    return x


KERNELS: dict[str, Kernel] = {
    "Activation": activation,
    "ElementwiseUnary": lambda layer, x: choose(layer, "operation", _UNARY)(x),
    "Floor": lambda layer, x: np.floor(x),
    "Addition": _broadcasting(np.add),
    "Subtraction": _broadcasting(np.subtract),
    "Multiplication": _broadcasting(np.multiply),
    "Division": division,
    "Maximum": _broadcasting(np.maximum),
    "Minimum": _broadcasting(np.minimum),
    "Prelu": _broadcasting(lambda x, alpha: np.where(x < 0, alpha * x, x)),
    "ElementwiseBinary": _broadcasting(_ARITHMETIC),
    "Comparison": _broadcasting(_COMPARISONS),
    "LogicalBinary": _broadcasting(_LOGICAL),
    "AddN": lambda layer, *terms: np.add.reduce(terms),
    "FakeQuantize": fake_quantize,
    "Cast": cast,
    **dict.fromkeys(("Quantize", "Dequantize", *PLUMBING), unchanged),
}
