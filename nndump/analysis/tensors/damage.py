"""Causes that replace some of the values and leave the rest right."""

import math
from collections.abc import Iterator

import numpy as np

from nndump.analysis.results import Cause
from nndump.analysis.tensors.hypothesis import Hypothesis, Observed
from nndump.analysis.tensors.metrics import Mask, absolute_error
from nndump.core import DataType, FloatArray
from nndump.core.wording import count, ranges

_LEAST_UNTOUCHED = 3  # Distinct values between the bounds, without which a clamp is only a guess.
_MOST_LISTED = 4


def fit_non_finite(seen: Observed) -> Iterator[Hypothesis]:
    if evidence := describe_non_finite(seen.reference, seen.candidate):
        yield Hypothesis(Cause.NON_FINITE, evidence, _with_non_finite, None)


def _with_non_finite(reference: FloatArray, candidate: FloatArray) -> FloatArray:
    return np.where(np.isfinite(reference) & np.isfinite(candidate), reference, candidate)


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
        )


def fit_missing_clamp(seen: Observed) -> Iterator[Hypothesis]:
    for low, high, words in _bounds(seen.reference, seen.candidate, seen.step):

        def predict(reference: FloatArray, candidate: FloatArray, low: float = low, high: float = high) -> FloatArray:
            below = (candidate < low) & (reference <= low + seen.step)
            return np.where(below | ((candidate > high) & (reference >= high - seen.step)), candidate, reference)

        evidence = f"the reference is clamped {words}, and the candidate is not"
        yield Hypothesis(Cause.CLAMP, evidence, predict, math.isfinite(low) + math.isfinite(high) - 1)


def _bounds(clamped: FloatArray, free: FloatArray, step: float) -> Iterator[tuple[float, float, str]]:
    """The ends of one side's range that the other side passes: each alone, then both."""
    low, high = float(np.fmin.reduce(clamped, None)), float(np.fmax.reduce(clamped, None))
    below, above = free < low - step / 2, free > high + step / 2
    # What passes a bound must sit on it in the clamped tensor.
    floor = below.any() and np.median(clamped[below]) <= low + step / 2
    ceiling = above.any() and np.median(clamped[above]) >= high - step / 2
    if not (floor or ceiling) or np.unique(clamped[(clamped > low) & (clamped < high)][:4096]).size < _LEAST_UNTOUCHED:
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
    wrong = filled & (error > 1.5 * np.max(error, where=~filled, initial=0.0))
    if np.count_nonzero(wrong) < 2:
        return
    everywhere, wrong = filled.all(0), wrong.any(0)
    held = f"{fill:.6g}" + (" (stored as 0)" if fill and _stored(seen, fill) == 0 else "")
    for region, where, parameters in _regions(everywhere, wrong):
        yield Hypothesis(
            Cause.UNWRITTEN,
            f"{where} only {held}, as if never written",
            lambda reference, _, region=region: np.where(region, fill, reference),  # type: ignore[misc]
            parameters,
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
    spans = ranges(indices).split(", ")
    if len(spans) == 1:
        return spans[0]
    return "{" + ",".join(spans[:_MOST_LISTED]) + (",...}" if len(spans) > _MOST_LISTED else "}")
