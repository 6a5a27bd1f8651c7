"""Locates a fault with no model to replay: at the layer where the error between two sides' values jumps."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.evidence import Cause, Finding, LayerRef, Located, Role, Site, TensorKey
from nndump.analysis.graphdiff.alignment import Alignment, align
from nndump.analysis.tensors.causes import explain, find_cause
from nndump.analysis.tensors.compare import Compared, TensorPair, compare
from nndump.analysis.tensors.metrics import absolute_error
from nndump.analysis.tensors.tolerance import Tolerance
from nndump.analysis.tensors.values import describe_non_finite
from nndump.core import FloatArray, Graph, NndumpError, Port, Request, Tensor
from nndump.replay.rounding import rms

Layers = dict[tuple[LayerRef, int], list[Compared]]
"""For each layer and slot, in the order of execution, how it compares in each iteration."""


def jumps_in_graph(graph: Graph, alignment: Alignment, requests: Sequence[tuple[Request, Request]]) -> list[Finding]:
    """The layers at which the candidate's values, close to the reference's until then, leave them."""
    findings: dict[int, Finding] = {}
    for reference, candidate in requests:
        drift: dict[int, float] = {}  # Layer id -> relative error of its outputs, or else of the inputs.
        for layer in graph:
            inherited = drift[layer.id] = max((drift[port.layer] for port in layer.inputs), default=0.0)
            for port in (Port(layer.id, slot) for slot in range(len(layer.outputs))):
                if not (pair := _pair(reference, candidate, alignment.ports.get(port), port)):
                    continue
                expected, actual, noise = pair
                error, signal = absolute_error(expected, actual), rms(expected) or 1.0
                relative = rms(error) / signal if np.isfinite(error).all() else np.inf
                drift[layer.id] = max(drift[layer.id], relative)
                allowed = max(noise, thresholds.JUMP_IN_GRAPH * inherited * signal)
                if layer.type != "Input" and layer.id not in findings and relative * signal > allowed:
                    cause, evidence = _cause(expected, actual, allowed)
                    findings[layer.id] = Finding(
                        cause, evidence, LayerRef.of(None, layer), requests=(candidate.number,)
                    )
    return [replace(finding, located_by=Located.LAYER_VALUES) for finding in findings.values()]


def _pair(
    reference: Request, candidate: Request, in_reference: Port | None, in_candidate: Port
) -> tuple[FloatArray, FloatArray, float] | None:
    """Both sides' values, if they are in the same units, and the RMS error that is surely noise."""
    if in_reference is None or in_reference not in reference.layers or in_candidate not in candidate.layers:
        return None
    try:
        expected, actual = reference.layers[in_reference].load(), candidate.layers[in_candidate].load()
    except NndumpError:
        return None
    if (
        expected.shape != actual.shape
        or _unscaled(expected) != _unscaled(actual)
        or not expected.complete & actual.complete
    ):
        return None
    step = max(side.info.step or float(_unscaled(side)) for side in (expected, actual))
    values = np.clip(expected.real, *actual.info.real_range)
    return values, actual.real, thresholds.JUMP_STEPS * step or thresholds.JUMP_FLOAT_NOISE * rms(values)


def _unscaled(tensor: Tensor) -> bool:
    return not tensor.dtype.is_float and not tensor.info.quantization


def _cause(expected: FloatArray, actual: FloatArray, allowed: float) -> tuple[Cause, str]:
    def is_noise(guess: Sequence[FloatArray]) -> bool:
        return bool(np.all(absolute_error(guess[0], actual) <= 3 * allowed))

    if hypothesis := explain([expected], [actual], is_noise):
        return hypothesis.cause, hypothesis.evidence
    if evidence := describe_non_finite(expected, actual):
        return Cause.NON_FINITE, evidence
    return Cause.UNKNOWN, "its inputs agree with the reference's, and its output does not"


def first_difference(
    reference: Graph, candidate: Graph, requests: Sequence[tuple[Request, Request]], tolerance: Tolerance
) -> Finding | None:
    """For a user who wants the same bits: the first layer that both sides logged, and that exceeds the tolerance."""
    alignment = align(reference, candidate)
    partners = {own: reference[other] for other, own in alignment.pairs.items()}
    for layer in candidate:
        for port in (Port(layer.id, slot) for slot in range(len(layer.outputs))):
            if (twin := alignment.ports.get(port)) is None:
                continue
            pairs = (
                TensorPair(TensorKey(other.number, Role.LOOSE, 0), one.layers[twin], other.layers[port], tolerance)
                for one, other in requests
                if twin in one.layers and port in other.layers
            )
            if differing := [compared for compared in map(compare, pairs) if compared.exceeds]:
                finding = find_cause(differing)
                evidence = f"it is the first logged layer that differs from the reference's; {finding.evidence}"
                blamed = LayerRef.of(partners.get(layer.id), layer)
                return replace(finding, evidence=evidence, layer=blamed, located_by=Located.LAYER_VALUES)
    return None


def jumps_in_log(layers: Layers) -> list[Finding]:
    """With no graph: the first layer that differs, any at which the error leaps, and the first with NaN or infinity."""
    findings: list[Finding] = []
    highest = 0.0
    for position, ((layer, _), series) in enumerate(layers.items()):
        differing = [compared for compared in series if compared.exceeds]
        error = max(map(relative_error, series))
        if differing and (not findings or error > thresholds.JUMP_IN_LOG * highest):
            finding = replace(find_cause(differing), layer=layer, located_by=Located.LAYER_VALUES, error_in=Site())
            if finding.cause is Cause.NON_FINITE:
                finding = _traced(finding, differing, list(layers.items())[position + 1 :])
            elif not position and _is_input(differing[0]):
                finding = replace(finding, cause=Cause.INPUT)
            findings.append(finding)
        elif differing:
            findings[-1] = replace(findings[-1], inherited=findings[-1].inherited + 1)
        highest = max(highest, error)
    return findings


def _is_input(compared: Compared) -> bool:
    return any(side and "input" in side.name.casefold() for side in (compared.pair.reference, compared.pair.candidate))


def relative_error(compared: Compared) -> float:
    """Infinite only for NaN and infinity, so that those always count as a leap."""
    if not (metrics := compared.measured.metrics):
        return 1.0 if compared.exceeds else 0.0
    if math.isinf(metrics.max_abs_error):
        return math.inf
    return 0.0 if metrics.sqnr_db is None else 10 ** (-max(metrics.sqnr_db, 0) / 20)


def _traced(
    finding: Finding, differing: Sequence[Compared], later: Sequence[tuple[tuple[LayerRef, int], list[Compared]]]
) -> Finding:
    """Add where the first such value is, and the layer in which an infinity turns into NaN."""

    def has_nan(compared: Compared) -> bool:
        return bool((metrics := compared.measured.metrics) and metrics.candidate_nan > metrics.reference_nan)

    first = max(differing, key=relative_error).measured.metrics
    evidence = finding.evidence + (f"; the first is at {list(first.max_error_index or ())}" if first else "")
    if not any(map(has_nan, differing)):
        turning = next((compared for _, series in later for compared in series if has_nan(compared)), None)
        evidence += f"; NaN follows in {turning.pair.key.name}" if turning else ""
    return replace(finding, evidence=evidence)
