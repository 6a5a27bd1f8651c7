"""The steps of `debug` in order: locate, explain, reduce, work around, and hand the evidence to the pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nndump.analysis import pipeline, thresholds
from nndump.analysis.debugging.cutting import Cutter, Fault, run_allowance
from nndump.analysis.debugging.experiments import Lab, Purpose
from nndump.analysis.debugging.locating import Locator
from nndump.analysis.debugging.reducing import MOST_RUNS, Reducer
from nndump.analysis.debugging.results import Reproducer
from nndump.analysis.debugging.values import seeded
from nndump.analysis.debugging.workarounds import replacements
from nndump.analysis.evidence import Cause, Evidence, Finding, LayerRef, Located, Site, culprit, is_explained, remark
from nndump.analysis.results import NetworkResult
from nndump.analysis.search.explain import with_reach
from nndump.core import Problem, Tensor
from nndump.core.wording import numbered
from nndump.devices import Placement, Where
from nndump.formats.editing import CannotEdit, Editor

Requests = Mapping[int, Sequence[Tensor]]

_UNEXPLAINED = "its output does not follow from its inputs"
_VARIES = "the same input gives other outputs from run to run"
_WHOLE_ATTEMPTS = 3
_MIXUPS = (Cause.OUTPUT_ORDER, Cause.STALE)


class Workaround(NamedTuple):
    model: bytes
    rewrites: dict[int, str]


@dataclass
class Session:
    """One model on one device."""

    lab: Lab
    editor: Editor
    requests: Requests
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _locators: dict[int, Locator] = field(default_factory=dict)  # By request.

    def locate(self, repeats: int = 0) -> None:
        spare = min(thresholds.HEALTHY_RERUNS, run_allowance(self.editor) - 2)
        reruns = max(spare // len(self.requests), 1)
        for number, inputs in self.requests.items():
            self._locators[number] = Locator(Cutter(self.lab, self.editor, inputs, self.faults))
            self._locators[number].locate(repeats, reruns)
        order = list(self.editor.operators)
        self.faults.sort(key=lambda fault: order.index(fault.key))

    @property
    def _cutters(self) -> list[Cutter]:
        return [locator.cutter for locator in self._locators.values()]

    @property
    def placement(self) -> Placement:
        return self._cutters[0].whole.placement

    def explain(self) -> list[Finding]:
        """One for each of `faults`."""
        self.lab.begin(Purpose.REDUCE, "Explaining", len(self.faults))
        return [self._finding(fault) for fault in self.faults]

    def _finding(self, fault: Fault) -> Finding:
        error = fault.outcome.error
        if error:
            found = Finding(Cause.CRASH, f"{error}, though not in every run" if fault.unstable else str(error))
        else:
            found = self._cause(fault)
        # In a run of operators, a known mistake that fits tells the layer better than their order does.
        named = culprit(found) if is_explained(found) and not found.candidates else None
        position = self.editor.position_of(named) if named else fault.culprit
        evidence = found.evidence
        if len(fault.positions) > 1:
            evidence += f"; it shows only when {numbered('operator', fault.positions)} run together"
        elif not fault.confirmed and not fault.unstable:
            evidence += "; this was seen inside the model, and not alone"
        found = replace(found, evidence=evidence, layer=None, requests=(), operators=fault.positions)
        if found.error_in:  # The outputs of a piece are not the model's.
            found = replace(found, error_in=Site(layer=self.editor.main_layer(fault.positions[-1])))
        # What the search reproduced in a run of operators stays an inference.
        if not (named and len(fault.positions) > 1):
            found = replace(found, located_by=Located.DEVICE)
        if position is not None:
            layer = self.editor.graph[named.id] if named else self.editor.main_layer(position)
            found = replace(found, layer=LayerRef.of(None, layer))
        return with_reach(found, self.editor.graph)

    def _cause(self, fault: Fault) -> Finding:
        own = [finding for finding in fault.outcome.result.findings if self._is_about(finding, fault)]
        found = own[0] if own else Finding(Cause.KERNEL, _UNEXPLAINED)
        if fault.unstable:
            return Finding(Cause.UNSTABLE, _VARIES, error_before=found.error_before, unit=found.unit)
        if fault.confirmed and (found.candidates or not is_explained(found)):
            found = self._cause_on_chosen_inputs(fault) or found
        if found.cause is not Cause.UNKNOWN:
            return found
        if len(fault.positions) == 1 and not found.candidates:
            return replace(found, cause=Cause.KERNEL, evidence=_UNEXPLAINED)
        return found if found.candidates else replace(found, cause=Cause.KERNEL, evidence="the output is wrong")

    def _is_about(self, finding: Finding, fault: Fault) -> bool:
        layer = culprit(finding)
        return self.editor.position_of(layer) in fault.positions if layer else fault.confirmed

    def _cause_on_chosen_inputs(self, fault: Fault) -> Finding | None:
        """A layer that runs alone can be given inputs of full range, on which mistakes that look alike differ."""
        piece, seen, random = self.editor.piece(fault.positions), fault.outcome.observed, np.random.default_rng(0)
        chosen = {port: seeded(x.info, random, x) for port, x in zip(piece.inputs, seen.inputs, strict=True)}
        (outcome,) = self.lab.run_pieces(self.editor, [piece], chosen.__getitem__)
        if not outcome.wrong:
            return None
        findings = self.lab.judge(piece.graph, [seen, replace(outcome.observed, number=2)], search=True).findings
        return next((finding for finding in findings if is_explained(finding) and not finding.candidates), None)

    def reduce(self, fault: Fault, finding: Finding) -> Reproducer | None:
        self.lab.begin(Purpose.REDUCE, f"Reducing {numbered('operator', fault.positions)}", MOST_RUNS // 2)
        return Reducer(self.lab, self.editor, fault).reduce(finding)

    def work_around(self) -> Workaround | None:
        """The model with every fault avoided, if it then passes. Otherwise `notes` gains the reason."""
        self.lab.begin(Purpose.WORKAROUND, "Trying rewrites", len(self.faults) + 3 * len(self.requests))
        options = [replacements(self.lab, self.editor, fault) for fault in self.faults]
        chosen = []
        for fault, own in zip(self.faults, options, strict=True):
            if not (replacement := next(own, None)):
                which = numbered("operator", fault.positions)
                self.notes.append(f"there is no workaround: no rewrite of {which} passes on the device.")
                return None
            chosen.append(replacement)
        # A rewrite that passes alone may still fail among its neighbours.
        for attempts_left in reversed(range(_WHOLE_ATTEMPTS)):
            try:
                model = self.editor.replace({each.position: each.graph for each in chosen})
                obstacle = self._obstacle(self.lab.edit(self.lab.save(model, self.editor.suffix, "workaround")))
            except CannotEdit as error:
                obstacle = str(error)
            if not obstacle:
                return Workaround(model, {each.position: each.words for each in chosen})
            others = [next(own, None) for own in options] if attempts_left else []
            if not any(others):
                break
            chosen = [other or earlier for other, earlier in zip(others, chosen, strict=True)]
        self.notes.append(f"there is no workaround: {obstacle}.")
        return None

    def _obstacle(self, rewritten: Editor) -> str | None:
        """Why a rewritten model will not do. It is examined as the original was."""
        trial = Session(self.lab, rewritten, self.requests)
        trial.locate()
        before, after = self.placement, trial.placement
        # A device that crashes on the original does not say what it would have left to the CPU.
        worse = after.where is not before.where or len(after.on_cpu) > len(before.on_cpu)
        if after.where is Where.CPU or (after.fell_back and worse and not self._cutters[0].whole.error):
            return f"in the rewritten model, {after}"
        if trial.faults or trial.conclude([]).verdict.exit_code:
            return "the rewrites pass alone, but the whole model with them does not"
        return None

    def conclude(self, findings: Sequence[Finding]) -> NetworkResult:
        """As `check` would judge the outputs beside the layer values, with the findings that the device confirmed."""
        graph = self.editor.graph
        observed = [replace(locator.observed, number=number) for number, locator in self._locators.items()]
        evidence = self.lab.judge.evidence(graph, observed, search=False)
        if not findings and evidence.findings and all(cutter.whole.passed for cutter in self._cutters):
            # The values were gathered from several models, and need not follow from each other.
            bare = [replace(each, layers={}) for each in observed]
            evidence = self.lab.judge.evidence(graph, bare, search=False)
        found = findings or [with_reach(finding, graph) for finding in self._unlocated(evidence)]
        # Beside a finding, the remarks are of the search that was left out here.
        gaps = [gap for gap in evidence.gaps if gap.blocking or not found]
        gaps += [*map(Problem, self._gaps()), *map(remark, self._remarks())]
        blamed = {self.editor.position_of(layer) for layer in map(culprit, findings) if layer}
        layers = tuple(
            replace(row, blamed=bool(row.layer.candidate and self.editor.position_of(row.layer.candidate) in blamed))
            for row in evidence.layers
        )
        return pipeline.decided(replace(evidence, findings=tuple(found), gaps=tuple(gaps), layers=layers))

    def _unlocated(self, evidence: Evidence) -> list[Finding]:
        """If the model fails, and no piece of it does."""
        for copied in filter(None, (locator.miscopied for locator in self._locators.values())):
            seen = copied.result.findings[0]
            cause, how = (seen.cause, f": {seen.evidence}") if is_explained(seen) else (Cause.UNKNOWN, "")
            return [Finding(cause, f"tensors are spoiled on their way in or out, even by a mere copy{how}")]
        if mixups := [finding for finding in evidence.findings if finding.cause in _MIXUPS]:
            return mixups
        for cutter in self._cutters:
            if cutter.whole.error:
                where = "though not in every run" if cutter.varies else "but on no piece of it"
                return [Finding(Cause.CRASH, f"{cutter.whole.error}, {where}")]
            if cutter.varies and cutter.whole.wrong:
                return [Finding(Cause.UNSTABLE, f"{_VARIES}; --repeat may catch the layer")]
        if evidence.findings:
            return [Finding(Cause.UNKNOWN, "the output is wrong, but no piece of the model was seen to fail")]
        return []

    def _gaps(self) -> Iterator[str]:
        if self.placement.where is Where.CPU:
            yield f"{self.placement}, so nothing is known of {self.lab.device.name}."
        reasons: dict[str, set[int]] = {}
        for locator in self._locators.values():
            # An unedited model that gives exactly the expected values needs no word from its layers.
            if not locator.cutter.whole.exact:
                for position, reason in locator.unjudged.items():
                    reasons.setdefault(reason, set()).add(position)
        yield from (f"{numbered('operator', some)} went unjudged: {reason}." for reason, some in reasons.items())

    def _remarks(self) -> Iterator[str]:
        if self.placement.where is Where.PARTLY:
            yield f"{self.placement}; what ran there says nothing about {self.lab.device.name}."
        if spoiled := {position for locator in self._locators.values() for position in locator.spoiled}:
            yield f"{numbered('operator', spoiled)} looked wrong with every tensor exposed, but not otherwise."
        if not self.faults and any(cutter.varies for cutter in self._cutters):
            yield "the outputs vary from run to run."
