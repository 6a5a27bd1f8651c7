"""Decides. Every verdict is made here, once, from evidence; the rooms that measure cannot import this module."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from nndump.analysis.evidence import (
    REPLAY,
    Agreement,
    Cause,
    Evidence,
    Finding,
    Gate,
    Hidden,
    Measured,
    MeasuredLayer,
    Role,
    TensorKey,
    described,
    is_explained,
)
from nndump.analysis.record import Entry, Record, Unjudged
from nndump.core import Graph, Layer, Problem
from nndump.core.wording import some
from nndump.ops.recurrent import scratch_outputs


class Verdict(StrEnum):
    """From best to worst."""

    SAME = "same"
    NOISE = "noise"
    INCOMPLETE = "incomplete"
    DIFFERENT = "different"

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """With nothing to go on, `incomplete`: what was not compared never passes."""
        return max(verdicts, key=lambda verdict: verdict.severity, default=cls.INCOMPLETE)

    @property
    def severity(self) -> int:
        """A sort key, since verdicts themselves compare as text."""
        return list(Verdict).index(self)

    @property
    def exit_code(self) -> int:
        return {Verdict.DIFFERENT: 1, Verdict.INCOMPLETE: 2}.get(self, 0)


class Ruling(NamedTuple):
    """A tensor's verdict, with the measurement that decided it."""

    verdict: Verdict
    measured: Measured

    @property
    def is_doubtful(self) -> bool:
        return self.verdict is Verdict.INCOMPLETE and self.measured.agreement.doubtful

    @property
    def hidden(self) -> Hidden | None:
        return self.measured.hidden if self.verdict is Verdict.NOISE else None


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    tensors: Mapping[TensorKey, Ruling]
    layers: tuple[Verdict, ...]  # One for each of `Evidence.layers`.
    findings: tuple[Finding, ...]
    rule: str
    record: Record
    warnings: tuple[str, ...]


def overall(parts: Iterable[Verdict], unjudged: Sequence[Unjudged], *, has_findings: bool = False) -> Verdict:
    """The verdict of a network from its tensors', and of a command from its networks'."""
    worst = Verdict.worst(parts)
    if has_findings or worst is Verdict.DIFFERENT:
        return Verdict.DIFFERENT
    if unjudged:
        return Verdict.INCOMPLETE  # What was not compared never passes.
    return worst


def of_cases(unjudged: Sequence[Unjudged], *, has_findings: bool) -> Verdict:
    """That of `conform`, which lists it as not judged if no case was. Its cases pass within rounding."""
    return overall([Verdict.NOISE], unjudged, has_findings=has_findings)


def decide(evidence: Evidence) -> Decision:
    harmful = [finding for finding in evidence.findings if _is_harmful(finding, evidence)]
    remarks = [f"the outputs agree, although {described(f)}." for f in evidence.findings if f not in harmful]
    tensors = {key: _tensor(key, evidence, harmful) for key in evidence.by_tolerance or evidence.by_replay}
    findings = _reported(evidence, harmful, tensors)
    if evidence.tolerance_decides:
        tensors = {key: Ruling(_of(measured.agreement), measured) for key, measured in evidence.by_tolerance.items()}
        if evidence.value_findings and not findings:
            remarks.append(
                "replay finds no fault: rounding explains the difference, but the tolerance does not allow it."
            )
            findings = evidence.value_findings
    findings += evidence.missed

    layers = tuple(map(layer_verdict, evidence.layers))
    parts = [ruling.verdict for ruling in tensors.values()]
    if not evidence.graph:
        parts += layers  # They were compared with the reference's, as any other tensor is.
    record = _record(evidence, tensors, layers)
    verdict = overall(parts, record.unjudged, has_findings=bool(findings))
    warnings = (*dict.fromkeys(gap.message for gap in _said_once(evidence)), *remarks)
    rule = ", and ".join(filter(None, [_rule(evidence, tensors), "the gates" * bool(evidence.gates)]))
    return Decision(verdict, _gated(tensors, evidence.gates), layers, findings, rule, record, warnings)


def _gated(tensors: Mapping[TensorKey, Ruling], gates: Iterable[Gate]) -> dict[TensorKey, Ruling]:
    """An output differs in the requests by which it misses a gate. The outliers of one that is met are allowed."""
    missed = {(gate.output, request): gate for gate in gates if not gate.met for request in gate.below}
    rulings = dict(tensors)
    for key, (_, measured) in tensors.items():
        if gate := missed.get((key.name, key.request)):
            note = measured.note or f"misses --min-{gate.quality} {gate.least:g}"
            rulings[key] = Ruling(Verdict.DIFFERENT, replace(measured, note=note))
    return rulings


