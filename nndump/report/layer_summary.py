"""A layer's parameters in a few words, for drawings and tables."""

from collections.abc import Iterable, Mapping
from typing import Any

from nndump.core import Layer

_USUAL: dict[str, Any] = {
    "layout": "NHWC",
    "stride": (1, 1),
    "dilation": (1, 1),
    "padding": (0, 0, 0, 0),
    "rounding": "Floor",
    "padding_method": "Exclude",
    "mode": "Constant",
    "value": 0,
}
_NAMED_BY_VALUE = ("function", "method", "operation", "channels", "mode", "rounding", "padding_method", "layout")
# These repeat what the shapes say, or are told in another way.
_OMITTED = ("binding", "shape", "sizes", "origins", "bias_enabled", "transpose_weights", "kernel", "a", "b")


def summary(layer: Layer) -> str:
    """`3x3, stride 2x2, padding 0,1,0,1`. Parameters that have their usual value are left out."""
    params = layer.params
    words = [_activation(params) if layer.type == "Activation" else ""]
    kernel = layer.weights.get("weights")
    if window := kernel.shape[1:3] if kernel and len(kernel.shape) == 4 else params.get("kernel"):
        words.append(_joined(window, "x"))
    for key, value in params.items():
        unused = value is False or (key.endswith("_mask") and not value) or value == _USUAL.get(key)
        if not (
            unused or key in _OMITTED or key.startswith("fused_") or (key, layer.type) == ("function", "Activation")
        ):
            words.append(_parameter(key, value, "layout" in params))
    if fused := _activation(params, "fused_"):
        words.append(f"fused {fused}")
    return ", ".join(filter(None, words))


def _activation(params: Mapping[str, Any], prefix: str = "") -> str:
    function, a, b = (params.get(prefix + key, 0) for key in ("function", "a", "b"))
    if function == "BoundedReLu":
        return f"{function} {b:g} to {a:g}"
    plain = not (a or b) or (function, a, b) == ("TanH", 1, 1)
    return f"{function or ''}" if plain else f"{function}, a {a:g}, b {b:g}" if b else f"{function} {a:g}"


def _parameter(key: str, value: Any, spatial: bool) -> str:
    name = key.replace("_", " ")
    if value is True:
        return name
    if isinstance(value, tuple):
        return f"{name} {_joined(value, 'x' if spatial and len(value) == 2 and key != 'padding' else ',')}"
    return (
        str(value) if key in _NAMED_BY_VALUE else f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
    )


def _joined(values: Iterable[Any], separator: str) -> str:
    return separator.join(f"({_joined(value, ',')})" if isinstance(value, tuple) else str(value) for value in values)
