"""Whether precision accounts for the gap between two networks in which no change was found."""

from collections.abc import Mapping

import numpy as np

from nndump.analysis.diagnosis.non_finite import trace
from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.readings import Reading
from nndump.analysis.diagnosis.segments import Segment
from nndump.analysis.diagnosis.trial import Leeway, Trial
from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.results import Cause, Finding, LayerRef
from nndump.core import DataType, FloatArray, Graph, Layer, Port, Tensor, TensorInfo
from nndump.replay.executor import Finish, as_declared, replay
from nndump.replay.rounding import rms

# Both sides round, weights too, so this band is far wider than that of one network. It catches only the gross.
_MARGIN = 5.0
# A tensor's type is at fault if storing the right values in it loses this share of them, and so does the output.
_RUINED, _OUTPUT_RUINED = 0.25, 0.1


def beyond_precision(reference: Observation, candidate: Observation, alignment: Alignment) -> Finding | None:
    """For one request in which each side follows from its own network."""
    ours, theirs = candidate.graph, reference.graph
    if (origin := trace(ours, candidate.values)) and not trace(theirs, reference.values):
        return origin
    ends = {a.inputs[0]: b.inputs[0] for a, b in zip(ours.outputs, theirs.outputs, strict=False)}
    wanted, got = reference.replayed.values, candidate.replayed.values
    if not all(own in got and other in wanted and got[own].shape == wanted[other].shape for own, other in ends.items()):
        return None
    if _spoiled(ends, wanted, got) and (finding := _ruined_tensor(reference, ours, alignment, ends)):
        return finding

    if _is_quantized(theirs) and not _is_quantized(ours):
        coarse, fine = reference, candidate
        ports, ends = {other: own for own, other in alignment.ports.items()}, {b: a for a, b in ends.items()}
    else:
        coarse, fine, ports = candidate, reference, dict(alignment.ports)
    if _within_precision(coarse, fine, ports, ends):
        return None
    for index, layer in enumerate(coarse.graph.inputs):
        info, reading = layer.outputs[0], fine.inputs.get(ports.get(Port(layer.id), Port(-1)))
        low, high = info.real_range
        if (
            reading
            and info.step
            and not low - info.step <= reading.values.min() <= reading.values.max() <= high + info.step
        ):
            span = f"{reading.values.min():.4g} to {reading.values.max():.4g}"
            return Finding(Cause.INPUT, f"in Input{index}, values of {span} were clipped to {low:.4g} to {high:.4g}")
    evidence = "each side follows from its own network, but the networks differ by more than their precision explains"
    return Finding(Cause.UNKNOWN, evidence)


def least_healthy_sqnr(*graphs: Graph) -> float:
    """In dB, well below any run of these networks that only rounding sets apart."""
    return 10.0 if any(map(_is_quantized, graphs)) else 20.0 if any(map(_is_half, graphs)) else 60.0


def _types(graph: Graph) -> set[DataType]:
    weights = {tensor.dtype for layer in graph for tensor in layer.weights.values()}
    return weights | {info.dtype for layer in graph for info in layer.outputs if info.dtype}


def _is_quantized(graph: Graph) -> bool:
    return any(dtype.is_quantized for dtype in _types(graph))


def _is_half(graph: Graph) -> bool:
    return any(layer.half for layer in graph) or DataType.FLOAT16 in _types(graph)


def _spoiled(ends: Mapping[Port, Port], wanted: Mapping[Port, FloatArray], got: Mapping[Port, FloatArray]) -> bool:
    return any(rms(got[own] - wanted[other]) > _OUTPUT_RUINED * rms(wanted[other]) for own, other in ends.items())


def _replay_with(seen: Observation, finish: Finish) -> dict[Port, FloatArray]:
    return replay(seen.graph, {port: reading.values for port, reading in seen.inputs.items()}, finish).values


def _saturating(limits: Mapping[Port, TensorInfo]) -> Finish:
    def finish(layer: Layer, slot: int, inputs: list[FloatArray], exact: FloatArray) -> FloatArray:
        info = limits.get(Port(layer.id, slot))
        return as_declared(layer, slot, inputs, np.clip(exact, *info.real_range) if info else exact)

    return finish


def _within_precision(
    coarse: Observation, fine: Observation, ports: Mapping[Port, Port], ends: Mapping[Port, Port]
) -> bool:
    """Whether the fine network, saturating where the coarse one does, lands in the coarse one's band."""
    graph = coarse.graph
    limited = _replay_with(fine, _saturating({other: graph.info(own) for own, other in ports.items()}))
    theirs = _saturating({own: fine.graph.info(other) for own, other in ports.items()})
    own_values = _replay_with(coarse, theirs)
    leeway = Leeway(half=_is_half(graph) or _is_half(fine.graph), unquantized=_is_quantized(graph))
    observed = {own: Reading(limited[other], 6) for own, other in ends.items()}
    trial = Trial(Segment(graph, graph.layers, tuple(ends)), coarse.inputs, observed, leeway)
    return max(trial.band.excess(trial.errors([own_values[port] for port in trial.targets]), _MARGIN), default=0) <= 1


def _ruined_tensor(
    reference: Observation, graph: Graph, alignment: Alignment, ends: Mapping[Port, Port]
) -> Finding | None:
    """The first tensor whose quantization cannot hold the reference's values, and which alone spoils the output."""
    wanted = reference.replayed.values
    for layer in graph:
        port, info = Port(layer.id), layer.outputs[0] if layer.outputs else TensorInfo(None)
        # Before an activation, saturation is how the activation is done. A softmax's scale is fixed by the format.
        skipped = layer.type in ("Softmax", "Input") or {user.type for user in graph.consumers(layer.id)} == {
            "Activation"
        }
        if skipped or not info.step or (other := alignment.ports.get(port)) not in wanted or other is None:
            continue
        stored = Tensor.from_real(wanted[other], info).real
        if rms(stored - wanted[other]) <= _RUINED * rms(wanted[other]):
            continue
        later = reference.graph.downstream(other.layer) - {other.layer}
        alone = replay([one for one in reference.graph if one.id in later], wanted | {other: stored}).values
        if _spoiled({end: end for end in ends.values()}, wanted, alone):
            while (
                layer.type == "Activation"
                and graph.info(layer.inputs[0]) == info
                and graph[layer.inputs[0].layer].inputs
            ):
                layer = graph[layer.inputs[0].layer]
            low, high = info.real_range
            evidence = (
                f"its output holds {low:.4g} to {high:.4g} in steps of {info.step:.3g}, which does not suit "
                f"the reference's values of {wanted[other].min():.4g} to {wanted[other].max():.4g}"
            )
            return Finding(Cause.QUANTIZATION, evidence, LayerRef.of(None, layer))
    return None
