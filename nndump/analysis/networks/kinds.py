"""The families of layers that the network diff treats alike."""

import math

from nndump.core import Layer
from nndump.core.graph import MOVES, PLUMBING

BOUNDARY = frozenset({"Input", "Output"})
TRANSPOSES = frozenset({"Permute", "Transpose"})

_COMMUTATIVE = {"Addition", "Multiplication", "Maximum", "Minimum", "LogicalBinary", "SqDiff", "Equal", "NotEqual"}


def converts(layer: Layer) -> bool:
    """Whether the layer passes real values on, at most in another precision."""
    if len(layer.inputs) != 1 or not layer.outputs:
        return False
    if layer.type == "Cast":
        return layer.outputs[0].dtype is None or layer.outputs[0].dtype.is_float
    return layer.type in PLUMBING or layer.type in ("Quantize", "Dequantize")


def carries(layer: Layer) -> bool:
    """Whether the layer computes nothing: it converts values or moves them. Drivers add and drop these freely."""
    return converts(layer) or (layer.type in MOVES and bool(layer.inputs))


def commutes(layer: Layer) -> bool:
    return layer.type in _COMMUTATIVE or layer.params.get("operation") in _COMMUTATIVE


def kind(layer: Layer) -> str:
    """What two layers must share to be paired on slight evidence."""
    if layer.type == "Mean" or (layer.type == "Pooling2d" and layer.params.get("method") == "Average"):
        return "Average"
    detail = next((layer.params[key] for key in ("function", "operation") if key in layer.params), "")
    return f"{layer.type} {detail}"


def same_parameters(first: Layer, second: Layer) -> bool:
    """Of those that both state: a DOT prints only some."""
    return all(second.params.get(key, value) == value for key, value in first.params.items())


def clamp_bounds(layer: Layer) -> tuple[float, float] | None:
    """The range that a ReLU of any sort clamps to."""
    function = layer.params.get("function") if layer.type == "Activation" else None
    if function == "ReLu":
        return 0.0, math.inf
    if function == "BoundedReLu" and "a" in layer.params:
        return layer.params.get("b", 0.0), layer.params["a"]
    return None


def title(layer: Layer) -> str:
    """What an engineer calls the operation: `ReLU6`, `Rsqrt`, `Max pooling`."""
    if bounds := clamp_bounds(layer):
        names = {(0.0, math.inf): "ReLU", (0.0, 6.0): "ReLU6", (-1.0, 1.0): "ReLU1"}
        return names.get(bounds, f"clamp to {bounds[0]:g}..{bounds[1]:g}")
    if layer.type in ("Activation", "ElementwiseUnary", "ElementwiseBinary"):
        return str(layer.params.get("function") or layer.params.get("operation") or layer.type)
    if layer.type in TRANSPOSES and "axes" in layer.params:
        return f"{layer.type} with axes {list(layer.params['axes'])}"
    if layer.type == "Reshape" and layer.outputs:
        return f"Reshape to {layer.outputs[0].shape_text}"
    return layer.type
