"""A node's label, `{Type|Key : Value\\l...}`, as a layer's type, name, backend and parameters."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from nndump.formats.armnn.descriptors import concat_axis, inverse
from nndump.formats.armnn.naming import canonical
from nndump.formats.armnn.schema import ENUMS

Parser = Callable[[str], Any]

# The name is written raw, so it runs from the first key that can start it to the last that can end it.
_NAME_KEY, _TYPE_KEY = "\\lLayerName : ", "\\lLayerType : "
_GUID = re.compile(r"\\lGuid : \d+$")
_INTEGER = re.compile(r"-?\d+")


class Label(NamedTuple):
    type: str
    name: str
    backend: str | None
    params: dict[str, Any]  # Shared between equal labels: copy it before changing it.


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, _INTEGER.findall(text)))


def _pairs(text: str) -> tuple[tuple[int, int], ...]:
    numbers = integers(text)
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _height_first(text: str) -> tuple[int, int]:
    width, height = integers(text)
    return height, width


def _padding(text: str) -> tuple[int, ...]:
    top, left, bottom, right = integers(text)
    return top, bottom, left, right


def _flag(text: str) -> bool:
    return text.lower() in ("true", "1")


def _permutation(text: str) -> tuple[int, ...]:
    """Some releases print unused entries after the last axis, with whatever was in memory."""
    numbers = integers(text)
    return next(numbers[:n] for n in range(min(len(numbers), 8), -1, -1) if sorted(numbers[:n]) == list(range(n)))


KEYS: dict[str, tuple[str, Parser]] = {
    "Function": ("function", str),
    "A": ("a", float),
    "B": ("b", float),
    "Type": ("method", str),
    "Padding(T,L,B,R)": ("padding", _padding),
    "(Width,Height)": ("size", _height_first),
    "Stride(X,Y)": ("stride", _height_first),
    "Dilation(X,Y)": ("dilation", _height_first),
    "OutputShapeRounding": ("rounding", str),
    "PaddingMethod": ("padding_method", str),
    "BiasEnabled": ("bias_enabled", _flag),
    "NormChannelType": ("channels", str),
    "NormMethodType": ("method", str),
    "NormSize": ("size", int),
    "Alpha": ("alpha", float),
    "Beta": ("beta", float),
    "K": ("k", float),
    "Eps": ("eps", float),
    "Axis": ("axis", int),
    "ConcatAxis": ("axis", int),
    "KeepDims": ("keep_dims", _flag),
    "TargetShape": ("shape", integers),
    "DimMappings": ("axes", _permutation),
    "BlockShape": ("block_shape", integers),
    "BlockSize": ("block_size", int),
    "Crops": ("crops", _pairs),
    "PadList": ("padding", _pairs),
    "PaddingMode": ("mode", str),
    "ResizeMethod": ("method", str),
    "AlignCorners": ("align_corners", _flag),
    "HalfPixelCenters": ("half_pixel", _flag),
    "Begin": ("begin", integers),
    "End": ("end", integers),
    "Stride": ("stride", integers),
    "BeginMask": ("begin_mask", int),
    "EndMask": ("end_mask", int),
    "ShrinkAxisMask": ("shrink_axis_mask", int),
    "EllipsisMask": ("ellipsis_mask", int),
    "NewAxisMask": ("new_axis_mask", int),
    "NumGroups": ("groups", int),
    "Multiples": ("multiples", integers),
    "Operation": ("operation", str),
    "BinaryOperation": ("operation", str),
    "UnaryOperation": ("operation", str),
    "ReduceOperation": ("operation", str),
    "DataLayout": ("layout", str),
}
"""Arm NN's key -> the graph model's parameter, and how to read its value."""

_SPELLINGS = {("PaddingMode", "Exclude"): "Constant", ("ResizeMethod", "NearestNeighbour"): "NearestNeighbor"}
"""The enum values that a DOT does not print under their own names."""


def parse_label(text: str) -> Label:
    """`text` is what lies between the braces. Raises ValueError for a value that is not what its key needs."""
    kind, _, body = text.partition("|")
    head, marker, tail = f"\\l{body}".rpartition(_TYPE_KEY)
    if not marker:  # Before 19.11 there are only parameters.
        head, tail = tail, ""
    head, _, name = head.partition(_NAME_KEY)
    kind, backend, params = _described(kind, _GUID.sub("", head), tail)
    return Label(kind, name.replace("\\<", "<").replace("\\>", ">"), backend, params)


@lru_cache(maxsize=1024)
def _described(kind: str, head: str, tail: str) -> tuple[str, str | None, dict[str, Any]]:
    after = _fields(tail)
    kind, params = canonical(kind, _params(kind, _fields(head)))
    if "Function" in after:
        activation = canonical("Activation", _params("Activation", after))[1]
        params |= {f"fused_{key}": value for key, value in activation.items()}
    backend = after.get("BackendID")
    return kind, None if backend in ("", "Unknown") else backend, params


def _fields(text: str) -> dict[str, str]:
    pairs = (field.partition(" : ") for field in text.split("\\l"))
    return {key: value for key, marker, value in pairs if marker}


def _params(kind: str, fields: dict[str, str]) -> dict[str, Any]:
    keys = KEYS | {"Axis": ("axes", integers)} if kind in ("Mean", "Reduce") else KEYS
    params: dict[str, Any] = {}
    for key, text in fields.items():
        if key in keys and text != "Unknown":  # Arm NN has no name for some of its own enum values.
            name, parse = keys[key]
            try:
                params[name] = parse(_SPELLINGS.get((key, text), text))
            except ValueError:
                if kind in ENUMS["LayerType"]:  # A vendor's layer may mean something else by one of Arm NN's keys.
                    raise
    origins = tuple(integers(text) for key, text in fields.items() if key.startswith("MergeTo#"))
    if kind == "Splitter":
        sizes = tuple(integers(text) for key, text in fields.items() if key.startswith("ViewSizes#"))
        return {"origins": origins, "sizes": sizes} if sizes else {}
    if origins:
        params |= {"axis": concat_axis(origins, params.get("axis", 0)), "origins": origins}
    if kind == "Permute" and "axes" in params:
        params["axes"] = inverse(params["axes"])
    if kind == "StridedSlice":
        params.pop("layout", None)
    if "TargetHeight" in fields and "TargetWidth" in fields:
        params["size"] = (int(fields["TargetHeight"]), int(fields["TargetWidth"]))
    if kind == "Convolution2d" and "FilterHeight" in fields and "FilterWidth" in fields:
        params["kernel"] = (int(fields["FilterHeight"]), int(fields["FilterWidth"]))
    return params
