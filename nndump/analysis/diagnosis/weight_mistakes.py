"""Mistakes with a layer's weights, bias and their quantization."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from nndump.analysis.diagnosis.mistake import Mistake
from nndump.analysis.results import Cause
from nndump.core import Array, DataType, Graph, Layer, Quantization, Tensor

# How the graph model orders the axes of each layer's weights, and the orders that drivers confuse it with.
_LAYOUTS = {
    "Convolution2d": ("OHWI", ("OIHW", "HWIO", "IHWO")),
    "TransposeConvolution2d": ("OHWI", ("OIHW", "HWIO", "IHWO")),
    "DepthwiseConvolution2d": ("1HWC", ("1CHW",)),
    "FullyConnected": ("OI", ("IO",)),
}


def _stored_as(layer: Layer, data: Array) -> Layer:
    return replace(layer, weights={**layer.weights, "weights": Tensor(data, layer.weights["weights"].info)})


def _requantized(layer: Layer, change: Callable[[Quantization], Quantization], *names: str) -> Layer:
    weights = dict(layer.weights)
    for name in names:
        if name in weights and (quantization := weights[name].info.quantization):
            weights[name] = Tensor(weights[name].data, replace(weights[name].info, quantization=change(quantization)))
    return replace(layer, weights=weights)


def _weight_quantization(layer: Layer) -> Quantization | None:
    return layer.weights["weights"].info.quantization if "weights" in layer.weights else None


def turned_kernel(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if "weights" in layer.weights and (data := layer.weights["weights"].data).ndim == 4 and data[0, :, :, 0].size > 1:
        swapped = data.swapaxes(1, 2).reshape(data.shape)
        yield Mistake(Cause.WEIGHT_LAYOUT, "kernel height and width are transposed", _stored_as(layer, swapped))
        flipped = _stored_as(layer, data[:, ::-1, ::-1])
        yield Mistake(Cause.WEIGHT_LAYOUT, "the kernel is rotated by 180 degrees", flipped, rare=True)


def mislaid_weights(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    own, others = _LAYOUTS.get(layer.type, ("", ()))
    if "weights" not in layer.weights or (data := layer.weights["weights"].data).ndim != len(own):
        return
    tried = [data]
    for other in others:
        order = [own.index(axis) for axis in other]
        misread = data.reshape([data.shape[axis] for axis in order]).transpose(np.argsort(order))
        for stored, read, wrong in ((own, other, misread), (other, own, data.transpose(order).reshape(data.shape))):
            if not any(np.array_equal(wrong, earlier) for earlier in tried):
                tried.append(wrong)
                evidence = f"weights in [{','.join(stored)}] order are read as [{','.join(read)}]"
                yield Mistake(Cause.WEIGHT_LAYOUT, evidence, _stored_as(layer, wrong))


def wrong_scales(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if not (quantization := _weight_quantization(layer)) or len(set(quantization.scales)) < 2:
        return
    channels = len(quantization.scales)
    changes: dict[str, Callable[[Quantization], Quantization]] = {
        f"the first weight scale is used for all {channels} channels": lambda old: replace(
            old, scales=old.scales[:1] * len(old.scales)
        ),
        "weight scales are in reverse channel order": lambda old: replace(old, scales=old.scales[::-1]),
    }
    for evidence, change in changes.items():
        # An integer kernel scales the sum with the bias in it; a kernel that dequantizes first need not.
        yield Mistake(Cause.QUANTIZATION, evidence, _requantized(layer, change, "weights", "bias"))
        if "bias" in layer.weights:
            yield Mistake(Cause.QUANTIZATION, evidence, _requantized(layer, change, "weights"), variant="bias kept")


def wrong_weight_zero_point(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if not (quantization := _weight_quantization(layer)) or not layer.weights["weights"].dtype.is_quantized:
        return
    dtype, right = layer.weights["weights"].dtype, quantization.zero_point

    def using(zero_point: int, rare: bool = False) -> Mistake | None:
        if zero_point == right or not dtype.limits[0] <= zero_point <= dtype.limits[1]:
            return None
        evidence = f"weight zero point {right} is " + (f"taken as {zero_point}" if zero_point else "ignored")
        wrong = _requantized(layer, lambda old: replace(old, zero_point=zero_point), "weights")
        return Mistake(Cause.QUANTIZATION, evidence, wrong, rare=rare, nudge=lambda step: using(zero_point + step))

    # Starting points, from which the search fits the value.
    symmetric = dtype is not DataType.QASYMM_U8 and right == 0
    starts = dict.fromkeys((0, 128, *(right + distance for distance in (2, -2, 6, -6, 18, -18))))
    yield from filter(None, (using(start, rare=symmetric) for start in starts))


def wrong_weight_sign(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if _weight_quantization(layer) and (weights := layer.weights["weights"]).dtype.itemsize == 1:
        signed = weights.dtype is not DataType.QASYMM_U8
        other = DataType.QASYMM_U8 if signed else DataType.QASYMM_S8
        misread = Tensor(weights.data.view(other.numpy), replace(weights.info, dtype=other))
        evidence = "signed weights are read as unsigned" if signed else "unsigned weights are read as signed"
        wrong = replace(layer, weights={**layer.weights, "weights": misread})
        yield Mistake(Cause.QUANTIZATION, evidence, wrong, rare=True)


def dropped_bias(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if "bias" in layer.weights:
        rest = {name: tensor for name, tensor in layer.weights.items() if name != "bias"}
        yield Mistake(Cause.WEIGHTS, "the bias is dropped", replace(layer, weights=rest))


def skipped_tail(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    """A vector loop that forgets the input channels after its last whole block, or stops one short."""
    if "weights" not in layer.weights or layer.type == "DepthwiseConvolution2d":
        return
    weights, quantization = layer.weights["weights"], _weight_quantization(layer)
    channels = weights.shape[-1]
    for left in sorted({1, channels % 4, channels % 8, channels % 16} - {0, channels}):
        data = weights.data.copy()
        data[..., -left:] = np.clip(quantization.zero_point, *weights.dtype.limits) if quantization else 0
        evidence = f"the sum leaves out the last {left} of {channels} input channels"
        yield Mistake(Cause.WEIGHTS, evidence, _stored_as(layer, data), rare=True)


MISTAKES = (
    dropped_bias,
    turned_kernel,
    wrong_scales,
    mislaid_weights,
    wrong_weight_zero_point,
    wrong_weight_sign,
    skipped_tail,
)
