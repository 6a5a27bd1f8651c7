"""Combines what replay found with what the tolerance found, into one verdict."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from nndump.analysis.diagnosis.findings import described, is_explained, reaches
from nndump.analysis.diagnosis.rows import RULE
from nndump.analysis.results import Cause, Finding, LayerResult, NetworkResult, TensorResult, Verdict
from nndump.core import Network


@dataclass(frozen=True)
class Evidence:
    candidate: Network  # With the graph that it was judged by.
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    layers: tuple[LayerResult, ...] = ()
    replayed: frozenset[tuple[int | None, str]] = frozenset()  # (request, output) that both sides' replay judged.
    gross_db: float = math.inf  # Of the other outputs, those with a lower SQNR are surely not just rounded otherwise.


def with_other_inputs(result: NetworkResult) -> set[int | None]:
    """The requests in which the inputs already differ."""
    return {row.request for row in result.tensors if row.name.startswith("Input") and row.verdict is Verdict.DIFFERENT}


def rule(
    result: NetworkResult, evidence: Evidence, differing: Container[int | None], *, tolerance_decides: bool
) -> NetworkResult:
    """`differing` are the requests whose outputs differ at all."""
    passed = result.verdict is not Verdict.DIFFERENT
    # Where the outputs agree, a fault did no harm; and within the tolerance, only a proven one overrules it.
    found = [f for f in evidence.findings if differing and (is_explained(f) or f.layer or not passed)]
    harmless = [f"the outputs agree, although {described(f)}." for f in evidence.findings if f not in found]
    warnings = (*result.warnings, *evidence.warnings, *harmless)
    result = replace(result, candidate=evidence.candidate, layers=evidence.layers, warnings=warnings)
    if not differing:
        return result

    other_inputs = with_other_inputs(result)
    if tolerance_decides or any(f.cause is not Cause.INPUT and is_explained(f) for f in result.findings):
        evidence = replace(evidence, gross_db=math.inf)
    rows = [_reruled(row, found, evidence, other_inputs) for row in result.tensors]
    settled = all(new.verdict is not Verdict.DIFFERENT or new.request in other_inputs for new in rows)
    inputs = [finding for finding in result.findings if finding.cause is Cause.INPUT]
    bare = [] if settled else [finding for finding in result.findings if finding.cause is not Cause.INPUT]
    findings = tuple(replace(f, network=evidence.candidate.id) for f in inputs + _best(found, bare))
    if tolerance_decides:
        if not findings:
            note = "replay finds no fault: rounding explains the difference, but the tolerance does not allow it."
            return replace(result, warnings=(*warnings, note))
        return replace(result, findings=findings)
    verdicts = [row.verdict for row in rows] + [Verdict.INCOMPLETE] * result.lacks_data
    verdict = Verdict.DIFFERENT if findings else Verdict.worst(verdicts)
    judged = [row for row in rows if row.name.startswith("Output") and row.verdict is not Verdict.SAME]
    rules = dict.fromkeys(row.rule for row in judged if row.request in differing)
    decided = RULE if list(rules) == [RULE] else f"{RULE}, and {result.rule}" if RULE in rules else result.rule
    return replace(result, verdict=verdict, rule=decided, tensors=tuple(rows), findings=findings)


def _best(found: Sequence[Finding], bare: Sequence[Finding]) -> list[Finding]:
    """What replay found, unless it could only say that something is wrong and the values say more."""
    vague = not any(finding.layer or is_explained(finding) for finding in found)
    return list(bare if not found or (vague and any(map(is_explained, bare))) else found)


def _reruled(
    row: TensorResult, found: Sequence[Finding], evidence: Evidence, other_inputs: Container[int | None]
) -> TensorResult:
    if not row.name.startswith("Output") or row.verdict is Verdict.SAME or row.request in other_inputs:
        return row
    if (row.request, row.name) not in evidence.replayed:
        sqnr = row.metrics.sqnr_db if row.metrics and math.isfinite(row.metrics.max_abs_error) else None
        if row.verdict is Verdict.DIFFERENT and not found and sqnr is not None and sqnr > evidence.gross_db:
            return replace(row, verdict=Verdict.INCOMPLETE, note="replay cannot tell whether this is rounding")
        return row
    if any(reaches(finding, evidence.candidate.graph, row) for finding in found):
        return replace(row, verdict=Verdict.DIFFERENT, rule=RULE)
    if not row.metrics:
        return row
    verdict = Verdict.INCOMPLETE if row.metrics.missing else Verdict.NOISE
    return replace(row, verdict=verdict, rule=RULE, metrics=replace(row.metrics, mismatches=0))
