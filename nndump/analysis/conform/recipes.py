"""A case as a few choices: those of its operator's record, and those that any operator can take."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any

import numpy as np

from nndump.analysis.conform.quantizing import TYPES, Scheme, quantized, with_int8_weights
from nndump.core import DataType, FloatArray, Graph, NndumpError, Port, Tensor, TensorInfo
from nndump.core.graph import Operator
from nndump.ops import OPS, Operands, Rounding, UnsupportedLayer, traits
from nndump.ops.base import IMPOSSIBLE, require
from nndump.ops.cases import Case, CaseBuilder, Cases
from nndump.ops.record import one_term
from nndump.ops.weighted import drawn_weights
from nndump.ops.windows import NO_PADDING
from nndump.replay.executor import input_ports, replay

Choices = Mapping[str, Sequence[Any]]

MOST_ELEMENTS = 2**20
_SKEW = 0.9863  # Round ends and scales in a simple ratio would give exact ties, which a device may break either way.
_LARGEST = 2e4  # A device may compute in float16, and its overflow is no bug.

_ACTIVATIONS = {
    "ReLu": {"function": "ReLu", "a": 0.0, "b": 0.0},
    "ReLu6": {"function": "BoundedReLu", "a": 6.0, "b": 0.0},
    "ReLu1": {"function": "BoundedReLu", "a": 1.0, "b": -1.0},
    "Sigmoid": {"function": "Sigmoid", "a": 0.0, "b": 0.0},
}
_WITH_CONSTANTS = ("Addition", "Multiplication", "Subtraction")
_SHOWN = "Multiplication, and the model"  # Both read the output.
# The first of each is the plainest.
VALUES: Choices = {"magnitude": (1.0, 12.0, 0.0625, 50.0), "other_magnitude": (1.0, 0.1, 6.0)}
FUSED: Choices = {"fused": ("none", "ReLu", "ReLu6", "ReLu1")}
SUMS: Choices = {"extreme": (False, True)}  # Most values lie near the ends of their range.
NEIGHBOURS: Choices = {
    "source": ("none", "Pad", "Pad channels", *_WITH_CONSTANTS, "Convolution2d", "ReLu"),
    "reader": ("none", *_WITH_CONSTANTS, "ReLu", "ReLu6", "Sigmoid", _SHOWN),
}
SCALES: Choices = {
    "input_zero": (0.3, 0.5, 0.0, 0.8),
    "output_zero": (0.4, 0.5, 0.0, 0.75),
    "output_range": (1.0, 0.5, 3.0, 0.2),
    "shared_scales": (True, False),
    "same_scale": (False, True),
}
WEIGHTS: Choices = {
    "per_channel": (True, False),
    "weight_steps": (127, 64),  # The most whose pairs of products fit 16 bits, and what halving a weight gives.
    "weight_zero": (0.5, 0.36, 0.62),
    "int8_weights": (False, True),
}
GENERAL: Choices = {**VALUES, **FUSED, **SUMS, **NEIGHBOURS, **SCALES, **WEIGHTS}


class Invalid(NndumpError):
    """The choices do not go together, or the format or its reference does not take the case."""


@dataclass(frozen=True)
class Recipe:
    type: str
    dtype: str
    changed: tuple[tuple[str, Any], ...] = ()  # The choices that are not the plainest, by name.
    seed: int = 0

    def __getitem__(self, name: str) -> Any:
        for own, value in self.changed:
            if own == name:
                return value
        return choices_of(self.type)[name][0]

    def but(self, **chosen: Any) -> "Recipe":
        """Choices that its operator lacks, or that mean nothing in its type, are left out."""
        known, merged = choices_of(self.type), dict(self.changed) | chosen
        unused = {"int8_weights"}
        if self.dtype == "float32":
            unused = {*SCALES, *(() if merged.get("int8_weights") else WEIGHTS)}
        unused |= {"per_channel" if self.dtype == "uint8" else "weight_zero"}
        kept = (each for each in merged.items() if each[0] in known and each[0] not in unused)
        return replace(self, changed=tuple(sorted(each for each in kept if each[1] != known[each[0]][0])))

    def without(self, *names: str) -> "Recipe":
        return replace(self, changed=tuple(each for each in self.changed if each[0] not in names)).but()

    def of(self, **fields: Any) -> "Recipe":
        return replace(self, **fields).but()

    def offers(self, name: str, facts: Mapping[str, object]) -> bool:
        """Whether the choice of this name lists the value of that fact."""
        return facts[name] in choices_of(self.type)[name]

    @property
    def has_neighbour(self) -> bool:
        return any(name in NEIGHBOURS for name, _ in self.changed)


def cases_of(kind: str) -> Cases:
    found = OPS[kind].cases
    assert found is not None
    return found


@cache
def choices_of(kind: str) -> Choices:
    """Those of its record, and the general ones that can matter to it."""
    own, record = cases_of(kind).choices, OPS[kind].traits
    general = {**VALUES, **NEIGHBOURS, **SCALES}
    if (record.rounding, record.operands) != (Rounding.COPY, Operands.ORDERED):  # Only joins may be asked to rescale.
        del general["shared_scales"]
    if record.discontinuous:  # Equal values would be ties, which a device that computes in float may break either way.
        del general["same_scale"]
    if is_fusing(kind):
        general |= FUSED
    if record.sum_length is not one_term and record.rounding is Rounding.MULTIPLIER:
        general |= SUMS
    return {**general, **(WEIGHTS if record.weight_axes else {}), **own}


def is_fusing(kind: str) -> bool:
    """Whether it is of the operators that backends fuse with their neighbours."""
    record = OPS[kind].traits
    return record.windowed or record.rounding is Rounding.MULTIPLIER


def function_choice(kind: str) -> str | None:
    """The choice that says which function it computes."""
    kinds = OPS[kind].kinds
    return kinds.parameter if kinds and kinds.parameter in cases_of(kind).choices else None


def family_of(kind: str) -> Callable[..., Port]:
    """Operators that one function builds are likely to share their bugs."""
    build = cases_of(kind).build
    return build.func if isinstance(build, partial) and not build.keywords else build


class _Builder(CaseBuilder):
    """Scales the values that a case asks for, and can put another operator before its first input."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.type, np.random.default_rng([recipe.seed, zlib.crc32(recipe.type.encode())]))
        self.chosen = {name: values[0] for name, values in GENERAL.items()} | dict(recipe.changed)
        self._source = self.chosen["source"]
        self.gain = self.chosen["magnitude"] * (4 if "ReLu6" in (self.chosen["fused"], self.chosen["reader"]) else 1)
        self.operands = 0

    def shares(self, shape: Sequence[int]) -> FloatArray:
        """Both ends are among them, so a scale is the same for every seed."""
        require(0 < math.prod(shape) <= MOST_ELEMENTS, "a tensor is empty, or too large")
        values = super().shares(shape)
        if self.chosen["extreme"]:
            values = 0.5 + np.copysign(np.abs(2 * values - 1) ** 0.1, values - 0.5) / 2
        return (values - values.min()) / np.ptp(values) if values.size > 3 else values

    def values(self, shape: Sequence[int], low: float = -2.0, high: float = 2.0, *, constant: bool = False) -> Port:
        gain = self.gain * (self.chosen["other_magnitude"] if self.operands else 1)
        self.operands += 1
        gain *= _SKEW**self.operands
        low, high = low * gain, high * gain
        if constant or self._source == "none":
            return super().values(shape, low, high, constant=constant)
        source, self._source = self._source, "none"
        if source.startswith("Pad"):
            padding = [(0, 0), (1, 1), (1, 1), (0, 0)] if source == "Pad" else [(0, 0), (0, 0), (0, 0), (1, 2)]
            inner = [size - sum(sides) for size, sides in zip(shape, padding, strict=True)]
            # Mostly negative, so that the zeros show in a maximum, unless a clamp would then hide all.
            x = super().values(
                inner, *((2 * low, high / 2) if low < 0 and self.chosen["fused"] == "none" else (low, high))
            )
            return self.add("Pad", x, padding=tuple(padding), mode="Constant", value=0.0)
        return self.neighbour(source, super().values(shape, low, high))

    def neighbour(self, kind: str, x: Port) -> Port:
        channels = self.shape(x)[-1]
        if kind in _ACTIVATIONS:
            return self.add("Activation", x, **_ACTIVATIONS[kind])  # type: ignore[arg-type]
        if kind in _WITH_CONSTANTS:
            return self.add(kind, x, self.constant(self.drawn((channels,), 0.5, 2)))
        weights = drawn_weights(self, (channels, 1, 1, channels), channels, True)
        return self.add(kind, x, weights=weights, padding=NO_PADDING, stride=(1, 1), dilation=(1, 1), layout="NHWC")


