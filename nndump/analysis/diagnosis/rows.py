"""The rows of a result: one for each output of each request, and one for each logged layer."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.segments import stored_info
from nndump.analysis.diagnosis.trial import Trial
from nndump.analysis.results import LayerRef, LayerResult, TensorResult, Verdict
from nndump.analysis.tensors.metrics import absolute_error, measure
from nndump.core import FloatArray, Port, Request, StoredTensor, Tensor
from nndump.replay.rounding import last_place, rms

RULE = "replay"

Observe = Callable[[Request], Observation]


def output_rows(seen: Observation, unchecked: Container[int], observe: Observe) -> Iterator[tuple[Port, TensorResult]]:
    """`unchecked` are the layers at or after one whose logged value could not be replayed."""
    request, trial = seen.request, seen.output_trial
    for index, layer in enumerate(seen.graph.outputs):
        port, stored = layer.inputs[0], request.outputs.get(index)
        row = partial(TensorResult, None, request.number, f"Output{index}", rule=RULE, candidate=stored)
        replayed = seen.replay_of(port)
        if index not in seen.outputs:
            yield port, row(Verdict.INCOMPLETE, note="unreadable" if stored else "no dump")
            continue
        reached = port in replayed.values and replayed.values[port].shape == seen.outputs[index].values.shape
        if not reached or (port.layer in unchecked and seen.is_logged(index)):
            lacking = len(seen.inputs) < len(seen.graph.inputs)
            yield port, row(Verdict.INCOMPLETE, note="an input is missing" if lacking else "a layer cannot be replayed")
            continue
        reading, expected = seen.outputs[index], replayed.values[port]
        info = seen.graph.info(port)
        allowed = last_place(stored_info(seen.graph, port), expected, reading.digits)
        if trial and port in trial.observed:
            # Two outputs of one tensor have one trial, which saw only the first.
            own = trial if trial.observed[port] is reading else trial.observing({port: reading})
            verdict = own.verdicts[port]
        else:
            exact = reading.prints_as(expected, absolute_error(expected, reading.values))
            verdict = Verdict.SAME if exact else Verdict.NOISE
        metrics = measure(expected, reading.values, allowed, info.step, missing=reading.missing)
        reference = StoredTensor(f"Output{index}", info, partial(_replayed, observe, request, port))
        yield port, row(verdict, metrics, reference=reference)


def _replayed(observe: Observe, request: Request, port: Port) -> Tensor:
    seen = observe(request)
    return Tensor.from_real(seen.replay_of(port).values[port], seen.graph.info(port))


def settled(row: TensorResult, *, spoiled: bool) -> TensorResult:
    """An output's row, once it is known whether a fault reaches it. If none does, no element is a mismatch."""
    if row.verdict not in (Verdict.NOISE, Verdict.INCOMPLETE) or not row.metrics:
        return row
    if spoiled and row.metrics.max_abs_error:
        return replace(row, verdict=Verdict.DIFFERENT)
    return replace(row, metrics=replace(row.metrics, mismatches=0))


def layer_rows(
    trial: Trial, request: Request, baseline: Callable[[Request], Mapping[Port, FloatArray]], observe: Observe
) -> Iterator[tuple[Port, LayerResult]]:
    for port in trial.segment.targets:
        info, actual = trial.info(port), trial.observed[port].values
        verdict, local, band = Verdict.INCOMPLETE, None, None
        if port in trial.targets:
            index = trial.targets.index(port)
            verdict, local = trial.verdicts[port], _size(trial.own_errors[index])
            band = max(rms(np.atleast_1d(trial.band.floors[index])), trial.band.rms_edge(index, actual.size))

        def values(port: Port = port, limits: tuple[float, float] = info.real_range) -> tuple[FloatArray, FloatArray]:
            logged = observe(request).logged[port].values
            # The candidate cannot hold what lies outside its range, and a ReLU that follows would cut it anyway.
            return np.clip(baseline(request)[port], *limits).reshape(logged.shape), logged

        comparable = port in baseline(request) and baseline(request)[port].size == actual.size
        expected = values()[0] if comparable else trial.baseline.values.get(port, actual)
        accumulated = _size(absolute_error(expected, actual)) if comparable else None
        layer = LayerRef.of(None, trial.segment.graph[port.layer])
        sizes = (local, accumulated, band, rms(expected), info.step)
        yield port, LayerResult(layer, port.slot, request.number, verdict, *sizes, values if comparable else None)


def worse_row(first: LayerResult, second: LayerResult) -> LayerResult:
    def badness(row: LayerResult) -> tuple[int, float, float]:
        return row.verdict.severity, row.local_error or 0.0, row.accumulated_error or 0.0

    return max(first, second, key=badness)


def _size(error: FloatArray) -> float:
    return rms(error) if np.isfinite(error).all() else np.inf
