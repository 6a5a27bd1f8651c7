"""From a segment whose values are wrong to findings."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.evidence import Cause, FaultId, Finding, LayerRef, Site, culprit, remark
from nndump.analysis.faults.fault import Fault, Odds
from nndump.analysis.faults.memory import blanks
from nndump.analysis.search.guesses import Guess
from nndump.analysis.search.patterns import pattern_cause, wrong_part
from nndump.analysis.search.search import Budget, Search, SearchResult, worth_a_search
from nndump.analysis.tensors.causes import CAUSES, LAST_RESORTS, Fit, explain
from nndump.analysis.tensors.values import describe_non_finite, non_finite_fault
from nndump.analysis.trials.overflow import with_overflow
from nndump.analysis.trials.trial import Trial
from nndump.core import FloatArray, Graph, Layer, Port, Problem
from nndump.core.wording import count

# No mistake in a layer's arithmetic gives these, so they need no search.
_CONCLUSIVE = {Cause.UNWRITTEN, Cause.LAYOUT}
_OF_A_COPY = {*_CONCLUSIVE, Cause.CHANNEL_ORDER, Cause.SHIFT}


@np.errstate(all="ignore")  # A device may give values near the largest float.
def explain_failure(trials: Sequence[Trial], budget: Budget) -> tuple[list[Finding], list[Problem]]:
    """Findings and warnings for a segment that is outside its band in the first of these trials."""
    sole = trials[0].segment.sole_layer
    wrong = trials[0].wrong
    seen = [_from_values(trials, port) for port in wrong]
    if not sole:
        seen = [finding and _in_output(finding, trials[0], port) for finding, port in zip(seen, wrong, strict=True)]
    if not sole and all(finding and finding.cause in _CONCLUSIVE for finding in seen):
        return [finding for finding in seen if finding], []
    if sole and (blank := seen[0]) and blank.cause is Cause.UNWRITTEN and all(map(_is_blank, trials)):
        return [_at(blank, sole)], []  # Many a mistake happens to leave nothing. The simplest is the one to report.

    searched = Search(trials, budget).outside_band(has_cause=all(seen))
    warnings = []
    if budget.is_stopped:
        warnings.append(remark("the search was stopped, so a layer or a cause may be missing."))
    elif searched.is_cut_short and not searched.fits:
        warnings.append(remark("the search replayed only the likeliest mistakes; raise --budget to try the others."))
    if searched.fits and not (all(seen) and _may_be_the_handover(trials[0], searched)):
        return _from_search(trials, searched), [*warnings, *_lookalikes(trials[0], searched)]
    findings = [finding for finding in seen if finding]
    if len(findings) < len(seen):
        port = wrong[seen.index(None)]
        finding = replace(_unexplained(trials, port, searched), left_by_search=searched.left)
        findings.append(finding if sole or finding.layer else _in_output(finding, trials[0], port))
    return [_at(findings[0], sole)] if sole else findings, warnings


def _is_blank(trial: Trial) -> bool:
    """Whether its targets hold only what cleared memory does."""
    pairs = zip(trial.targets, trial.actual, strict=True)
    return all(any(np.all(values == blank) for blank in blanks(trial.info(port)).values()) for port, values in pairs)


def find_hidden_fault(trials: Sequence[Trial], budget: Budget) -> list[Finding]:
    """A fault small enough to stay inside the band is still a fault, if undoing it removes nearly all the error."""
    if budget.is_stopped or not worth_a_search(trials[0]):
        return []
    searched = Search(trials, budget).inside_band(widely=bool(trials[0].large))
    if not searched.sure:
        return []
    findings, targets = _from_search(trials, searched), trials[0].targets
    is_copy = all(fault.cause in _OF_A_COPY and Port(fault.layer.id) in targets for fault in searched.fits[0].faults)
    if is_copy and _may_be_the_handover(trials[0], searched):
        return [replace(finding, layer=None) for finding in findings]
    return findings


def _may_be_the_handover(trial: Trial, searched: SearchResult) -> bool:
    """For a cause that shows in the output itself. The last layers may do that, but so may whoever copies it."""
    best = searched.fits[0]
    return not searched.sure or (best.odds is not Odds.COMMON and all(_is_last(trial, one) for one in best.faults))


def _is_last(trial: Trial, fault: Fault) -> bool:
    """No weights come after it, so it shows in the output much as it is."""
    graph, own = trial.segment.graph, fault.layer.id
    return not trial.segment.sole_layer and not any(graph[later].weights for later in graph.downstream(own) - {own})


def _lookalikes(trial: Trial, searched: SearchResult) -> list[Problem]:
    """A blame that rests on the odds, and not on the values, says so."""
    places = {_place(trial, guess) for guess in searched.fits}
    others = [guess for guess in searched.rarer if _place(trial, guess) not in places and len(guess.faults) == 1]
    if not others or len(places) > 1 or not searched.sure or trial.segment.sole_layer:
        return []
    fault = others[0].faults[0]
    return [remark(f"a rarer mistake would give the same output: in {_blamed(trial, fault).label}, {fault.evidence}.")]


def _blamed(trial: Trial, fault: Fault) -> Layer:
    """Where a layer is known to have been folded into another, that one ran it."""
    segment, layer = trial.segment, trial.segment.graph[fault.layer.id]
    while (layer.fused or layer.type != "Pad" or segment.sole_layer) and (reader := segment.folded_into(layer)):
        layer = reader
    return layer


def _place(trial: Trial, guess: Guess) -> frozenset[int]:
    return frozenset(_blamed(trial, fault).id for fault in guess.faults)


def _from_search(trials: Sequence[Trial], searched: SearchResult) -> list[Finding]:
    searched = _first_overflow(trials[0].segment.graph, searched)
    best = _findings_of(trials, searched.fits[0])
    places = {_place(trials[0], guess) for guess in searched.fits}
    if len(places) == 1 and (searched.sure or trials[0].segment.sole_layer):
        return best
    certain = frozenset.intersection(*places) if searched.sure else frozenset()
    options = [finding for guess in searched.fits for finding in _findings_of(trials, guess)]
    open_options = [option for option in options if _layer_id(option) not in certain]
    # A reader could not tell apart two that are worded alike.
    candidates = tuple(reversed({(_layer_id(f), f.evidence): f for f in open_options[::-1]}.values()))
    if sole := trials[0].segment.sole_layer:
        doubt = Finding(Cause.KERNEL, "more than one mistake in its fused group fits", LayerRef.of(None, sole))
    elif len(candidates) > 1:
        doubt = Finding(Cause.UNKNOWN, f"{len(candidates)} mistakes reproduce the output about equally well")
    else:
        doubt = Finding(Cause.UNKNOWN, "a mistake reproduces the output, but too few values differ to rule out chance")
    one_of = FaultId("one_of", tuple(candidate.fault for candidate in candidates))
    doubt = replace(
        doubt,
        candidates=candidates,
        fault=one_of,
        error_before=best[0].error_before,
        unit=best[0].unit,
        may_be_chance=not searched.sure,
    )
    return [*(finding for finding in best if _layer_id(finding) in certain), doubt]


def _first_overflow(graph: Graph, searched: SearchResult) -> SearchResult:
    """Values too large for float16 in a chain of layers overflow in the first of them."""
    if all(len(guess.faults) == 1 and guess.faults[0].cause is Cause.OVERFLOW for guess in searched.fits):
        layers = {guess.faults[0].layer.id for guess in searched.fits}
        for guess in searched.fits:
            if layers <= graph.downstream(guess.faults[0].layer.id):
                return replace(searched, fits=(guess,))
    return searched


def _layer_id(finding: Finding) -> int | None:
    return layer.id if (layer := culprit(finding)) else None


def _findings_of(trials: Sequence[Trial], guess: Guess) -> list[Finding]:
    trials = guess.on(trials)
    first = trials[0]
    port = max(zip(first.targets, first.own_errors, strict=True), key=lambda pair: pair[1].max(initial=0.0))[0]

    def left(faults: Sequence[Fault]) -> list[FloatArray]:
        return [trial.errors(trial.predict(faults) or trial.expected)[trial.targets.index(port)] for trial in trials]

    def finding(fault: Fault) -> Finding:
        found = Finding(fault.cause, fault.evidence + _reached(trials, fault), fault=fault.id)
        # Beside another fault, a cause in the output's own values does not show, and the search finds it instead.
        is_handover = len(guess.faults) > 1 and fault.cause in _OF_A_COPY and _is_last(first, fault)
        found = found if is_handover else _at(found, _blamed(first, fault))
        return _sized(found, trials, port, left([fault]))

    return shared_error(list(map(finding, guess.faults)), lambda: left(guess.faults), first.info(port).step)


def _reached(trials: Sequence[Trial], fault: Fault) -> str:
    """For an overflow, how large the right values are."""
    if fault.cause is not Cause.OVERFLOW:
        return ""
    values = np.concatenate([trial.baseline.values[Port(fault.layer.id)].ravel() for trial in trials])
    return f"; the right values reach {values[np.abs(np.nan_to_num(values)).argmax()]:.6g}"


def _from_values(trials: Sequence[Trial], port: Port, causes: Sequence[Fit] = CAUSES) -> Finding | None:
    """A cause that shows in the values themselves, such as a gain or a layout."""
    index = trials[0].targets.index(port)
    whole = [trial for trial in trials if trial.wrong and trial.observed[port].missing is None]
    if not whole:
        return None

    def errors(expected: Sequence[FloatArray]) -> list[FloatArray]:
        pairs = zip(whole, expected, strict=True)
        return [trial.error(port, {**trial.baseline.values, port: values}) for trial, values in pairs]

    def is_noise(expected: Sequence[FloatArray]) -> bool:
        return all(
            trial.band.ratio(index, error, thresholds.BAND_MARGIN) <= 1
            for trial, error in zip(whole, errors(expected), strict=True)
        )

    for trial in whole:
        trial.band.draw(8)
    references, candidates = [t.expected[index] for t in whole], [t.actual[index] for t in whole]
    hypothesis = explain(references, candidates, is_noise, info=trials[0].info(port), causes=causes)
    if not hypothesis or hypothesis.cause is Cause.NON_FINITE:
        return None
    return _sized(
        Finding(hypothesis.cause, hypothesis.evidence, fault=hypothesis.fault), whole, port, errors(hypothesis.expected)
    )


def _unexplained(trials: Sequence[Trial], port: Port, searched: SearchResult) -> Finding:
    first = trials[0]
    expected, error = first.baseline.values[port], first.own_errors[first.targets.index(port)]
    if evidence := describe_non_finite(expected, np.where(error == 0, expected, first.observed[port].values)):
        finding = Finding(Cause.NON_FINITE, evidence, fault=non_finite_fault(first.observed[port].values))
        device_overflowed = np.isfinite(first.baseline.values[port]).all()
        return with_overflow(finding, first.layers, first.baseline.values) if device_overflowed else finding
    if words := first.impossible.get(port):
        return Finding(Cause.KERNEL if first.segment.sole_layer else Cause.UNKNOWN, words)
    tried = (
        f", and none of {count(searched.tried, 'known mistake')} reproduces it"
        if searched.tried > 1 and not searched.is_cut_short
        else ""
    )
    sole = first.segment.sole_layer
    if sole and (pointed_to := pattern_cause(trials, port)):
        return _sized(pointed_to, trials, port)
    if not searched.nearest and (reordered := _from_values(trials, port, LAST_RESORTS)):
        return reordered
    if sole:
        output = "its output" if port.layer == sole.id else "its output, with the layers that are fused to it,"
        evidence = f"{output} does not follow from its inputs{tried}{wrong_part(trials, port)}"
        return _sized(Finding(Cause.KERNEL, evidence), trials, port)
    evidence = f"the output does not follow from the network{tried}{wrong_part(trials, port)}"
    if searched.nearest and len(searched.nearest.faults) == 1:
        (fault,), left = searched.nearest.faults, math.ceil(100 * searched.left)
        nearest = f"in {_blamed(first, fault).label}, {fault.evidence}"
        evidence += f"; the nearest leaves {left}% of the squared error: {nearest}"
    return _sized(Finding(Cause.UNKNOWN, evidence), trials, port)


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
    if not trials[0].error_measures[port].is_difference:
        return finding
    before = [trial.error_measures[port].in_units(trial.own_errors[trial.targets.index(port)]) for trial in trials]
    site = Site(layer=trials[0].segment.graph[port.layer], slot=port.slot)
    return with_errors(replace(finding, error_in=site), before, left, trials[0].info(port).step)


def with_errors(
    finding: Finding, before: Sequence[FloatArray], after: Sequence[FloatArray], step: float | None
) -> Finding:
    """With the largest error as it is, and with the cause undone."""
    unit = "steps" if step else "real"
    return replace(finding, error_before=_largest(before, step), error_after=_largest(after, step), unit=unit)


def shared_error(
    findings: list[Finding], left: Callable[[], Sequence[FloatArray]], step: float | None
) -> list[Finding]:
    """For findings whose errors meet in one tensor. `left` gives its errors with all of them undone."""
    if len(findings) < 2:
        return findings
    after_all = _largest(left(), step)
    return [replace(finding, faults_in_error=len(findings), error_after_all=after_all) for finding in findings]


def _largest(errors: Sequence[FloatArray], step: float | None) -> float | None:
    if not errors:
        return None
    error = max(float(values.max(initial=0.0)) for values in errors)
    return round(error / step, 2) if step else error


def besides(first: Sequence[Finding], second: Sequence[Finding]) -> list[Finding]:
    """Changes in the network, and those findings about its run that blame no layer twice."""
    blamed = {culprit(finding) for finding in first} - {None}
    others = [finding for finding in second if culprit(finding) not in blamed]
    if not others:
        return list(first)

    def one_of_several(change: Finding) -> Finding:
        """A mended network was replayed, and a replay has none of the run's faults either."""
        after_all = change.error_after_all if change.faults_in_error > 1 else change.error_after
        return replace(change, error_after=None, error_after_all=after_all, faults_in_error=len(first) + len(others))

    return [*map(one_of_several, first), *others]


def with_reach(finding: Finding, graph: Graph) -> Finding:
    """With the outputs that it can have spoiled: those after its layer, or all if it has none."""
    layer = culprit(finding)
    inside = layer is not None and layer.type not in ("Input", "Output")
    reached = graph.downstream(layer.id) if layer and inside else {output.id for output in graph.outputs}
    return replace(finding, outputs=outputs_among(graph, reached))


def outputs_among(graph: Graph, layers: Container[int]) -> frozenset[int]:
    return frozenset(index for index, output in enumerate(graph.outputs) if output.id in layers)
