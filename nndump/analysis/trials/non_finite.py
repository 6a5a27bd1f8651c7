"""Traces NaN back to the first infinity, and to what produced it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis.evidence import Cause, Finding, LayerRef
from nndump.analysis.tensors.metrics import Mask
from nndump.core import DataType, FloatArray, Graph, Layer, Port
from nndump.replay.rounding import storage_type

_LARGEST_SOUND = 1e36


def lost(values: FloatArray) -> Mask:
    """NaN, infinity, and the largest floats, to which some kernels clamp infinity."""
    return ~(np.abs(values) < _LARGEST_SOUND)


def trace(graph: Graph, values: Mapping[Port, FloatArray]) -> Finding | None:
    """The layer where the NaN and infinities that reach the outputs begin; None if the outputs are finite."""
    spoiled = {port for port, array in values.items() if lost(array).any()}
    reaching = {layer.inputs[0] for layer in graph.outputs} & spoiled
    for layer in reversed(graph.layers):
        if any(Port(layer.id, slot) in reaching for slot in range(len(layer.outputs))):
            reaching |= spoiled.intersection(layer.inputs)
    if not reaching:
        return None
    position = {layer.id: index for index, layer in enumerate(graph)}
    path = sorted(reaching, key=lambda port: position[port.layer])
    origin = graph[path[0].layer]
    first_nan = next((graph[port.layer] for port in path if np.isnan(values[port]).any()), None)
    evidence = f"{'NaN' if first_nan is origin else 'infinity'} first appears in {origin.label}"
    evidence += _reason(origin, path[0], values)
    if first_nan and first_nan is not origin:
        evidence += f", and becomes NaN in {first_nan.label}"
    return Finding(Cause.NON_FINITE, evidence, LayerRef.of(None, origin))


def with_overflow(finding: Finding, layers: Sequence[Layer], values: Mapping[Port, FloatArray]) -> Finding:
    """For NaN on the device alone: blame the layer whose right values first pass float16's limit, if only one does."""
    limit, origins = DataType.FLOAT16.limits[1], []
    after: set[int] = set()
    for layer in layers:
        if any(port.layer in after for port in layer.inputs):
            after.add(layer.id)
        elif (largest := np.max(np.abs(values.get(Port(layer.id), 0)), initial=0)) > limit and storage_type(
            layer, 0
        ).is_float:
            after.add(layer.id)
            evidence = f"values reach {largest:.6g}, and float16 overflows at {limit:.0f}"
            origins.append(Finding(Cause.NON_FINITE, evidence, LayerRef.of(None, layer)))
    if len(origins) != 1:
        return replace(finding, candidates=tuple(origins))
    return replace(
        origins[0], fault=finding.fault, evidence=f"{origins[0].evidence}; the output has {finding.evidence}"
    )


def _reason(layer: Layer, port: Port, values: Mapping[Port, FloatArray]) -> str:
    if not layer.inputs or not all(source in values for source in layer.inputs):
        return ""
    operation = layer.params.get("operation") or layer.params.get("function") or layer.type
    operand, spoiled = values[layer.inputs[-1]], ~np.isfinite(values[port])
    if operation in ("Division", "Rsqrt", "Sqrt", "Log"):
        culprits = np.broadcast_to(operand, spoiled.shape)[spoiled]
        if not culprits.all():
            return " (a division by 0)" if operation == "Division" else f" ({operation} of 0)"
        if operation != "Division" and (culprits < 0).any():
            return f" ({operation} of a negative number)"
    return " (an overflow)" if np.isinf(values[port]).any() else ""
