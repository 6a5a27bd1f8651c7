"""Layers as TFLite operators: the reverse of the reader, for the layers that an edit can change or add."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nndump.core import Layer, Tensor, TensorInfo
from nndump.formats.editing.editor import CannotEdit
from nndump.formats.tflite.arithmetic import ACTIVATIONS

FUSABLE = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
SAME, VALID = 0, 1


@dataclass(frozen=True)
class Lowered:
    name: str
    operands: Sequence[int | Tensor | None]  # An int is the position of one of the layer's inputs.
    options_kind: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    paddings: tuple[int, ...] = ()  # Of SAME and VALID, those that give the layer's padding.


def lower(layer: Layer, sources: Sequence[TensorInfo]) -> Lowered:
    if layer.type not in _LOWERINGS:
        raise CannotEdit(f"nndump cannot write a changed {layer.type} as TFLite")
    return _LOWERINGS[layer.type](layer, [source.known_shape or () for source in sources])


def activation_name(layer: Layer) -> str:
    for name, params in ACTIVATIONS.items():
        if params == layer.params:
            return name
    raise CannotEdit(f"TFLite has no such {layer.params['function']}")


Shapes = Sequence[tuple[int, ...]]


def _integers(values: Any) -> Tensor:
    return Tensor(np.array(values, np.int32))


def _paddings(layer: Layer, image: tuple[int, ...], spans: Sequence[int]) -> tuple[int, ...]:
    same: list[int] = []
    for size, span, stride in zip(image[1:3], spans, layer.params["stride"], strict=True):
        total = max(0, (size - 1) // stride * stride + span - size)
        same += total // 2, total - total // 2
    modes = {VALID: (0, 0, 0, 0), SAME: tuple(same)}
    if fitting := tuple(mode for mode, padding in modes.items() if padding == tuple(layer.params["padding"])):
        return fitting
    raise CannotEdit("its padding is neither SAME nor VALID")


def _strides(layer: Layer) -> dict[str, Any]:
    return dict(zip(("StrideH", "StrideW"), layer.params["stride"], strict=True))


def _weights(layer: Layer) -> tuple[Tensor, Tensor | None]:
    if "weights" not in layer.weights or len(layer.inputs) > 1:
        raise CannotEdit("its weights are computed")
    return layer.weights["weights"], layer.weights.get("bias")


def _convolution(layer: Layer, shapes: Shapes) -> Lowered:
    weights, bias = _weights(layer)
    dilation = layer.params["dilation"]
    spans = [(size - 1) * step + 1 for size, step in zip(weights.shape[1:3], dilation, strict=True)]
    options = _strides(layer) | {"DilationHFactor": dilation[0], "DilationWFactor": dilation[1]}
    paddings = _paddings(layer, shapes[0], spans)
    if layer.type == "Convolution2d":
        return Lowered("CONV_2D", (0, weights, bias), "Conv2DOptions", options, paddings)
    options["DepthMultiplier"] = weights.shape[3] // shapes[0][3]
    return Lowered("DEPTHWISE_CONV_2D", (0, weights, bias), "DepthwiseConv2DOptions", options, paddings)


def _transpose_convolution(layer: Layer, shapes: Shapes) -> Lowered:
    weights, bias = _weights(layer)
    result = layer.outputs[0].known_shape or ()
    operands: list[int | Tensor] = [_integers(result), weights, 0, *([bias] if bias else [])]
    paddings = _paddings(layer, result, weights.shape[1:3])
    return Lowered("TRANSPOSE_CONV", operands, "TransposeConvOptions", _strides(layer), paddings)


def _fully_connected(layer: Layer, shapes: Shapes) -> Lowered:
    options = {"KeepNumDims": True} if len(layer.outputs[0].shape or ()) != 2 else {}
    return Lowered("FULLY_CONNECTED", (0, *_weights(layer)), "FullyConnectedOptions", options)


def _pooling(layer: Layer, shapes: Shapes) -> Lowered:
    height, width = layer.params["size"]
    options = _strides(layer) | {"FilterHeight": height, "FilterWidth": width}
    name = f"{layer.params['method'].upper()}_POOL_2D"
    return Lowered(name, (0,), "Pool2DOptions", options, _paddings(layer, shapes[0], (height, width)))


def _pad(layer: Layer, shapes: Shapes) -> Lowered:
    if layer.params["mode"] != "Constant" or layer.params["value"]:
        raise CannotEdit("it pads with other values than zero")
    return Lowered("PAD", (0, _integers(layer.params["padding"])), "PadOptions")


def _resize(layer: Layer, shapes: Shapes) -> Lowered:
    bilinear = layer.params["method"] == "Bilinear"
    name = "RESIZE_BILINEAR" if bilinear else "RESIZE_NEAREST_NEIGHBOR"
    kind = "ResizeBilinearOptions" if bilinear else "ResizeNearestNeighborOptions"
    options = {"AlignCorners": layer.params["align_corners"], "HalfPixelCenters": layer.params["half_pixel"]}
    return Lowered(name, (0, _integers(layer.params["size"])), kind, options)


def _concat(layer: Layer, shapes: Shapes) -> Lowered:
    return Lowered("CONCATENATION", range(len(shapes)), "ConcatenationOptions", {"Axis": layer.params["axis"]})


def _with_parameters(name: str, kind: str | None, *params: str) -> Callable[[Layer, Shapes], Lowered]:
    """For an operator that takes its layer's inputs, and then these parameters as constants."""

    def lowering(layer: Layer, shapes: Shapes) -> Lowered:
        constants = [_integers(layer.params[param]) for param in params]
        return Lowered(name, (*range(len(shapes)), *constants), kind)

    return lowering


_LOWERINGS: dict[str, Callable[[Layer, Shapes], Lowered]] = {
    "Convolution2d": _convolution,
    "DepthwiseConvolution2d": _convolution,
    "TransposeConvolution2d": _transpose_convolution,
    "FullyConnected": _fully_connected,
    "Pooling2d": _pooling,
    "Pad": _pad,
    "Resize": _resize,
    "Concat": _concat,
    "Activation": lambda layer, shapes: Lowered(activation_name(layer), (0,)),
    "Addition": _with_parameters("ADD", "AddOptions"),
    "Reshape": _with_parameters("RESHAPE", None, "shape"),
    "Slice": _with_parameters("SLICE", "SliceOptions", "begin", "size"),
    "Tile": _with_parameters("TILE", "TileOptions", "multiples"),
    "Quantize": _with_parameters("QUANTIZE", None),
    "Dequantize": _with_parameters("DEQUANTIZE", None),
}
