"""Whether a DOT node can be a layer of the model."""

import math
from typing import Any

from nndump.core import Layer, TensorInfo
from nndump.formats.armnn.naming import BINARY_TYPES
from nndump.formats.armnn.schema import ENUMS

RESHAPABLE = ("Activation", "Addition", "Multiplication", "Floor", "Constant")
"""Types whose axes the optimizer may reorder, as it moves a permute up through them or prepares a broadcast."""

OPAQUE = ("PreCompiled", "Fused")
"""Types that stand for a part of the model which a backend took over whole."""

REDUCTIONS = ("Reduce", "Mean")
"""Types that Arm's backends may turn into a chain of nodes, one for each axis."""

_ENUM_VALUES = frozenset(value for values in ENUMS.values() for value in values)

# A DOT that does not print the operation leaves the general type.
_GENERAL = dict.fromkeys(BINARY_TYPES.values(), "ElementwiseBinary") | {"Mean": "Reduce"}


def same_type(layer: Layer, node: Layer) -> bool:
    return node.type == layer.type or (node.type == _GENERAL.get(layer.type) and "operation" not in node.params)


def same_shape(one: TensorInfo, other: TensorInfo) -> bool:
    """What either side leaves unknown agrees with anything."""
    if one.shape is None or other.shape is None or one.shape == other.shape:
        return True
    if len(one.shape) != len(other.shape):
        return one.size == other.size == 1
    return all(None in sizes or sizes[0] == sizes[1] for sizes in zip(one.shape, other.shape, strict=True))


def same_output(layer: Layer, node: Layer) -> bool:
    """The DOT has only the outputs that are used, and may not know their slots."""
    return all(any(same_shape(ours, theirs) for ours in layer.outputs) for theirs in node.outputs)


def alike(layer: Layer, node: Layer) -> bool:
    if not same_type(layer, node):
        return False
    if same_output(layer, node):
        return True
    return layer.type in RESHAPABLE and bool(layer.outputs) and layer.outputs[0].size == node.outputs[0].size


def ends_chain(layer: Layer, node: Layer) -> bool:
    """Whether the node reduces only the last of the layer's axes."""
    return layer.type in REDUCTIONS and len(layer.params.get("axes", ())) > len(node.params.get("axes", ())) == 1


def is_unknown_name(value: Any) -> bool:
    """A newer release or a vendor may print an enum value under a name that says nothing about the network."""
    return isinstance(value, str) and value not in _ENUM_VALUES


def differences(layer: Layer, node: Layer, *, padded: bool = False) -> list[tuple[str, Any, Any]]:
    """(parameter, the model's value, the DOT's) where they differ. `padded` says that a Pad was folded in."""
    ours, theirs = dict(layer.params), node.params
    if layer.type == "Activation" and "fused_function" in theirs:
        theirs = node.fused_params
    elif layer.type != node.type or layer.type in ("Input", "Output", "Reshape") or ends_chain(layer, node):
        return []
    if layer.type == "Convolution2d" and "weights" in layer.weights:
        ours["kernel"] = layer.weights["weights"].shape[1:3]
    for key in ("padding", "padding_method") if padded else ():
        ours.pop(key, None)
    return [(key, ours[key], theirs[key]) for key in ours if key in theirs and not _equal(ours[key], theirs[key])]


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-6)  # The DOT has six decimals.
    return bool(ours == theirs)
