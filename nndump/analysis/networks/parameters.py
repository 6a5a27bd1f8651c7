"""Compares the parameters of two layers, passing over those that cannot affect the result."""

import math
from typing import Any

from nndump.analysis.networks.counterparts import Counterparts
from nndump.analysis.networks.detours import covers
from nndump.analysis.networks.kinds import clamp_bounds, title
from nndump.core import Layer
from nndump.core.graph import PAD_FOLDING

_NAMES = {
    "half_pixel": "half-pixel",
    "align_corners": "align-corners",
    "eps": "epsilon",
    "layout": "data layout",
}


def changed_parameters(reference: Layer, pair: Counterparts) -> list[str]:
    """One clause for each difference. What only one side states, as against a DOT, is not compared."""
    candidate = pair.candidate
    pads = pair.arrivals[0].pads if pair.arrivals else (None, None)
    if (pair.equivalent and not any(pads)) or _same_clamp(reference, candidate):
        return []
    if reference.type != candidate.type or (reference.type == "Activation" and title(reference) != title(candidate)):
        return [] if _same_operation(reference, candidate) else [f"computes {title(candidate)}, not {title(reference)}"]
    expected, actual = _effective(reference, pads[0]), _effective(candidate, pads[1])
    ignored = {"binding", "layout"} if pair.relaid else {"binding"}
    if reference.type in PAD_FOLDING and not pair.relaid and reference.outputs[0].shape == candidate.outputs[0].shape:
        ignored |= _idle(reference, expected, actual)
    elif pair.relaid and reference.type != "Pooling2d" and _leading(expected) == _leading(actual):
        ignored.add("padding")
    return [
        _clause(key, value, actual[key])
        for key, value in expected.items()
        if key in actual and key not in ignored and not key.startswith("fused_") and not _equal(value, actual[key])
    ]


def _same_clamp(reference: Layer, candidate: Layer) -> bool:
    """Whether two clamps differ only outside the range that the candidate's tensor can hold."""
    first, second = clamp_bounds(reference), clamp_bounds(candidate)
    if first is None or second is None:
        return False
    low = -math.inf if first[0] == second[0] else max(first[0], second[0])
    high = math.inf if first[1] == second[1] else min(first[1], second[1])
    return covers((low, high), candidate.outputs[0])


def _same_operation(reference: Layer, candidate: Layer) -> bool:
    types = {reference.type, candidate.type}
    if reference.outputs[0].size != candidate.outputs[0].size:
        return False
    if types == {"FullyConnected", "Convolution2d"}:
        return not any(reference.params.get("padding", ()) + candidate.params.get("padding", ()))
    # A DOT does not say enough of a Mean to run it.
    return types == {"Mean", "Pooling2d"} and "axes" not in {*reference.params, *candidate.params}


def _effective(layer: Layer, pad: Layer | None) -> dict[str, Any]:
    params = dict(layer.params)
    if pad and "padding" in params:
        if "padding" not in pad.params:
            del params["padding"]
            return params
        rows, columns = pad.params["padding"][2:] if params.get("layout") == "NCHW" else pad.params["padding"][1:3]
        if not any(params["padding"]) and "padding_method" in params:
            params["padding_method"] = "IgnoreValue"
        params["padding"] = tuple(sum(both) for both in zip(params["padding"], (*rows, *columns), strict=True))
    return params


def _leading(params: dict[str, Any]) -> Any:
    return params.get("padding", ())[::2]


def _idle(layer: Layer, expected: dict[str, Any], actual: dict[str, Any]) -> set[str]:
    """The parameters of a window whose difference has no effect, given outputs of the same shape."""
    idle = {"rounding"}
    averages = layer.type == "Pooling2d" and expected.get("method") != "Max"
    if not averages or not any(expected.get("padding", ()) + actual.get("padding", ())):
        idle.add("padding_method")
    # The padding after the last row and column only sets the size of the output.
    if _leading(expected) == _leading(actual) and not (averages and expected.get("padding_method") == "IgnoreValue"):
        idle.add("padding")
    shape = layer.outputs[0].shape or ()
    extents = {"stride": shape[2:] if expected.get("layout") == "NCHW" else shape[1:3]}
    if "weights" in layer.weights:
        extents["dilation"] = layer.weights["weights"].shape[1:3]
    for key, sizes in extents.items():
        steps = list(zip(sizes, expected.get(key, ()), actual.get(key, ()), strict=False))
        if steps and all(size == 1 or first == second for size, first, second in steps):
            idle.add(key)
    return idle


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, float) and isinstance(second, int | float):
        # A DOT prints six decimals.
        printed = round(first, 6) == second or round(second, 6) == first
        return (printed and bool(first) == bool(second)) or math.isclose(first, second, rel_tol=1e-5)
    return bool(first == second)


def _clause(key: str, expected: Any, actual: Any) -> str:
    name = _NAMES.get(key, key.replace("_", " "))
    if isinstance(expected, bool):
        return f"{name} is {'on' if actual else 'off'}, not {'on' if expected else 'off'}"
    if key == "padding" and len(expected) == len(actual) == 4 and isinstance(expected[0], int):
        top, bottom, left, right = expected
        side = "is on the wrong side: " if actual == (bottom, top, right, left) else "is "
        return f"padding (top, bottom, left, right) {side}{_text(actual)}, not {_text(expected)}"
    return f"{name} is {_text(actual)}, not {_text(expected)}"


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_text, value)) + ")"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
