"""Faults in a kernel's arithmetic: zero points, requantization and overflow."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from nndump.analysis.evidence import Cause
from nndump.analysis.faults.fault import Fault, Odds, on_inputs, on_outputs, with_params
from nndump.core import DataType, FloatArray, Graph, Layer, Quantization, TensorInfo
from nndump.core.ops import moves_only, spec, sum_length
from nndump.replay.executor import correct

_HALF_MAX = DataType.FLOAT16.limits[1]


def _input_quantization(layer: Layer, graph: Graph) -> Quantization | None:
    return graph.info(layer.inputs[0]).quantization if layer.inputs else None


def wrong_padding_value(layer: Layer, graph: Graph) -> Iterator[Fault]:
    quantization = _input_quantization(layer, graph)
    stored_zero = -quantization.zero_point * quantization.scales[0] if quantization else 0.0
    evidence = "padding is filled with 0 instead of the zero point"
    if layer.type == "Pad" and stored_zero:
        yield Fault("padding_value", Cause.QUANTIZATION, evidence, with_params(layer, value=stored_zero))
    if not spec(layer).windowed or not any(padding := layer.params["padding"]):
        return
    if layer.type == "Pooling2d" and layer.params["method"] != "Max":
        counted = layer.params["padding_method"] == "Exclude"
        wrong = with_params(layer, padding_method="IgnoreValue" if counted else "Exclude")
        yield Fault(
            "padding_method",
            Cause.PARAMETERS,
            f"padding is {'counted in' if counted else 'left out of'} the average",
            wrong,
        )
    elif stored_zero and layer.type in ("Convolution2d", "DepthwiseConvolution2d"):
        widths = [(0, 0), tuple(padding[:2]), tuple(padding[2:])]
        widths.insert(1 if layer.params["layout"] == "NCHW" else 3, (0, 0))
        kernel = on_inputs(lambda inputs: [np.pad(inputs[0], widths, constant_values=stored_zero), *inputs[1:]])
        yield Fault("padding_value", Cause.QUANTIZATION, evidence, with_params(layer, padding=(0, 0, 0, 0)), kernel)


def wrong_input_zero_point(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if moves_only(layer) or not (quantization := _input_quantization(layer, graph)):
        return
    right, scale = quantization.zero_point, quantization.scales[0]

    low, high = (graph.info(layer.inputs[0]).dtype or DataType.SIGNED32).limits

    def using(zero_point: int, odds: Odds = Odds.COMMON) -> Fault | None:
        if zero_point == right or not low <= zero_point <= high:
            return None
        evidence = f"input zero point {right} is " + (f"taken as {zero_point}" if zero_point else "ignored")
        kernel = on_inputs(lambda inputs: [inputs[0] + (right - zero_point) * scale, *inputs[1:]])
        kind = "input_zero_point" if zero_point else "input_zero_point_ignored"
        return Fault(
            kind,
            Cause.QUANTIZATION,
            evidence,
            layer,
            kernel,
            (zero_point,),
            odds,
            lambda step: using(zero_point + step),
        )

    yield from filter(None, (using(0), *(using(right + distance, Odds.RARE) for distance in (4, -4, 20, -20))))


def ignored_output_zero_point(layer: Layer, graph: Graph) -> Iterator[Fault]:
    quantization = layer.outputs[0].quantization if layer.outputs and layer.inputs else None
    if quantization and quantization.zero_point and not moves_only(layer):
        offset = quantization.zero_point * quantization.scales[0]
        evidence = f"output zero point {quantization.zero_point} is ignored"
        yield Fault(
            "output_zero_point_ignored",
            Cause.QUANTIZATION,
            evidence,
            layer,
            on_outputs(lambda exact: exact - offset),
            odds=Odds.RARE,
        )


def wrong_shift(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if "weights" in layer.weights and layer.outputs[0].quantization:
        for factor, effect in ((2.0, "doubled"), (0.5, "halved")):
            evidence = f"values are {effect}, as by a requantization shift that is off by one"
            yield Fault(
                f"output_{effect}",
                Cause.GAIN,
                evidence,
                layer,
                on_outputs(partial(np.multiply, factor)),
                odds=Odds.RARE,
            )


def wrapped_output(layer: Layer, graph: Graph) -> Iterator[Fault]:
    info = layer.outputs[0] if layer.outputs else TensorInfo(None)
    if info.dtype and info.dtype.is_quantized and info.quantization and not moves_only(layer):
        step = info.quantization.scales[0]
        low, high = info.real_range
        kernel = on_outputs(lambda exact: (exact - low + step / 2) % (high - low + step) + low - step / 2)
        evidence = "values outside the quantized range wrap around instead of saturating"
        yield Fault("wrapping", Cause.QUANTIZATION, evidence, layer, kernel, odds=Odds.RARE)


def clipped_partial_mean(layer: Layer, graph: Graph) -> Iterator[Fault]:
    """The Compute Library's CpuAcc kernel reduces one axis at a time, and stores each result as it does the last."""
    axes = layer.params.get("axes", ())
    if layer.type != "Mean" or len(axes) < 2 or not (info := layer.outputs[0]).quantization:
        return
    if info.quantization != _input_quantization(layer, graph):
        kernel = on_inputs(lambda inputs: [np.clip(inputs[0].mean(axes[0], keepdims=True), *info.real_range)])
        evidence = f"the mean over axis {axes[0]} is clipped to the output's range before the rest is averaged"
        yield Fault("partial_mean", Cause.QUANTIZATION, evidence, layer, kernel)


def float16_overflow(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if not layer.outputs or not (dtype := layer.outputs[0].dtype) or not dtype.is_float:
        return

    def overflowed(values: FloatArray, terms: int = 1) -> FloatArray:
        return np.where(np.abs(values) * terms > _HALF_MAX, np.copysign(np.inf, values), values)

    limit = f"{_HALF_MAX:.0f}, the largest float16"
    yield Fault(
        "overflow",
        Cause.NON_FINITE,
        f"values pass {limit}, and become infinite",
        layer,
        on_outputs(overflowed),
        half=True,
    )
    saturated = on_outputs(lambda exact: np.clip(exact, -_HALF_MAX, _HALF_MAX))
    yield Fault("saturation", Cause.CLAMP, f"values saturate at {limit}", layer, saturated, half=True)
    if layer.type == "Mean" or layer.params.get("method") == "Average":

        def kernel(layer: Layer, inputs: list[FloatArray]) -> tuple[FloatArray, ...]:
            return (overflowed(correct(layer, inputs)[0], sum_length(layer, inputs)),)

        yield Fault(
            "sum_overflow", Cause.NON_FINITE, f"the sum passes {limit}, before it is divided", layer, kernel, half=True
        )


FAULTS = (
    float16_overflow,
    wrong_padding_value,
    wrong_input_zero_point,
    ignored_output_zero_point,
    wrong_shift,
    wrapped_output,
    clipped_partial_mean,
)