def _of(agreement: Agreement) -> Verdict:
    if agreement.exceeds:
        return Verdict.DIFFERENT
    if agreement.partial or agreement.doubtful:
        return Verdict.INCOMPLETE  # A large error is never noise.
    return Verdict.NOISE if agreement.unequal else Verdict.SAME


def layer_verdict(layer: MeasuredLayer) -> Verdict:
    return Verdict.DIFFERENT if layer.blamed else _of(layer.agreement)


def _record(evidence: Evidence, tensors: Mapping[TensorKey, Ruling], layers: Sequence[Verdict]) -> Record:
    """What was given comes from the capture and the graph, and not from what was measured, which may have missed it."""
    whole = f"network {evidence.candidate.id}" if evidence.candidate else "the tensors"
    record = evidence.record.with_problems(_said_once(evidence), whole)
    record = record.given(map(_tensor_entry, _given_outputs(evidence))).judged(map(_tensor_entry, tensors))
    lacking = [(key, measured) for key, measured in evidence.by_tolerance.items() if measured.agreement.partial]
    lacking += [(key, ruling.measured) for key, ruling in tensors.items() if ruling.verdict is Verdict.INCOMPLETE]
    record = record.not_judged((_tensor_entry(key), one.note or "some values are missing") for key, one in lacking)
    is_unaccounted = bool(evidence.graph) and not (evidence.findings or evidence.reference)
    record = record.not_judged(
        (_layer_entry(row.layer.candidate or row.layer.name), _why_unjudged(row))
        for row, verdict in zip(evidence.layers, layers, strict=True)
        if verdict is Verdict.INCOMPLETE or (verdict is Verdict.DIFFERENT and is_unaccounted)
    )
    if not tensors and not layers and not record.unjudged:
        return record.given([Entry(whole)])
    if graph := evidence.graph:
        # An output that is not judged speaks for the operators that lead to it.
        reached = {key.position for key in tensors if key.role is Role.OUTPUT}
        everything = set(range(len(graph.outputs))) - scratch_outputs(graph)
        record = record.given(_operators(graph, everything)).judged(_operators(graph, reached))
    return record


def _said_once(evidence: Evidence) -> list[Problem]:
    """Whatever opens a damaged file comes upon the damage anew, but the scan has reported it."""
    scanned = {problem for side in (evidence.reference, evidence.candidate) if side for problem in side.problems}
    scanned &= set(evidence.gaps)
    damaged = {path for problem in scanned if problem.blocking for path in (problem.path, *problem.other_paths) if path}
    return [gap for gap in evidence.gaps if gap in scanned or gap.path not in damaged]


def _given_outputs(evidence: Evidence) -> Iterator[TensorKey]:
    requests = [request for _, request in evidence.requests]
    if evidence.candidate and not evidence.reference:
        requests = list(evidence.candidate.requests)
    sides = (side for side in (evidence.reference, evidence.candidate) if side)
    scratch = {index for side in sides for index in scratch_outputs(side.graph)}
    for request in requests:
        if not request.warmup:  # Nobody reads its result.
            yield from (TensorKey(request.number, Role.OUTPUT, at) for at in request.outputs if at not in scratch)


def _tensor_entry(key: TensorKey) -> Entry:
    if key.request is None:
        return Entry(key.name)
    return Entry(f"{key.name} in {'iteration' if key.role is Role.LOOSE else 'request'}", key.request)


def _operators(graph: Graph, outputs: set[int]) -> list[Entry]:
    """Those that lead to these outputs."""
    feeding = graph.upstream(*(layer.id for index, layer in enumerate(graph.outputs) if index in outputs))
    return [_layer_entry(layer) for layer in graph if layer.id in feeding and layer.inputs and layer.outputs]


def _layer_entry(layer: Layer | str) -> Entry:
    if isinstance(layer, str):
        return Entry(f'layer "{layer}"')
    if layer.number is None:
        return Entry(layer.label)
    return Entry("operator" if layer.operator else "layer", layer.number)


def _why_unjudged(row: MeasuredLayer) -> str:
    if row.agreement.exceeds:
        return "its values do not follow from its inputs, and yet no fault was found in it"
    if row.agreement.partial:
        return "its values were given, but could not be compared"
    return "its error is too large to pass as rounding, and yet may be"


