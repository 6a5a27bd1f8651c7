"""Layers in which an output element depends on one element of each input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from nndump.core import Array, DataType, FloatArray, Layer, Port, Quantization, Tensor, TensorInfo
from nndump.core.graph import PLUMBING
from nndump.ops.base import broadcast_shape, choose, expect, require, same_shape
from nndump.ops.builder import GraphBuilder
from nndump.ops.cases import RANKS, CaseBuilder, Cases, alone, cases
from nndump.ops.erf import erf
from nndump.ops.forms.formulas import ACTIVATION, FORMULA
from nndump.ops.gradients import by_slope, passed_on, summed_to
from nndump.ops.record import (
    CURVE,
    FREE,
    MOVE,
    STEPPED,
    Backward,
    Cost,
    Gradients,
    Kernel,
    Kinds,
    Op,
    Operands,
    Rounding,
    Shape,
    Traits,
    moves_only,
    per_value,
    register,
)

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
    "Gelu": lambda x, a, b: x * (1 + erf(x / math.sqrt(2))) / 2,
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


def _spelt_out(builder: GraphBuilder, layer: Layer) -> Port:
    """The activations that take Arm NN's `a` and `b` as factors or bounds, or that few formats have."""
    (x,), function, a, b = layer.inputs, layer.params["function"], layer.params["a"], layer.params["b"]
    require(not layer.outputs[0].quantization, "it has no simpler form in integers")

    def with_number(kind: str, x: Port, number: float) -> Port:
        return builder.add(kind, x, builder.constant(number))

    if function == "BoundedReLu":
        return with_number("Minimum", with_number("Maximum", x, b), a)
    if function == "Linear":
        return with_number("Addition", with_number("Multiplication", x, a), b)
    if function == "TanH" and (a, b) != (1, 1):
        plain = builder.add("Activation", with_number("Multiplication", x, b), function="TanH", a=1.0, b=1.0)
        return with_number("Multiplication", plain, a)
    require(function == "SoftReLu", "it has no simpler form")
    power = builder.add("ElementwiseUnary", x, operation="Exp")
    return builder.add("ElementwiseUnary", with_number("Addition", power, 1.0), operation="Log")


def _in_pairs(builder: GraphBuilder, layer: Layer) -> Port:
    return reduce(partial(builder.add, "Addition", output=layer.outputs[0]), layer.inputs)


def _activation_backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    if not moves_only(layer):
        return by_slope(layer, inputs, output, gradient)
    return [gradient * (output == inputs[0])]


def _sum_backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    return [summed_to(x.shape, gradient) for x in inputs]


_ARGUMENTS = {"BoundedReLu": (6.0, 0.0), "TanH": (1.0, 1.0), "Elu": (1.0, 0.0), "Linear": (1.5, 0.25)}
_POSITIVE = ("Sqrt", "Rsqrt", "Log", "Power")


def _activation_case(net: CaseBuilder, shape: Shape, function: str | tuple[str, float, float]) -> Port:
    name, a, b = (function, *_ARGUMENTS.get(function, (0.0, 0.0))) if isinstance(function, str) else function
    return net.own(net.values(shape, 0.1 if name in _POSITIVE else -8, 8), function=name, a=a, b=b)


def _unary_case(net: CaseBuilder, shape: Shape, operation: str) -> Port:
    x = net.flags(shape) if operation == "LogicalNot" else net.values(shape, 0.1 if operation in _POSITIVE else -3, 3)
    return net.own(x, operation=operation)


