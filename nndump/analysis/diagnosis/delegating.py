"""Judges outputs that replay cannot reach, against another runtime's run of the source model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis.diagnosis.band import Band
from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.segments import stored_info
from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.results import TensorResult, Verdict
from nndump.analysis.tensors.metrics import absolute_error, measure
from nndump.core import Array, DataType, FloatArray, Graph, Port, StoredTensor, Tensor, TensorInfo
from nndump.replay.arithmetic import Jitter
from nndump.replay.rounding import last_place

RULE = "LiteRT's reference kernels"

Runtime = Callable[[Sequence[Array]], dict[Port, Tensor]]
"""From a model's stored inputs, the tensors that feed its outputs."""

# Another runtime's layers cannot be jittered, so its inputs are, by enough to stir the rounding of every layer.
_STEPS, _PLACES = 0.5, {DataType.FLOAT32: 256.0, DataType.FLOAT16: 8.0}


def delegate(
    seen: Observation, model: Graph, alignment: Alignment, runtime: Runtime, rows: Sequence[TensorResult]
) -> list[TensorResult]:
    """One request's output rows, with those that replay left open judged. The network must be the whole model."""
    sources = {
        alignment.ports.get(port): (reading.values, seen.graph.info(port)) for port, reading in seen.inputs.items()
    }
    if not all(Port(layer.id) in sources for layer in model.inputs):
        return list(rows)
    half = any(layer.half for layer in seen.graph)

    def run(jitter: Jitter | None) -> dict[Port, Tensor]:
        stored = []
        for layer in model.inputs:
            values, info = sources[Port(layer.id)]
            values = _stirred(values, info, jitter, half) if jitter else values
            stored.append(Tensor.from_real(values.reshape(layer.outputs[0].known_shape or -1), layer.outputs[0]).data)
        return runtime(stored)

    exact = run(None)

    def judged(index: int, row: TensorResult) -> TensorResult:
        own = seen.graph.outputs[index].inputs[0]
        port, reading = alignment.ports.get(own), seen.outputs.get(index)
        if row.metrics or not reading or reading.missing is not None or port is None or port not in exact:
            return row
        info, expected = stored_info(seen.graph, own), exact[port].real.reshape(reading.values.shape)
        floor = last_place(info, expected, reading.digits) * (1.0 if info.step else 16.0)
        band = Band(
            [floor], lambda seed: [absolute_error(expected, run(Jitter(seed))[port].real.reshape(expected.shape))]
        )
        error = absolute_error(expected, reading.values)
        within = Verdict.SAME if reading.prints_as(expected, error) else Verdict.NOISE
        verdict = Verdict.DIFFERENT if band.excess([error])[0] > 1 else within
        metrics = measure(expected, reading.values, band.peak_edge(0), info.step)
        reference = StoredTensor(row.name, info, lambda: Tensor(expected))
        return replace(row, verdict=verdict, metrics=metrics, note="", rule=RULE, reference=reference)

    return [judged(index, row) for index, row in enumerate(rows)]


def _stirred(values: FloatArray, info: TensorInfo, jitter: Jitter, half: bool) -> FloatArray:
    dtype = DataType.FLOAT16 if half and info.dtype is DataType.FLOAT32 else info.dtype
    if info.step:
        return values + _STEPS * info.step * jitter.noise(values.shape)
    if dtype is None or dtype not in _PLACES:
        return values
    return np.multiply(values, 1 + _PLACES[dtype] * dtype.epsilon * jitter.noise(values.shape))
