"""Causes that change each value by arithmetic: sign, gain and offset, for the whole tensor or for each channel."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nndump.analysis.results import Cause
from nndump.analysis.tensors.hypothesis import Hypothesis, Observed
from nndump.analysis.tensors.metrics import Mask
from nndump.core import FloatArray
from nndump.core.wording import ranges

_MOST_NAMED = 4


class _Line(NamedTuple):
    """candidate = gain * reference + offset, with one entry for each channel."""

    gain: FloatArray
    offset: FloatArray
    changed: Mask  # The channels where this is clearly better than doing nothing.
    predict: Callable[[FloatArray, FloatArray], FloatArray]


def fit_negation(seen: Observed) -> Iterator[Hypothesis]:
    if _fit_line(seen, gain=-1.0, offset=0.0).changed.any():
        yield Hypothesis(Cause.NEGATED, "values are negated", lambda reference, _: -reference)


def fit_offset(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen, gain=1.0)
    if line.changed.any():
        half_range = abs(abs(line.offset[0]) - 128 * seen.step) < seen.step / 2
        hint = ", as between the zero points of int8 and uint8" if half_range else ""
        yield Hypothesis(Cause.OFFSET, f"values are offset by {seen.amount(line.offset[0])}{hint}", line.predict, 1)


def fit_gain(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen, offset=0.0)
    if line.changed.any():
        yield Hypothesis(Cause.GAIN, f"values are scaled by {_factor(line.gain[0])}", line.predict, 1)


def fit_negation_around_zero_point(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen, gain=-1.0)
    if line.changed.any():
        yield Hypothesis(Cause.NEGATED, f"values are negated around {line.offset[0] / 2:.4g}", line.predict, 1)


def fit_gain_around_zero_point(seen: Observed) -> Iterator[Hypothesis]:
    line = _fit_line(seen)
    if line.changed.any() and line.gain[0] != 1:
        pivot = line.offset[0] / (1 - line.gain[0])
        evidence = f"values are scaled by {_factor(line.gain[0])} around {pivot:.4g}"
        yield Hypothesis(Cause.GAIN, f"{evidence}, which adds {line.offset[0]:+.4g}", line.predict, 2)


def fit_channel_offset(seen: Observed) -> Iterator[Hypothesis]:
    for axis in seen.channel_axes:
        line = _fit_line(seen, axis, gain=1.0)
        if line.changed.any():
            evidence = _by_channel(seen, axis, line.changed, "offset", line.offset, seen.amount)
            yield Hypothesis(Cause.CHANNEL_OFFSET, evidence, line.predict, int(line.changed.sum()))


def fit_channel_gain(seen: Observed) -> Iterator[Hypothesis]:
    for axis in seen.channel_axes:
        line = _fit_line(seen, axis, offset=0.0)
        if line.changed.any():
            evidence = _by_channel(seen, axis, line.changed, "scaled", line.gain, _factor)
            yield Hypothesis(Cause.CHANNEL_GAIN, evidence, line.predict, int(line.changed.sum()))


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
            yield Hypothesis(Cause.CHANNEL_GAIN, evidence, line.predict, 2 * int(line.changed.sum()))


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
    changed = np.square((gains * x + offsets - y) * usable).sum(0) < 0.7 * np.square(x - y).sum(0)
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
    return f"{which} are {verb} by {word(values.min())} to {word(values.max())}"
