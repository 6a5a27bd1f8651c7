"""Faults with a layer's weights, bias and their quantization."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import numpy as np

from nndump.analysis.evidence import Cause
from nndump.analysis.faults.fault import Fault, Odds
from nndump.core import Array, DataType, Graph, Layer, Quantization, Tensor
from nndump.core.ops import spec

# For each order of axes in the graph model, those that other frameworks use.
_CONFUSED_WITH = {"OHWI": ("OIHW", "HWIO", "IHWO"), "1HWC": ("1CHW",), "OI": ("IO",)}

Edit = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Misreading:
    """A change to a constant tensor that loses nothing.

    The search applies it to a layer's weights. The graph diff undoes it in the candidate's, and compares.
    """

    kind: str
    cause: Cause
    when_run: str  # The evidence, if a backend reads right weights in this way.
    when_stored: str  # The evidence, if the model holds them so.
    apply: Edit
    undo: Edit
    odds: Odds
    of_scales: bool = False


def misreadings(shape: tuple[int, ...], axes: str, noun: str, channel_axis: int) -> Iterator[Misreading]:
    """For a tensor that should have this shape. `axes` names its axes if it is a layer's weights: `OHWI`."""
    yield from _reordered_scales(noun)
    yield from _other_sign(noun)
    yield from permuted_axes(shape, axes, noun)
    yield from _flips(shape, axes, noun, channel_axis)


def _reordered_scales(noun: str) -> Iterator[Misreading]:
    def rolled(by: int) -> Edit:
        return partial(_with_scales, lambda scales: scales[-by:] + scales[:-by])

    reverse, evidence = (
        partial(_with_scales, lambda scales: scales[::-1]),
        f"{noun} scales are in reverse channel order",
    )
    yield Misreading("scales_reversed", Cause.QUANTIZATION, evidence, evidence, reverse, reverse, Odds.COMMON, True)
    evidence = f"{noun} scales are shifted by one channel"
    for kind, by in (("scales_early", -1), ("scales_late", 1)):
        yield Misreading(kind, Cause.QUANTIZATION, evidence, evidence, rolled(by), rolled(-by), Odds.RARE, True)


def _with_scales(change: Callable[[tuple[float, ...]], tuple[float, ...]], tensor: Tensor) -> Tensor:
    return _requantized(lambda old: replace(old, scales=change(old.scales)), tensor)


def _requantized(change: Callable[[Quantization], Quantization], tensor: Tensor) -> Tensor:
    quantization = tensor.info.quantization
    return Tensor(tensor.data, replace(tensor.info, quantization=change(quantization))) if quantization else tensor


def _other_sign(noun: str) -> Iterator[Misreading]:
    def top_bit_flipped(tensor: Tensor) -> Tensor:
        return Tensor((tensor.data.view(np.uint8) ^ 0x80).view(tensor.data.dtype), tensor.info)

    def retyped(tensor: Tensor) -> Tensor:
        other = DataType.QASYMM_S8 if tensor.dtype is DataType.QASYMM_U8 else DataType.QASYMM_U8
        return Tensor(tensor.data.view(other.numpy), replace(tensor.info, dtype=other))

    def only(signed: bool, edit: Edit) -> Edit:
        def edited(tensor: Tensor) -> Tensor:
            is_byte = tensor.dtype.itemsize == 1 and tensor.dtype.is_quantized and tensor.info.quantization
            return edit(tensor) if is_byte and (tensor.dtype is not DataType.QASYMM_U8) == signed else tensor

        return edited

    for signed, stored, read in ((True, "signed", "unsigned"), (False, "unsigned", "signed")):
        flip, evidence = only(not signed, top_bit_flipped), f"{stored} {noun} bytes are read as {read}"
        yield Misreading(f"{stored}_bytes", Cause.QUANTIZATION, evidence, evidence, flip, flip, Odds.REMOTE)
        edits, evidence = (only(signed, retyped), only(not signed, retyped)), f"{stored} {noun}s are read as {read}"
        yield Misreading(f"{stored}_as_{read}", Cause.QUANTIZATION, evidence, evidence, *edits, Odds.RARE)


