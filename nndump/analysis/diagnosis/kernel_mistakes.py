"""Mistakes with a layer's parameters, operands and arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from nndump.analysis.diagnosis.mistake import Mistake, with_params
from nndump.analysis.results import Cause
from nndump.core import DataType, FloatArray, Graph, Layer, Quantization, Tensor, TensorInfo
from nndump.replay.executor import Kernel, correct
from nndump.replay.layers import moves_only, sum_length

_WINDOWED = {"Convolution2d", "DepthwiseConvolution2d", "TransposeConvolution2d", "Pooling2d"}
_ORDERED = {"Subtraction", "Division", "Concat", "Stack", "Comparison", "BatchMatMul", "ElementwiseBinary"}
_HALF_MAX = DataType.FLOAT16.limits[1]


def _on_inputs(change: Callable[[list[FloatArray]], list[FloatArray]]) -> Kernel:
    return lambda layer, inputs: correct(layer, change(inputs))


def _on_outputs(change: Callable[[FloatArray], FloatArray]) -> Kernel:
    return lambda layer, inputs: tuple(change(values) for values in correct(layer, inputs))


def _input_quantization(layer: Layer, graph: Graph) -> Quantization | None:
    return graph.info(layer.inputs[0]).quantization if layer.inputs else None


def _sides(padding: tuple[int, ...]) -> str:
    return ",".join(map(str, padding))


def dropped_activation(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type == "Activation":
        function = layer.params["function"]
        linear = with_params(layer, function="Linear", a=1.0, b=0.0)
        yield Mistake(Cause.MISSING_LAYER, f"the {function} is not applied", linear)
        if function == "BoundedReLu":
            evidence = f"the upper bound of {layer.params['a']:g} is ignored"
            yield Mistake(Cause.PARAMETERS, evidence, with_params(layer, a=np.inf))


def padding_on_wrong_side(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type not in _WINDOWED:
        return
    top, bottom, left, right = own = tuple(layer.params["padding"])
    variants = {
        "mirrored": (bottom, top, right, left),
        "all before": (top + bottom, 0, left + right, 0),
        "all after": (0, top + bottom, 0, left + right),
        "only rows mirrored": (bottom, top, left, right),
        "only columns mirrored": (top, bottom, right, left),
    }
    tried = {own}
    for variant, padding in variants.items():
        if padding not in tried:
            tried.add(padding)
            evidence = f"padding is applied as {_sides(padding)}, not {_sides(own)} (top,bottom,left,right)"
            wrong = with_params(layer, padding=padding)
            yield Mistake(Cause.PARAMETERS, evidence, wrong, rare=variant.startswith("only"), variant=variant)


def wrong_padding_value(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    quantization = _input_quantization(layer, graph)
    stored_zero = -quantization.zero_point * quantization.scales[0] if quantization else 0.0
    evidence = "padding is filled with 0 instead of the zero point"
    if layer.type == "Pad" and stored_zero:
        yield Mistake(Cause.QUANTIZATION, evidence, with_params(layer, value=stored_zero))
    if layer.type not in _WINDOWED or not any(padding := layer.params["padding"]):
        return
    if layer.type == "Pooling2d" and layer.params["method"] != "Max":
        counted = layer.params["padding_method"] == "Exclude"
        wrong = with_params(layer, padding_method="IgnoreValue" if counted else "Exclude")
        yield Mistake(Cause.PARAMETERS, f"padding is {'counted in' if counted else 'left out of'} the average", wrong)
    elif stored_zero and layer.type in ("Convolution2d", "DepthwiseConvolution2d"):
        widths = [(0, 0), tuple(padding[:2]), tuple(padding[2:])]
        widths.insert(1 if layer.params["layout"] == "NCHW" else 3, (0, 0))
        kernel = _on_inputs(lambda inputs: [np.pad(inputs[0], widths, constant_values=stored_zero), *inputs[1:]])
        yield Mistake(Cause.QUANTIZATION, evidence, with_params(layer, padding=(0, 0, 0, 0)), kernel)


def swapped_operands(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type in _ORDERED and len(layer.inputs) > 1:
        evidence = "operands are swapped" if len(layer.inputs) == 2 else "inputs are taken in reverse order"
        yield Mistake(Cause.WIRING, evidence, layer, _on_inputs(lambda inputs: inputs[::-1]))


def wrong_sampling(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type != "Resize":
        return
    modes = {(False, False): "neither", (True, False): "align-corners", (False, True): "half-pixel"}
    own = (bool(layer.params["align_corners"]), bool(layer.params["half_pixel"]))
    for (align_corners, half_pixel), name in modes.items():
        if (align_corners, half_pixel) != own:
            wanted = modes.get(own, "align-corners with half-pixel")
            evidence = f"{wanted} is ignored" if name == "neither" else f"{name} is applied, though it is off"
            wrong = with_params(layer, align_corners=align_corners, half_pixel=half_pixel)
            yield Mistake(Cause.PARAMETERS, evidence, wrong)
    other = "NearestNeighbor" if layer.params["method"] == "Bilinear" else "Bilinear"
    yield Mistake(Cause.PARAMETERS, f"it resizes by {other}", with_params(layer, method=other), rare=True)


def ignored_dilation(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if "weights" not in layer.weights or max(dilation := layer.params.get("dilation", (1, 1))) == 1:
        return
    weights = layer.weights["weights"]
    sizes, padding = weights.shape[1:3], layer.params["padding"]
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilation, strict=True)]
    # The dense kernel sits in the dilated one's window: at its start, or centred if the padding was worked out anew.
    for variant, share in (("padding kept", 0), ("padding worked out", 2 if any(padding) else 0)):
        data = np.zeros((weights.shape[0], *spans, weights.shape[3]))
        top, left = ((span - size) // share if share else 0 for span, size in zip(spans, sizes, strict=True))
        data[:, top : top + sizes[0], left : left + sizes[1]] = weights.real
        wrong = replace(with_params(layer, dilation=(1, 1)), weights={**layer.weights, "weights": Tensor(data)})
        yield Mistake(Cause.PARAMETERS, "the dilation is ignored", wrong, variant=variant)


def wrong_shift(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if "weights" in layer.weights and layer.outputs[0].quantization:
        for factor, effect in ((2.0, "doubled"), (0.5, "halved")):
            evidence = f"values are {effect}, as by a requantization shift that is off by one"
            yield Mistake(Cause.GAIN, evidence, layer, _on_outputs(partial(np.multiply, factor)), rare=True)


def ignored_beta(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type in ("Softmax", "LogSoftmax") and layer.params["beta"] != 1:
        yield Mistake(Cause.PARAMETERS, f"beta {layer.params['beta']:g} is ignored", with_params(layer, beta=1.0))


def wrong_input_zero_point(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if moves_only(layer) or not (quantization := _input_quantization(layer, graph)):
        return
    right, scale = quantization.zero_point, quantization.scales[0]

    low, high = (graph.info(layer.inputs[0]).dtype or DataType.SIGNED32).limits

    def using(zero_point: int, rare: bool = False) -> Mistake | None:
        if zero_point == right or not low <= zero_point <= high:
            return None
        evidence = f"input zero point {right} is " + (f"taken as {zero_point}" if zero_point else "ignored")
        kernel = _on_inputs(lambda inputs: [inputs[0] + (right - zero_point) * scale, *inputs[1:]])
        return Mistake(Cause.QUANTIZATION, evidence, layer, kernel, rare, lambda step: using(zero_point + step))

    yield from filter(None, (using(0), *(using(right + distance, rare=True) for distance in (4, -4, 20, -20))))


def ignored_output_zero_point(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    quantization = layer.outputs[0].quantization if layer.outputs and layer.inputs else None
    if quantization and quantization.zero_point and not moves_only(layer):
        offset = quantization.zero_point * quantization.scales[0]
        evidence = f"output zero point {quantization.zero_point} is ignored"
        yield Mistake(Cause.QUANTIZATION, evidence, layer, _on_outputs(lambda exact: exact - offset), rare=True)


def float16_overflow(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if not layer.outputs or not (dtype := layer.outputs[0].dtype) or not dtype.is_float:
        return

    def overflowed(values: FloatArray, terms: int = 1) -> FloatArray:
        return np.where(np.abs(values) * terms > _HALF_MAX, np.copysign(np.inf, values), values)

    limit = f"{_HALF_MAX:.0f}, the largest float16"
    yield Mistake(
        Cause.NON_FINITE, f"values pass {limit}, and become infinite", layer, _on_outputs(overflowed), half=True
    )
    saturated = _on_outputs(lambda exact: np.clip(exact, -_HALF_MAX, _HALF_MAX))
    yield Mistake(Cause.CLAMP, f"values saturate at {limit}", layer, saturated, half=True)
    if layer.type == "Mean" or layer.params.get("method") == "Average":

        def kernel(layer: Layer, inputs: list[FloatArray]) -> tuple[FloatArray, ...]:
            return (overflowed(correct(layer, inputs)[0], sum_length(layer, inputs)),)

        yield Mistake(Cause.NON_FINITE, f"the sum passes {limit}, before it is divided", layer, kernel, half=True)


def wrapped_output(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    info = layer.outputs[0] if layer.outputs else TensorInfo(None)
    if info.dtype and info.dtype.is_quantized and info.quantization and not moves_only(layer):
        step = info.quantization.scales[0]
        low, high = info.real_range
        kernel = _on_outputs(lambda exact: (exact - low + step / 2) % (high - low + step) + low - step / 2)
        evidence = "values outside the quantized range wrap around instead of saturating"
        yield Mistake(Cause.QUANTIZATION, evidence, layer, kernel, rare=True)


MISTAKES = (
    swapped_operands,
    padding_on_wrong_side,
    dropped_activation,
    wrong_sampling,
    float16_overflow,
    wrong_padding_value,
    ignored_dilation,
    wrong_shift,
    ignored_beta,
    wrong_input_zero_point,
    ignored_output_zero_point,
    wrapped_output,
)
