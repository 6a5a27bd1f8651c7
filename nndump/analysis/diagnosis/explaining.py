"""From a segment whose values are wrong to findings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis.diagnosis.band import MARGIN
from nndump.analysis.diagnosis.effort import Effort, worth_a_search
from nndump.analysis.diagnosis.findings import culprit, with_errors
from nndump.analysis.diagnosis.non_finite import with_overflow
from nndump.analysis.diagnosis.search import Guess, Outcome, Search
from nndump.analysis.diagnosis.trial import Trial
from nndump.analysis.results import Cause, Finding, LayerRef, Verdict
from nndump.analysis.tensors.causes import explain
from nndump.analysis.tensors.damage import describe_non_finite
from nndump.analysis.tensors.metrics import absolute_error
from nndump.core import FloatArray, Graph, Layer, Port
from nndump.core.wording import count

# No mistake in a layer's arithmetic gives these, so they need no search.
_CONCLUSIVE = {Cause.UNWRITTEN, Cause.LAYOUT}


def explain_failure(trials: Sequence[Trial], effort: Effort) -> tuple[list[Finding], list[str]]:
    """Findings and warnings for a segment that is outside its band in the first of these trials."""
    sole = trials[0].segment.sole_layer
    wrong = [port for port, verdict in trials[0].verdicts.items() if verdict is Verdict.DIFFERENT]
    seen = [_from_values(trials, port) for port in wrong]
    if not sole:
        seen = [finding and _in_output(finding, trials[0], port) for finding, port in zip(seen, wrong, strict=True)]
    if not sole and all(finding and finding.cause in _CONCLUSIVE for finding in seen):
        return [finding for finding in seen if finding], []

    outcome = Search(trials, effort.mistakes_for(trials[0]), effort.progress).run(outside_band=True)
    warnings = []
    if outcome.untried:
        warnings.append(f"the search left {count(outcome.untried, 'mistake')} untried; raise --budget to try them.")
    if outcome.fits and (outcome.sure or not all(seen)):
        return _from_search(trials, outcome), warnings
    findings = [finding for finding in seen if finding]
    if len(findings) < len(seen):
        port = wrong[seen.index(None)]
        finding = _unexplained(trials, port, outcome)
        findings.append(finding if sole or finding.layer else _in_output(finding, trials[0], port))
    return [_at(findings[0], sole)] if sole else findings, warnings


def find_hidden_fault(trials: Sequence[Trial], effort: Effort) -> list[Finding]:
    """A fault small enough to stay inside the band is still a fault, if undoing it removes nearly all the error."""
    if not worth_a_search(trials[0]):
        return []
    outcome = Search(trials, effort.mistakes_for(trials[0]), effort.progress).run(outside_band=False)
    return _from_search(trials, outcome) if outcome.sure else []


def _from_search(trials: Sequence[Trial], outcome: Outcome) -> list[Finding]:
    outcome = _first_overflow(trials[0].segment.graph, outcome)
    best = _findings_of(trials, outcome.fits[0])
    places = {frozenset(mistake.layer.id for mistake in guess.mistakes) for guess in outcome.fits}
    if len(places) == 1 and (outcome.sure or trials[0].segment.sole_layer):
        return best
    certain = frozenset.intersection(*places) if outcome.sure else frozenset()
    options = [finding for guess in outcome.fits for finding in _findings_of(trials, guess)]
    open_options = {(_layer_id(f), f.evidence): f for f in options[::-1] if _layer_id(f) not in certain}
    candidates = tuple(reversed(open_options.values()))
    if sole := trials[0].segment.sole_layer:
        doubt = Finding(Cause.KERNEL, "more than one mistake in its fused group fits", LayerRef.of(None, sole))
    elif len(candidates) > 1:
        doubt = Finding(Cause.UNKNOWN, f"{len(candidates)} mistakes reproduce the output about equally well")
    else:
        doubt = Finding(Cause.UNKNOWN, "a mistake reproduces the output, but too few values differ to rule out chance")
    doubt = replace(doubt, candidates=candidates, error_before=best[0].error_before, unit=best[0].unit)
    return [*(finding for finding in best if _layer_id(finding) in certain), doubt]


def _first_overflow(graph: Graph, outcome: Outcome) -> Outcome:
    """Values too large for float16 in a chain of layers overflow in the first of them."""
    if all(len(guess.mistakes) == 1 and guess.mistakes[0].cause is Cause.NON_FINITE for guess in outcome.fits):
        layers = {guess.mistakes[0].layer.id for guess in outcome.fits}
        for guess in outcome.fits:
            if layers <= graph.downstream(guess.mistakes[0].layer.id):
                return replace(outcome, fits=(guess,))
    return outcome


def _layer_id(finding: Finding) -> int | None:
    return layer.id if (layer := culprit(finding)) else None


def _findings_of(trials: Sequence[Trial], guess: Guess) -> list[Finding]:
    first = trials[0]
    port = max(zip(first.targets, first.own_errors, strict=True), key=lambda pair: pair[1].max(initial=0.0))[0]
    left = [
        trial.errors(trial.predict(guess.mistakes) or trial.expected)[trial.targets.index(port)] for trial in trials
    ]
    return [
        _at(_sized(Finding(mistake.cause, mistake.evidence), trials, port, left), first.segment.graph[mistake.layer.id])
        for mistake in guess.mistakes
    ]


def _from_values(trials: Sequence[Trial], port: Port) -> Finding | None:
    """A cause that shows in the values themselves, such as a gain or a layout."""
    index = trials[0].targets.index(port)
    whole = [trial for trial in trials if trial.failed and trial.observed[port].missing is None]
    if not whole:
        return None

    def errors(expected: Sequence[FloatArray]) -> list[FloatArray]:
        return [absolute_error(values, trial.actual[index]) for trial, values in zip(whole, expected, strict=True)]

    def is_noise(expected: Sequence[FloatArray]) -> bool:
        return all(
            trial.band.ratio(index, error, MARGIN) <= 1 for trial, error in zip(whole, errors(expected), strict=True)
        )

    for trial in whole:
        trial.band.draw(8)
    references, candidates = [t.expected[index] for t in whole], [t.actual[index] for t in whole]
    hypothesis = explain(references, candidates, is_noise, info=trials[0].info(port))
    if not hypothesis or hypothesis.cause is Cause.NON_FINITE:
        return None
    return _sized(Finding(hypothesis.cause, hypothesis.evidence), whole, port, errors(hypothesis.expected))


def _unexplained(trials: Sequence[Trial], port: Port, outcome: Outcome) -> Finding:
    first = trials[0]
    if evidence := describe_non_finite(first.baseline.values[port], first.observed[port].values):
        finding = Finding(Cause.NON_FINITE, evidence)
        device_overflowed = np.isfinite(first.baseline.values[port]).all()
        return with_overflow(finding, first.layers, first.baseline.values) if device_overflowed else finding
    tried = f", and none of {count(outcome.tried, 'known mistake')} reproduces it" if outcome.tried > 1 else ""
    if sole := first.segment.sole_layer:
        output = "its output" if port.layer == sole.id else "its output, with the layers that are fused to it,"
        return _sized(Finding(Cause.KERNEL, f"{output} does not follow from its inputs{tried}"), trials, port)
    return _sized(Finding(Cause.UNKNOWN, f"the output does not follow from the network{tried}"), trials, port)


def _in_output(finding: Finding, trial: Trial, port: Port) -> Finding:
    """Say which output is meant, where the network has several."""
    outputs = [layer.inputs[0] for layer in trial.segment.graph.outputs]
    if len(outputs) == 1 or port not in outputs:
        return finding
    return replace(finding, evidence=f"in Output{outputs.index(port)}, {finding.evidence}")


def _at(finding: Finding, layer: Layer) -> Finding:
    return replace(finding, layer=LayerRef.of(None, layer))


def _sized(finding: Finding, trials: Sequence[Trial], port: Port, left: Sequence[FloatArray] = ()) -> Finding:
    """With the largest error of one tensor, as it is and with the cause undone."""
    before = [trial.own_errors[trial.targets.index(port)] for trial in trials]
    return with_errors(finding, before, left, trials[0].info(port).step)
