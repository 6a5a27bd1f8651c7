"""Locates a fault from the layer values of both sides, where there is no model to replay."""

from collections.abc import Sequence

import numpy as np

from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.results import Cause, Finding, LayerRef
from nndump.analysis.tensors.causes import explain
from nndump.analysis.tensors.damage import describe_non_finite
from nndump.analysis.tensors.metrics import absolute_error
from nndump.core import FloatArray, Graph, NndumpError, Port, Request, Tensor
from nndump.replay.rounding import rms

# With no weights, nothing says how much a layer may amplify the error that it is given. So only a jump this large
# is blamed, and never an error that float16 sums or a step and a half of quantization could make.
_JUMP, _FLOAT_NOISE, _STEPS = 10.0, 0.02, 1.5


def contrast(graph: Graph, alignment: Alignment, requests: Sequence[tuple[Request, Request]]) -> list[Finding]:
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
                allowed = max(noise, _JUMP * inherited * signal)
                if layer.type != "Input" and layer.id not in findings and relative * signal > allowed:
                    cause, evidence = _cause(expected, actual, allowed)
                    findings[layer.id] = Finding(
                        cause, evidence, LayerRef.of(None, layer), requests=(candidate.number,)
                    )
    return list(findings.values())


def _pair(
    reference: Request, candidate: Request, theirs: Port | None, ours: Port
) -> tuple[FloatArray, FloatArray, float] | None:
    """Both sides' values, if they are in the same units, and the RMS error that is surely noise."""
    if theirs is None or theirs not in reference.layers or ours not in candidate.layers:
        return None
    try:
        expected, actual = reference.layers[theirs].load(), candidate.layers[ours].load()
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
    return values, actual.real, _STEPS * step or _FLOAT_NOISE * rms(values)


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
