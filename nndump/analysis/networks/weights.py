"""Explains how two constant tensors differ. Each explanation is undone, and kept only if the tensors then agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import numpy.typing as npt

from nndump.analysis.results import Cause
from nndump.core import Array, DataType, FloatArray, Quantization, Tensor, TensorInfo
from nndump.core.wording import count, ranges

_SLACK = 1.02  # Converters round in float32, and nudge a range so that zero is exact.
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


def disagreeing(expected: Tensor, actual: Tensor) -> npt.NDArray[np.bool_]:
    """Where the real values differ by more than the two sides' rounding explains."""
    first, second = expected.real, actual.real
    steps = [_steps(tensor) for tensor in (expected, actual)]
    # On one grid, both sides round alike, so a whole step is a change.
    allowed = np.where(np.isclose(steps[0], steps[1], rtol=1e-6, atol=0), steps[0] / 2, (steps[0] + steps[1]) / 2 * _SLACK)
    with np.errstate(all="ignore"):
        gap = np.abs(first - second)
        wrong = ~(gap <= allowed + 4 * DataType.FLOAT32.epsilon * np.abs(first))
        if wrong.any():
            wrong &= ~((first == second) | (np.isnan(first) & np.isnan(second)))
            epsilon = max(_epsilon(expected), _epsilon(actual))
            wrong &= ~(gap <= allowed + epsilon * np.maximum(np.abs(first), 2.0**-14) * 0.51)
    return np.asarray(wrong)


def _steps(tensor: Tensor) -> FloatArray:
    quantization = tensor.info.quantization
    return np.abs(quantization.scale_array(len(tensor.shape))) if quantization else np.zeros(())


def _epsilon(tensor: Tensor) -> float:
    """A float32 tensor that was once stored as float16 is only as fine as that."""
    if tensor.dtype is DataType.FLOAT32 and np.array_equal(tensor.data.astype(np.float16), tensor.data):
        return DataType.FLOAT16.epsilon
    return tensor.dtype.epsilon


def agree(expected: Tensor, actual: Tensor) -> bool:
    if expected.shape != actual.shape:
        return False
    if expected.info == actual.info and np.array_equal(expected.data, actual.data):
        return True
    return not disagreeing(expected, actual).any()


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
    return Explanation(Cause.WEIGHTS, _describe(pair), stored_like(pair.expected, pair.actual, pair.channel_axis))


def stored_like(expected: Tensor, actual: Tensor, axis: int = 0) -> Tensor:
    """The reference's values in the candidate's precision."""
    if expected.dtype is actual.dtype:
        return expected
    if actual.info.quantization is None or not np.isfinite(expected.real).all():
        return Tensor.from_real(expected.real, TensorInfo(expected.shape, actual.dtype))
    if expected.shape == actual.shape:
        kept = Tensor.from_real(expected.real, actual.info)
        if agree(expected, kept) and _steps(actual).max() <= np.abs(expected.real).max() / 60:
            return kept
    return Tensor.from_real(expected.real, replace(actual.info, quantization=_calibrated(expected, actual, axis)))


def _calibrated(expected: Tensor, actual: Tensor, axis: int) -> Quantization:
    low, high = actual.dtype.limits
    middle = int(low + high + 1) // 2
    per_channel = actual.info.quantization is not None and actual.info.quantization.axis is not None
    peaks = np.abs(_by_channel(expected.real, axis) if per_channel else expected.real.reshape(1, -1)).max(axis=1)
    scales = np.where(peaks > 0, peaks, 1.0) / (high - middle)
    return Quantization(tuple(scales.tolist()), middle, axis if per_channel else None)


def _by_channel(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1) if values.ndim else values.reshape(1, 1)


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
    if (quantization := pair.actual.info.quantization) and np.all(_steps(pair.actual) > 0):
        shift = np.mean((pair.actual.real - pair.expected.real) / _steps(pair.actual))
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
    integers = _by_channel(pair.actual.data.astype(np.float64) - quantization.zero_point, pair.channel_axis)
    real = _by_channel(pair.expected.real, pair.channel_axis)
    for rows in (1, len(real)):
        stored, wanted = integers.reshape(rows, -1), real.reshape(rows, -1)
        # With a value or two for each scale, some scale would always fit.
        if stored.shape[1] < 4 or not np.isfinite(wanted).all():
            continue
        with np.errstate(all="ignore"):
            by_peak = np.abs(wanted).max(axis=1) / np.abs(stored).max(axis=1)
            by_fit = (stored * wanted).sum(axis=1) / (stored * stored).sum(axis=1)
        for scales in (by_peak, by_fit):
            if (scales > 0).any() and not (scales < 0).any():
                yield np.where(np.isfinite(scales) & (scales > 0), scales, min(quantization.scales) or 1.0)


HYPOTHESES: tuple[Callable[[Weights], Iterator[Explanation]], ...] = (
    _wrong_zero_point,
    _wrong_scales,
    _wrong_sign,
    _axes_exchanged,
    _flipped,
)


def which_channels(wrong: Array, total: int) -> str:
    listed = ranges(wrong.tolist())
    if len(wrong) == total > 1:
        return f"all {total} channels"
    if len(listed) > 24:
        return f"{len(wrong)} of {total} channels"
    return f"channel {listed}" if len(wrong) == 1 else f"channels {listed}"


def _describe(pair: Weights) -> str:
    expected, actual = pair.expected, pair.actual
    plural = "weights" if pair.noun == "weight" else f"{pair.noun} values"
    if expected.shape != actual.shape:
        return f"{plural} have shape {actual.info.shape_text}, not {expected.info.shape_text}"
    wrong = disagreeing(expected, actual)
    places = np.flatnonzero(wrong)
    first, second = expected.real[wrong], actual.real[wrong]
    if places.size == 1:
        index = f" at {np.argwhere(wrong)[0].tolist()}" if wrong.size > 1 else ""
        return f"{pair.noun}{index} is {second[0]:.6g}, not {first[0]:.6g}"
    if not actual.real.any():
        return f"{plural} are all zero"
    if not np.isfinite(second).any():
        return f"{places.size:,} of {wrong.size:,} {plural} are NaN or infinite"
    if not actual.data.flat[places[0] :].any() or not actual.real.flat[places[0] :].any():
        return f"{plural} are zero from element {places[0]:,} of {wrong.size:,} on"
    with np.errstate(all="ignore"):
        gain = np.vdot(expected.real, actual.real) / np.vdot(expected.real, expected.real)
        if np.linalg.norm(actual.real - gain * expected.real) < 0.02 * np.linalg.norm(actual.real - expected.real):
            return f"{plural} are scaled by {gain:.4g}"
    channels = np.flatnonzero(_by_channel(wrong, pair.channel_axis).any(axis=1))
    where = which_channels(channels, expected.shape[pair.channel_axis])
    return f"{places.size:,} of {wrong.size:,} {plural} differ, by up to {np.abs(first - second).max():.3g}, in {where}"