def permuted_axes(shape: tuple[int, ...], axes: str, noun: str) -> Iterator[Misreading]:
    """Bytes in another order of axes than the layer's, and then the reverse: in the layer's, and read in another."""
    orders = sorted(permutations(range(len(shape))), key=_plainness)[1:] if len(shape) <= 4 else []
    own, reverse = f"[{','.join(axes)}]", []
    for order in orders:
        letters = "".join(axes[axis] for axis in order) if axes else ""
        other, odds = f"[{','.join(letters)}]", Odds.COMMON if letters in _CONFUSED_WITH.get(axes, ()) else Odds.REMOTE
        edits = partial(_transposed, shape, order), partial(_untransposed, shape, order)
        if axes and order == (0, 2, 1, 3):
            words = ("kernel height and width are transposed",) * 2
        elif axes:
            words = f"weights in {other} order are read as {own}", f"weights are in {other} order, not {own}"
        else:
            words = (f"{noun} axes are in the order {list(order)}",) * 2
        yield Misreading(
            f"stored_as_{order}", Cause.WEIGHT_LAYOUT, *words, *edits, Odds.COMMON if order == (0, 2, 1, 3) else odds
        )
        words = f"weights in {own} order are read as {other}", f"weights are in {own} order where {other} is expected"
        reverse.append(Misreading(f"read_as_{order}", Cause.WEIGHT_LAYOUT, *words, edits[1], edits[0], odds))
    yield from reverse if axes else ()


def _plainness(order: tuple[int, ...]) -> tuple[bool, int, bool]:
    return order[:1] != (0,), sum(axis != place for place, axis in enumerate(order)), order != (0, 2, 1, 3)


def _transposed(shape: tuple[int, ...], order: tuple[int, ...], tensor: Tensor) -> Tensor:
    return Tensor(tensor.data.reshape(shape).transpose(order).reshape(shape), tensor.info)


def _untransposed(shape: tuple[int, ...], order: tuple[int, ...], tensor: Tensor) -> Tensor:
    return Tensor(tensor.data.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)), tensor.info)


def _flips(shape: tuple[int, ...], axes: str, noun: str, channel_axis: int) -> Iterator[Misreading]:
    def flip(kind: str, along: tuple[int, ...], evidence: str, when_run: str = "") -> Misreading:
        def flipped(tensor: Tensor) -> Tensor:
            return Tensor(np.flip(tensor.data, along), tensor.info)

        return Misreading(kind, Cause.WEIGHT_LAYOUT, when_run or evidence, evidence, flipped, flipped, Odds.RARE)

    if len(axes) == 4:
        yield flip("rows_flipped", (1,), "the kernel is flipped top to bottom")
        yield flip("columns_flipped", (2,), "the kernel is flipped left to right")
        yield flip(
            "rotated", (1, 2), "the kernel is flipped in height and width", "the kernel is rotated by 180 degrees"
        )
    if axes.endswith("I"):
        yield flip("inputs_reversed", (-1,), "weights are in reverse order of input channels")
    if shape:
        yield flip("channels_reversed", (channel_axis,), f"{noun} values are in reverse channel order")


def _edited(layer: Layer, edit: Edit, *names: str) -> Layer:
    edited = {name: edit(layer.weights[name]) for name in names if name in layer.weights}
    return replace(layer, weights={**layer.weights, **edited})


def _stored_as(layer: Layer, data: Array) -> Layer:
    return _edited(layer, lambda weights: Tensor(data, weights.info), "weights")


def _weight_quantization(layer: Layer) -> Quantization | None:
    return layer.weights["weights"].info.quantization if "weights" in layer.weights else None


