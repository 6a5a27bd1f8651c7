"""What an integer LSTM's constants stand for, which is not quite what files say of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nndump.core import DataType, Quantization, Tensor, TensorInfo

_GATES = {"inputGateBias": "Input", "forgetGateBias": "Forget", "cellBias": "Cell", "outputGateBias": "Output"}
_NORMALIZED_STEP = 2.0**-10


def with_scaled_biases(weights: Mapping[str, Tensor], x: TensorInfo, params: Mapping[str, Any]) -> dict[str, Tensor]:
    """A bias counts in steps of the product that it is added to. Kernels ignore its own scale, which is often 0."""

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


def recut(weights: Mapping[str, Tensor], *, to_file: bool = False) -> dict[str, Tensor]:
    """The matrices of an .armnn's QuantizedLstm, as what their names say; with `to_file`, back again.

    NNAPI and the Compute Library join each gate's two matrices with the recurrent one first, and multiply the result by
    the input followed by the state. So in the file neither matrix meets what it is named after.
    """
    result = dict(weights)
    for gate in _GATES.values():
        names = [f"recurrentTo{gate}Weights", f"inputTo{gate}Weights"]
        stored, wanted = (names[::-1], names) if to_file else (names, names[::-1])
        shapes = [weights[name].shape for name in names if name in weights]
        if [len(shape) for shape in shapes] != [2, 2] or shapes[0][0] != shapes[1][0]:
            continue  # Replay refuses such a layer.
        whole = np.concatenate([weights[name].data for name in stored], axis=1)
        parts = np.split(whole, [weights[wanted[0]].shape[1]], axis=1)
        result |= {name: Tensor(part, weights[name].info) for name, part in zip(wanted, parts, strict=True)}
    return result
