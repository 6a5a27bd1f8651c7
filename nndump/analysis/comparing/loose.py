"""Compares tensors of no network. Where they are a run's layer values, it finds the layers at which error begins."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nndump.analysis.comparing.networks import summarize
from nndump.analysis.comparing.requests import explained, merged
from nndump.analysis.comparing.tensors import Outcome, TensorPair, compare_all
from nndump.analysis.pairing.loose import Loose, pair_loose
from nndump.analysis.results import Cause, Finding, LayerRef, LayerResult, Metrics, NetworkResult, Verdict
from nndump.analysis.tensors.borrowing import borrow
from nndump.analysis.tensors.tolerance import Tolerance
from nndump.core import FloatArray, Progress, StoredTensor
from nndump.core.wording import count, some

_JUMP = 30  # With no graph, a layer is a second origin only if its error is this many times any before it.

Layers = dict[tuple[LayerRef, int], list[Outcome]]
"""For each layer and slot, in the order of execution, its outcome in each iteration."""


def compare_pair(
    reference: StoredTensor, candidate: StoredTensor, tolerance: Tolerance, progress: Progress
) -> NetworkResult:
    """Two tensors that the user named, whatever their names and shapes."""
    outcomes = compare_all([_tensor_pair(candidate.name, reference, candidate, tolerance, None)], progress)
    return summarize(outcomes, [explained(outcomes)] if outcomes[0].differs else [])


def compare_loose(
    references: Sequence[StoredTensor], candidates: Sequence[StoredTensor], tolerance: Tolerance, progress: Progress
) -> NetworkResult:
    sides = [[Loose(stored) for stored in side] for side in (references, candidates)]
    expected, actual = ([tensor for tensor in side if not tensor.is_plumbing] for side in sides)
    pairs = pair_loose(expected, actual)
    tensor_pairs = [
        _tensor_pair(other.label, one.stored, other.stored, tolerance, other.iteration) for one, other in pairs
    ]
    outcomes = compare_all(tensor_pairs, progress)

    layers: Layers = {}
    for (one, other), outcome in zip(pairs, outcomes, strict=True):
        layer = LayerRef(
            None, (one if one.is_record and not other.is_record else other).name, one.stored.guid, other.stored.guid
        )
        layers.setdefault((layer, other.slot), []).append(outcome)
    if any(tensor.is_record for pair in pairs for tensor in pair):
        result = summarize(outcomes, _origins(layers))
        result = replace(result, layers=tuple(_layer_result(*key, series) for key, series in layers.items()))
    else:
        wrong = [differing for series in layers.values() if (differing := [one for one in series if one.differs])]
        result = summarize(outcomes, merged((series[0].pair.name, explained(series)) for series in wrong))

    gaps = list(_gaps(expected, actual, pairs))
    lacks_data = result.lacks_data or any(blocking for _, blocking in gaps)
    verdict = Verdict.worst([result.verdict] + [Verdict.INCOMPLETE] * lacks_data)
    return replace(
        result, verdict=verdict, lacks_data=lacks_data, warnings=(*result.warnings, *(text for text, _ in gaps))
    )


def _tensor_pair(
    name: str, reference: StoredTensor, candidate: StoredTensor, tolerance: Tolerance, request: int | None
) -> TensorPair:
    return TensorPair(
        name, borrow(reference, candidate.info), borrow(candidate, reference.info), tolerance, None, request
    )


def _gaps(
    references: Sequence[Loose], candidates: Sequence[Loose], pairs: Sequence[tuple[Loose, Loose]]
) -> Iterator[tuple[str, bool]]:
    """What was not compared, and whether that bars a pass."""
    paired = {tensor for pair in pairs for tensor in pair}
    for side, own, other in (("reference", references, candidates), ("candidate", candidates, references)):
        if left := [tensor for tensor in own if tensor not in paired]:
            # Files that someone picked to hold against a log need not cover all of it, nor can a -F folder.
            partial = not any(tensor.is_record for tensor in other) and all(tensor.is_record for tensor in left)
            if len({tensor.iteration for tensor in other}) == 1:
                compared = {tensor.iteration for tensor in own if tensor in paired}
                partial |= (
                    bool(compared) and not any(tensor.iteration in compared for tensor in left) and _per_layer(other)
                )
            names = some(dict.fromkeys(tensor.label for tensor in left))
            yield (
                f"did not compare {count(len(left), 'tensor')} of the {side}, for lack of a counterpart: {names}.",
                not partial,
            )


def _per_layer(tensors: Sequence[Loose]) -> bool:
    return all(tensor.stored.path and tensor.stored.path.name.lower().endswith(".numpy") for tensor in tensors)


def _origins(layers: Layers) -> list[Finding]:
    """The first layer that differs, any at which the error leaps, and the first with NaN or infinity."""
    findings: list[Finding] = []
    highest = 0.0
    for position, ((layer, _), series) in enumerate(layers.items()):
        differing = [outcome for outcome in series if outcome.differs]
        error = max(map(_relative_error, series))
        if differing and (not findings or error > _JUMP * highest):
            finding = replace(explained(differing), layer=layer)
            if finding.cause is Cause.NON_FINITE:
                finding = _traced(finding, differing, list(layers.items())[position + 1 :])
            elif not position and _is_input(differing[0]):
                finding = replace(finding, cause=Cause.INPUT)
            findings.append(finding)
        elif differing:
            findings[-1] = replace(findings[-1], inherited=findings[-1].inherited + 1)
        highest = max(highest, error)
    return findings


def _is_input(outcome: Outcome) -> bool:
    return any(side and "input" in side.name.casefold() for side in (outcome.pair.reference, outcome.pair.candidate))


def _relative_error(outcome: Outcome) -> float:
    """Infinite only for NaN and infinity, so that those always count as a leap."""
    if not (metrics := outcome.result.metrics):
        return 1.0 if outcome.differs else 0.0
    if math.isinf(metrics.max_abs_error):
        return math.inf
    return 0.0 if metrics.sqnr_db is None else 10 ** (-max(metrics.sqnr_db, 0) / 20)


def _traced(
    finding: Finding, differing: Sequence[Outcome], later: Sequence[tuple[tuple[LayerRef, int], list[Outcome]]]
) -> Finding:
    """Add where the first such value is, and the layer in which an infinity turns into NaN."""

    def has_nan(outcome: Outcome) -> bool:
        return bool((metrics := outcome.result.metrics) and metrics.candidate_nan > metrics.reference_nan)

    first = max(differing, key=_relative_error).result.metrics
    evidence = finding.evidence + (f"; the first is at {list(first.max_error_index or ())}" if first else "")
    if not any(map(has_nan, differing)):
        turning = next((outcome for _, series in later for outcome in series if has_nan(outcome)), None)
        evidence += f"; NaN follows in {turning.pair.name}" if turning else ""
    return replace(finding, evidence=evidence)


def _layer_result(layer: LayerRef, slot: int, series: Sequence[Outcome]) -> LayerResult:
    worst = max(series, key=lambda outcome: (outcome.result.verdict.severity, _relative_error(outcome))).result
    metrics, reference, candidate = worst.metrics, worst.reference, worst.candidate
    if not (metrics and reference and candidate):
        return LayerResult(layer, slot, worst.request, worst.verdict, None, None, None, None)

    def values() -> tuple[FloatArray, FloatArray]:
        actual = candidate.load().real
        return reference.load().real.reshape(actual.shape), actual

    error = math.inf if math.isinf(metrics.max_abs_error) else metrics.rms_error
    return LayerResult(layer, slot, worst.request, worst.verdict, None, error, None, _signal(metrics), values=values)


def _signal(metrics: Metrics) -> float | None:
    finite = metrics.sqnr_db is not None and math.isfinite(metrics.sqnr_db)
    return metrics.rms_error * 10 ** ((metrics.sqnr_db or 0) / 20) if finite else None
