"""Findings for a pair of networks from their inputs and outputs alone: first what was mixed up, then the values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis.comparing.tensors import Outcome, compare
from nndump.analysis.results import Cause, Finding
from nndump.analysis.tensors.explaining import find_cause, spread
from nndump.analysis.tensors.fingerprint import distances
from nndump.core import StoredTensor
from nndump.core.wording import count, numbered, some

Series = Mapping[str, Sequence[Outcome]]
"""For each tensor's name, its outcome in each request, in order."""

_TRIED = 6  # Requests on which a mix-up is tested.
_NEAR = 0.1  # The distance between fingerprints within which the values are worth reading.
_LEAST_DISTINCT = 4  # With fewer values, as in one-hot scores, two requests agree by chance.


def find_causes(outcomes: Sequence[Outcome], warmup: Mapping[str, StoredTensor]) -> list[Finding]:
    """`warmup` holds the candidate's outputs from before its first compared request, by name."""
    inputs = _by_name(outcome for outcome in outcomes if outcome.pair.is_input)
    outputs = _by_name(outcome for outcome in outcomes if not outcome.pair.is_input)
    findings = _input_findings(inputs)
    misled = {number for finding in findings for number in finding.requests}
    wrong = _differing(outputs, misled)
    if moved := _exchanged(wrong, outputs):
        findings.append(_about(Cause.OUTPUT_ORDER, _exchange_words(moved), *(wrong.pop(name) for name in moved)))
    by_value = []
    for name, differing in wrong.items():
        if words := _stale(differing, outputs[name], warmup.get(name)):
            by_value.append((name, _about(Cause.STALE, words, differing)))
        else:
            by_value.append((name, explained(differing)))
    return findings + merged(by_value)


def explained(differing: Sequence[Outcome]) -> Finding:
    return find_cause([outcome.result for outcome in differing], differing[0].pair.tolerance)


