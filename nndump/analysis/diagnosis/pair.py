"""`diff` by replay: each side must follow from its own network, and the networks must agree up to precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

from nndump.analysis.diagnosis.contrast import contrast
from nndump.analysis.diagnosis.effects import Effects, weigh_changes
from nndump.analysis.diagnosis.effort import Effort
from nndump.analysis.diagnosis.findings import besides, described
from nndump.analysis.diagnosis.inspection import Inspection, remeasured
from nndump.analysis.diagnosis.judging import has_model, judge
from nndump.analysis.diagnosis.lending import borrow, dumped_in_float
from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.precision import beyond_precision, least_healthy_sqnr
from nndump.analysis.diagnosis.ruling import Evidence, rule, with_other_inputs
from nndump.analysis.diagnosis.sides import Sides
from nndump.analysis.results import Cause, Finding, NetworkResult, TensorResult, Verdict
from nndump.core import FloatArray, Network, Port, Progress, Request, no_progress

_SAMPLED = 4  # Requests on which two networks' precision is compared.


def diagnose_pair(
    result: NetworkResult, *, tolerance_decides: bool, budget: int | None, progress: Progress = no_progress
) -> NetworkResult:
    """Improve on a result that was reached by tolerance, as far as the two sides' graphs allow."""
    reference, candidate = result.reference, result.candidate
    if not reference or not candidate or not (reference.graph or candidate.graph):
        return result
    differing = {
        tensor.request
        for tensor in result.tensors
        if tensor.name.startswith("Output") and tensor.verdict is not Verdict.SAME
        if tensor.verdict is not Verdict.INCOMPLETE or (tensor.metrics and tensor.metrics.max_abs_error)
    }
    if tolerance_decides and result.verdict is not Verdict.DIFFERENT:
        differing = set()
    # An output may be stale, so the request before one that differs is replayed as well.
    numbers = [ours.number for _, ours in result.requests]
    wanted = differing | {before for before, number in pairwise(numbers) if number in differing}
    requests = [(theirs, ours) for theirs, ours in result.requests if ours.number in wanted or ours.layers]
    if not requests:
        return result
    evidence = _Diagnosis(reference, candidate, requests, with_other_inputs(result), Effort(budget, progress)).gather()
    return rule(result, evidence, differing, tolerance_decides=tolerance_decides)


@dataclass
class _Diagnosis:
    reference: Network
    candidate: Network
    requests: Sequence[tuple[Request, Request]]
    other_inputs: set[int | None]  # The candidate's requests whose inputs are not the reference's.
    effort: Effort
    warnings: list[str] = field(default_factory=list)

    def gather(self) -> Evidence:
        sides = Sides.of(self.reference.graph, self.candidate.graph)
        effects = (
            weigh_changes(sides.reference, sides.candidate, sides.alignment, self.requests) if sides else Effects()
        )
        changes, self.warnings = list(effects.findings), list(effects.warnings)
        borrowed = not has_model(self.reference)
        both_own = not borrowed and has_model(self.candidate)
        if not both_own and not changes:
            self._lend_model()
            sides = Sides.of(self.reference.graph, self.candidate.graph)
        if not has_model(self.reference) or not has_model(self.candidate):
            contrasted = []
            if sides and not changes:
                contrasted = [sides.of_candidate(f) for f in contrast(sides.candidate, sides.alignment, self.requests)]
            return Evidence(self.candidate, tuple(changes + contrasted), tuple(self.warnings))

        assert sides is not None
        ours = self._judge_candidate(sides, effects)
        theirs = judge(
            self.reference,
            [request for request, _ in self.requests],
            self.effort,
            unquantized=not both_own and dumped_in_float(self.reference),
        )
        number = {reference.number: candidate.number for reference, candidate in self.requests}
        renumbered = [replace(f, requests=tuple(number[old] for old in f.requests)) for f in theirs.findings]
        findings, shared = sides.reconcile(renumbered, ours.findings, borrowed=borrowed)
        findings = besides(changes, findings)
        self.warnings += [f"both sides go wrong in the same way: {described(finding)}." for finding in shared]
        if both_own and not findings and not shared and (gap := self._gap(sides)):
            findings.append(sides.of_candidate(gap))
        warnings = (*self.warnings, *ours.warnings, *(f"in the reference, {text}" for text in theirs.warnings))
        layers = tuple(replace(row, layer=sides.name(row.layer.candidate)) for row in ours.layers)
        # Where neither side follows from its network, replay vouches for neither, and the tolerance decides.
        replayed = frozenset() if shared else _replayed(theirs, ours, number)
        gross_db = math.inf if shared else least_healthy_sqnr(sides.reference, sides.candidate)
        return Evidence(self.candidate, tuple(findings), warnings, layers, replayed, gross_db)

    def _lend_model(self) -> None:
        """A side with no model of its own is judged by the other's."""
        lending_reference = has_model(self.reference)
        lender, borrower = (self.reference, self.candidate) if lending_reference else (self.candidate, self.reference)
        side = int(lending_reference)
        borrower = replace(borrower, requests=tuple(pair[side] for pair in self.requests))
        if not has_model(lender) or not lender.graph or not (lent := borrow(lender.graph, borrower)):
            return
        own = [pair[1 - side] for pair in self.requests]
        if lending_reference:
            self.candidate, self.requests = lent, list(zip(own, lent.requests, strict=True))
            self.warnings.append("the candidate has no model, so it was judged by the reference's.")
        else:
            self.reference, self.requests = lent, list(zip(lent.requests, own, strict=True))

    def _judge_candidate(self, sides: Sides, effects: Effects) -> Inspection:
        partner = {ours: theirs for theirs, ours in self.requests}

        @lru_cache(maxsize=2)
        def baseline(request: Request) -> Mapping[Port, FloatArray]:
            values = Observation(sides.reference, partner[request]).values
            return {ours: values[theirs] for ours, theirs in sides.alignment.ports.items() if theirs in values}

        unquantized = dumped_in_float(self.candidate)
        seen = judge(self.candidate, list(partner), self.effort, unquantized=unquantized, baseline=baseline)
        return remeasured(seen, effects, list(partner), self.effort, baseline) if seen.layers else seen

    def _gap(self, sides: Sides) -> Finding | None:
        for theirs, ours in [pair for pair in self.requests if pair[1].number not in self.other_inputs][-_SAMPLED:]:
            seen = Observation(sides.reference, theirs), Observation(sides.candidate, ours)
            if gap := beyond_precision(*seen, sides.alignment):
                everywhere = tuple(request.number for _, request in self.requests)
                return replace(gap, requests=(ours.number,) if gap.cause is Cause.INPUT else everywhere)
        return None


def _replayed(
    theirs: Inspection, ours: Inspection, number: Mapping[int | None, int | None]
) -> frozenset[tuple[int | None, str]]:
    """The outputs that replay judged on both sides, by the candidate's request numbers."""
    judged = {(number[row.request], row.name) for row in theirs.outputs if _is_judged(row)}
    return frozenset(judged & {(row.request, row.name) for row in ours.outputs if _is_judged(row)})


def _is_judged(row: TensorResult) -> bool:
    """Of an output that was cut short, the rest is judged."""
    return bool(row.metrics and (row.verdict is not Verdict.INCOMPLETE or row.metrics.missing))
