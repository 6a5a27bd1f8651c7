"""Imagines the float model that a quantized network was made from, to measure what quantization alone may cost."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from nndump.core import FloatArray, Graph, Layer, Port, Tensor, TensorInfo
from nndump.replay.executor import Kernel, Replay, replay
from nndump.replay.jitter import Jitter

_ROUNDING = 12**-0.5  # The standard deviation of rounding to whole steps.


def unquantized(
    graph: Graph, layers: Iterable[Layer], given: Mapping[Port, FloatArray], jitter: Jitter, kernel: Kernel
) -> Replay:
    """Replay with inputs and weights that would have rounded to the network's own, and no rounding between layers."""

    def blurred(values: FloatArray, info: TensorInfo) -> FloatArray:
        if not info.quantization:
            return values
        return values + _ROUNDING * info.quantization.scale_array(values.ndim) * jitter.noise(values.shape)

    def in_float(layer: Layer) -> Layer:
        weights = {name: Tensor(blurred(tensor.real, tensor.info)) for name, tensor in layer.weights.items()}
        return replace(layer, weights=weights)

    def clipped(layer: Layer, slot: int, inputs: list[FloatArray], exact: FloatArray) -> FloatArray:
        # Saturation stays, since it often stands in for the float model's ReLU.
        return np.clip(exact, *layer.outputs[slot].real_range)

    sources = {port: blurred(values, graph.info(port)) for port, values in given.items()}
    return replay(map(in_float, layers), sources, clipped, kernel)
