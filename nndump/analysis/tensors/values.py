"""Causes that change the values where they lie: sign, gain, offset, clamping, NaN, and parts left unwritten."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.evidence import Cause, FaultId
from nndump.analysis.tensors.hypothesis import Hypothesis, Observed
from nndump.analysis.tensors.metrics import Mask, absolute_error
from nndump.core import DataType, FloatArray
from nndump.core.wording import count, ranges, spans

_MOST_NAMED = 4
_MOST_LISTED = 4


class _Line(NamedTuple):
    """candidate = gain * reference + offset, with one entry for each channel."""

    gain: FloatArray
    offset: FloatArray
    changed: Mask  # The channels where this is clearly better than doing nothing.
    predict: Callable[[FloatArray, FloatArray], FloatArray]

    @property
    def values(self) -> tuple[float, ...]:
        return (*self.gain.tolist(), *self.offset.tolist())


def fit_negation(seen: Observed) -> Iterator[Hypothesis]:
    if _fit_line(seen, gain=-1.0, offset=0.0).changed.any():
        yield Hypothesis(Cause.NEGATED, "values are negated", lambda reference, _: -reference)


def fit_offset(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen, gain=1.0)
    if line.changed.any():
        half_range = abs(abs(line.offset[0]) - 128 * seen.step) < seen.step / 2
        hint = ", as between the zero points of int8 and uint8" if half_range else ""
        yield Hypothesis(
            Cause.OFFSET,
            f"values are offset by {seen.amount(line.offset[0])}{hint}",
            line.predict,
            1,
            values=line.values,
        )


def fit_gain(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen, offset=0.0)
    if line.changed.any():
        yield Hypothesis(
            Cause.GAIN, f"values are scaled by {_factor(line.gain[0])}", line.predict, 1, values=line.values
        )


def fit_negation_around_zero_point(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen, gain=-1.0)
    if line.changed.any():
        yield Hypothesis(
            Cause.NEGATED, f"values are negated around {line.offset[0] / 2:.4g}", line.predict, 1, values=line.values
        )


def fit_gain_around_zero_point(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen)
    if line.changed.any() and line.gain[0] != 1:
        pivot = line.offset[0] / (1 - line.gain[0])
        evidence = f"values are scaled by {_factor(line.gain[0])} around {pivot:.4g}"
        yield Hypothesis(
            Cause.GAIN, f"{evidence}, which adds {line.offset[0]:+.4g}", line.predict, 2, values=line.values
        )


def fit_channel_offset(seen: Observed) -> Iterator[Hypothesis]:
    for axis in seen.channel_axes:
        line = _fit_line(seen, axis, gain=1.0)
        if line.changed.any():
            evidence = _by_channel(seen, axis, line.changed, "offset", line.offset, seen.amount)
            yield Hypothesis(Cause.CHANNEL_OFFSET, evidence, line.predict, int(line.changed.sum()), values=line.values)


def fit_channel_gain(seen: Observed) -> Iterator[Hypothesis]:
    for axis in seen.channel_axes:
        line = _fit_line(seen, axis, offset=0.0)
        if line.changed.any():
            evidence = _by_channel(seen, axis, line.changed, "scaled", line.gain, _factor)
            yield Hypothesis(Cause.CHANNEL_GAIN, evidence, line.predict, int(line.changed.sum()), values=line.values)


def fit_channel_gain_and_offset(seen: Observed) -> Iterator[Hypothesis]:
    for axis in seen.channel_axes:
        line = _fit_line(seen, axis)
        if line.changed.any():
            lever, offset = 1 - line.gain[line.changed], line.offset[line.changed]
            pivot = lever @ offset / (lever @ lever)
            shared = np.abs(offset - pivot * lever).max() <= 0.05 * np.abs(offset).max()
            evidence = _by_channel(seen, axis, line.changed, "scaled", line.gain, _factor)
            evidence += (
                f" around {pivot:.4g}" if shared else f", and offset by {offset.min():+.4g} to {offset.max():+.4g}"
            )
            yield Hypothesis(
                Cause.CHANNEL_GAIN, evidence, line.predict, 2 * int(line.changed.sum()), values=line.values
            )


def fit_wrong_sign_bit(seen: Observed) -> Iterator[Hypothesis]:
    """Bytes read with the other signedness: the lower values land a whole range above the rest."""
    reference, candidate = (side[:, 0] for side in seen.rows())
    finite = np.isfinite(reference + candidate)
    reference, moved = reference[finite], (candidate - reference)[finite]
    if not moved.size:
        return
    middle = (moved.min() + moved.max()) / 2
    lifted = moved > middle
    if lifted.all() or not lifted.any() or reference[lifted].max() > reference[~lifted].min() + 2 * seen.step:
        return
    lift, drop = float(np.median(moved[lifted])), float(np.median(moved[~lifted]))
    span = lift - drop
    if span < np.ptp(reference) or (seen.step and abs(span / seen.step - 256) > 2):
        return
    yield Hypothesis(
        Cause.OFFSET,
        "signed bytes are read as unsigned, or the reverse: "
        f"values below {reference[~lifted].min():.4g} wrap around by {seen.amount(span)}",
        lambda reference, candidate: reference + np.where(candidate - reference > middle, lift, drop),
        1 if seen.step else 3,
    )


def _fit_line(
    seen: Observed, axis: int | None = None, *, gain: float | None = None, offset: float | None = None
) -> _Line:
    """Least squares for whichever of gain and offset is not given, over the elements that did not saturate."""
    x, y = seen.rows(axis)
    low, high = seen.limits
    usable = np.isfinite(x) & (y > low + seen.step / 2) & (y < high - seen.step / 2)
    x, y, rows = np.where(usable, x, 0.0), np.where(usable, y, 0.0), np.maximum(usable.sum(0), 1)
    x_mean, y_mean = (x.sum(0) / rows, y.sum(0) / rows) if offset is None else (0.0, offset)
    gains = np.full(rows.shape, 1.0 if gain is None else gain)
    if gain is None:
        spread = (x - x_mean) * usable
        power = np.square(spread).sum(0)
        np.divide((spread * (y - y_mean)).sum(0), power, out=gains, where=power > 0)
    offsets = y_mean - gains * x_mean
    changed = np.square((gains * x + offsets - y) * usable).sum(0) < thresholds.WORTH_FITTING * np.square(x - y).sum(0)
    gains, offsets = np.where(changed, gains, 1.0), np.where(changed, offsets, 0.0)
    shape = (-1,) + (1,) * (-1 - (axis or -1))
    # A gain magnifies the reference's own rounding.
    blur = (np.maximum(np.abs(gains) - 1, 0) * seen.step / 2).reshape(shape)

    def predict(reference: FloatArray, candidate: FloatArray) -> FloatArray:
        values: FloatArray = reference * gains.reshape(shape)
        values += offsets.reshape(shape)
        return values + np.clip(candidate - values, -blur, blur) if blur.any() else values

    return _Line(gains, offsets, changed, predict)


def _factor(gain: float) -> str:
    return f"{gain:.7g}" if abs(gain - 1) < 0.005 else f"{gain:.4g}"


def _by_channel(
    seen: Observed, axis: int, changed: Mask, verb: str, values: FloatArray, word: Callable[[float], str]
) -> str:
    indices, values = np.flatnonzero(changed).tolist(), values[changed]
    if len(indices) == 1:
        return f"channel {indices[0]}{seen.along(axis)} is {verb} by {word(values[0])}"
    if len(indices) <= _MOST_NAMED:
        return f"channels {ranges(indices)}{seen.along(axis)} are {verb} by {', '.join(map(word, values))}"
    which = f"{len(indices)} of {changed.size} channels{seen.along(axis)}"
    ends = dict.fromkeys([word(values.min()), word(values.max())])
    return f"{which} are {verb} by {' to '.join(ends)}"


def fit_non_finite(seen: Observed) -> Iterator[Hypothesis]:
    if evidence := describe_non_finite(seen.reference, seen.candidate):
        yield Hypothesis(
            Cause.NON_FINITE, evidence, _with_non_finite, None, values=non_finite_fault(seen.candidate).values
        )


def _with_non_finite(reference: FloatArray, candidate: FloatArray) -> FloatArray:
    return np.where(np.isfinite(reference) & np.isfinite(candidate), reference, candidate)


def non_finite_fault(candidate: FloatArray) -> FaultId:
    return FaultId("non_finite", (np.count_nonzero(np.isnan(candidate)), np.count_nonzero(np.isinf(candidate))))


def describe_non_finite(reference: FloatArray, candidate: FloatArray) -> str | None:
    """Words for the NaN and infinity that only one side has."""
    odd = ~(np.isfinite(reference) & np.isfinite(candidate))
    unmatched = absolute_error(reference[odd], candidate[odd]) > 0
    reference, candidate = reference[odd][unmatched], candidate[odd][unmatched]
    if not candidate.size:
        return None
    if np.isfinite(candidate).all():
        return f"the reference has NaN or infinity in {count(reference.size, 'place')} where the candidate is finite"
    kinds = {"infinity": np.count_nonzero(np.isinf(candidate)), "NaN": np.count_nonzero(np.isnan(candidate))}
    evidence = " and ".join(f"{kind} in {count(int(number), 'place')}" for kind, number in kinds.items() if number)
    overflowed, most = np.abs(reference[np.isinf(candidate)]), DataType.FLOAT16.limits[1]
    if overflowed.size and 0.99 * most <= overflowed.min() < math.inf:
        return f"{evidence}: the reference reaches {overflowed.max():.6g} there, and float16 overflows at {most:.0f}"
    return f"{evidence} where the reference has none"


def fit_clamp(seen: Observed) -> Iterator[Hypothesis]:
    for low, high, words in _bounds(seen.candidate, seen.reference, seen.step):
        yield Hypothesis(
            Cause.CLAMP,
            f"values are clamped {words}",
            lambda reference, _, low=low, high=high: np.clip(reference, low, high),  # type: ignore[misc]
            math.isfinite(low) + math.isfinite(high) - 1,
            values=(low, high),
        )


def fit_missing_clamp(seen: Observed) -> Iterator[Hypothesis]:
    for low, high, words in _bounds(seen.reference, seen.candidate, seen.step):

        def predict(reference: FloatArray, candidate: FloatArray, low: float = low, high: float = high) -> FloatArray:
            below = (candidate < low) & (reference <= low + seen.step)
            return np.where(below | ((candidate > high) & (reference >= high - seen.step)), candidate, reference)

        evidence = f"the reference is clamped {words}, and the candidate is not"
        yield Hypothesis(
            Cause.CLAMP, evidence, predict, math.isfinite(low) + math.isfinite(high) - 1, values=(low, high)
        )


def _bounds(clamped: FloatArray, free: FloatArray, step: float) -> Iterator[tuple[float, float, str]]:
    """The ends of one side's range that the other side passes: each alone, then both."""
    low, high = float(np.fmin.reduce(clamped, None)), float(np.fmax.reduce(clamped, None))
    below, above = free < low - step / 2, free > high + step / 2
    # What passes a bound must sit on it in the clamped tensor.
    floor = below.any() and np.median(clamped[below]) <= low + step / 2
    ceiling = above.any() and np.median(clamped[above]) >= high - step / 2
    if (
        not (floor or ceiling)
        or np.unique(clamped[(clamped > low) & (clamped < high)][:4096]).size < thresholds.LEAST_UNTOUCHED
    ):
        return
    if floor:
        yield low, math.inf, f"to at least {low:.6g}"
    if ceiling:
        yield -math.inf, high, f"to at most {high:.6g}"
    if floor and ceiling:
        yield low, high, f"to between {low:.6g} and {high:.6g}"