def merged(named: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """One finding for tensors that went wrong in the same way, or in no known way, with their names put first."""
    groups: dict[tuple[Cause, str], list[tuple[str, Finding]]] = {}
    for name, finding in named:
        key = (finding.cause, "" if finding.cause is Cause.UNKNOWN else finding.evidence)
        groups.setdefault(key, []).append((name, finding))
    findings = []
    for (_, shared), group in groups.items():
        worst, finding = max(group, key=lambda entry: entry[1].error_before or 0)
        evidence = f"in {some(name for name, _ in group)}, {finding.evidence}"
        if len(group) > 1 and not shared:
            evidence = f"{some(name for name, _ in group)} differ; in {worst}, {finding.evidence}"
        requests = tuple(dict.fromkeys(number for _, each in group for number in each.requests))
        findings.append(replace(finding, evidence=evidence, requests=requests))
    return findings


def _by_name(outcomes: Iterable[Outcome]) -> Series:
    series: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        series.setdefault(outcome.pair.name, []).append(outcome)
    return series


def _differing(series: Series, skipped: set[int | None]) -> dict[str, list[Outcome]]:
    kept = {
        name: [one for one in each if one.differs and one.pair.request not in skipped] for name, each in series.items()
    }
    return {name: outcomes for name, outcomes in kept.items() if outcomes}


def _about(cause: Cause, evidence: str, *differing: Sequence[Outcome]) -> Finding:
    requests = tuple(dict.fromkeys(outcome.pair.request for outcomes in differing for outcome in outcomes))
    return Finding(cause, evidence, network=differing[0][0].pair.network, requests=requests)


def _input_findings(inputs: Series) -> list[Finding]:
    wrong = _differing(inputs, set())
    findings = []
    if moved := _exchanged(wrong, inputs):
        findings.append(_about(Cause.INPUT, _exchange_words(moved), *(wrong.pop(name) for name in moved)))
    named = []
    for name, differing in wrong.items():
        words = _repeated(differing, inputs[name]) or _reordered(differing, inputs[name])
        named.append((name, _about(Cause.INPUT, words, differing) if words else explained(differing)))
    return findings + [replace(finding, cause=Cause.INPUT) for finding in merged(named)]


def _holds(outcome: Outcome, source: StoredTensor | None) -> bool:
    """Whether the candidate's tensor is `source` instead of its own reference."""
    return compare(replace(outcome.pair, reference=source)).passes


def _source(outcome: Outcome, others: Iterable[Outcome]) -> Outcome | None:
    """Which of the others' references the candidate holds."""
    own = outcome.candidate_print
    rivals = [other for other in others if other is not outcome and other.reference_print.size == own.size > 0]
    if not rivals:
        return None
    apart = distances(own, np.array([other.reference_print for other in rivals]))
    nearest = (rivals[index] for index in np.argsort(apart, kind="stable")[:3] if apart[index] <= _NEAR)
    return next((other for other in nearest if _holds(outcome, other.pair.reference)), None)


def _exchanged(wrong: Series, series: Series) -> dict[str, str]:
    """Names of tensors that hold another of the same request, in every request tried, and the name of that other."""
    moved = {}
    for name, differing in wrong.items():
        sources = set()
        for outcome in spread(differing, _TRIED):
            peers = (peer for each in series.values() for peer in each if peer.pair.request == outcome.pair.request)
            source = _source(outcome, peers)
            # A constant tensor may as well be unwritten, unless the other is wrong too.
            telling = source and (source.differs or np.ptp(outcome.candidate_print) > 0)
            sources.add(source.pair.name if source and telling else "")
        if len(sources) == 1 and "" not in sources:
            moved[name] = sources.pop()
    return moved


def _exchange_words(moved: Mapping[str, str]) -> str:
    if len(moved) == 2 and set(moved) == set(moved.values()):
        return f"{' and '.join(moved)} are swapped"
    return some(f"{name} holds the reference's {source}" for name, source in moved.items())


def _repeated(differing: Sequence[Outcome], series: Sequence[Outcome]) -> str | None:
    """Words for an input that the candidate was given again and again, while the reference's changed."""
    first = next(outcome for outcome in series if outcome.pair.request != 0 or outcome is differing[-1])
    later = [outcome for outcome in differing if outcome is not first]
    if not later or not all(np.array_equal(outcome.candidate_print, first.candidate_print) for outcome in later):
        return None
    if all(np.array_equal(outcome.reference_print, first.reference_print) for outcome in later):
        return None
    if not all(_holds(outcome, first.pair.candidate) for outcome in spread(later, _TRIED)):
        return None
    which = numbered("request", (outcome.pair.request or 0 for outcome in later))
    return f"request {first.pair.request}'s values are repeated in {which}, while the reference's change"


def _reordered(differing: Sequence[Outcome], series: Sequence[Outcome]) -> str | None:
    tried = spread(differing, _TRIED)
    found = [(outcome, source) for outcome in tried if (source := _source(outcome, series))]
    # When all are moved by one, the reference lacks the last.
    if len(found) < max(1, len(tried) - 1):
        return None
    moves = (f"request {outcome.pair.request} has the reference's {source.pair.request}" for outcome, source in found)
    return f"the same values come in another order: {some(moves, 2)}"


def _stale(differing: Sequence[Outcome], series: Sequence[Outcome], warmup: StoredTensor | None) -> str | None:
    """Words for an output that still holds an earlier request's result."""
    tried = spread([outcome for outcome in differing if outcome is not series[0]] or differing, _TRIED)
    found = []
    for outcome in tried:
        if source := _source(outcome, series[: series.index(outcome)][::-1]):
            found.append((outcome, f"request {source.pair.request}"))
        elif warmup and np.ptp(outcome.candidate_print) > 0 and _holds(outcome, warmup):
            found.append((outcome, "the warm-up"))
        else:
            return None
    if len(found) < 3 and any(np.unique(outcome.candidate_print).size < _LEAST_DISTINCT for outcome, _ in found):
        return None
    outcome, origin = found[0]
    others = len([other for other in differing if other is not outcome and other is not series[0]])
    words = f"request {outcome.pair.request} still holds the result of {origin}"
    return f"{words}; {count(others, 'more request')} lag{'s' * (others == 1)} too" if others else words