def sketched(recipe: Recipe, layout: str = "NHWC") -> tuple[Case, int]:
    """In float32, with the id of the operator's own layer."""
    net, found = _Builder(recipe), cases_of(recipe.type)
    try:
        last = found.build(net, **{name: recipe[name] for name in found.choices})
        own = Port(max(layer.id for layer in net.layers.values() if layer.type == recipe.type))
        require(net.operands > 1 or net.chosen["other_magnitude"] == 1, "it has one operand")
        if net.chosen["fused"] != "none":
            last = net.neighbour(net.chosen["fused"], last)
            for port in (own, last):
                net.edit(port.layer, operator=Operator(0, recipe.type))
        outputs, reader = list(net.ports(last)), net.chosen["reader"]
        if reader != "none":
            outputs.append(net.neighbour("Multiplication" if reader == _SHOWN else reader, last))
        graph = net.finish(*outputs[reader not in ("none", _SHOWN) :])
        sizes = (info.size for layer in graph for info in layer.outputs)
        require(all(size is None or 0 < size <= MOST_ELEMENTS for size in sizes), "a tensor is empty, or too large")
    except (UnsupportedLayer, *IMPOSSIBLE) as error:
        raise Invalid(str(error)) from error
    case = Case(graph, tuple(net.fed))
    is_image = graph[own.layer].params.get("layout") == "NHWC" and len(net.shape(own)) == 4
    return _with_channels_first(case) if is_image and layout == "NCHW" else case, own.layer