def _binary_case(net: CaseBuilder, shape: Shape, other: str, constant: str, first: bool, **params: Any) -> Port:
    """`other` is how one operand is smaller, and that one is `first` or second."""
    smaller = {"same": shape, "channels": shape[-1:], "one": (1,), "rows": (*shape[:-1], 1), "lower": shape[1:] or (1,)}
    smaller |= {
        "itself": shape,
        "own sigmoid": shape,
        "spread channels": (*(1 for _ in shape[1:]), shape[-1]),
        "scalar": (),
    }
    smaller |= {"each batch": (shape[0], *smaller["spread channels"][1:]), "one batch": (1, *shape[1:])}
    smaller["one row"] = (*(1 for _ in shape[2:]), *shape[-2:])
    shapes = [smaller["rows"], smaller["spread channels"]] if other == "both" else [shape, smaller[other]]
    shapes = shapes[::-1] if first else shapes
    if other == "scalar":  # As converters write one.
        require(net.kind != "LogicalBinary", "its operands are no constants")
        constant = "first" if first else "second"
    if net.kind == "LogicalBinary":
        return net.own(*map(net.flags, shapes), **params)
    divides = net.kind == "Division" or params.get("operation") in ("FloorDiv", "FloorMod")
    x = net.values(shapes[0], 0.2 if params.get("operation") in _POSITIVE else -2, 2, constant=constant == "first")
    require(other != "itself" or (constant == "none" and not divides), "it needs two operands")
    if other == "own sigmoid":
        require(constant == "none" and net.kind == "Multiplication", "only a swish has such an operand")
        return net.own(*(x, net.add("Activation", x, function="Sigmoid", a=0.0, b=0.0))[:: -1 if first else 1])
    y = x if other == "itself" else net.values(shapes[1], 0.5 if divides else -1, 3, constant=constant == "second")
    return net.own(x, y, gives=DataType.BOOLEAN if net.kind == "Comparison" else None, **params)


def _binary_cases(**choices: Sequence[Any]) -> Cases:
    smaller = ("same", "channels", "one", "scalar", "rows", "lower", "spread channels", "each batch", "one batch")
    others = (*smaller, "one row", "both", "itself", "own sigmoid")
    constants = ("none", "second", "first")
    return cases(_binary_case, shape=RANKS, other=others, constant=constants, first=(False, True), **choices)


def _quantizing_case(net: CaseBuilder, shape: Shape, dtype: DataType) -> Port:
    low, high = dtype.limits
    zero_point = 0 if dtype is DataType.QSYMM_S16 else int(low) + 100
    info = TensorInfo(shape, dtype, Quantization.per_tensor(4 / (high - low + 1), zero_point))
    if net.kind == "Quantize":
        return net.own(net.values(shape), output=info)
    return net.own(net.given(Tensor.from_real(net.drawn(shape), info)), gives=DataType.FLOAT32)


def _pointwise(
    name: str, traits: Traits, kernel: Kernel, ops: int, gradient: Backward | None, found: Cases | None, **more: Any
) -> Op:
    cost, traits = per_value(ops) if ops else FREE, replace(traits, elementwise=True)
    if kinds := more.get("kinds"):
        more["kinds"] = Kinds(kinds[0], {kind: replace(own, elementwise=True) for kind, own in kinds[1].items()})
    return replace(Op(name, traits, kernel, None, broadcast_shape, cost, gradient, found, forms=FORMULA), **more)


def _binary(name: str, rounding: Rounding, operands: Operands, kernel: Kernel, gradient: Backward = by_slope) -> Op:
    return _pointwise(name, Traits(rounding, operands), kernel, 1, gradient, _binary_cases())


