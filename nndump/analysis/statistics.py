"""What the values of one tensor are like."""

from dataclasses import dataclass, replace

import numpy as np

from nndump.core import Array, FloatArray, Tensor

_BINS = 16


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    count: int


@dataclass(frozen=True)
class Statistics:
    """In real units. The range, moments and histogram are those of the finite values that are not missing."""

    elements: int
    missing: int
    nan: int
    infinite: int
    first_damage: tuple[int, ...] = ()  # The first element that is any of those three.
    lowest: float | None = None
    highest: float | None = None
    lowest_at: tuple[int, ...] = ()
    highest_at: tuple[int, ...] = ()
    mean: float | None = None
    deviation: float | None = None
    zeros: int = 0
    saturated: tuple[int, int] | None = None  # How many of a quantized type are its lowest, and its highest, value.
    histogram: tuple[Bin, ...] = ()


def describe(tensor: Tensor) -> Statistics:
    real = tensor.real.reshape(-1)
    finite = np.isfinite(real)
    missing = int(np.count_nonzero(tensor.missing))
    counts = Statistics(real.size, missing, int(np.isnan(real).sum()) - missing, int(np.isinf(real).sum()))
    values = real
    if not finite.all():
        counts, values = replace(counts, first_damage=_index(finite.argmin(), tensor)), real[finite]
    if not values.size:
        return counts
    lowest, highest = float(values.min()), float(values.max())
    stored = tensor.data.reshape(-1)[finite]
    with np.errstate(all="ignore"):
        return replace(
            counts,
            lowest=lowest,
            highest=highest,
            lowest_at=_index((real == lowest).argmax(), tensor),
            highest_at=_index((real == highest).argmax(), tensor),
            mean=float(values.mean()),
            deviation=float(values.std()),
            zeros=values.size - int(np.count_nonzero(values)),
            saturated=_saturated(stored, tensor) if tensor.dtype.is_quantized else None,
            histogram=_histogram(values, stored, tensor),
        )


def _index(flat: np.intp, tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, tensor.shape or (1,))))


def _saturated(stored: Array, tensor: Tensor) -> tuple[int, int]:
    low, high = tensor.dtype.limits
    return int(np.count_nonzero(stored == low)), int(np.count_nonzero(stored == high))


def _histogram(values: FloatArray, stored: Array, tensor: Tensor) -> tuple[Bin, ...]:
    quantization = tensor.info.quantization
    if tensor.dtype.is_float or tensor.dtype.itemsize > 4 or (quantization and quantization.axis is not None):
        return _real_bins(values)
    # Every bin takes the same number of whole steps; otherwise a flat histogram shows false peaks.
    scale, zero_point = (quantization.scales[0], quantization.zero_point) if quantization else (1.0, 0)
    first, last = int(stored.min()), int(stored.max())
    width = (last - first) // _BINS + 1
    counts = np.bincount((stored.astype(np.int64) - first) // width).tolist()
    return tuple(
        Bin((start - zero_point) * scale, (min(start + width - 1, last) - zero_point) * scale, number)
        for start, number in zip(range(first, last + 1, width), counts, strict=True)
    )


def _real_bins(values: FloatArray) -> tuple[Bin, ...]:
    lowest, highest = float(values.min()), float(values.max())
    half_span = highest / 2 - lowest / 2  # The whole span can overflow.
    if not half_span:
        return (Bin(lowest, highest, values.size),)
    places = ((values / 2 - lowest / 2) / half_span * _BINS).astype(np.intp)
    counts = np.bincount(np.minimum(places, _BINS - 1), minlength=_BINS).tolist()
    edges = [lowest * (1 - step / _BINS) + highest * (step / _BINS) for step in range(_BINS + 1)]
    return tuple(map(Bin, edges, edges[1:], counts))