def _with_channels_first(case: Case) -> Case:
    """Of an operator on images, with any of the neighbours that `_Builder` gives it."""

    def moved(sizes: Sequence[Any]) -> tuple[Any, ...]:
        return (sizes[0], sizes[3], *sizes[1:3]) if len(sizes) == 4 else tuple(sizes)

    def turned(tensor: Tensor) -> Tensor:
        images = tensor.data.reshape((1, 1, 1, *tensor.shape)[-4:])
        return Tensor(np.ascontiguousarray(images.transpose(0, 3, 1, 2)))

    layers = []
    for layer in case.graph:
        changed = replace(layer, outputs=tuple(info.shaped(moved(info.shape or ())) for info in layer.outputs))
        if layer.type == "Constant":
            value = turned(layer.weights["value"])
            changed = replace(layer, outputs=(value.info,), weights={"value": value})
        elif "layout" in layer.params:
            changed = replace(changed, params={**layer.params, "layout": "NCHW"})
        elif "padding" in layer.params:
            changed = replace(changed, params={**layer.params, "padding": moved(layer.params["padding"])})
        layers.append(changed)
    return Case(Graph(layers), tuple(map(turned, case.inputs)))


def built(recipe: Recipe, layout: str = "NHWC") -> tuple[Case, int]:
    """In its own type."""
    case, own = sketched(recipe, layout)
    chosen = {name: values[0] for name, values in GENERAL.items()} | dict(recipe.changed)
    scheme = Scheme(**{each.name: chosen[each.name] for each in fields(Scheme)})
    try:
        result = replay(case.graph, input_ports(case.graph, {k: each.real for k, each in enumerate(case.inputs)}))
        require(not result.unsupported, "replay cannot run it")
        real = (values for port, values in result.values.items() if _is_float(case, port))
        require(all(np.abs(values).max(initial=0) < _LARGEST for values in real), "its values are too large")
        if recipe.dtype != "float32":
            layer = case.graph[own]
            require(not traits(layer).recurrent, "nothing says how its state is quantized")
            converts = traits(layer).elementwise and len(layer.inputs) == 1 and not _is_real(layer.outputs[0])
            require(not converts, "converters dequantize its input first")
            return quantized(case, result.values, TYPES[recipe.dtype], scheme), own
        return with_int8_weights(case, scheme) if chosen["int8_weights"] else case, own
    except (UnsupportedLayer, *IMPOSSIBLE) as error:
        raise Invalid(str(error)) from error


def _is_real(info: TensorInfo) -> bool:
    return bool(info.quantization) or info.dtype is DataType.FLOAT32


def _is_float(case: Case, port: Port) -> bool:
    return case.graph.info(port).dtype is DataType.FLOAT32
