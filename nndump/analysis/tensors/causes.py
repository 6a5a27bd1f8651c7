"""Why one tensor differs: fit each cause, and keep the simplest that leaves only noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis.tensors import arrangement, damage, scaling
from nndump.analysis.tensors.hypothesis import Hypothesis, Observed
from nndump.core import FloatArray, TensorInfo

__all__ = ["Hypothesis", "explain"]

Fit = Callable[[Observed], Iterator[Hypothesis]]

# Simplest first.
CAUSES: tuple[Fit, ...] = (
    damage.fit_non_finite,
    scaling.fit_negation,
    damage.fit_clamp,
    damage.fit_missing_clamp,
    damage.fit_unwritten,
    scaling.fit_offset,
    scaling.fit_gain,
    arrangement.fit_permuted_axes,
    arrangement.fit_reversal,
    scaling.fit_wrong_sign_bit,
    scaling.fit_negation_around_zero_point,
    scaling.fit_gain_around_zero_point,
    arrangement.fit_channel_order,
    arrangement.fit_buffer_shift,
    arrangement.fit_spatial_shift,
    scaling.fit_channel_offset,
    scaling.fit_channel_gain,
    scaling.fit_channel_gain_and_offset,
)
CAUSES_OF_ANOTHER_SHAPE: tuple[Fit, ...] = (arrangement.fit_reshape, arrangement.fit_permuted_axes)


def explain(
    references: Sequence[FloatArray],
    candidates: Sequence[FloatArray],
    is_noise: Callable[[Sequence[FloatArray]], bool],
    *,
    info: TensorInfo | None = None,
) -> Hypothesis | None:
    """The cause of the difference in one tensor, given its real values in each of several requests.

    `is_noise` is given what a hypothesis expects, one array for each candidate and of its shape, and says whether the
    candidates are that but for noise. It must take NaN or infinity as equal to itself. `info` is the candidate's type.
    """
    if any(len({values.shape for values in side}) != 1 for side in (references, candidates)):
        return None
    seen = Observed(_stacked(references), _stacked(candidates), info)
    if seen.reference.size != seen.candidate.size or not seen.candidate.size:
        return None
    with np.errstate(all="ignore"):
        for fit in CAUSES if seen.reference.shape == seen.candidate.shape else CAUSES_OF_ANOTHER_SHAPE:
            for hypothesis in fit(seen):
                expected = seen.expected(hypothesis)
                each = tuple(values.reshape(candidates[0].shape) for values in expected)
                if seen.supports(hypothesis, expected) and is_noise(each):
                    return replace(hypothesis, expected=each)
    return None


def _stacked(requests: Sequence[FloatArray]) -> FloatArray:
    values = requests[0][None] if len(requests) == 1 else np.stack(requests)
    return np.ascontiguousarray(values if values.ndim > 1 else values[:, None], np.float64)
