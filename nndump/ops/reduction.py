"""Layers that work along whole axes: sums, extremes, running sums and Fourier transforms.

A complex tensor is a float one whose last axis holds the real and imaginary parts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nndump.core import Array, DataType, FloatArray, Layer, Port
from nndump.ops.base import choose, expect, require, same_shape
from nndump.ops.cases import FLAG, RANKS, CaseBuilder, alone, cases
from nndump.ops.forms.axes import ALONG_AXES, REDUCING
from nndump.ops.record import CURVE, MOVE, STEPPED, Cost, Gradients, Holds, Kinds, Op, Shape, per_value, register


def _over_axes(layer: Layer, x: FloatArray, reduction: Callable[..., FloatArray]) -> FloatArray:
    return reduction(x, axis=tuple(layer.params["axes"]), keepdims=bool(layer.params["keep_dims"]))


def mean(layer: Layer, x: FloatArray) -> FloatArray:
    require(x.size, "its input is empty")
    return _over_axes(layer, x, np.mean)


def reduce(layer: Layer, x: FloatArray) -> FloatArray:
    operations: dict[str, np.ufunc] = {"Sum": np.add, "Max": np.fmax, "Min": np.fmin, "Prod": np.multiply}
    return _over_axes(layer, x, choose(layer, "operation", operations).reduce)


def arg_min_max(layer: Layer, x: FloatArray) -> FloatArray:
    search = choose(layer, "function", {"Min": x.argmin, "Max": x.argmax})
    return np.asarray(search(axis=layer.params["axis"]), np.float64)


def cumulative_sum(layer: Layer, x: FloatArray) -> FloatArray:
    order = -1 if layer.params["reverse"] else 1
    sums = x.swapaxes(0, layer.params["axis"])[::order].cumsum(axis=0)
    if layer.params["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return sums[::order].swapaxes(0, layer.params["axis"])


def _spectrum_shape(layer: Layer, x: Array) -> Shape:
    rows, columns = layer.params["size"]
    return (*x.shape[:-2], rows, columns // 2 + 1, 2)


def real_fft(layer: Layer, x: FloatArray) -> FloatArray:
    """Over the last two axes, which are first cut or padded with zeros to `size`."""
    expect(layer, _spectrum_shape(layer, x))
    spectrum = np.fft.rfft2(x, layer.params["size"])
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def complex_part(layer: Layer, x: FloatArray) -> FloatArray:
    real, imaginary = np.moveaxis(x, -1, 0)
    parts = {"Real": lambda: real, "Imag": lambda: imaginary, "Abs": lambda: np.hypot(real, imaginary)}
    return np.asarray(choose(layer, "operation", parts)())


def _reduced_shape(layer: Layer, x: Array) -> Shape:
    axes = layer.params["axes"] if "axes" in layer.params else (layer.params["axis"],)
    if layer.params.get("keep_dims"):
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def _axes(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(math.prod(inputs[0].shape[axis] for axis in layer.params["axes"]))


def axis_length(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(inputs[0].shape[layer.params["axis"]])


def _each_input(layer: Layer, inputs: Sequence[Shape], output: Shape) -> Cost:
    return Cost(0, math.prod(inputs[0]))


def _fft_cost(layer: Layer, inputs: Sequence[Shape], output: Shape) -> Cost:
    return Cost(0, round(2.5 * math.prod(output) * math.log2(max(math.prod(layer.params["size"]), 2))))


def _backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    x, operation = inputs[0], layer.params.get("operation", "Mean")
    kept = tuple(1 if axis in layer.params["axes"] else size for axis, size in enumerate(x.shape))
    if operation in ("Max", "Min"):
        slope: Array = x == (np.max if operation == "Max" else np.min)(x, tuple(layer.params["axes"]), keepdims=True)
    elif operation == "Prod":
        return ()
    else:
        slope = np.full(x.shape, output.size / x.size if operation == "Mean" else 1.0, np.float32)
    return [gradient.reshape(len(gradient), *kept) * slope]


def _case(net: CaseBuilder, shape: Shape, axes: Shape, **params: Any) -> Port:
    x = net.values(shape, 0.8, 1.2) if params.get("operation") == "Prod" else net.values(shape, -1, 2)
    return net.own(x, axes=tuple(sorted({range(len(shape))[axis] for axis in axes})), **params)


def _parts_case(net: CaseBuilder, operation: str) -> Port:
    return net.own(net.add("Rfft2d", net.values((3, 4, 8)), size=(4, 8)), operation=operation)


_CHOICES: dict[str, Sequence[Any]] = {
    "shape": RANKS,
    "axes": ((-1,), (1, 2), (1,), (0,), (1, 2, 3), (1, -1), (2,), (0, 2)),
    "keep_dims": FLAG,
}
_MEAN = Op(
    "Mean",
    replace(CURVE, sum_length=_axes),
    mean,
    None,
    _reduced_shape,
    _each_input,
    _backward,
    cases(_case, **_CHOICES),
    forms=REDUCING,
)
register(
    _MEAN,
    replace(
        _MEAN,
        name="Reduce",
        kernel=reduce,
        cases=cases(_case, **_CHOICES, operation=("Sum", "Max", "Min", "Prod")),
        kinds=Kinds("operation", {"Max": MOVE, "Min": MOVE}),
    ),
    Op(
        "ArgMinMax",
        replace(STEPPED, holds={0: Holds.INDICES}),
        arg_min_max,
        None,
        _reduced_shape,
        _each_input,
        None,
        cases(partial(alone, gives=DataType.SIGNED32), shape=RANKS, function=("Max", "Min"), axis=(-1, 0, 1)),
        forms=ALONG_AXES,
    ),
    Op(
        "CumulativeSum",
        replace(CURVE, sum_length=axis_length),
        cumulative_sum,
        None,
        same_shape,
        _each_input,
        None,
        cases(alone, shape=RANKS, axis=(-1, 0, 1), exclusive=FLAG, reverse=FLAG),
        forms=ALONG_AXES,
    ),
    Op(
        "Rfft2d",
        replace(CURVE, sum_length=lambda layer, inputs: math.prod(layer.params["size"])),
        real_fft,
        None,
        _spectrum_shape,
        _fft_cost,
        None,
        cases(alone, shape=((3, 4, 8), (1, 7)), size=((4, 8), (1, 16))),
    ),
    Op(
        "ComplexPart",
        CURVE,
        complex_part,
        None,
        lambda layer, x: x.shape[:-1],
        per_value(1),
        None,
        cases(_parts_case, operation=("Abs", "Real", "Imag")),
    ),
)
