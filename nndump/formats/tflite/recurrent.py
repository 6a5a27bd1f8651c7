"""Operators that keep state from step to step. The LSTMs become Arm NN's layers, with its names for their parts."""

from dataclasses import replace
from typing import Any

import numpy as np

from nndump.core import DataType, Tensor, TensorInfo
from nndump.formats.lstm import with_scaled_biases
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.operands import Operand
from nndump.formats.tflite.steps import (
    NoCounterpart,
    Step,
    Translator,
    constant,
    hybrid_weights,
    input_quantization,
    is_hybrid,
    operand,
    optional,
)

_GATES = ("Input", "Forget", "Cell", "Output")
_BIASES = ("inputGateBias", "forgetGateBias", "cellBias", "outputGateBias")
# By the position of the operator's input.
_LSTM_WEIGHTS = {
    **{position: f"inputTo{gate}Weights" for position, gate in enumerate(_GATES, 1)},
    **{position: f"recurrentTo{gate}Weights" for position, gate in enumerate(_GATES, 5)},
    **{position: f"cellTo{gate}Weights" for position, gate in enumerate(("Input", "Forget", "Output"), 9)},
    **dict(enumerate((*_BIASES, "projectionWeights", "projectionBias"), 12)),
    **{position: f"{gate.lower()}LayerNormWeights" for position, gate in enumerate(_GATES, 20)},
}
_OUTPUT_STATE, _CELL_STATE = 18, 19
_BASIC_GATES = ("Input", "Cell", "Forget", "Output")


def _weights(op: Operator, names: dict[int, str]) -> dict[str, Tensor]:
    """Old converters give an empty tensor for one that is left out."""
    present = {name: constant(op, position) for position, name in names.items() if optional(op, position)}
    floats = operand(op, 0).info.dtype is DataType.FLOAT32
    return {name: hybrid_weights(each) if floats else each for name, each in present.items() if each.data.size}


def _hybrid(op: Operator, weights: Operand) -> dict[str, str]:
    if not is_hybrid(operand(op, 0), weights):
        return {}
    return input_quantization(op.options.get("AsymmetricQuantizeInputs"))


def _intermediate_scales(op: Operator) -> dict[str, Any]:
    """Those of each gate before its normalization, and of the output before its projection."""
    if not operand(op, 0).info.quantization:
        return {}
    *gates, hidden = (each.info.quantization for each in op.intermediates)
    if len(gates) != len(_GATES) or not hidden:  # Twelve belong to a variant with 8-bit gates.
        raise NoCounterpart
    named = zip(_GATES, gates, strict=True)
    scales = {f"{gate.lower()}_intermediate_scale": each.scales[0] for gate, each in named if each}
    return scales | {"hidden_state_scale": hidden.scales[0], "hidden_state_zero_point": hidden.zero_point}


def _lstm(op: Operator) -> Step:
    if op.options.get("KernelType"):
        return _basic_lstm(op)
    if op.options.get("DiagonalRecurrentTensors"):
        raise NoCounterpart
    x, output_state, cell_state = (operand(op, position) for position in (0, _OUTPUT_STATE, _CELL_STATE))
    weights = _weights(op, _LSTM_WEIGHTS)
    params = {
        "activation_func": op.options["FusedActivationFunction"],
        "clipping_thres_cell": op.options["CellClip"],
        "clipping_thres_proj": op.options["ProjClip"],
        "cifg_enabled": "inputToInputWeights" not in weights,
        "peephole_enabled": "cellToOutputWeights" in weights,
        "projection_enabled": "projectionWeights" in weights,
        "layer_norm_enabled": "forgetLayerNormWeights" in weights,
        **_intermediate_scales(op),
        **_hybrid(op, operand(op, 2)),
    }
    weights = with_scaled_biases(weights, x.info, params)
    inputs, outputs = (x, output_state, cell_state), (output_state.info, cell_state.info, op.outputs[0].info)
    if op.name != "LSTM":
        params["time_major"] = bool(op.options["TimeMajor"])
        return Step("UnidirectionalSequenceLstm", inputs, params, weights, outputs, (2,), {1: 0, 2: 1})
    batch, _ = x.shape
    gates = 3 if params["cifg_enabled"] else 4
    scratch = TensorInfo((batch, gates * operand(op, 2).shape[0]), DataType.FLOAT32)
    return Step("Lstm", inputs, params, weights, (scratch, *outputs), (3,), {1: 1, 2: 2})


def _basic_lstm(op: Operator) -> Step:
    """One matrix holds every weight. Its rows are the gates', and its columns the input's and then the state's."""
    x, output_state, cell_state = (operand(op, position) for position in (0, 1, 4))
    matrix, bias, depth = constant(op, 2), constant(op, 3), x.shape[-1]
    weights = {}
    for gate, rows, offsets in zip(_BASIC_GATES, np.split(matrix.data, 4), np.split(bias.data, 4), strict=True):
        weights[f"inputTo{gate}Weights"] = Tensor(rows[:, :depth], matrix.info)
        weights[f"recurrentTo{gate}Weights"] = Tensor(rows[:, depth:], matrix.info)
        weights[_BIASES[_GATES.index(gate)]] = Tensor(offsets, bias.info)
    output, cell = (each.info for each in op.outputs[:2])
    inputs, weights = (x, cell_state, output_state), with_scaled_biases(weights, x.info, {})
    return Step("QuantizedLstm", inputs, {}, weights, (cell, output), (1, 0), {1: 0, 2: 1})


def _rnn(op: Operator) -> Step:
    x, state = operand(op, 0), operand(op, 4)
    params = {"activation_func": op.options["FusedActivationFunction"], **_hybrid(op, operand(op, 1))}
    params["time_major"] = bool(op.options.get("TimeMajor"))
    weights = _weights(op, {1: "inputWeights", 2: "recurrentWeights", 3: "unitBias"})
    return Step("Rnn", (x, state), params, weights, (state.info, op.outputs[0].info), (1,), {1: 0})


def _svdf(op: Operator) -> Step:
    x, state = operand(op, 0), operand(op, 4)
    params = {"activation_func": op.options["FusedActivationFunction"], "rank": op.options["Rank"]}
    weights = _weights(op, {1: "featureWeights", 2: "timeWeights", 3: "unitBias"})
    of_state, of_time = state.info.quantization, weights["timeWeights"].info.quantization
    if of_state and of_time and (bias := weights.get("unitBias")):
        scale = replace(of_time, scales=(of_state.scales[0] * of_time.scales[0],), zero_point=0)
        weights["unitBias"] = Tensor(bias.data, replace(bias.info, quantization=scale))
    params |= _hybrid(op, operand(op, 1))
    return Step("Svdf", (x, state), params, weights, (state.info, op.outputs[0].info), (1,), {1: 0})


TRANSLATORS: dict[str, Translator] = {
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "RNN": _rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
    "SVDF": _svdf,
}
