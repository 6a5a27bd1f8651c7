"""Stores a float32 case in another type, as a converter would: by the traits of its operators."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nndump.analysis.conform.facts import is_fused
from nndump.core import DataType, FloatArray, Graph, Layer, Port, Quantization, Tensor, TensorInfo
from nndump.ops import moves_only, traits
from nndump.ops.base import require
from nndump.ops.cases import Case
from nndump.ops.weighted import bias_info

TYPES = {
    "float32": DataType.FLOAT32,
    "int8": DataType.QASYMM_S8,
    "uint8": DataType.QASYMM_U8,
    "int16": DataType.QSYMM_S16,
    "uint16": DataType.QASYMM_U16,
}
_LEAST_RANGE = 1e-3


@dataclass(frozen=True)
class Scheme:
    """A zero is the share of a type's values that lie below the zero point."""

    input_zero: float
    output_zero: float
    output_range: float  # As a multiple of what the values need. Under 1, they saturate.
    shared_scales: bool  # Operators that only move values have one scale for all of their tensors.
    per_channel: bool
    weight_steps: int  # The stored value of the largest weight.
    weight_zero: float = 0.5  # Of unsigned weights.
    same_scale: bool = False  # Every tensor whose range is free has the same, for which kernels have a shorter way.


def quantized(case: Case, values: Mapping[Port, FloatArray], dtype: DataType, scheme: Scheme) -> Case:
    """`values` are those of every tensor in float32."""
    graph = case.graph
    groups = _sharing_scales(graph, scheme)
    require(groups, "it has no float tensor")
    infos: dict[Port, TensorInfo] = {}
    for index, group in enumerate(groups):
        quantization = _quantization(graph, group, values, dtype, scheme, mirrored=index == 1)
        infos |= {port: replace(graph.info(port), dtype=dtype, quantization=quantization) for port in group}
    layers = []
    for layer in graph:
        outputs = tuple(infos.get(Port(layer.id, slot), info) for slot, info in enumerate(layer.outputs))
        weights = dict(layer.weights)
        if layer.type == "Constant":
            weights = {"value": _stored(layer.weights["value"], outputs[0])}
        elif weights:
            weights = _weights(layer, infos.get(layer.inputs[0]) if layer.inputs else None, scheme)
        layers.append(replace(layer, outputs=outputs, weights=weights))
    stored = Graph(layers)
    return Case(stored, tuple(map(_stored, case.inputs, stored.bound_infos("Input"))))


def with_int8_weights(case: Case, scheme: Scheme) -> Case:
    """The tensors stay float32, as in dynamic-range quantization."""
    layers = (layer for layer in case.graph if traits(layer).weight_axes)
    changed = (replace(each, weights={**each.weights, "weights": _signed_weights(each, scheme)}) for each in layers)
    return case._replace(graph=case.graph.replacing(*changed))


def _stored(tensor: Tensor, info: TensorInfo) -> Tensor:
    return tensor if tensor.dtype is info.dtype else Tensor.from_real(tensor.real, info)


def _sharing_scales(graph: Graph, scheme: Scheme) -> list[list[Port]]:
    ports = (Port(layer.id, slot) for layer in graph for slot in range(len(layer.outputs)))
    groups = {port: [port] for port in ports if graph.info(port).dtype is DataType.FLOAT32}
    for layer in graph:
        is_clamp = traits(layer).elementwise and len(layer.inputs) == 1  # It can rescale.
        is_move = moves_only(layer) and not is_clamp and scheme.shared_scales
        if is_move or is_fused(graph, layer) or traits(layer).keeps_scale:
            own = (*layer.inputs, *(Port(layer.id, slot) for slot in range(len(layer.outputs))))
            joined = sorted({each for port in own for each in groups.get(port, ())})
            groups |= dict.fromkeys(joined, joined)
    distinct = list({group[0]: group for group in groups.values()}.values())
    free = [group for group in distinct if not any(traits(graph[port.layer]).output_range for port in group)]
    if scheme.same_scale and free:
        return [[port for group in free for port in group], *(group for group in distinct if group not in free)]
    return distinct


def _quantization(
    graph: Graph, group: list[Port], values: Mapping[Port, FloatArray], dtype: DataType, scheme: Scheme, mirrored: bool
) -> Quantization:
    lowest, highest = dtype.limits
    levels, is_symmetric = highest - lowest, dtype is DataType.QSYMM_S16
    if fixed := next(filter(None, (traits(graph[port.layer]).output_range for port in group)), None):
        if is_symmetric:
            return Quantization.per_tensor(2 ** float(np.ceil(np.log2(max(-fixed[0], fixed[1])))) / (highest + 1))
        scale = (fixed[1] - fixed[0]) / (levels + 1)
        return Quantization.per_tensor(scale, round(lowest - fixed[0] / scale))
    is_given = any(not graph[port.layer].inputs for port in group)
    zero = scheme.input_zero if is_given else scheme.output_zero
    if is_given and mirrored and zero:
        zero = 1 - zero  # Two operands differ.
    below = max(0.0, *(-float(values[port].min()) for port in group))
    above = max(_LEAST_RANGE, *(float(values[port].max()) for port in group))
    gain = 1.0 if is_given else scheme.output_range
    # A backend that fuses two operators keeps more of what lies between them, so nothing there may saturate.
    readers = (each for port in group for each in graph.consumers(port.layer))
    if not is_given and any(each.type != "Output" and not is_fused(graph, each) for each in readers):
        gain, zero = max(gain, 1.0), zero or 0.5 * bool(below)
    if is_symmetric:
        return Quantization.per_tensor(float(np.float32(gain * max(below, above) / highest)))
    require(0 <= zero < 1, "its zero point is outside its type")
    width = max(below / zero if zero else 0.0, above / (1 - zero))
    return Quantization.per_tensor(float(np.float32(gain * width / levels)), int(lowest + np.ceil(zero * levels)))


def _weights(layer: Layer, source: TensorInfo | None, scheme: Scheme) -> dict[str, Tensor]:
    require(traits(layer).weight_axes and source, "nothing says how its weights are quantized")
    assert source is not None
    weights = _signed_weights(layer, replace(scheme, per_channel=False) if _is_unsigned(source) else scheme)
    if _is_unsigned(source):
        assert weights.info.quantization is not None
        quantization = replace(weights.info.quantization, zero_point=round(256 * scheme.weight_zero))
        info = replace(weights.info, dtype=DataType.QASYMM_U8, quantization=quantization)
        weights = Tensor.from_real(weights.real, info)
    bias = layer.weights.get("bias")
    return {"weights": weights} | ({"bias": _stored(bias, bias_info(source, weights.info))} if bias else {})


def _is_unsigned(info: TensorInfo) -> bool:
    return info.dtype is DataType.QASYMM_U8


def _signed_weights(layer: Layer, scheme: Scheme) -> Tensor:
    require(0 < scheme.weight_steps < 128, "its weights do not fit 8 bits")
    real, axis = layer.weights["weights"].real, traits(layer).channel_axis
    peaks = np.abs(np.moveaxis(real, axis, 0)).reshape(real.shape[axis], -1).max(1)
    scales = ((peaks if scheme.per_channel else peaks.max(keepdims=True)) / scheme.weight_steps).astype(np.float32)
    quantization = Quantization(tuple(scales.tolist()), 0, axis if scheme.per_channel else None)
    return Tensor.from_real(real, TensorInfo(real.shape, DataType.QSYMM_S8, quantization))
