"""Operators that calculate without weights: activations, elementwise operations, reductions and normalizations."""

from functools import partial
from typing import Any

import numpy as np

from nndump.core import Quantization
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.steps import (
    NoCounterpart,
    Step,
    Translator,
    input_quantization,
    integers,
    is_hybrid,
    operand,
    positive_axis,
    single,
    whole,
)

ACTIVATIONS: dict[str, dict[str, Any]] = {
    name: {"function": function, "a": a, "b": b}
    for name, function, a, b in (
        ("RELU", "ReLu", 0.0, 0.0),
        ("RELU6", "BoundedReLu", 6.0, 0.0),
        ("RELU_N1_TO_1", "BoundedReLu", 1.0, -1.0),
        ("RELU_0_TO_1", "BoundedReLu", 1.0, 0.0),
        ("LOGISTIC", "Sigmoid", 0.0, 0.0),
        ("TANH", "TanH", 1.0, 1.0),
        ("ELU", "Elu", 1.0, 0.0),
        ("HARD_SWISH", "HardSwish", 0.0, 0.0),
        ("SQRT", "Sqrt", 0.0, 0.0),
        ("SQUARE", "Square", 0.0, 0.0),
    )
}
_UNARY = ("Abs", "Ceil", "Cos", "Exp", "Log", "Neg", "Round", "Rsqrt", "Sign", "Sin")


def _binary(kind: str, op: Operator, **params: Any) -> Step:
    return Step(kind, (operand(op, 0), operand(op, 1)), params)


def _gelu(op: Operator) -> Step:
    return single("Activation", op, function="GeluTanh" if op.options.get("Approximate") else "Gelu", a=0.0, b=0.0)


def _softmax(kind: str, op: Operator) -> Step:
    return single(kind, op, beta=op.options.get("Beta", 1.0), axis=positive_axis(-1, operand(op, 0)))


def _reduction(kind: str, op: Operator, **params: Any) -> Step:
    axes = sorted({positive_axis(axis, operand(op, 0)) for axis in integers(op, 1)})
    return single(kind, op, axes=tuple(axes), keep_dims=bool(op.options.get("KeepDims")), **params)


def _arg_min_max(function: str, op: Operator) -> Step:
    (axis,) = integers(op, 1)
    return single("ArgMinMax", op, function=function, axis=positive_axis(axis, operand(op, 0)))


def _local_response(op: Operator) -> Step:
    options = op.options
    numbers = {"size": 2 * options["Radius"] + 1, "alpha": options["Alpha"], "beta": options["Beta"]}
    kind = {"channels": "Across", "method": "LocalBrightness"}
    return single("Normalization", op, **kind, **numbers, k=options["Bias"], layout="NHWC")


def _batch_matmul(op: Operator) -> Step:
    # TFLite's "adjoint" is a transpose, and Arm NN's is not.
    transposes = {"transpose_x": bool(op.options.get("AdjX")), "transpose_y": bool(op.options.get("AdjY"))}
    hybrid = is_hybrid(operand(op, 0), operand(op, 1))
    rounding = input_quantization(op.options.get("AsymmetricQuantizeInputs")) if hybrid else {}
    return _binary("BatchMatMul", op, **transposes, adjoint_x=False, adjoint_y=False, **rounding)


def stored_reading(quantization: Quantization) -> dict[str, Any]:
    """The parameters of a `Cast` whose input is quantized."""
    return {"input_scale": quantization.scales[0], "input_zero_point": quantization.zero_point}


def _cast(op: Operator) -> Step:
    if stored := operand(op, 0).info.quantization:
        if stored.axis is not None:
            raise NoCounterpart
        return single("Cast", op, **stored_reading(stored))
    return single("Cast", op)


def _cumulative_sum(op: Operator) -> Step:
    (axis,) = integers(op, 1)
    flags = {"exclusive": bool(op.options.get("Exclusive")), "reverse": bool(op.options.get("Reverse"))}
    return single("CumulativeSum", op, axis=positive_axis(axis, operand(op, 0)), **flags)


def _fake_quantize(op: Operator) -> Step:
    return single("FakeQuantize", op, min=op.options["Min"], max=op.options["Max"], bits=op.options["NumBits"])


