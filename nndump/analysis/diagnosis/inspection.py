"""Judges a network's requests against a replay of its graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nndump.analysis.diagnosis import non_finite
from nndump.analysis.diagnosis.effects import Effects
from nndump.analysis.diagnosis.effort import Effort
from nndump.analysis.diagnosis.explaining import explain_failure, find_hidden_fault
from nndump.analysis.diagnosis.findings import culprit, heirs
from nndump.analysis.diagnosis.mixups import find_mixup
from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.rows import layer_rows, output_rows, settled, worse_row
from nndump.analysis.diagnosis.segments import Segment
from nndump.analysis.diagnosis.trial import Leeway, Trial
from nndump.analysis.results import Cause, Finding, LayerResult, TensorResult, Verdict
from nndump.core import FloatArray, Graph, Port, Request
from nndump.replay.rounding import rms

Baseline = Callable[[Request], Mapping[Port, FloatArray]]
"""What each tensor of a request should hold, for the accumulated error."""

_STUDIED = 4  # Requests on which a cause is fitted.


@dataclass(frozen=True)
class Inspection:
    outputs: tuple[TensorResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    layers: tuple[LayerResult, ...] = ()
    warnings: tuple[str, ...] = ()
    lacks_data: bool = False
    unsupported: bool = False


class _Place(NamedTuple):
    """A segment, the same from request to request."""

    logged: bool
    layers: tuple[int, ...]
    targets: tuple[Port, ...]


class _Doubt(NamedTuple):
    """A request in which a segment is not exact. It holds no values, since there may be thousands."""

    failed: bool
    error: float
    request: Request
    segment: Segment
    follows_log: bool  # The outputs are what the logged layer values lead to.


def inspect(
    graph: Graph,
    requests: Sequence[Request],
    effort: Effort,
    *,
    leeway: Leeway | None = None,
    baseline: Baseline | None = None,
) -> Inspection:
    """Whether each output and logged layer follows from the graph, and why not."""
    inspector = _Inspector(graph, effort, leeway or Leeway(), baseline)
    for done, request in enumerate(requests):
        effort.progress("Replaying requests", done, len(requests))
        inspector.survey(request)
    return inspector.conclude()


def remeasured(
    seen: Inspection, effects: Effects, requests: Sequence[Request], effort: Effort, baseline: Baseline | None = None
) -> Inspection:
    """The same findings, with rows measured against the network that was meant and not the one that was built."""
    if not effects.mended:
        return seen
    inspector = _Inspector(effects.mended, effort, Leeway(), baseline)
    for request in requests:
        inspector.survey(request)
    changed = {layer.id for finding in effects.findings if (layer := culprit(finding))}
    rows = {port: row for port, row in inspector.layers.items() if port.layer in changed}
    layers = tuple(
        replace(rows.get(Port(row.layer.candidate.id, row.slot), row), layer=row.layer)
        for row in seen.layers
        if row.layer.candidate
    )
    outputs = tuple(row for _, row in inspector.outputs)
    usable = len(outputs) == len(seen.outputs) and not inspector.problems
    return replace(seen, outputs=outputs, layers=layers) if usable else seen


@dataclass
class _Inspector:
    graph: Graph
    effort: Effort
    leeway: Leeway
    baseline: Baseline | None
    outputs: list[tuple[Port, TensorResult]] = field(default_factory=list)
    layers: dict[Port, LayerResult] = field(default_factory=dict)
    doubts: dict[_Place, list[_Doubt]] = field(default_factory=lambda: defaultdict(list))
    mixups: dict[Cause, Finding] = field(default_factory=dict)
    earlier: list[Trial] = field(default_factory=list)  # The last request, and the last that was right.
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    nan_trace: str = ""
    spoiled: dict[int | None, set[int]] = field(default_factory=lambda: defaultdict(set))  # Layers, by request.
    unsupported: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.observe = lru_cache(maxsize=_STUDIED)(lambda request: Observation(self.graph, request, self.leeway))

    def survey(self, request: Request) -> None:
        seen = self.observe(request)
        baseline = self.baseline or (lambda request: self.observe(request).replayed.values)
        unchecked: set[int] = set()
        for segment in seen.layer_segments():
            trial = seen.layer_trial(segment)
            self._note(trial, request, logged=True)
            # An overflow inside the network is a finding of its own; one in the inputs leaves nothing to blame.
            unjudged = Verdict.INCOMPLETE in trial.verdicts.values() and seen.has_lost_inputs
            if len(trial.targets) < len(segment.targets) or unjudged:
                unchecked |= self.graph.downstream(*(port.layer for port in segment.targets))
            for port, row in layer_rows(trial, request, baseline, self.observe):
                self.layers[port] = worse_row(self.layers.get(port, row), row)
        if whole := seen.output_trial:
            if whole.failed and (mixup := find_mixup(seen, whole, self.earlier)):
                first = self.mixups.get(mixup.cause, mixup)
                self.mixups[mixup.cause] = replace(first, requests=(*first.requests, request.number))
            else:
                self._note(whole, request, logged=False, follows_log=seen.follows_log(whole))
            self.earlier = [whole, *self.earlier[-1:]] if whole.failed else [whole]
        if seen.has_lost_inputs:
            self.warnings.append("an input holds NaN or infinity, so what it reaches is checked only for equality.")
        self.outputs += output_rows(seen, unchecked, self.observe)
        self.problems += seen.problems
        spoiled = any(not np.isfinite(reading.values).all() for reading in seen.outputs.values())
        if spoiled and not self.nan_trace and (origin := non_finite.trace(self.graph, seen.values)):
            self.nan_trace = origin.evidence

    def _note(self, trial: Trial, request: Request, *, logged: bool, follows_log: bool = False) -> None:
        self.unsupported |= trial.baseline.unsupported
        if trial.failed or Verdict.NOISE in trial.verdicts.values():
            place = _Place(logged, tuple(layer.id for layer in trial.segment.layers), trial.targets)
            error = max(
                rms(error) / (rms(values) or 1.0)
                for error, values in zip(trial.own_errors, trial.expected, strict=True)
            )
            self.doubts[place].append(_Doubt(trial.failed, error, request, trial.segment, follows_log))

    def conclude(self) -> Inspection:
        findings = list(self.mixups.values())
        # Layer values first: what they explain needs no second explanation from the outputs.
        for place in sorted(self.doubts, key=lambda place: not place.logged):
            findings += self._explain(place)
        self.warnings += [f"{self.graph[i].label} cannot be replayed: {why}." for i, why in self.unsupported.items()]
        if self.nan_trace and not any(finding.cause is Cause.NON_FINITE for finding in findings):
            self.warnings.append(f"the output is not finite: {self.nan_trace}.")
        order = {layer.id: index for index, layer in enumerate(self.graph)}
        return Inspection(
            tuple(settled(row, spoiled=port.layer in self.spoiled[row.request]) for port, row in self.outputs),
            _merged(findings),
            tuple(self.layers[port] for port in sorted(self.layers, key=lambda port: (order[port.layer], port.slot))),
            tuple(dict.fromkeys(self.problems + self.warnings)),
            lacks_data=bool(self.problems),
            unsupported=bool(self.unsupported),
        )

    def _explain(self, place: _Place) -> list[Finding]:
        failed = [doubt for doubt in self.doubts[place] if doubt.failed]
        doubts = failed or self.doubts[place]
        doubts = [d for d in doubts if not d.follows_log or self.spoiled[d.request.number].isdisjoint(place.layers)]
        if not doubts:
            return []
        # A mistake is made in every request, so those that stay inside the band are evidence too.
        inside = [doubt for doubt in self.doubts[place] if failed and not doubt.failed]
        trials = self._trials(place, doubts + inside)
        if failed:
            found, warnings = explain_failure(trials, self.effort)
            self.warnings += warnings
        else:
            found = find_hidden_fault(trials, self.effort)
        numbers = tuple(doubt.request.number for doubt in doubts)
        if found and (place.logged or not failed):
            reached = self.graph.downstream(*(port.layer for port in place.targets))
            for number in numbers:
                self.spoiled[number] |= reached
            for port in place.targets if place.logged else ():
                self.layers[port] = replace(self.layers[port], verdict=Verdict.DIFFERENT)
        return [self._completed(finding, numbers) for finding in found]

    def _trials(self, place: _Place, doubts: Sequence[_Doubt]) -> list[Trial]:
        """The trials again, for the few requests that show the error best. A warm-up's zeros show little."""
        telling = sorted(doubts, key=lambda doubt: (not doubt.failed, doubt.request.warmup, -doubt.error))[:_STUDIED]
        seen = [(self.observe(doubt.request), doubt.segment) for doubt in telling]
        trials = [one.layer_trial(segment) if place.logged else one.output_trial for one, segment in seen]
        return [trial for trial in trials if trial]

    def _completed(self, finding: Finding, requests: tuple[int | None, ...]) -> Finding:
        if finding.cause is Cause.NON_FINITE and finding.layer and self.nan_trace:
            finding = replace(finding, evidence=f"{finding.evidence}; {self.nan_trace}")
        layer = culprit(finding)
        return replace(finding, requests=requests, inherited=heirs(self.graph, layer) if layer else 0)


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """One finding for each layer, though requests with other logged tensors cut it into other segments."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        key = culprit(finding) or (finding.cause, finding.evidence)
        first = merged.setdefault(key, finding)
        merged[key] = replace(first, requests=tuple(dict.fromkeys(first.requests + finding.requests)))
    return tuple(merged.values())
