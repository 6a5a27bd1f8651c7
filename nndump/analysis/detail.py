"""A close look at how two tensors differ: heat maps, error per channel, a histogram and the worst elements."""

import math
from dataclasses import dataclass

import numpy as np

from nndump.core import Array, FloatArray

LEVELS = 253  # Odd, so that an error of zero has the middle level to itself.
MISSING, NOT_FINITE = LEVELS, LEVELS + 1
MAX_TILES = 16
_TILE_CELLS = 64  # A picture smaller than 8 by 8 shows nothing, so fewer channels are drawn instead.
_SHARED_SCALE_RATIO = 30  # Beyond this, one scale for both sides would draw the smaller as a flat colour.
MAX_BARS = 64
BINS = 31
WORST = 6


@dataclass(frozen=True)
class Heatmap:
    levels: Array  # uint8 [tiles, rows, columns]: from 0 at `low` to LEVELS - 1 at `high`, or one of the two marks.
    low: float
    high: float


@dataclass(frozen=True)
class Heatmaps:
    reference: Heatmap
    candidate: Heatmap
    error: Heatmap  # Candidate minus reference, with zero in the middle.
    channels: tuple[int, ...]  # The channel in each tile. Empty where one tile holds the whole tensor.
    block: tuple[int, int]  # A cell is the worst element of a block of this many rows and columns.
    planes: int  # How many pictures each channel has, such as one for each batch. The worst is drawn.
    cells: int  # Of a tile. A vector is folded into rows, and may not fill its last.


def heatmaps(sides: FloatArray, badness: FloatArray, channel_axis: int, cells: int) -> Heatmaps:
    """At most about `cells` cells for each of `sides`, which is [reference, candidate, error] stacked.

    `badness` ranks the elements, and is negative for those that are missing.
    """
    index, planes, tiled = _as_tiles(np.arange(badness.size).reshape(badness.shape), badness, channel_axis)
    flat = badness.reshape(-1)
    channels = _worst_tiles(flat[index], min(MAX_TILES, max(1, cells // min(_TILE_CELLS, index[0].size))))
    index, block = _thinned(index[channels], flat, max(1, cells // len(channels)))
    used = index[0].size
    if index.shape[1] == 1 and used > 16:
        index = _folded(index)
    reference, candidate, error = sides.reshape(3, -1)[:, index]
    missing = flat[index] < 0
    spans = _value_spans(reference, candidate)
    peak = max(map(abs, _span(error)))
    return Heatmaps(
        _heatmap(reference, missing, *spans[0]),
        _heatmap(candidate, missing, *spans[1]),
        _heatmap(error, missing, -peak, peak),
        tuple(channels.tolist()) if tiled else (),
        block,
        planes,
        used,
    )


def _as_tiles(index: Array, badness: FloatArray, channel_axis: int) -> tuple[Array, int, bool]:
    """Flat indices as [tiles, rows, columns], how many planes there were to choose from, and if tiles are channels."""
    index = np.moveaxis(index, channel_axis, 0)
    others = [size for size in index.shape[1:] if size > 1]
    if len(others) < 2:
        matrix = index.reshape(len(index), -1).T  # [positions, channels]
        return matrix.reshape(1, -1, len(index) if len(index) > 1 else matrix.size), 1, False
    index = index.reshape(len(index), -1, *others[-2:])  # [channels, planes, rows, columns]
    worst = int(badness.reshape(-1)[index].max(axis=(0, 2, 3)).argmax())
    return index[:, worst], index.shape[1], True


def _worst_tiles(badness: FloatArray, limit: int) -> Array:
    return np.sort(np.argsort(-badness.max(axis=(1, 2)), kind="stable")[:limit])


def _thinned(index: Array, badness: FloatArray, cells: int) -> tuple[Array, tuple[int, int]]:
    tiles, rows, columns = index.shape
    tall = wide = 1
    while (down := -(-rows // tall)) * (across := -(-columns // wide)) > cells:
        if down > across:
            tall += 1 + tall // 16
        else:
            wide += 1 + wide // 16
    padded = np.pad(index, ((0, 0), (0, down * tall - rows), (0, across * wide - columns)), mode="edge")
    blocks = padded.reshape(tiles, down, tall, across, wide).swapaxes(2, 3).reshape(tiles, down, across, -1)
    return np.take_along_axis(blocks, badness[blocks].argmax(axis=3)[..., None], 3)[..., 0], (tall, wide)


def _folded(index: Array) -> Array:
    columns = 2 ** math.ceil(math.log2(index.size) / 2)
    return np.pad(index.reshape(-1), (0, -index.size % columns), mode="edge").reshape(1, -1, columns)


def _span(values: FloatArray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _value_spans(reference: FloatArray, candidate: FloatArray) -> list[tuple[float, float]]:
    spans = [_span(reference), _span(candidate)]
    low, high = min(spans[0][0], spans[1][0]), max(spans[0][1], spans[1][1])
    flattened = any(0 < (top - bottom) * _SHARED_SCALE_RATIO < high - low for bottom, top in spans)
    return spans if flattened else [(low, high)] * 2


def _heatmap(values: FloatArray, missing: Array, low: float, high: float) -> Heatmap:
    with np.errstate(all="ignore"):
        share = (values - low) / (high - low) if high > low else np.full(values.shape, 0.5)
        levels = np.nan_to_num(np.rint(share * (LEVELS - 1))).clip(0, LEVELS - 1).astype(np.uint8)
    levels[~np.isfinite(values)] = NOT_FINITE
    levels[missing & np.isnan(values)] = MISSING
    return Heatmap(levels, low, high)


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