def misread_weights(layer: Layer, odds: Odds) -> Iterator[Fault]:
    """Up to these odds, since each is a copy of the weights."""
    weights, axes = layer.weights.get("weights"), spec(layer).weight_axes
    if weights is None or axes is None or len(axes) != len(weights.shape):
        return
    tried = [weights]
    known = misreadings(weights.shape, axes, "weight", spec(layer).channel_axis)
    for misreading in sorted((one for one in known if one.odds <= odds), key=lambda one: one.odds):
        wrong = misreading.apply(weights)
        if any(wrong.info == earlier.info and np.array_equal(wrong.data, earlier.data) for earlier in tried):
            continue
        tried.append(wrong)
        fault = partial(Fault, cause=misreading.cause, evidence=misreading.when_run, odds=misreading.odds)
        if misreading.of_scales:
            yield from _with_and_without_bias(fault, misreading.kind, layer, misreading.apply)
        else:
            yield fault(misreading.kind, layer=replace(layer, weights={**layer.weights, "weights": wrong}))


def _with_and_without_bias(fault: partial[Fault], kind: str, layer: Layer, edit: Edit) -> Iterator[Fault]:
    """An integer kernel scales the sum with the bias in it; a kernel that dequantizes first need not."""
    yield fault(kind, layer=_edited(layer, edit, "weights", "bias"))
    if "bias" in layer.weights:
        yield fault(f"{kind}_bias_kept", layer=_edited(layer, edit, "weights"))


def first_scale_only(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if (quantization := _weight_quantization(layer)) and len(set(quantization.scales)) > 1:
        evidence = f"the first weight scale is used for all {len(quantization.scales)} channels"
        fault = partial(Fault, cause=Cause.QUANTIZATION, evidence=evidence)
        repeated = partial(_with_scales, lambda scales: scales[:1] * len(scales))
        yield from _with_and_without_bias(fault, "first_scale", layer, repeated)


def wrong_weight_zero_point(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if not (quantization := _weight_quantization(layer)) or not layer.weights["weights"].dtype.is_quantized:
        return
    dtype, right = layer.weights["weights"].dtype, quantization.zero_point

    def using(zero_point: int, odds: Odds = Odds.COMMON) -> Fault | None:
        if zero_point == right or not dtype.limits[0] <= zero_point <= dtype.limits[1]:
            return None
        evidence = f"weight zero point {right} is " + (f"taken as {zero_point}" if zero_point else "ignored")
        wrong = _edited(layer, partial(_requantized, lambda old: replace(old, zero_point=zero_point)), "weights")
        kind = "weight_zero_point" if zero_point else "weight_zero_point_ignored"
        return Fault(
            kind,
            Cause.QUANTIZATION,
            evidence,
            wrong,
            values=(zero_point,),
            odds=odds,
            nudge=lambda step: using(zero_point + step),
        )

    # Starting points, from which the search fits the value.
    symmetric = dtype is not DataType.QASYMM_U8 and right == 0
    starts = dict.fromkeys((0, 128, *(right + distance for distance in (2, -2, 6, -6, 18, -18))))
    yield from filter(None, (using(start, Odds.RARE if symmetric else Odds.COMMON) for start in starts))


def dropped_bias(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if "bias" in layer.weights:
        rest = {name: tensor for name, tensor in layer.weights.items() if name != "bias"}
        yield Fault("bias_dropped", Cause.WEIGHTS, "the bias is dropped", replace(layer, weights=rest))


def skipped_tail(layer: Layer, graph: Graph) -> Iterator[Fault]:
    """A vector loop that forgets the input channels after its last whole block, or stops one short."""
    if "weights" not in layer.weights or spec(layer).weight_axes not in ("OHWI", "OI"):
        return
    weights, quantization = layer.weights["weights"], _weight_quantization(layer)
    channels = weights.shape[-1]
    for left in sorted({1, channels % 4, channels % 8, channels % 16} - {0, channels}):
        data = weights.data.copy()
        data[..., -left:] = np.clip(quantization.zero_point, *weights.dtype.limits) if quantization else 0
        evidence = f"the sum leaves out the last {left} of {channels} input channels"
        yield Fault("sum_cut_short", Cause.WEIGHTS, evidence, _stored_as(layer, data), values=(left,), odds=Odds.RARE)


FAULTS = (dropped_bias, first_scale_only, wrong_weight_zero_point, skipped_tail)
