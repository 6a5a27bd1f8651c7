"""Explains how two biases differ."""

import numpy as np

from nndump.analysis.networks.differences import which_channels
from nndump.analysis.networks.precision import agree, disagreeing
from nndump.analysis.networks.weights import Explanation, Weights, explain
from nndump.analysis.results import Cause
from nndump.core import Layer, Tensor

_SCALE_SLACK = 0.0101  # The driver replaces a bias scale that is within 1% of input scale times weight scale.


def explain_bias(reference: Layer, candidate: Layer) -> Explanation | None:
    """None if they agree. An absent bias is the same as one of zeros."""
    expected, actual = reference.weights.get("bias"), candidate.weights.get("bias")
    present = expected or actual
    if present is None:
        return None
    zeros = Tensor(np.zeros(present.shape, np.float32))
    expected, actual = _flat(expected or zeros), _flat(actual or zeros)
    if agree(expected, actual) or _rescaled_by_driver(expected, actual):
        return None
    found = explain(Weights(expected, actual, "bias"))
    if found is None or expected.shape != actual.shape:
        return found
    if not actual.real.any():
        return Explanation(Cause.WEIGHTS, "bias is dropped", expected)
    if not expected.real.any():
        return Explanation(Cause.WEIGHTS, "has a bias, where the reference has none", found.mended)
    wrong = np.flatnonzero(disagreeing(expected, actual))
    gaps = (actual.real - expected.real)[wrong]
    step = candidate.outputs[0].step
    size = f"{np.abs(gaps).max():.3g}" + (f" ({np.abs(gaps).max() / step:.3g} output steps)" if step else "")
    if found.cause is not Cause.WEIGHTS or (" differ, by " not in found.evidence and len(wrong) > 1):
        return found
    where = which_channels(wrong, expected.data.size)
    if np.allclose(gaps, gaps[0], rtol=0.02, atol=0):
        evidence = f"bias of {where} is {'larger' if gaps[0] > 0 else 'smaller'} by {size}"
    else:
        evidence = f"bias of {where} differs, by up to {size}"
    return Explanation(Cause.WEIGHTS, evidence, found.mended)


def _flat(bias: Tensor) -> Tensor:
    quantization = bias.info.quantization
    if len(bias.shape) == 1 or (quantization and quantization.axis):
        return bias
    return Tensor(bias.data.ravel(), bias.info)


def _rescaled_by_driver(expected: Tensor, actual: Tensor) -> bool:
    if not (expected.info.quantization and actual.info.quantization and np.array_equal(expected.data, actual.data)):
        return False
    return bool(np.allclose(actual.real, expected.real, rtol=_SCALE_SLACK, atol=0))