TRANSLATORS: dict[str, Translator] = {
    **{name: partial(single, "Activation", **params) for name, params in ACTIVATIONS.items()},
    "LEAKY_RELU": lambda op: single("Activation", op, function="LeakyReLu", a=op.options["Alpha"], b=0.0),
    "GELU": _gelu,
    **{name.upper(): partial(single, "ElementwiseUnary", operation=name) for name in _UNARY},
    "LOGICAL_NOT": partial(single, "ElementwiseUnary", operation="LogicalNot"),
    "FLOOR": partial(single, "Floor"),
    "ADD": partial(_binary, "Addition"),
    "SUB": partial(_binary, "Subtraction"),
    "MUL": partial(_binary, "Multiplication"),
    "DIV": partial(_binary, "Division"),
    "MAXIMUM": partial(_binary, "Maximum"),
    "MINIMUM": partial(_binary, "Minimum"),
    "PRELU": partial(_binary, "Prelu"),
    "SQUARED_DIFFERENCE": partial(_binary, "ElementwiseBinary", operation="SqDiff"),
    "POW": partial(_binary, "ElementwiseBinary", operation="Power"),
    "FLOOR_DIV": partial(_binary, "ElementwiseBinary", operation="FloorDiv"),
    "FLOOR_MOD": partial(_binary, "ElementwiseBinary", operation="FloorMod"),
    "ATAN2": partial(_binary, "ElementwiseBinary", operation="Atan2"),
    "ADD_N": partial(whole, "AddN"),
    "EQUAL": partial(_binary, "Comparison", operation="Equal"),
    "NOT_EQUAL": partial(_binary, "Comparison", operation="NotEqual"),
    "GREATER": partial(_binary, "Comparison", operation="Greater"),
    "GREATER_EQUAL": partial(_binary, "Comparison", operation="GreaterOrEqual"),
    "LESS": partial(_binary, "Comparison", operation="Less"),
    "LESS_EQUAL": partial(_binary, "Comparison", operation="LessOrEqual"),
    "LOGICAL_AND": partial(_binary, "LogicalBinary", operation="LogicalAnd"),
    "LOGICAL_OR": partial(_binary, "LogicalBinary", operation="LogicalOr"),
    "BATCH_MATMUL": _batch_matmul,
    "SOFTMAX": partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "L2_NORMALIZATION": partial(single, "L2Normalization", eps=float(np.float32(1e-12)), layout="NHWC"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "MEAN": partial(_reduction, "Mean"),
    "SUM": partial(_reduction, "Reduce", operation="Sum"),
    "REDUCE_MAX": partial(_reduction, "Reduce", operation="Max"),
    "REDUCE_MIN": partial(_reduction, "Reduce", operation="Min"),
    "REDUCE_PROD": partial(_reduction, "Reduce", operation="Prod"),
    "REDUCE_ANY": partial(_reduction, "Reduce", operation="Max"),
    "REDUCE_ALL": partial(_reduction, "Reduce", operation="Min"),
    "CUMSUM": _cumulative_sum,
    "SEGMENT_SUM": partial(whole, "SegmentReduce", operation="Sum"),
    **{
        f"UNSORTED_SEGMENT_{name.upper()}": partial(whole, "SegmentReduce", operation=name)
        for name in ("Sum", "Prod", "Max", "Min")
    },
    "RFFT2D": lambda op: single("Rfft2d", op, size=integers(op, 1)),
    "COMPLEX_ABS": partial(single, "ComplexPart", operation="Abs"),
    "REAL": partial(single, "ComplexPart", operation="Real"),
    "IMAG": partial(single, "ComplexPart", operation="Imag"),
    "ZEROS_LIKE": partial(single, "ElementwiseUnary", operation="Zero"),
    "FAKE_QUANT": _fake_quantize,
    "ARG_MAX": partial(_arg_min_max, "Max"),
    "ARG_MIN": partial(_arg_min_max, "Min"),
    "CAST": _cast,
    "QUANTIZE": partial(single, "Quantize"),
    "DEQUANTIZE": partial(single, "Dequantize"),
}
