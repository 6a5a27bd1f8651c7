"""What a cause is fitted to, what it claims, and whether the data can bear the claim out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt

from nndump.analysis import thresholds
from nndump.analysis.evidence import Cause, FaultId
from nndump.analysis.tensors.metrics import absolute_error, sample
from nndump.core import FloatArray, TensorInfo

_SAMPLE = 65_536  # Enough to fit any cause; only the final test needs every element.


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A cause with its fitted values."""

    cause: Cause
    evidence: str
    predict: Callable[[FloatArray, FloatArray], FloatArray] = field(repr=False)
    """From the reference and the candidate, with requests along a new first axis, to what the candidate should hold."""
    parameters: int | None = 0  # Values that were fitted. None: the claim is no fit, and needs no support.
    copied: int = 0  # Elements on which it is silent, and which `predict` takes from the candidate.
    values: tuple[object, ...] = ()  # What was fitted, as far as it tells this fault from another of its kind.
    kind: str = ""  # `explain` fills in this and `expected`, which has an array for each request.
    expected: tuple[FloatArray, ...] = field(default=(), repr=False)

    @property
    def fault(self) -> FaultId:
        """With four digits of each fitted number, since two fits of one fault agree no further."""
        values = (float(f"{value:.4g}") if isinstance(value, float) else value for value in self.values)
        return FaultId(self.kind, tuple(values))


@dataclass(frozen=True, eq=False)
class Observed:
    """One tensor on both sides, in real units. Axis 0 is the request."""

    reference: FloatArray
    candidate: FloatArray
    info: TensorInfo | None = None  # The candidate's.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.candidate.shape[1:]

    @cached_property
    def step(self) -> float:
        """The gap between the candidate's values, or 0 for a float type."""
        if self.info and self.info.step:
            return self.info.step
        return 1.0 if self.info and self.info.dtype and not self.info.dtype.is_float else 0.0

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The real values at which the candidate's type saturates."""
        if not self.info or not self.info.dtype or self.info.dtype.is_float:
            return -math.inf, math.inf
        return self.info.real_range if self.info.quantization else self.info.dtype.limits

    @property
    def channel_axes(self) -> tuple[int, ...]:
        """Where channels may be, counted from the end: last, or else before two spatial axes."""
        axes = {0: (), 1: (-1,), 2: (-1,), 3: (-1, -2, -3)}.get(len(self.shape), (-1, 1 - len(self.shape)))
        return tuple(axis for axis in axes if self.shape[axis] > 1)

    def along(self, axis: int) -> str:
        """Words for a channel axis, which goes without saying when it is the last."""
        return "" if axis == -1 else f" on axis {len(self.shape) + axis}"

    def amount(self, value: float) -> str:
        """A real difference, in steps too where there are any."""
        return f"{value:+.4g} ({value / self.step:+.3g} steps)" if self.step not in (0, 1) else f"{value:+.4g}"

    @cached_property
    def positions(self) -> npt.NDArray[np.intp]:
        """A fixed sample of flat positions, in random order."""
        return sample(self.candidate.size, _SAMPLE)

    def rows(self, axis: int | None = None) -> tuple[FloatArray, FloatArray]:
        """A sample of both sides as [row, channel], or as one column if there is no `axis`."""
        if axis is None:
            return self._column
        width = self.shape[axis]
        inner = math.prod(self.candidate.shape[axis:][1:])
        rows = sample(self.candidate.size // width, max(64, _SAMPLE // width))
        outer, within = np.divmod(rows, inner)
        reference, candidate = (side.reshape(-1, width, inner) for side in (self.reference, self.candidate))
        return reference[outer, :, within], candidate[outer, :, within]

    @cached_property
    def _column(self) -> tuple[FloatArray, FloatArray]:
        return self.reference.take(self.positions)[:, None], self.candidate.take(self.positions)[:, None]

    def expected(self, hypothesis: Hypothesis) -> FloatArray:
        with np.errstate(all="ignore"):
            values = hypothesis.predict(self.reference, self.candidate)
        return np.clip(values, *self.limits) if self.step else values

    def supports(self, hypothesis: Hypothesis, expected: FloatArray) -> bool:
        """Whether it repairs far more elements than it has freedom for, so that the fit is no accident."""
        if hypothesis.parameters is None:
            return True
        actual = self._column[1][:, 0]
        left = absolute_error(expected.flat[self.positions], actual)
        noise = math.sqrt(np.mean(np.square(left)))
        finite = actual[np.isfinite(actual)]
        # A loose tolerance accepts anything near the mean, so the prediction must follow the candidate's ups and downs.
        if not finite.size or not noise <= thresholds.FOLLOWS * finite.std() + 1e-12 * np.abs(finite).max():
            return False
        # In a mask, any guess is right half of the time.
        two_valued = np.unique(np.concatenate([side[:256, 0] for side in self._column])).size <= 2
        repaired, needed = 0, max(3, 2 * hypothesis.parameters + 2) * (3 if two_valued else 1) + hypothesis.copied
        for index, candidate in enumerate(self.candidate):
            before = absolute_error(self.reference[index].reshape(candidate.shape), candidate)
            mended = (before > thresholds.REPAIRED * noise) & (absolute_error(expected[index], candidate) < before / 2)
            for earlier in range(index):  # A repeat of an earlier request is no new evidence.
                same_reference = (self.reference[earlier] == self.reference[index]).reshape(candidate.shape)
                mended &= ~same_reference | (self.candidate[earlier] != candidate)
            repaired += int(np.count_nonzero(mended))
            if repaired >= needed:
                return True
        return False