def fit_unwritten(seen: Observed) -> Iterator[Hypothesis]:
    """One value fills whole rows, channels or batches, or stretches of the buffer."""
    error = absolute_error(seen.reference, seen.candidate)
    fill = float(seen.candidate.flat[error.argmax()])
    filled = seen.candidate == fill
    yield from _filled_with(seen, fill, filled & (error > 1.5 * np.max(error, where=~filled, initial=0.0)))
    # Small scores beside large boxes, or indices, are wrong by less than the noise of the rest. Their number tells.
    zeros = seen.candidate == 0
    beside = np.roll(zeros, 1, -1) & np.roll(zeros, -1, -1) | zeros.all(tuple(range(zeros.ndim - 1)))
    wrong = np.asarray(zeros & beside & (error > 0))
    for hypothesis in _filled_with(seen, 0.0, wrong):
        if np.count_nonzero(wrong) >= thresholds.LARGE_FEWEST * (hypothesis.parameters or 1):
            yield replace(hypothesis, parameters=None)


def _filled_with(seen: Observed, fill: float, wrong: Mask) -> Iterator[Hypothesis]:
    if np.count_nonzero(wrong) < 2:
        return
    filled = seen.candidate == fill
    everywhere, somewhere = filled.all(0), np.asarray(wrong.any(0))
    held = f"{fill:.6g}" + (" (stored as 0)" if fill and _stored(seen, fill) == 0 else "")
    for region, where, parameters in _regions(everywhere, somewhere):
        yield Hypothesis(
            Cause.UNWRITTEN,
            f"{where} only {held}, as if never written",
            lambda reference, _, region=region: np.where(region, fill, reference),  # type: ignore[misc]
            parameters,
            values=(fill, np.packbits(region).tobytes()),
        )


