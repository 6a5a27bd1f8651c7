"""Whether two tensors agree within a tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nndump.analysis.results import Metrics, Verdict
from nndump.analysis.tensors.metrics import Tally, absolute_error, looks_like_scores, pieces, with_ranking
from nndump.analysis.tensors.tolerance import Bound
from nndump.core import FloatArray, Tensor
from nndump.nnapi.accuracy import LEAST_FOR_STATISTICS

NO_SCALE = "one side holds real values, and the other quantized ones of unknown scale"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    metrics: Metrics | None = None
    note: str = ""


def same_layout(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """The shapes differ only by axes of size 1, or one is flat, as a file with no shape is."""
    squeezed = [[size for size in shape if size != 1] for shape in (one, other)]
    return squeezed[0] == squeezed[1] or (math.prod(one) == math.prod(other) and 1 in (len(one), len(other)))


def judge(reference: Tensor, candidate: Tensor, bound: Bound, *, saturate: bool = False) -> Judgement:
    """`saturate`: what lies outside one side's quantized range is no error, as with an input that an app quantized."""
    shapes = f"the shape is {candidate.info.shape_text}, and the reference's is {reference.info.shape_text}"
    if reference.data.size != candidate.data.size:
        return Judgement(Verdict.DIFFERENT, note=shapes)
    limits = _common_range(reference, candidate) if saturate else None
    metrics, same, excess = _measure(reference, candidate, bound, limits)
    if not same_layout(reference.shape, candidate.shape):
        return Judgement(Verdict.DIFFERENT, metrics, shapes)
    if metrics.mismatches > math.ceil(bound.limits.wrong_share * metrics.compared) or excess:
        if _lacks_scale(reference, candidate) or _lacks_scale(candidate, reference):
            return Judgement(Verdict.INCOMPLETE, note=NO_SCALE)
        return Judgement(Verdict.DIFFERENT, metrics, "" if metrics.mismatches else excess)
    return _passed(metrics, Verdict.SAME if same else Verdict.NOISE)


def judge_copy(tensor: Tensor, bound: Bound) -> Judgement:
    """For a tensor whose counterpart is the same bytes, so that only what the file lacks is left to find."""
    missing = 0 if tensor.complete else int(np.count_nonzero(tensor.missing))
    nan = inf = 0
    if tensor.dtype.is_float and not np.isfinite(tensor.data).all():
        nan, inf = (int(np.count_nonzero(test(tensor.data) & ~tensor.missing)) for test in (np.isnan, np.isinf))
    metrics = Metrics(
        tensor.data.size - missing,
        missing,
        max_error_steps=0.0 if bound.step else None,
        sqnr_db=math.inf,
        cosine=1.0,
        reference_nan=nan,
        candidate_nan=nan,
        reference_inf=inf,
        candidate_inf=inf,
        passing_atol=0.0,
    )
    return _passed(_ranked(metrics, tensor, tensor), Verdict.SAME)


def _passed(metrics: Metrics, verdict: Verdict) -> Judgement:
    if metrics.missing:
        note = f"{metrics.missing:,} of {metrics.missing + metrics.compared:,} values are missing"
        return Judgement(Verdict.INCOMPLETE, metrics, note + ("; the rest agree" if metrics.compared else ""))
    return Judgement(verdict, metrics)


def _measure(
    reference: Tensor, candidate: Tensor, bound: Bound, limits: tuple[float, float] | None
) -> tuple[Metrics, bool, str]:
    """The metrics, whether the values are equal to the digits kept, and words for a bias or MSE over its limit."""
    tally, same = Tally(), True
    moments = np.zeros(3) if bound.limits.bias < math.inf else None
    missing = (
        None if reference.complete and candidate.complete else reference.missing.ravel() | candidate.missing.ravel()
    )
    for piece, expected, actual in zip(pieces(candidate.data.size), _real(reference), _real(candidate), strict=True):
        if limits:
            expected, actual = np.clip(expected, *limits), np.clip(actual, *limits)
        lost = None if missing is None else missing[piece]
        tally.add(expected, actual, bound.limits.atol, bound.slack(expected), missing=lost)
        if lost is not None:
            expected, actual = expected[~lost], actual[~lost]
        if same and tally.differs:
            same = not (absolute_error(expected, actual) > np.nan_to_num(bound.rounding(expected))).any()
        if moments is not None:
            moments += _moments(expected, actual, bound)
    shape = max(candidate.shape, reference.shape, key=len) if len(candidate.shape) == 1 else candidate.shape
    metrics = _ranked(tally.metrics(shape, bound.step), reference, candidate)
    return metrics, same, "" if moments is None else _excess(moments, bound)


def _real(tensor: Tensor) -> Iterator[FloatArray]:
    quantization = tensor.info.quantization
    by_axis = quantization is not None and quantization.axis is not None
    flat = (tensor.real if by_axis else tensor.data).reshape(-1)
    for piece in pieces(flat.size):
        values = flat[piece].astype(np.float64)
        if quantization and not by_axis:
            values -= quantization.zero_point
            values *= quantization.scales[0]
        yield values


def _ranked(metrics: Metrics, reference: Tensor, candidate: Tensor) -> Metrics:
    ranks = looks_like_scores(candidate.shape) and looks_like_scores(reference.shape)
    return with_ranking(metrics, reference.dequantize(), candidate.dequantize()) if ranks else metrics


def _moments(expected: FloatArray, actual: FloatArray, bound: Bound) -> FloatArray:
    """The count, sum and sum of squares of the error, in the units of NNAPI's bias and MSE."""
    with np.errstate(all="ignore"):
        error, printing = actual - expected, bound.rounding(expected, bound.printed)
        error[np.abs(error) <= printing] = 0
        error /= bound.step or np.maximum(1, np.abs(expected))
        error = error[np.isfinite(error)]
        return np.array([error.size, error.sum(), np.square(error).sum()])


def _excess(moments: FloatArray, bound: Bound) -> str:
    number, total, squares = moments
    if number < LEAST_FOR_STATISTICS:
        return ""
    if abs(total / number) > bound.limits.bias:
        return f"the bias is {total / number:+.3g}, over the limit of {bound.limits.bias:g}"
    if squares / number > bound.limits.mse:
        return f"the MSE is {squares / number:.3g}, over the limit of {bound.limits.mse:g}"
    return ""


def _common_range(reference: Tensor, candidate: Tensor) -> tuple[float, float] | None:
    ranges = [tensor.info.real_range for tensor in (reference, candidate) if tensor.info.quantization]
    if not ranges:
        return None
    low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
    # Ranges that hardly overlap would clip any two tensors into agreement.
    return (low, high) if high - low >= max(high - low for low, high in ranges) * 0.9 else None


def _lacks_scale(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor` is bytes with no scale and `other` is real values, so that their units are not the same."""
    if tensor.dtype.is_float or tensor.info.quantization or not (tensor.inferred or tensor.dtype.is_quantized):
        return False
    low, high = int(tensor.data.min()), int(tensor.data.max())
    if high - low < 2 or (tensor.inferred and (low < -128 or high > 255)) or not other.dtype.is_float:
        return False
    return bool((np.abs(other.data - np.round(other.data)) > 0.01).any())
