"""Outputs that are right, but for another request or under another index."""

from dataclasses import replace

from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.trial import Trial
from nndump.analysis.results import Cause, Finding, Verdict
from nndump.core import Port


def find_mixup(seen: Observation, trial: Trial, earlier: list[Trial]) -> Finding | None:
    """For a trial that failed. `earlier` are the trials of requests before it."""
    index_of = {layer.inputs[0]: index for index, layer in enumerate(seen.graph.outputs)}
    wrong = [port for port, verdict in trial.verdicts.items() if verdict is Verdict.DIFFERENT]
    for before in earlier:
        if set(wrong) <= set(before.targets) and not before.observing({p: trial.observed[p] for p in wrong}).failed:
            names = ", ".join(f"Output{index_of[port]}" for port in wrong)
            return Finding(Cause.STALE, f"an earlier request's result is still in {names}, though the input changed")
    sources = {port: next((other for other in wrong if _holds(trial, port, other)), None) for port in wrong}
    if set(sources.values()) != set(wrong):
        return None
    moves = [f"Output{index_of[port]} holds output {index_of[source]}" for port, source in sources.items() if source]
    return Finding(Cause.OUTPUT_ORDER, f"outputs are in another order: {', '.join(moves)}")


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
