"""What TFLite's NNAPI delegate makes of operators that NNAPI lacks, before any driver sees them.

Which it rewrites depends on its release and on Android's, and other runtimes rewrite none. So a rewrite is assumed
only where the network that ran shows it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from nndump.analysis.graphdiff.alignment import align
from nndump.core import Graph, Layer, Port, Quantization, Tensor, TensorInfo

_CONSTANT_STEPS = 64  # The delegate stores a quantized constant as this many steps.


def lowered_as(model: Graph, ran: Graph) -> Graph:
    """The model, with each kind of rewrite that accounts for more layers of `ran`, which may be any part of it."""
    for kind in _LOWERINGS:
        if lowered := _lowered(model, kind):
            before, after = (align(graph, ran, partition=True).only_candidate for graph in (model, lowered))
            model = lowered if len(after) < len(before) else model
    return model


class _Lowering:
    """The layers that take the place of one. They keep its name and operator."""

    def __init__(self, graph: Graph, layer: Layer, ids: Iterator[int]) -> None:
        self.layer, self._ids = layer, ids
        self.input, self.output = graph.info(layer.inputs[0]), layer.outputs[0]
        self.added: list[Layer] = []
        self.moved: dict[Port, Port] = {}  # Outputs that another layer now gives.

    def add(self, kind: str, output: TensorInfo, *inputs: Port, **params: Any) -> Port:
        self.added.append(Layer(next(self._ids), kind, self.layer.name, inputs, (output,), params))
        return Port(self.added[-1].id)

    def finish(self, kind: str, *inputs: Port, **params: Any) -> None:
        """The last keeps the id, so that it is read as before."""
        self.added.append(replace(self.layer, type=kind, inputs=inputs, params=params))

    def constant(self, value: float, shape: tuple[int, ...] = (1,)) -> Port:
        info = TensorInfo(shape, self.input.dtype)
        if self.input.quantization:
            info = _scaled(replace(info, quantization=self.input.quantization), value / _CONSTANT_STEPS or 1.0, 0)
        port = self.add("Constant", info)
        self.added[-1] = replace(self.added[-1], weights={"value": Tensor.from_real(np.full(shape, value), info)})
        return port


def _lowered(model: Graph, kind: tuple[str, str]) -> Graph | None:
    ids = count(max((layer.id for layer in model), default=0) + 1)
    layers: list[Layer] = []
    moved: dict[Port, Port] = {}
    for layer in model:
        added: list[Layer] = []
        if layer.operator and (layer.operator.name, layer.type) == kind and _is_delegated(model, layer):
            _LOWERINGS[kind](lowering := _Lowering(model, layer, ids))
            added = [replace(new, operator=layer.operator) for new in lowering.added]
            moved |= lowering.moved
        layers += added or [layer]
    if len(layers) == len(model):
        return None
    return Graph(replace(layer, inputs=tuple(moved.get(port, port) for port in layer.inputs)) for layer in layers)


def _is_delegated(model: Graph, layer: Layer) -> bool:
    """Whether its tensors are of fixed shape, and of 8 bits if quantized."""
    infos = (*map(model.info, layer.inputs), *layer.outputs)
    wide = any(info.quantization and info.dtype and info.dtype.itemsize > 1 for info in infos)
    return not wide and all(info.known_shape for info in infos)


def _scaled(info: TensorInfo, scale: float, zero_step: int) -> TensorInfo:
    """With this scale, and zero that many steps above the type's lowest value. A float tensor stays as it is."""
    if not (info.quantization and info.dtype):
        return info
    zero_point = int(info.dtype.limits[0]) + zero_step
    return replace(info, quantization=Quantization.per_tensor(float(np.float32(scale)), zero_point))


def _ranged(info: TensorInfo, low: float, high: float) -> TensorInfo:
    if not info.quantization or high <= low:
        return info
    scale = np.float32(high - low) / np.float32(255)
    return _scaled(info, float(scale), min(max(int(np.float32(-low) / scale), 0), 255))


