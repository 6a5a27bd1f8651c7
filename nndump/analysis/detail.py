"""A close look at how two tensors differ: pictures, error per channel, a histogram and the worst elements."""

from dataclasses import dataclass

import numpy as np

from nndump.analysis.heatmaps import Heatmaps, heatmaps
from nndump.core import Array, FloatArray

MAX_BARS = 64
BINS = 31
WORST = 6


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    reference: float
    candidate: float
    error: float


@dataclass(frozen=True)
class ChannelErrors:
    axis: int
    channels: int
    group: int  # Each bar is the worst of this many channels.
    rms: FloatArray  # Infinite where one side is not finite, and NaN where nothing was compared.
    worst: int


@dataclass(frozen=True)
class Histogram:
    """Finite errors, in equal bins from -`limit` to `limit`."""

    limit: float
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Detail:
    maps: Heatmaps
    channels: ChannelErrors
    histogram: Histogram
    worst: tuple[Element, ...]
    not_finite: int  # Elements that disagree and have no finite error.
    missing: int


def detail(
    reference: FloatArray,
    candidate: FloatArray,
    *,
    cells: int,
    missing: Array | None = None,
    channel_axis: int = -1,
    step: float | None = None,
) -> Detail:
    """For real values of one shape, not empty. `cells` bounds each heatmap, and `step` is the quantization step."""
    reference, candidate = np.atleast_1d(reference, candidate)
    lost = np.zeros(reference.shape, bool) if missing is None else missing.reshape(reference.shape)
    with np.errstate(all="ignore"):
        agree = (reference == candidate) | (np.isnan(reference) & np.isnan(candidate))
        error = np.where(lost, np.nan, np.where(agree, 0.0, candidate - reference))
    badness = np.where(lost, -1.0, np.where(np.isnan(error), np.inf, np.abs(error)))
    axis = channel_axis % reference.ndim
    sides = np.stack([reference, candidate, error])
    return Detail(
        heatmaps(sides, badness, axis, cells),
        _channel_errors(badness, axis),
        _histogram(error[np.isfinite(error)], step),
        _worst_elements(sides, badness),
        int(np.isinf(badness).sum()),
        int(lost.sum()),
    )


def _channel_errors(badness: FloatArray, axis: int) -> ChannelErrors:
    rows = np.moveaxis(badness, axis, 0).reshape(badness.shape[axis], -1)
    with np.errstate(all="ignore"):
        rms = np.sqrt(np.square(rows.clip(0)).sum(axis=1) / (rows >= 0).sum(axis=1))
    group = -(-len(rms) // MAX_BARS)
    bars = np.fmax.reduceat(rms, np.arange(0, len(rms), group))
    return ChannelErrors(axis, len(rms), group, bars, int(np.where(np.isnan(rms), -1, rms).argmax()))


def _histogram(errors: FloatArray, step: float | None) -> Histogram:
    limit = float(np.abs(errors).max(initial=0))
    if not limit:
        return Histogram(0.0, (errors.size,))
    bins = BINS
    if step and 2 * step <= limit < step * 2**24:
        # Errors come in whole steps, so bins of any other width would draw a comb.
        width = step * (2 * np.ceil((2 * limit / step / BINS - 1) / 2) + 1)
        bins = 2 * int(np.ceil(limit / width - 0.5)) + 1
        limit = max(limit, float(bins * width / 2))
    return Histogram(limit, tuple(np.histogram(errors / limit, bins, (-1, 1))[0].tolist()))


def _worst_elements(sides: FloatArray, badness: FloatArray) -> tuple[Element, ...]:
    flat = badness.reshape(-1)
    threshold = np.partition(flat, -min(WORST, flat.size))[-min(WORST, flat.size)]
    # Among equals the earliest comes first, which for NaN is where it begins.
    chosen = [*np.flatnonzero(flat > threshold), *np.flatnonzero(flat == threshold)[:WORST]][:WORST]
    return tuple(
        Element(tuple(map(int, np.unravel_index(at, badness.shape))), *sides.reshape(3, -1)[:, at].tolist())
        for at in sorted(chosen, key=lambda at: -flat[at])
        if flat[at] > 0
    )
