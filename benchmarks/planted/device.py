"""Replay with planted bugs, as a device in this process."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nndump.core import FloatArray, Graph, Layer, Tensor
from nndump.devices import Crash, Placement, Refusal, Run, Where
from nndump.devices.base import read_model
from nndump.ops import correct
from nndump.replay.executor import input_ports, replay

Condition = Callable[[Graph, Layer], bool]
Fault = Callable[[Layer, Sequence[FloatArray], FloatArray], FloatArray]
"""From a layer, its real inputs and its right first output, the wrong one. It may raise `nndump.devices.Crash`."""
Planted = tuple[Condition, Fault]


class PlantedDevice:
    name, backend, timeout, formats = "planted", None, 60.0, (".tflite",)

    def __init__(self, planted: Sequence[Planted]) -> None:
        self.planted = planted

    def run(self, model: Path, inputs: Sequence[Tensor]) -> Run:
        graph = read_model(model)

        def kernel(layer: Layer, values: list[FloatArray]) -> tuple[FloatArray, ...]:
            first, *others = correct(layer, values)
            for condition, fault in self.planted:
                first = fault(layer, values, first) if condition(graph, layer) else first
            return first, *others

        values = replay(graph, given_to(graph, inputs), kernel=kernel).values
        ports = [layer.inputs[0] for layer in graph.outputs]
        if not values.keys() >= set(ports):
            raise Refusal("a planted fault cannot be computed at these sizes")
        return Run(tuple(Tensor.from_real(values[port], graph.info(port)) for port in ports), Placement(Where.DEVICE))

    def close(self) -> None:
        """It holds nothing."""


def given_to(graph: Graph, inputs: Sequence[Tensor]) -> dict:
    pairs = enumerate(zip(inputs, graph.bound_infos("Input"), strict=True))
    return input_ports(graph, {index: Tensor(tensor.data, info).real for index, (tensor, info) in pairs})


def does_harm(fault: Fault, layer: Layer, inputs: list[FloatArray]) -> bool:
    """Whether the fault changes this layer's output by more than rounding would."""
    right, info = correct(layer, inputs)[0], layer.outputs[0]
    try:
        wrong = fault(layer, inputs, right)
    except Crash:
        return True
    error = np.abs(np.clip(wrong, *info.real_range) - np.clip(right, *info.real_range)).max()
    return not error <= (1.5 * info.step if info.step else 1e-3 * np.abs(right).max())
