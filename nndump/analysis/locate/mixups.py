"""Tensors that are right, but for another request or under another index."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.evidence import Cause, FaultId, Finding
from nndump.analysis.tensors.causes import spread
from nndump.analysis.tensors.compare import Compared, compare
from nndump.analysis.tensors.metrics import distances
from nndump.analysis.trials.observation import Observation
from nndump.analysis.trials.segments import ObservedTensor
from nndump.analysis.trials.trial import Trial
from nndump.core import Port, StoredTensor
from nndump.core.wording import count, numbered, some
from nndump.replay.rounding import rms

Series = Mapping[str, Sequence[Compared]]
"""For each tensor's name, how it compares in each request, in order."""

_TRIED = 6  # Requests on which a mix-up is tested.


def find_mixup(seen: Observation, trial: Trial, earlier: list[Trial]) -> Finding | None:
    """Against replay, for a trial that failed. `earlier` are the trials of requests before it."""
    index_of = {layer.inputs[0]: index for index, layer in enumerate(seen.graph.outputs)}
    wrong = trial.wrong
    for before in earlier:
        if _holds_earlier(trial, before, wrong):
            names = ", ".join(f"Output{index_of[port]}" for port in wrong)
            evidence = f"an earlier request's result is still in {names}, though the input changed"
            return Finding(Cause.STALE, evidence, fault=FaultId("stale", tuple(index_of[port] for port in wrong)))
    # An output with a wide band, such as a detector's classes, may hold another's values and still be inside it.
    inside = [other for other in trial.targets if other not in wrong]
    moved = wrong + [b for b in inside if any(_holds(trial, a, b) and _holds(trial, b, a) for a in wrong)]
    found = {port: next((other for other in moved if _holds(trial, port, other)), None) for port in moved}
    sources = {port: source for port, source in found.items() if source}
    if not sources or set(sources.values()) != set(sources):
        return None
    # Boxes are matched by their classes and scores, so they are right again once those are in their places.
    in_place = {source: _read_as(trial, port, source) for port, source in sources.items()}
    if trial.observing({**trial.observed, **in_place}).wrong:
        return None
    return other_order(seen, {index_of[port]: index_of[source] for port, source in sources.items()})


def other_order(seen: Observation, sources: Mapping[int, int]) -> Finding | None:
    """What the outputs' sizes show, together with `sources`: for an output, the one whose values it holds."""
    held = sorted((number, sources.get(index, index)) for index, number in seen.numbers.items())
    if not (moves := tuple((number, source) for number, source in held if number != source)):
        return None
    listed = ", ".join(f"Output{index} holds output {source}" for index, source in moves)
    return Finding(Cause.OUTPUT_ORDER, f"outputs are in another order: {listed}", fault=FaultId("output_order", moves))


def _holds_earlier(trial: Trial, before: Trial, wrong: list[Port]) -> bool:
    if not set(wrong) <= set(before.targets) or before.observing({port: trial.observed[port] for port in wrong}).wrong:
        return False
    # Where the input hardly matters, a slightly wrong output fits the earlier request too. A stale one is a copy.
    right = {port: ObservedTensor(trial.baseline.values[port]) for port in wrong}
    copied = all(np.array_equal(trial.observed[port].values, before.observed[port].values) for port in wrong)
    return copied or bool(before.observing(right).wrong)


def _holds(trial: Trial, port: Port, other: Port) -> bool:
    """Whether the dump of `port` has the values that `other` should."""
    tensor = trial.observed[port]
    if port == other or tensor.missing is not None or tensor.values.size != trial.observed[other].values.size:
        return False
    moved = trial.observing({other: _read_as(trial, port, other)})
    is_lost = rms(moved.own_errors[0]) > thresholds.LOST_SHARE * rms(moved.expected[0])
    if is_lost and moved.band.excess(moved.own_errors)[0] > 1:
        return False  # Not worth the many samples that would rule out a near tie.
    return not moved.wrong


def _read_as(trial: Trial, port: Port, other: Port) -> ObservedTensor:
    """The stored values of `port`, with the shape and quantization of `other`."""
    tensor = trial.observed[port]
    values = tensor.values
    own, others = trial.info(port).quantization, trial.info(other).quantization
    if own and others:
        values = (values / own.scales[0] + own.zero_point - others.zero_point) * others.scales[0]
    return replace(tensor, values=values.reshape(trial.observed[other].values.shape))


