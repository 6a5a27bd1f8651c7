"""What an integer LSTM's biases stand for. Kernels ignore the scales that files give them, which are often 0."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nndump.core import DataType, Quantization, Tensor, TensorInfo

_GATES = {"inputGateBias": "Input", "forgetGateBias": "Forget", "cellBias": "Cell", "outputGateBias": "Output"}
_NORMALIZED_STEP = 2.0**-10


def with_scaled_biases(weights: Mapping[str, Tensor], x: TensorInfo, params: Mapping[str, Any]) -> dict[str, Tensor]:
    """A bias counts in steps of the product that it is added to."""

    def step(name: str) -> float:
        return (weights[name].info.step or 0.0) if name in weights else 0.0

    scales = {"projectionBias": step("projectionWeights") * params.get("hidden_state_scale", 0.0)}
    for bias, gate in _GATES.items():
        normalized = step(f"{gate.lower()}LayerNormWeights") * _NORMALIZED_STEP
        scales[bias] = normalized or step(f"inputTo{gate}Weights") * (x.step or 0.0)
    scaled = dict(weights)
    for name, scale in scales.items():
        if scale and name in weights and weights[name].dtype is DataType.SIGNED32:
            scaled[name] = Tensor(weights[name].data, replace(weights[name].info, quantization=Quantization((scale,))))
    return scaled