_SLOPES = ("channels", "lower", "one", "spread channels", "rows", "same", "scalar")
_COPY, _MULTIPLIER, _COARSE = Rounding
_FIXED, _COMMUTATIVE, _ORDERED, _ = Operands
_PAIR, _SYMMETRIC = Traits(_COARSE, _ORDERED), Traits(_COARSE, _COMMUTATIVE)
_JUMPS = replace(_PAIR, discontinuous=True)
_SQUASHING = {"Sigmoid": replace(CURVE, output_range=(0, 1)), "TanH": replace(CURVE, output_range=(-1, 1))}
_FUNCTIONS = (
    *(name for name in _ACTIVATIONS if name != "LeakyReLu"),
    *(("LeakyReLu", slope, 0.0) for slope in (0.25, 0.0, 1.5, -0.5)),
    *(("BoundedReLu", 1.0, low) for low in (-1.0, 0.0)),
)
_QUANTIZING = cases(_quantizing_case, shape=RANKS, dtype=(DataType.QASYMM_S8, DataType.QASYMM_U8, DataType.QSYMM_S16))
register(
    _pointwise(
        "Activation",
        CURVE,
        activation,
        1,
        _activation_backward,
        cases(_activation_case, shape=RANKS, function=_FUNCTIONS),
        expand=_spelt_out,
        forms=ACTIVATION,
        kinds=("function", {"ReLu": MOVE, "BoundedReLu": MOVE, **_SQUASHING}),
    ),
    _pointwise(
        "ElementwiseUnary",
        CURVE,
        lambda layer, x: choose(layer, "operation", _UNARY)(x),
        1,
        by_slope,
        cases(_unary_case, shape=RANKS, operation=tuple(_UNARY)),
        kinds=("operation", dict.fromkeys(("Ceil", "Round", "Sign"), STEPPED)),
    ),
    _pointwise("Floor", STEPPED, lambda layer, x: np.floor(x), 1, None, cases(alone, shape=RANKS)),
    _binary("Addition", _MULTIPLIER, _COMMUTATIVE, _broadcasting(np.add), _sum_backward),
    _binary("Subtraction", _MULTIPLIER, _ORDERED, _broadcasting(np.subtract)),
    _binary("Multiplication", _MULTIPLIER, _COMMUTATIVE, _broadcasting(np.multiply)),
    _binary("Division", _COARSE, _ORDERED, division),
    _binary("Maximum", _COPY, _COMMUTATIVE, _broadcasting(np.maximum)),
    _binary("Minimum", _COPY, _COMMUTATIVE, _broadcasting(np.minimum)),
    replace(
        _binary("Prelu", _COARSE, _FIXED, _broadcasting(lambda x, alpha: np.where(x < 0, alpha * x, x))),
        cases=cases(partial(_binary_case, first=False), shape=RANKS, other=_SLOPES, constant=("second", "none")),
    ),
    _pointwise(
        "ElementwiseBinary",
        _PAIR,
        _broadcasting(_ARITHMETIC),
        1,
        by_slope,
        _binary_cases(operation=tuple(_ARITHMETIC)),
        kinds=("operation", {"SqDiff": _SYMMETRIC, **dict.fromkeys(("FloorDiv", "FloorMod", "Atan2"), _JUMPS)}),
    ),
    _pointwise(
        "Comparison",
        _JUMPS,
        _broadcasting(_COMPARISONS),
        1,
        None,
        _binary_cases(operation=tuple(_COMPARISONS)[::-1]),
        kinds=("operation", dict.fromkeys(("Equal", "NotEqual"), replace(_JUMPS, operands=_COMMUTATIVE))),
    ),
    _pointwise("LogicalBinary", _SYMMETRIC, _broadcasting(_LOGICAL), 1, None, _binary_cases(operation=tuple(_LOGICAL))),
    Op(
        "AddN",
        Traits(_MULTIPLIER, _COMMUTATIVE, lambda layer, inputs: len(inputs)),
        lambda layer, *terms: np.add.reduce(terms),
        _in_pairs,
        same_shape,
        lambda layer, inputs, output: Cost(0, (len(inputs) - 1) * math.prod(output)),
        _sum_backward,
        cases(lambda net, shape, terms: net.own(*map(net.values, [shape] * terms)), shape=RANKS, terms=(3, 2)),
    ),
    _pointwise(
        "FakeQuantize",
        STEPPED,
        fake_quantize,
        4,
        passed_on,
        cases(alone, shape=RANKS, min=(-1.0,), max=(1.5,), bits=(8, 4)),
    ),
    _pointwise("Cast", STEPPED, cast, 0, None, cases(alone, shape=RANKS, gives=(DataType.SIGNED32, DataType.BOOLEAN))),
    _pointwise("Quantize", Traits(_MULTIPLIER, _FIXED), unchanged, 2, passed_on, _QUANTIZING),
    _pointwise("Dequantize", CURVE, unchanged, 2, passed_on, _QUANTIZING),
    *(_pointwise(name, MOVE, unchanged, 0, passed_on, None) for name in sorted(PLUMBING)),
)
