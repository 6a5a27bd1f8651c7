"""Arm NN has two names for some operations. The graph model uses one."""

from typing import Any

BINARY_TYPES = {
    "Add": "Addition",
    "Sub": "Subtraction",
    "Mul": "Multiplication",
    "Div": "Division",
    "Maximum": "Maximum",
    "Minimum": "Minimum",
}
_OLD_TYPES: dict[str, tuple[str, dict[str, str]]] = {
    "Merger": ("Concat", {}),
    "ResizeBilinear": ("Resize", {"method": "Bilinear"}),
    "Abs": ("ElementwiseUnary", {"operation": "Abs"}),
    "Rsqrt": ("ElementwiseUnary", {"operation": "Rsqrt"}),
    "Equal": ("Comparison", {"operation": "Equal"}),
    "Greater": ("Comparison", {"operation": "Greater"}),
}
_ACTIVATION_ARGUMENTS = {"BoundedReLu": "ab", "Linear": "ab", "TanH": "ab", "LeakyReLu": "a", "Elu": "a"}


def canonical(kind: str, params: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The graph model's type and parameters for a layer that a file calls `kind`."""
    if kind in _OLD_TYPES:
        return _OLD_TYPES[kind][0], params | _OLD_TYPES[kind][1]
    if kind == "ElementwiseBinary" and params.get("operation") in BINARY_TYPES:
        return BINARY_TYPES[params["operation"]], {}
    if kind == "Reduce" and params.get("operation") == "Mean":
        return "Mean", {key: value for key, value in params.items() if key != "operation"}
    if kind == "Activation" and "function" in params:
        used = _ACTIVATION_ARGUMENTS.get(params["function"], "")
        return kind, params | {name: 0.0 for name in "ab" if name not in used}
    return kind, params
