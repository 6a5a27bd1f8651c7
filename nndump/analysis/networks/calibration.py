"""Changed scales and zero points of activation tensors, where the two networks are calibrated alike."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.networks.draft import Change, Draft
from nndump.analysis.results import Cause
from nndump.core import DataType, Graph, Port, Quantization, TensorInfo

_AGREEING_PER_CHANGE = 3  # Two calibrations share a few ranges, such as a softmax's, but not most.


def changed_quantization(reference: Graph, candidate: Graph, alignment: Alignment) -> Iterator[Change]:
    agreeing: set[Quantization] = set()
    origins: dict[Port, list[Port]] = {}  # Each with the tensors after it that only take over its quantization.
    origin_of: dict[Port, Port] = {}
    right: dict[Port, Quantization] = {}
    for layer in candidate:
        for slot, info in enumerate(layer.outputs if layer.type != "Constant" else ()):
            port = Port(layer.id, slot)
            expected = _in_type_of(reference.info(alignment.ports[port]), info) if port in alignment.ports else None
            if expected is None or info.quantization is None:
                continue
            if not _differences(expected, info.quantization):
                agreeing.add(info.quantization)
                continue
            right[port] = expected
            alike = (
                origin_of[earlier]
                for earlier in layer.inputs
                if right.get(earlier) == expected and candidate.info(earlier).quantization == info.quantization
            )
            origin_of[port] = next(alike, port)
            origins.setdefault(origin_of[port], []).append(port)
    if len(agreeing) < (1 if len(origins) == 1 else _AGREEING_PER_CHANGE * len(origins)):
        return
    partners = {ours: theirs for theirs, ours in alignment.pairs.items()}
    for port, affected in origins.items():
        layer, actual = candidate[port.layer], candidate.info(port).quantization
        assert actual is not None
        noun = "input" if layer.type == "Input" else "output"
        evidence = "; ".join(f"{noun} {clause}" for clause in _differences(right[port], actual))
        partner = reference[partners[layer.id]] if layer.id in partners else None
        yield Change(Cause.QUANTIZATION, evidence, partner, layer, partial(_requantize, affected, right[port]))


def _in_type_of(expected: TensorInfo, actual: TensorInfo) -> Quantization | None:
    """The reference's quantization as the candidate's type would state it: NNAPI rewrites int8 as uint8."""
    if not (expected.quantization and expected.dtype and actual.dtype) or expected.quantization.axis is not None:
        return None
    if expected.dtype.itemsize != actual.dtype.itemsize:
        return None
    shift = 128 * ((actual.dtype is DataType.QASYMM_U8) - (expected.dtype is DataType.QASYMM_U8))
    return replace(expected.quantization, zero_point=expected.quantization.zero_point + shift)


def _differences(expected: Quantization, actual: Quantization) -> list[str]:
    clauses = []
    if not math.isclose(expected.scales[0], actual.scales[0], rel_tol=1e-5):
        clauses.append(f"scale is {actual.scales[0]:.6g}, not {expected.scales[0]:.6g}")
    if expected.zero_point != actual.zero_point:
        clauses.append(f"zero point is {actual.zero_point}, not {expected.zero_point}")
    return clauses


def _requantize(ports: list[Port], quantization: Quantization, draft: Draft) -> None:
    for port in ports:
        outputs = list(draft.layers[port.layer].outputs)
        outputs[port.slot] = replace(outputs[port.slot], quantization=quantization)
        draft.edit(port.layer, outputs=tuple(outputs))
