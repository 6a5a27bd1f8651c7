"""Outputs that are right, but for another request or under another index."""

from dataclasses import replace

import numpy as np

from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.readings import Reading
from nndump.analysis.diagnosis.trial import Trial
from nndump.analysis.results import Cause, Finding, Verdict
from nndump.core import Port


def find_mixup(seen: Observation, trial: Trial, earlier: list[Trial]) -> Finding | None:
    """For a trial that failed. `earlier` are the trials of requests before it."""
    index_of = {layer.inputs[0]: index for index, layer in enumerate(seen.graph.outputs)}
    wrong = [port for port, verdict in trial.verdicts.items() if verdict is Verdict.DIFFERENT]
    for before in earlier:
        if _holds_earlier(trial, before, wrong):
            names = ", ".join(f"Output{index_of[port]}" for port in wrong)
            return Finding(Cause.STALE, f"an earlier request's result is still in {names}, though the input changed")
    sources = {port: next((other for other in wrong if _holds(trial, port, other)), None) for port in wrong}
    if set(sources.values()) != set(wrong):
        return None
    moves = [f"Output{index_of[port]} holds output {index_of[source]}" for port, source in sources.items() if source]
    return Finding(Cause.OUTPUT_ORDER, f"outputs are in another order: {', '.join(moves)}")


def _holds_earlier(trial: Trial, before: Trial, wrong: list[Port]) -> bool:
    if not set(wrong) <= set(before.targets) or before.observing({port: trial.observed[port] for port in wrong}).failed:
        return False
    # Where the input hardly matters, a slightly wrong output fits the earlier request too. A stale one is a copy.
    right = {port: Reading(trial.baseline.values[port]) for port in wrong}
    copied = all(np.array_equal(trial.observed[port].values, before.observed[port].values) for port in wrong)
    return copied or before.observing(right).failed


def _holds(trial: Trial, port: Port, other: Port) -> bool:
    """Whether the dump of `port` has the values that `other` should."""
    reading = trial.observed[port]
    if port == other or reading.missing is not None or reading.values.size != trial.observed[other].values.size:
        return False
    values = reading.values
    own, others = trial.info(port).quantization, trial.info(other).quantization
    if own and others:
        values = (values / own.scales[0] + own.zero_point - others.zero_point) * others.scales[0]
    moved = replace(reading, values=values.reshape(trial.observed[other].values.shape))
    return not trial.observing({other: moved}).failed