def _is_harmful(finding: Finding, evidence: Evidence) -> bool:
    """Where the two sides' outputs agree, a fault is no difference unless layer values show that only one side has it.

    Within the tolerance, only a proven one counts.
    """
    if not evidence.by_tolerance:
        return True
    if not evidence.differing:
        return not evidence.tolerance_decides and _only_in_candidate(evidence)
    if evidence.exceeds_tolerance or is_explained(finding) or finding.layer is not None:
        return True
    # A default tolerance may exceed the signal, and lets a share of a mask differ however clear its scores were.
    outputs = (measured for key, measured in evidence.by_tolerance.items() if key.role is Role.OUTPUT)
    return any(one.agreement.doubtful or (one.metrics and one.metrics.mismatches) for one in outputs)


def _only_in_candidate(evidence: Evidence) -> bool:
    """Whether each finding is at its own layer of the candidate, whose values were seen to be wrong."""
    wrong = {row.layer for row in evidence.layers if row.blamed and row.agreement.exceeds}
    layers = [finding.layer for finding in evidence.findings]
    return len(set(layers)) == len(layers) and wrong.issuperset(layers)


def _tensor(key: TensorKey, evidence: Evidence, findings: Sequence[Finding]) -> Ruling:
    """Replay decides wherever it reached the tensor."""
    measured = evidence.by_replay.get(key)
    if measured is None:
        return _by_tolerance(key, evidence, findings)
    if measured.agreement.exceeds:
        return Ruling(Verdict.DIFFERENT, measured)
    if measured.differs and any(_spoils(finding, key) for finding in findings):
        return Ruling(Verdict.DIFFERENT, measured)
    if measured.metrics:
        measured = replace(measured, metrics=replace(measured.metrics, mismatches=0))
    return Ruling(_of(measured.agreement), measured)


def _spoils(finding: Finding, key: TensorKey) -> bool:
    is_reached = key.position in finding.outputs and (not finding.requests or key.request in finding.requests)
    return is_reached and key not in finding.spared


def _by_tolerance(key: TensorKey, evidence: Evidence, findings: Sequence[Finding]) -> Ruling:
    """A default tolerance is too tight for a deep network, so beyond it a small unexplained error proves nothing."""
    measured = evidence.by_tolerance[key]
    in_doubt = (
        measured.agreement.exceeds
        and key.role is Role.OUTPUT
        and key.request not in evidence.other_inputs
        and not evidence.tolerance_decides
        and not findings
        and not any(f.cause is not Cause.INPUT and is_explained(f) for f in evidence.value_findings)
        and _sqnr_db(measured) > evidence.gross_db
    )
    if in_doubt:
        doubt = Agreement(unequal=True, doubtful=True)
        measured = replace(measured, agreement=doubt, note="replay cannot tell whether this is rounding")
    return Ruling(_of(measured.agreement), measured)


def _sqnr_db(measured: Measured) -> float:
    metrics = measured.metrics
    if metrics is None or metrics.sqnr_db is None or not math.isfinite(metrics.max_abs_error):
        return -math.inf
    return metrics.sqnr_db


def _reported(
    evidence: Evidence, harmful: Sequence[Finding], tensors: Mapping[TensorKey, Ruling]
) -> tuple[Finding, ...]:
    """Wrong inputs, then what the networks show, unless that is vague and the values say more."""
    inputs = [finding for finding in evidence.value_findings if finding.cause is Cause.INPUT]
    from_values = [finding for finding in evidence.value_findings if finding.cause is not Cause.INPUT]
    still_wrong = any(
        ruling.verdict is Verdict.DIFFERENT and key.request not in evidence.other_inputs
        for key, ruling in tensors.items()
    )
    if evidence.graph and not still_wrong:
        from_values = []
    vague = not any(finding.layer or is_explained(finding) for finding in harmful)
    if not harmful or (vague and any(map(is_explained, from_values))):
        return (*inputs, *from_values)
    return (*inputs, *harmful)


def _rule(evidence: Evidence, tensors: Mapping[TensorKey, Ruling]) -> str:
    """Words for what decided."""
    outputs = [key for key in evidence.by_tolerance if key.role is not Role.INPUT] or list(evidence.by_tolerance)
    tolerance = some(dict.fromkeys(rule for key in outputs if (rule := evidence.by_tolerance[key].rule)))
    if evidence.tolerance_decides:
        return tolerance
    rules = dict.fromkeys(measured.rule for measured in evidence.by_replay.values())
    open_outputs = (key for key in outputs if key not in evidence.by_replay and key.request in evidence.differing)
    if not rules or any(tensors[key].verdict is not Verdict.SAME for key in open_outputs):
        rules[tolerance] = None
    checked_alone = evidence.candidate and not evidence.reference
    return ", and ".join(filter(None, rules)) or (REPLAY if checked_alone else "")