# With no replay, a tensor is held against the reference's other tensors, by tolerance.


def _equals(compared: Compared, source: StoredTensor | None) -> bool:
    """Whether the candidate's tensor is `source` instead of its own reference."""
    return compare(replace(compared.pair, reference=source)).passes


def _source(compared: Compared, others: Iterable[Compared]) -> Compared | None:
    """Which of the others' references the candidate holds."""
    own = compared.candidate_print
    rivals = [other for other in others if other is not compared and other.reference_print.size == own.size > 0]
    if not rivals:
        return None
    apart = distances(own, np.array([other.reference_print for other in rivals]))
    nearest = (rivals[index] for index in np.argsort(apart, kind="stable")[:3] if apart[index] <= thresholds.NEAR_MIXUP)
    return next((other for other in nearest if _equals(compared, other.pair.reference)), None)


def exchanged(wrong: Series, series: Series) -> dict[str, str]:
    """Names of tensors that hold another of the same request, in every request tried, and the name of that other."""
    moved = {}
    for name, differing in wrong.items():
        sources = set()
        for compared in spread(differing, _TRIED):
            peers = (
                peer for each in series.values() for peer in each if peer.pair.key.request == compared.pair.key.request
            )
            source = _source(compared, peers)
            # A constant tensor may as well be unwritten, unless the other is wrong too.
            telling = source and (source.exceeds or np.ptp(compared.candidate_print) > 0)
            sources.add(source.pair.key.name if source and telling else "")
        if len(sources) == 1 and "" not in sources:
            moved[name] = sources.pop()
    return moved


def exchange_words(moved: Mapping[str, str]) -> str:
    if len(moved) == 2 and set(moved) == set(moved.values()):
        return f"{' and '.join(moved)} are swapped"
    return some(f"{name} holds the reference's {source}" for name, source in moved.items())


def repeated(differing: Sequence[Compared], series: Sequence[Compared]) -> str | None:
    """Words for an input that the candidate was given again and again, while the reference's changed."""
    first = next(compared for compared in series if compared.pair.key.request != 0 or compared is differing[-1])
    later = [compared for compared in differing if compared is not first]
    if not later or not all(np.array_equal(compared.candidate_print, first.candidate_print) for compared in later):
        return None
    if all(np.array_equal(compared.reference_print, first.reference_print) for compared in later):
        return None
    if not all(_equals(compared, first.pair.candidate) for compared in spread(later, _TRIED)):
        return None
    which = numbered("request", (compared.pair.key.request or 0 for compared in later))
    return f"request {first.pair.key.request}'s values are repeated in {which}, while the reference's change"


def reordered(differing: Sequence[Compared], series: Sequence[Compared]) -> str | None:
    tried = spread(differing, _TRIED)
    found = [(compared, source) for compared in tried if (source := _source(compared, series))]
    # When all are moved by one, the reference lacks the last.
    if len(found) < max(1, len(tried) - 1):
        return None
    moves = (
        f"request {compared.pair.key.request} has the reference's {source.pair.key.request}"
        for compared, source in found
    )
    return f"the same values come in another order: {some(moves, 2)}"


def stale(differing: Sequence[Compared], series: Sequence[Compared], warmup: StoredTensor | None) -> str | None:
    """Words for an output that still holds an earlier request's result."""
    tried = spread([compared for compared in differing if compared is not series[0]] or differing, _TRIED)
    found = []
    for compared in tried:
        if source := _source(compared, series[: series.index(compared)][::-1]):
            found.append((compared, f"request {source.pair.key.request}"))
        elif warmup and np.ptp(compared.candidate_print) > 0 and _equals(compared, warmup):
            found.append((compared, "the warm-up"))
        else:
            return None
    if len(found) < 3 and any(
        np.unique(compared.candidate_print).size < thresholds.LEAST_DISTINCT for compared, _ in found
    ):
        return None
    compared, origin = found[0]
    others = len([other for other in differing if other is not compared and other is not series[0]])
    words = f"request {compared.pair.key.request} still holds the result of {origin}"
    return f"{words}; {count(others, 'more request')} lag{'s' * (others == 1)} too" if others else words