def _stored(seen: Observed, value: float) -> int | None:
    quantization = seen.info.quantization if seen.info else None
    return round(value / seen.step) + quantization.zero_point if quantization else None


def _regions(filled: Mask, wrong: Mask) -> Iterator[tuple[Mask, str, int]]:
    """Simple shapes within `filled` that cover `wrong`, each with its words and its number of free values."""
    if filled.all():
        yield filled, "the whole tensor holds", 0
        return
    axes = range(filled.ndim)
    spans = [np.flatnonzero(wrong.any(tuple(other for other in axes if other != axis))) for axis in axes]
    if filled[np.ix_(*spans)].all():
        for axis in axes:  # Right by chance in places: widen to whole slices, or at least close the gaps.
            for wider in (np.arange(filled.shape[axis]), np.arange(spans[axis][0], spans[axis][-1] + 1)):
                if filled[np.ix_(*spans[:axis], wider, *spans[axis + 1 :])].all():
                    spans[axis] = wider
                    break
        box = np.zeros(filled.shape, bool)
        box[np.ix_(*spans)] = True
        parts = [
            ":" if span.size == size else _indices(span.tolist())
            for span, size in zip(spans, filled.shape, strict=True)
        ]
        gaps = sum(np.unique(np.diff(span)).size > 1 and int(np.count_nonzero(np.diff(span) > 1)) for span in spans)
        yield box, f"the region [{', '.join(parts)}] holds", 1 + gaps
    edges = np.flatnonzero(np.diff(filled.reshape(-1), prepend=False, append=False)).reshape(-1, 2)
    runs = edges[np.logical_or.reduceat(wrong.reshape(-1), edges[:, 0])] if edges.size else edges
    if 0 < len(runs) <= _MOST_LISTED:
        region = np.zeros(filled.size, bool)
        for start, stop in runs:
            region[start:stop] = True
        listed = ", ".join(f"{start}-{stop - 1}" for start, stop in runs)
        yield region.reshape(filled.shape), f"elements {listed} of {filled.size:,} hold", 2 * len(runs) - 1


def _indices(indices: list[int]) -> str:
    listed = spans(indices)
    if len(listed) < 2:
        return "".join(listed)
    return "{" + ",".join(listed[:_MOST_LISTED]) + (",...}" if len(listed) > _MOST_LISTED else "}")
