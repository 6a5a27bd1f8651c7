"""One operator as layers: its own, and those that come between that and the operator's outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nndump.core import DataType, Tensor, TensorInfo
from nndump.formats.tflite import arithmetic, custom, rearranging, recurrent, windowed
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.operands import Operand
from nndump.formats.tflite.steps import IMPOSSIBLE, NoCounterpart, Step, operands

_TRANSLATORS = {
    name: translator
    for family in (arithmetic, custom, rearranging, recurrent, windowed)
    for name, translator in family.TRANSLATORS.items()
}
_FUSED = {0: None, 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}
_TAKES_COMPLEX = {"RFFT2D", "COMPLEX_ABS", "REAL", "IMAG", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"}
# These work on the stored integers and never look at the output's scale.
_IGNORES_SCALE = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "REVERSE_V2", "TILE", "BROADCAST_TO", "PAD", "PADV2"),
    *("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "GATHER", "GATHER_ND", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}


@dataclass(frozen=True)
class Follower:
    """A layer with one input, which is the output of the layer before it."""

    type: str
    params: Mapping[str, Any]
    output: TensorInfo


@dataclass(frozen=True)
class Translation:
    step: Step
    outputs: tuple[TensorInfo, ...]  # Of the step's layer.
    followers: tuple[tuple[Follower, ...], ...]  # For each of `slots`.
    slots: tuple[int, ...]  # The layer's output that leads to each of the operator's.
    understood: bool = True


def folded(op: Operator) -> Operand | None:
    """The constant that an operator makes of a constant. Models store small weights so, and unpack them at load."""
    if op.name not in ("DEQUANTIZE", "DENSIFY") or len(op.inputs) != 1 or len(op.outputs) != 1:
        return None
    stored, result = op.inputs[0] and op.inputs[0].value, op.outputs[0]
    if not stored or stored.shape != result.shape:
        return None
    if op.name == "DEQUANTIZE":
        info = replace(result.info, dtype=DataType.FLOAT32, quantization=None)
        stored = Tensor(stored.dequantize().astype("float32", copy=False), info)
    return replace(result, info=stored.info, constant=True, value=stored)


def translate(op: Operator) -> Translation:
    try:
        return _understood(op)
    except (NoCounterpart, *IMPOSSIBLE):
        return untranslated(op)


def untranslated(op: Operator) -> Translation:
    """Unknown operators, and known ones with computed or impossible parameters, are kept for others to name."""
    # Converters store no shape for a custom operator's outputs, which looks like a scalar.
    outputs = tuple((each.shaped(None) if each.info.scalar else each).layer_info for each in op.outputs)
    slots = tuple(range(len(outputs)))
    return Translation(Step(op.name, operands(op), dict(op.options)), outputs, ((),) * len(slots), slots, False)


def _understood(op: Operator) -> Translation:
    if op.name not in _TAKES_COMPLEX and any(each.complex for each in (*operands(op), *op.outputs)):
        raise NoCounterpart
    step = _TRANSLATORS[op.name](op)
    # A recurrent operator's activation is inside its loop.
    activation = None if op.name in recurrent.TRANSLATORS else _FUSED[op.options.get("FusedActivationFunction", 0)]
    outputs = list(step.outputs or (each.layer_info for each in op.outputs))
    slots = step.slots or tuple(range(len(op.outputs)))
    followers = []
    for slot, result in zip(slots, op.outputs, strict=False):
        if op.name in _IGNORES_SCALE:
            outputs[slot] = _at_scale_of(step.inputs[0].info, outputs[slot])
        if op.name.startswith("PAD") and outputs[slot].quantization != result.info.quantization:
            stored = Tensor.from_real([step.params["value"]], result.info).data  # The padding is at the output's scale.
            step = replace(step, params={**step.params, "value": Tensor(stored, outputs[slot]).real.item()})
        followers.append(tuple(_followers(outputs[slot], result.layer_info, activation)))
    return Translation(step, tuple(outputs), tuple(followers), slots)


def _at_scale_of(source: TensorInfo, output: TensorInfo) -> TensorInfo:
    per_tensor = all(info.quantization and info.quantization.axis is None for info in (source, output))
    return replace(output, quantization=source.quantization) if per_tensor and source.dtype is output.dtype else output


def _followers(made: TensorInfo, wanted: TensorInfo, activation: str | None) -> Iterator[Follower]:
    if (made.shape, made.scalar) != (wanted.shape, wanted.scalar):
        yield Follower("Reshape", {"shape": wanted.known_shape}, replace(wanted, quantization=made.quantization))
    if made.quantization and made.quantization != wanted.quantization:
        yield Follower("Cast", arithmetic.stored_reading(made.quantization), wanted)
    if activation:
        yield Follower("Activation", dict(arithmetic.ACTIVATIONS[activation]), wanted)
