"""How far apart two tensors are: exactly, summed a piece at a time, or roughly, from a fingerprint of each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from nndump.analysis.evidence import Metrics
from nndump.core import Array, FloatArray, NndumpError, StoredTensor, Tensor

_LENGTH = 48  # Of each half of a fingerprint.


Mask = npt.NDArray[np.bool_]

PIECE = 32_768  # A few float64 arrays of this length stay in the cache.
TOP_K = 5
_MOST_CLASSES = 100_000


def pieces(size: int) -> Iterator[slice]:
    return (slice(start, min(start + PIECE, size)) for start in range(0, size, PIECE))


def measure(
    reference: FloatArray,
    candidate: FloatArray,
    allowed: FloatArray | float,
    step: float | None = None,
    *,
    missing: Mask | None = None,
) -> Metrics:
    """Compare real values of one shape. An error up to `allowed` is no mismatch, nor is NaN on both sides."""
    tally = Tally()
    expected, actual = reference.reshape(-1), candidate.reshape(-1)
    limits = np.broadcast_to(allowed, reference.shape).reshape(-1) if np.ndim(allowed) else None
    lost = None if missing is None else missing.reshape(-1)
    for piece in pieces(expected.size):
        limit = allowed if limits is None else limits[piece]
        tally.add(expected[piece], actual[piece], limit, missing=None if lost is None else lost[piece])
    return with_ranking(tally.metrics(candidate.shape, step), reference, candidate)


def absolute_error(reference: FloatArray, candidate: FloatArray) -> FloatArray:
    """Per element: 0 where both are NaN or the same infinity, and infinite where only one is."""
    with np.errstate(all="ignore"):
        error: FloatArray = np.abs(candidate - reference)
    if not np.isnan(error).any():
        return error
    alike = (reference == candidate) | (np.isnan(reference) & np.isnan(candidate))
    return np.where(alike, 0.0, np.where(np.isnan(error), np.inf, error))


class Tally:
    """Running sums over consecutive pieces of two flat tensors. Errors are over the elements finite on both sides."""

    def __init__(self) -> None:
        self._seen = self._missing = self._finite = self._mismatches = self._unmatched = 0
        self._largest = self._needed = 0.0
        self._largest_at: int | None = None
        self._first_unmatched: int | None = None
        self._noise = self._signal = self._power = self._product = 0.0
        self._odd = np.zeros(4, np.int64)  # NaN in the reference and the candidate, then infinities.

    @property
    def differs(self) -> bool:
        return bool(self._largest or self._unmatched)

    def add(
        self,
        reference: FloatArray,
        candidate: FloatArray,
        atol: FloatArray | float,
        slack: FloatArray | float = 0.0,
        *,
        missing: Mask | None = None,
    ) -> None:
        """An element may be off by `atol + slack`; `passing_atol` is the `atol` that would have been enough."""
        with np.errstate(all="ignore"):
            error = candidate - reference
            noise = _dot(error, error)
            if missing is not None or not math.isfinite(noise):
                usable = self._set_aside(reference, candidate, missing)
                reference, candidate = np.where(usable, reference, 0.0), np.where(usable, candidate, 0.0)
                atol, slack = np.where(usable, atol, 0.0), np.where(usable, slack, 0.0)
                error = candidate - reference
                noise = _dot(error, error)
            self._noise += noise
            self._signal += _dot(reference, reference)
            self._power += _dot(candidate, candidate)
            self._product += _dot(reference, candidate)
            np.abs(error, out=error)
            worst = int(error.argmax())
            if error[worst] > self._largest:
                self._largest, self._largest_at = float(error[worst]), self._seen + worst
            error -= slack
            self._needed = max(self._needed, float(error.max()))
            self._mismatches += int(np.count_nonzero(error > atol))
        self._finite += error.size
        self._seen += error.size

    def _set_aside(self, reference: FloatArray, candidate: FloatArray, missing: Mask | None) -> Mask:
        """Count what is missing or not finite, and return where the rest is."""
        present = np.ones(reference.shape, bool) if missing is None else ~missing
        usable: Mask = present & np.isfinite(reference) & np.isfinite(candidate)
        self._missing += int(np.count_nonzero(~present))
        self._finite -= int(np.count_nonzero(~usable))
        sides = (reference, candidate)
        self._odd += [np.count_nonzero(test(side) & present) for test in (np.isnan, np.isinf) for side in sides]
        unmatched = np.flatnonzero(present & ~usable & (absolute_error(reference, candidate) > 0))
        self._unmatched += unmatched.size
        if unmatched.size and self._first_unmatched is None:
            self._first_unmatched = self._seen + int(unmatched[0])
        return usable

    def metrics(self, shape: tuple[int, ...], step: float | None = None) -> Metrics:
        largest = math.inf if self._unmatched else self._largest
        worst = self._first_unmatched if self._unmatched else self._largest_at
        lengths = math.sqrt(self._signal) * math.sqrt(self._power)
        reference_nan, candidate_nan, reference_inf, candidate_inf = self._odd.tolist()
        return Metrics(
            compared=self._seen - self._missing,
            missing=self._missing,
            mismatches=self._mismatches + self._unmatched,
            max_abs_error=largest,
            max_error_index=None if worst is None else tuple(int(index) for index in np.unravel_index(worst, shape)),
            max_error_steps=round(largest / step, 4) if step else None,
            rms_error=math.sqrt(self._noise / self._finite) if self._finite else 0.0,
            sqnr_db=self._sqnr_db(),
            cosine=max(-1.0, min(1.0, self._product / lengths)) if 0 < lengths < math.inf else None,
            reference_nan=reference_nan,
            candidate_nan=candidate_nan,
            reference_inf=reference_inf,
            candidate_inf=candidate_inf,
            passing_atol=None if self._unmatched else self._needed,
        )

    def _sqnr_db(self) -> float | None:
        if not self._noise:
            return None if self._unmatched or not self._finite else math.inf
        return 10 * (math.log10(self._signal) - math.log10(self._noise)) if self._signal else -math.inf


def _dot(one: FloatArray, other: FloatArray) -> float:
    # Not BLAS, whose own threads would fight the pool that compares tensors.
    return float(np.einsum("i,i", one, other))


def looks_like_scores(shape: tuple[int, ...]) -> bool:
    """One row of class scores."""
    return bool(shape) and math.prod(shape) == shape[-1] and 2 <= shape[-1] <= _MOST_CLASSES


def with_ranking(metrics: Metrics, reference: Array, candidate: Array) -> Metrics:
    """Add how many of the best classes agree. Classes tied in either tensor rank alike."""
    if not looks_like_scores(candidate.shape) or metrics.missing or metrics.reference_nan or metrics.candidate_nan:
        return metrics
    expected, actual = reference.reshape(-1), candidate.reshape(-1)
    k = max(1, min(TOP_K, actual.size // 2))
    best = np.lexsort((-expected, -actual))[:k]
    agreeing = int(np.count_nonzero(expected[best] >= np.partition(expected, -k)[-k]))
    return replace(metrics, top_k=(agreeing, k), top_1_agrees=bool(expected[best[0]] == expected.max()))


@lru_cache(maxsize=32)
def sample(size: int, most: int) -> npt.NDArray[np.intp]:
    """Up to `most` positions, the same every time. A stride would fall in step with the channels."""
    generator = np.random.default_rng(0)
    return generator.permutation(size) if size <= most else generator.integers(size, size=most)


def fingerprint(tensor: Tensor) -> FloatArray:
    """Real values at fixed places, then the means of stretches, which tell sparse tensors apart."""
    flat = tensor.data.reshape(-1)
    if not flat.size:
        return np.zeros(0)
    width = -(-flat.size // _LENGTH)
    whole = (flat.size - 1) // width * width
    with np.errstate(all="ignore"):
        sums = np.einsum("ij->i", flat[:whole].reshape(-1, width), dtype=np.float32, casting="unsafe")
        last = flat[whole:].mean(dtype=np.float64)
        values = np.concatenate([flat[sample(flat.size, _LENGTH)].astype(np.float64), sums / width, [last]])
    if quantization := tensor.info.quantization:
        values = (values - quantization.zero_point) * max(quantization.scales)
    return np.where(np.abs(values) < 1e100, values, 0.0)


def read_fingerprint(stored: StoredTensor) -> FloatArray:
    """Empty for a file that cannot be read, which comparing it will report."""
    try:
        return fingerprint(stored.load())
    except (NndumpError, OSError):
        return np.zeros(0)


def distances(one: FloatArray, others: FloatArray) -> FloatArray:
    """To each row of `others`: from 0 for the same values to 1 for opposite ones."""
    lengths = np.linalg.norm(others, axis=-1) + np.linalg.norm(one)
    result: FloatArray = np.linalg.norm(others - one, axis=-1) / np.maximum(lengths, 1e-300)
    return result


def correlation_score(one: FloatArray, others: FloatArray) -> FloatArray:
    """To each row of `others`, from 0 to 1. Half of it is correlation, which survives an unknown scale."""
    centred, rows = one - one.mean(), others - others.mean(-1, keepdims=True)
    correlation = rows @ centred / np.maximum(np.linalg.norm(rows, axis=-1) * np.linalg.norm(centred), 1e-300)
    apart = distances(one, others)
    return (np.where(apart == 0, 1, correlation**2) + 1 / (1 + 10 * apart)) / 2


def alike(one: FloatArray, other: FloatArray) -> float:
    return float(correlation_score(one, other[None])[0]) if one.size == other.size > 0 else 0.0


def clipped_count(values: FloatArray, limits: tuple[float, float], step: float | None) -> int:
    """How many values lie further outside a quantized range than rounding would move them."""
    slack = (step or 0.0) / 2
    return int(np.count_nonzero((values < limits[0] - slack) | (values > limits[1] + slack)))
