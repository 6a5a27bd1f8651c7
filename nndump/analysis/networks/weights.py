"""Explains how two constant tensors differ. Each explanation is undone, and kept only if the tensors then agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from nndump.analysis.networks.differences import describe, which_channels
from nndump.analysis.networks.precision import agree, by_channel, steps_of, stored_like
from nndump.analysis.results import Cause
from nndump.core import Array, DataType, FloatArray, Quantization, Tensor
from nndump.core.wording import count

_LAYOUTS = {"Convolution2d": "OHWI", "TransposeConvolution2d": "OHWI", "DepthwiseConvolution2d": "1HWC"}


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    evidence: str
    mended: Tensor  # The candidate's tensor with the change undone.


@dataclass(frozen=True)
class Weights:
    """One constant tensor, on both sides."""

    expected: Tensor
    actual: Tensor
    noun: str = "weight"  # As in "weight scales".
    layer_type: str = ""

    @property
    def channel_axis(self) -> int:
        depthwise = self.layer_type == "DepthwiseConvolution2d" and self.noun == "weight"
        return len(self.expected.shape) - 1 if depthwise or self.layer_type == "Constant" else 0

    def with_data(self, data: Array) -> Tensor:
        return Tensor(data.reshape(self.expected.shape), self.actual.info)

    def with_quantization(self, quantization: Quantization) -> Tensor:
        return Tensor(self.actual.data, replace(self.actual.info, quantization=quantization))


def explain(pair: Weights) -> Explanation | None:
    """None if the tensors agree."""
    if agree(pair.expected, pair.actual):
        return None
    if pair.expected.data.size == pair.actual.data.size:
        same_shape = pair.expected.shape == pair.actual.shape
        for hypothesis in HYPOTHESES if same_shape else (_axes_exchanged,):
            for explanation in hypothesis(pair):
                if agree(pair.expected, explanation.mended):
                    return explanation
    return Explanation(
        Cause.WEIGHTS,
        describe(pair.expected, pair.actual, pair.noun, pair.channel_axis),
        stored_like(pair.expected, pair.actual, pair.channel_axis),
    )


def _axes_exchanged(pair: Weights) -> Iterator[Explanation]:
    shape, data = pair.expected.shape, pair.actual.data
    letters = _LAYOUTS.get(pair.layer_type, "") if len(shape) == 4 else "OI" if pair.noun == "weight" else ""
    orders = sorted(permutations(range(len(shape))), key=_plainness)[1:] if len(shape) <= 4 else []
    for order in orders:
        if letters and order == (0, 2, 1, 3):
            evidence = "kernel height and width are transposed"
        elif len(letters) == len(shape):
            evidence = f"weights are in [{','.join(letters[axis] for axis in order)}] order, not [{','.join(letters)}]"
        else:
            evidence = f"{pair.noun} axes are in the order {list(order)}"
        restored = data.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        yield from _rearranged(pair, restored, evidence)
    # A file's own layout differs from the graph's, so bytes that were not converted come out moved the other way.
    for order in orders if len(letters) == len(shape) else ():
        given, read = ",".join(letters), ",".join(letters[axis] for axis in order)
        evidence = f"weights are in [{given}] order where [{read}] is expected"
        yield from _rearranged(pair, data.reshape(shape).transpose(order), evidence)


def _plainness(order: tuple[int, ...]) -> tuple[bool, int, bool]:
    return order[:1] != (0,), sum(axis != place for place, axis in enumerate(order)), order != (0, 2, 1, 3)


def _rearranged(pair: Weights, data: Array, evidence: str) -> Iterator[Explanation]:
    quantization = pair.actual.info.quantization
    axis = quantization.axis if quantization else None
    if quantization is None or axis is None or len(quantization.scales) == pair.expected.shape[axis]:
        yield Explanation(Cause.WEIGHT_LAYOUT, evidence, pair.with_data(data))


def _flipped(pair: Weights) -> Iterator[Explanation]:
    data = pair.actual.data
    if pair.layer_type in _LAYOUTS and data.ndim == 4:
        for axes, how in (((1,), "top to bottom"), ((2,), "left to right"), ((1, 2), "in height and width")):
            yield from _rearranged(pair, np.flip(data, axes), f"the kernel is flipped {how}")
    if pair.noun == "weight" and data.ndim > 1 and pair.channel_axis == 0:
        yield from _rearranged(pair, np.flip(data, -1), "weights are in reverse order of input channels")
    if data.ndim:
        evidence = f"{pair.noun} values are in reverse channel order"
        yield from _rearranged(pair, np.flip(data, pair.channel_axis), evidence)


def _wrong_zero_point(pair: Weights) -> Iterator[Explanation]:
    if (quantization := pair.actual.info.quantization) and np.all(steps_of(pair.actual) > 0):
        shift = np.mean((pair.actual.real - pair.expected.real) / steps_of(pair.actual))
        if np.isfinite(shift) and (right := quantization.zero_point + round(shift)) != quantization.zero_point:
            evidence = f"{pair.noun} zero point is {quantization.zero_point}, not {right}"
            yield Explanation(
                Cause.QUANTIZATION, evidence, pair.with_quantization(replace(quantization, zero_point=right))
            )


def _wrong_sign(pair: Weights) -> Iterator[Explanation]:
    if pair.actual.dtype.itemsize == 1 and pair.actual.dtype.is_quantized:
        stored, read = ("signed", "unsigned") if pair.actual.dtype is DataType.QASYMM_U8 else ("unsigned", "signed")
        data = (pair.actual.data.view(np.uint8) ^ 0x80).view(pair.actual.data.dtype)
        yield Explanation(Cause.QUANTIZATION, f"{stored} {pair.noun} bytes are read as {read}", pair.with_data(data))


def _wrong_scales(pair: Weights) -> Iterator[Explanation]:
    quantization, axis = pair.actual.info.quantization, pair.channel_axis
    if quantization is None or not pair.actual.shape:
        return

    def trying(evidence: str, scales: FloatArray) -> Explanation:
        mended = Quantization(tuple(scales.tolist()), quantization.zero_point, axis if scales.size > 1 else None)
        return Explanation(Cause.QUANTIZATION, evidence, pair.with_quantization(mended))

    channels, used = pair.actual.shape[axis], np.array(quantization.scales)
    if quantization.axis is not None and quantization.axis != axis:
        if used.size == channels:
            yield trying(f"{pair.noun} scales are on axis {quantization.axis}, not {axis}", used)
        return
    if used.size > 1:
        yield trying(f"{pair.noun} scales are in reverse channel order", used[::-1])
        for shift in (1, -1):
            yield trying(f"{pair.noun} scales are shifted by one channel", np.roll(used, shift))
    for right in _right_scales(pair, quantization):
        wrong = np.flatnonzero(~np.isclose(used, right, rtol=0.01, atol=0))
        ratio = used / right
        if right.size == used.size == 1:
            yield trying(f"{pair.noun} scale is {used[0]:.6g}, not {right[0]:.6g}", right)
        elif np.ptp(used) == 0:
            yield trying(f"one scale is used for all {count(channels, 'channel')}", right)
        elif np.allclose(ratio, ratio[0], rtol=0.01):
            yield trying(f"{pair.noun} scales are {ratio.mean():.4g} times what they should be", right)
        elif np.allclose(np.sort(used), np.sort(np.broadcast_to(right, used.shape)), rtol=0.01, atol=0):
            yield trying(f"{pair.noun} scales are in the wrong channel order", right)
        else:
            yield trying(f"{pair.noun} scales are wrong for {which_channels(wrong, channels)}", right)


def _right_scales(pair: Weights, quantization: Quantization) -> Iterator[FloatArray]:
    """The reference's own scales, then those under which the candidate's integers best give the reference's values."""
    known = pair.expected.info.quantization
    if known and known.axis in (None, pair.channel_axis) and min(known.scales) > 0:
        yield np.array(known.scales)
    integers = by_channel(pair.actual.data.astype(np.float64) - quantization.zero_point, pair.channel_axis)
    real = by_channel(pair.expected.real, pair.channel_axis)
    slack = by_channel(np.broadcast_to(steps_of(pair.expected) / 2, pair.expected.shape), pair.channel_axis)
    for rows in (1, len(real)):
        stored, wanted, doubt = (np.abs(values).reshape(rows, -1) for values in (integers, real, slack))
        # With a value or two for each scale, some scale would always fit.
        if stored.shape[1] < 4 or not np.isfinite(wanted).all():
            continue
        # Each integer confines the scale to the range in which its value rounds to it.
        lowest = ((wanted - doubt) / (stored + 0.5)).max(axis=1)
        highest = np.where(stored > 0, (wanted + doubt) / np.abs(stored - 0.5), np.inf).min(axis=1)
        scales = np.where(np.isfinite(highest), (lowest + highest) / 2, min(quantization.scales))
        if (scales > 0).all():
            yield scales


HYPOTHESES: tuple[Callable[[Weights], Iterator[Explanation]], ...] = (
    _wrong_zero_point,
    _wrong_scales,
    _wrong_sign,
    _axes_exchanged,
    _flipped,
)