def _squared_difference(new: _Lowering) -> None:
    largest = math.sqrt(max(new.output.real_range[1], 0))
    difference = new.add("Subtraction", _scaled(new.output, largest / 127, 128), *new.layer.inputs)
    new.finish("Multiplication", difference, difference)


def _cosine(new: _Lowering) -> None:
    if new.layer.params["operation"] != "Cos":
        return
    right_angles = new.constant(math.pi / 2, new.input.known_shape or ())
    new.finish("ElementwiseUnary", new.add("Subtraction", new.output, right_angles, *new.layer.inputs), operation="Sin")


def _hard_swish(new: _Lowering) -> None:
    """Before Android 11: x/2 + x/2 * clip(x/3, -1, 1)."""
    if new.layer.params["function"] != "HardSwish":
        return
    (x,), (low, high) = new.layer.inputs, new.input.real_range
    least, most = max(low / 3, -1), min(high / 3, 1)
    gate_info = _ranged(new.input, least, most)
    third = new.add("Multiplication", gate_info, x, new.constant(1 / 3))
    gate = new.add("Activation", gate_info, third, function="BoundedReLu", a=1.0, b=-1.0)
    half_info = new.input
    if quantization := new.input.quantization:
        half_info = replace(half_info, quantization=replace(quantization, scales=(quantization.scales[0] / 2,)))
    half = new.add("Multiplication", half_info, x, new.constant(0.5))
    product = new.add("Multiplication", _ranged(new.input, 0, max(least * low, most * high) / 2), gate, half)
    new.finish("Addition", half, product)


def _mean(new: _Lowering) -> None:
    """NNAPI's keeps its input's scale, so adding zero changes that."""
    if new.input.quantization != new.output.quantization:
        unscaled = replace(new.output, quantization=new.input.quantization)
        new.finish("Addition", new.add("Mean", unscaled, *new.layer.inputs, **new.layer.params), new.constant(0))


def _pack(new: _Lowering) -> None:
    axis, shape = new.layer.params["axis"], new.output.known_shape or ()
    if axis < len(shape) - 1:
        joined = new.add("Concat", replace(new.output, shape=_merged(shape, axis)), *new.layer.inputs, axis=axis)
        new.finish("Reshape", joined, shape=shape)


def _unpack(new: _Lowering) -> None:
    shape, sizes = new.input.known_shape or (), new.layer.params["sizes"]
    axis = next((axis for axis, size in enumerate(sizes[0][:-1]) if size != shape[axis]), None)
    if axis is None:
        return
    whole, part = _merged(shape, axis), _merged(sizes[0], axis)
    merged = new.add("Reshape", replace(new.input, shape=whole), *new.layer.inputs, shape=whole)
    origins = tuple(tuple(slot * size * (at == axis) for at, size in enumerate(part)) for slot in range(len(sizes)))
    new.layer = replace(new.layer, outputs=tuple(replace(info, shape=part) for info in new.layer.outputs))
    new.finish("Splitter", merged, origins=origins, sizes=(part,) * len(sizes))


def _merged(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """With this axis and the next as one."""
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def _split(new: _Lowering) -> None:
    layer = new.layer
    views = zip(layer.outputs, layer.params["origins"], layer.params["sizes"], strict=True)
    for slot, (info, begin, size) in enumerate(views):
        new.moved[Port(layer.id, slot)] = new.add("Slice", info, *layer.inputs, begin=begin, size=size)


_LOWERINGS = {
    ("SQUARED_DIFFERENCE", "ElementwiseBinary"): _squared_difference,
    ("COS", "ElementwiseUnary"): _cosine,
    ("HARD_SWISH", "Activation"): _hard_swish,
    ("MEAN", "Mean"): _mean,
    ("PACK", "Stack"): _pack,
    ("UNPACK", "Splitter"): _unpack,
    ("SPLIT_V", "Splitter"): _split,
}
"""By an operator's name and the type of its layer."""
