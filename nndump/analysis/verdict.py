"""Decides. Every verdict is made here, once, from evidence; the rooms that measure cannot import this module."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from nndump.analysis.evidence import (
    REPLAY,
    Agreement,
    Cause,
    Evidence,
    Finding,
    Hidden,
    Measured,
    MeasuredLayer,
    Role,
    TensorKey,
    described,
    is_explained,
)
from nndump.core.wording import some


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
    lacks_data: bool
    remarks: tuple[str, ...]


def overall(parts: Iterable[Verdict], *, lacks_data: bool, has_findings: bool = False) -> Verdict:
    """The verdict of a network from its tensors', and of a command from its networks'."""
    worst = Verdict.worst(parts)
    if has_findings or worst is Verdict.DIFFERENT:
        return Verdict.DIFFERENT
    if lacks_data:
        return Verdict.INCOMPLETE  # What was not compared never passes.
    return worst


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

    layers = tuple(map(layer_verdict, evidence.layers))
    parts = [ruling.verdict for ruling in tensors.values()]
    if not evidence.graph:
        parts += layers  # They were compared with the reference's, as any other tensor is.
    lacks_data = _lacks_data(evidence)
    verdict = overall(parts, lacks_data=lacks_data, has_findings=bool(findings))
    return Decision(verdict, tensors, layers, findings, _rule(evidence, tensors), lacks_data, tuple(remarks))


def _of(agreement: Agreement) -> Verdict:
    if agreement.exceeds:
        return Verdict.DIFFERENT
    if agreement.partial or agreement.doubtful:
        return Verdict.INCOMPLETE  # A large error is never noise.
    return Verdict.NOISE if agreement.unequal else Verdict.SAME


def layer_verdict(layer: MeasuredLayer) -> Verdict:
    return Verdict.DIFFERENT if layer.blamed else _of(layer.agreement)


def _lacks_data(evidence: Evidence) -> bool:
    if any(gap.blocking for gap in evidence.gaps):
        return True
    return any(measured.agreement.partial for measured in evidence.by_tolerance.values())


def _is_harmful(finding: Finding, evidence: Evidence) -> bool:
    """Where the two sides' outputs agree, a fault did no harm. Within the tolerance, only a proven one counts."""
    if not evidence.by_tolerance:
        return True
    if not evidence.differing:
        return False
    if evidence.exceeds_tolerance or is_explained(finding) or finding.layer is not None:
        return True
    # A default tolerance may exceed the signal, and lets a share of a mask differ however clear its scores were.
    outputs = (measured for key, measured in evidence.by_tolerance.items() if key.role is Role.OUTPUT)
    return any(one.agreement.doubtful or (one.metrics and one.metrics.mismatches) for one in outputs)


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
    return key.position in finding.outputs and (not finding.requests or key.request in finding.requests)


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
