"""What can be read off a layer of any model. A bug's condition speaks only of these, so it holds beyond its cases.

The names are stored in bugs.json, and docs/reference/conform.md lists them.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nndump.core import Graph, Layer, Port, TensorInfo
from nndump.ops import kind_of, traits
from nndump.ops.base import IMPOSSIBLE, blank
from nndump.ops.record import sum_length
from nndump.ops.windows import spans

Value = bool | int | float | str
Facts = Mapping[str, Value]
_Found = Iterator[tuple[str, Value]]

PEAK, SATURATION = OF_THE_REQUEST = ("largest input value", "saturating output")  # Known of a case, and not of a model.
NO_SOURCE, NO_READER = "the model's input", "the model's output"

_NO_OPERATORS = ("Input", "Output", "Constant", "Variable", "Assign")
_ORDINALS = ("input", "second input", "third input")
_SIDES = ("top", "bottom", "left", "right")
# By the rank, from the first axis. Those of a higher rank have no names but their first and their last three.
_AXES = {1: ("channels",), 2: ("batch", "channels"), 3: ("batch", "width", "channels")}


class Unit(NamedTuple):
    """What a device has one kernel for, as a rule."""

    type: str
    function: str  # As `kind_of` gives it.
    dtype: str

    @property
    def title(self) -> str:
        return self.type if self.function == self.type else f"{self.type} {self.function}"


class Subject(NamedTuple):
    """An operator, as a condition sees it."""

    unit: Unit
    facts: Facts


def is_fact(name: str) -> bool:
    """Whether it is spelt as one. Each parameter of each operator gives facts, so there is no list of them."""
    return re.fullmatch(r"[a-z][a-z\d' ]{0,79}", name) is not None


def working_layers(graph: Graph) -> list[Layer]:
    """Fused activations are a part of the layers before them."""
    return [layer for layer in graph if layer.type not in _NO_OPERATORS and not is_fused(graph, layer)]


def unit_of(graph: Graph, layer: Layer) -> Unit:
    """Its type is that of the first tensor that holds real numbers, and is no constant."""
    infos = [graph.info(port) for port in layer.inputs]
    varying = [graph.info(port) for port in layer.inputs if not _is_constant(graph, port)]
    real = (info for info in (*varying, *infos, *layer.outputs) if _is_real(info))
    dtype = next(real, (infos or layer.outputs)[0]).dtype
    return Unit(layer.type, kind_of(layer), dtype.numpy.name if dtype else "unknown")


def subject(graph: Graph, layer: Layer) -> Subject:
    infos = [graph.info(port) for port in layer.inputs]
    last = next((each for each in graph.consumers(layer.id) if is_fused(graph, each)), layer)
    found = (
        *_parameters(layer, infos),
        *_weights(layer, infos),
        *_window(layer, infos),
        *_activation(layer, last),
        *_operands(graph, layer),
        *_broadcasting(graph, layer),
        *_whole_numbers(graph, layer),
        *_tensor("output", last.outputs[0], layer),
        *_types(infos, last.outputs[0]),
        *_ratios(layer, infos, last.outputs[0]),
        *_neighbours(graph, layer, last),
    )
    return Subject(unit_of(graph, layer), dict(found))


def _is_real(info: TensorInfo) -> bool:
    return bool(info.quantization or (info.dtype and info.dtype.is_float))


def is_fused(graph: Graph, layer: Layer) -> bool:
    if layer.type != "Activation" or not layer.operator:
        return False
    return graph[layer.inputs[0].layer].operator == layer.operator


def _is_constant(graph: Graph, port: Port) -> bool:
    return graph[port.layer].type == "Constant"


def _shape(info: TensorInfo) -> tuple[int, ...]:
    return () if info.scalar else info.known_shape or ()


def _axis_names(rank: int, layer: Layer) -> Sequence[str]:
    if rank == 4 and layer.params.get("layout") == "NCHW":
        return "batch", "channels", "height", "width"
    if rank < 4:
        return _AXES.get(rank, ())
    return "batch", *(f"axis {axis}" for axis in range(1, rank - 3)), "height", "width", "channels"


def _rounded(number: float) -> float:
    """To the digits that float32 keeps, so that a number is the same in every format."""
    return float(f"{number:.6g}")


def _tensor(role: str, info: TensorInfo, layer: Layer) -> _Found:
    if info.known_shape is not None:
        shape = _shape(info)
        yield f"{role} rank", len(shape)
        sizes = dict(zip(_axis_names(len(shape), layer), shape, strict=True))
        yield from ((f"{role} {name}", size) for name, size in sizes.items())
        yield f"{role} elements", math.prod(shape)
        if len(shape) == 4:
            yield f"{role} pixels", sizes["height"] * sizes["width"]
        if shape and role == "constant":  # A backend may take the first axis for a batch, whatever the rank.
            yield f"{role} first axis", shape[0]
        if len(shape) > 1 and role == _ORDINALS[0]:  # Names follow the rank, and a kernel may go by position.
            yield from ((f"{role} axis 1", shape[1]), (f"{role} last axis but one", shape[-2]))
    if info.quantization and info.dtype and info.step:
        yield f"{role} zero point", info.quantization.zero_point
        yield f"{role} steps below zero", info.quantization.zero_point - int(info.dtype.limits[0])
        yield f"{role} scale", _rounded(info.step)


def _types(infos: Sequence[TensorInfo], output: TensorInfo) -> _Found:
    """Of an operator that changes the type."""
    if infos and infos[0].dtype and output.dtype and infos[0].dtype.numpy != output.dtype.numpy:
        yield from (("input type", infos[0].dtype.numpy.name), ("output type", output.dtype.numpy.name))


def _operands(graph: Graph, layer: Layer) -> _Found:
    infos = [graph.info(port) for port in layer.inputs]
    constants = [graph.info(port) for port in layer.inputs if _is_constant(graph, port)]
    if len(infos) > 1:
        yield "inputs", len(infos)
        yield "constant operand", bool(constants)
        if len(infos) > 2 or not traits(layer).elementwise:
            yield "constant last operand", _is_constant(graph, layer.inputs[-1])
        yield "repeated operand", len(set(layer.inputs)) < len(infos)
        sources = (port for each in layer.inputs for port in graph[each.layer].inputs)
        yield "operand made from another", not set(layer.inputs).isdisjoint(sources)
        yield "unlike shapes", len(set(map(_shape, infos))) > 1
        yield "unlike ranks", len({len(_shape(info)) for info in infos}) > 1
        yield "lowest rank", min(len(_shape(info)) for info in infos)
        varying = [len(_shape(graph.info(port))) for port in layer.inputs if not _is_constant(graph, port)]
        if varying:
            yield "lowest varying rank", min(varying)
            sizes = (math.prod(_shape(graph.info(port))) for port in layer.inputs if not _is_constant(graph, port))
            yield "fewest varying values", min(sizes)
        if varying and constants:
            yield "constant rank beyond the others", len(_shape(constants[0])) - max(varying)
        for role, port in zip(_ORDINALS, layer.inputs, strict=False):
            yield f"constant {role}", _is_constant(graph, port)
            yield f"broadcast {role}", _shape(graph.info(port)) != _shape(layer.outputs[0])
    for info in constants[:1]:
        yield from _tensor("constant", info, layer)
    for role, info in zip(_ORDINALS[:2], infos, strict=False):
        yield from _tensor(role, info, layer)
    if infos and len(shape := _shape(infos[0])) >= 4:
        by_name = dict(zip(_axis_names(len(shape), layer), shape, strict=True))
        yield "input height less width", by_name["height"] - by_name["width"]
        yield "input height less channels", by_name["height"] - by_name["channels"]


def _broadcasting(graph: Graph, layer: Layer) -> _Found:
    """Whichever operand is the smaller."""
    output = _shape(layer.outputs[0])
    if layer.type == "BatchMatMul":
        stacks = [math.prod(_shape(graph.info(port))[:-2]) for port in layer.inputs[:2]]
        yield from ((f"{role} matrices", count) for role, count in zip(_ORDINALS, stacks, strict=False))
    if len(layer.inputs) < 2 or not traits(layer).elementwise or not output:
        return
    shapes = {port: _shape(graph.info(port)) for port in layer.inputs}
    varying = [shape for port, shape in shapes.items() if not _is_constant(graph, port)]
    yield "fewest values", min(map(math.prod, shapes.values()))
    yield "broadcast varying operand", any(math.prod(shape) < math.prod(output) for shape in varying)
    yield "unlike varying ranks", len(set(map(len, varying))) > 1
    spread = [((1,) * len(output) + shape)[-len(output) :] for shape in shapes.values()]
    for axis, name in enumerate(_axis_names(len(output), layer)):
        yield f"broadcast along {name}", any(shape[axis] < output[axis] for shape in spread)


def _whole_numbers(graph: Graph, layer: Layer) -> _Found:
    """Some operators take their axes as a small constant, and not as a parameter."""
    stored = (graph[port.layer].weights.get("value") for port in layer.inputs[1:] if _is_constant(graph, port))
    numbers = next((each for each in stored if each and not _is_real(each.info) and 0 < each.data.size <= 6), None)
    if numbers and (rank := len(_shape(graph.info(layer.inputs[0])))):
        axes = {int(each) % rank for each in numbers.data.flat if -rank <= int(each) < rank}
        yield from ((f"{name} named by the constant", k in axes) for k, name in enumerate(_axis_names(rank, layer)))


def _ratios(layer: Layer, infos: Sequence[TensorInfo], output: TensorInfo) -> _Found:
    steps = [info.step for info in infos if info.step]
    if len(steps) > 1:
        yield "ratio of input scales", _rounded(max(steps) / min(steps))
        yield "input scale over the second", _rounded(steps[0] / steps[1])
    zero_points = {info.quantization.zero_point for info in (*infos, output) if info.quantization}
    if steps and output.step:
        yield "input scale over output scale", _rounded(steps[0] / output.step)
        yield "unlike zero points", len(zero_points) > 1
    if infos and (before := _shape(infos[0])) and (after := _shape(output)):
        yield "change of rank", len(after) - len(before)
        old, new = (dict(zip(_axis_names(len(each), layer), each, strict=True)) for each in (before, after))
        for name in ("channels", "height", "width"):
            if old.get(name) and name in new and len(before) == len(after) and before != after:
                yield f"growth of {name}", _rounded(new[name] / old[name])
                yield f"fractional growth of {name}", bool(new[name] % old[name])


def _activation(layer: Layer, last: Layer) -> _Found:
    yield "fused activation", last is not layer
    name = "none" if last is layer else kind_of(last)
    if last is not layer and (last.params.get("a") or last.params.get("b")):
        name += f"({last.params.get('b', 0):g}, {last.params.get('a', 0):g})"
    yield "activation", name


def _weights(layer: Layer, infos: Sequence[TensorInfo]) -> _Found:
    axes, weights = traits(layer).weight_axes, layer.weights.get("weights")
    if not axes or not weights:
        return
    bias = layer.weights.get("bias")
    yield "bias", bool(bias and bias.data.any())  # A format may store zeros for none.
    yield "weight type", weights.dtype.numpy.name if weights.dtype.bits >= 8 else f"{weights.dtype.bits} bits"
    if len(weights.shape) == 4:
        yield from _pair("kernel", weights.shape[1:3])
        shape = _shape(infos[0])
        channels = dict(zip(_axis_names(len(shape), layer), shape, strict=True)).get("channels", 0)
        if channels and axes == "1HWC":
            yield "multiplier", weights.shape[3] // channels
        elif channels:
            yield "groups", channels // weights.shape[3]
    elif infos[0].size:
        yield "rows", infos[0].size // weights.shape[-1]
        yield "flattened input", _shape(infos[0])[-1:] != weights.shape[-1:]
    if quantization := weights.info.quantization:
        stored = weights.data
        yield "weight scale for each channel", len(quantization.scales) > 1
        yield "weight zero point", quantization.zero_point
        ends = (int(stored.min()), int(stored.max()))
        yield "largest stored weight", max(abs(end - quantization.zero_point) for end in ends)


def _window(layer: Layer, infos: Sequence[TensorInfo]) -> _Found:
    try:
        if (terms := sum_length(layer, [blank(_shape(info)) for info in infos])) > 1 or traits(layer).weight_axes:
            yield "terms in a sum", terms
        if not traits(layer).windowed:
            return
        weights = layer.weights.get("weights")
        kernel = weights.shape[1:3] if weights else layer.params["size"]
        reach, stride = spans(kernel, layer.params.get("dilation", (1, 1))), layer.params["stride"]
        shape, padding = _shape(infos[0]), layer.params["padding"]
        sizes = dict(zip(_axis_names(len(shape), layer), shape, strict=True))
        room = [sizes["height"] + sum(padding[:2]) - reach[0], sizes["width"] + sum(padding[2:]) - reach[1]]
        yield "stride beyond the window", any(step > span for step, span in zip(stride, reach, strict=True))
        yield "overlapping windows", any(step < span for step, span in zip(stride, reach, strict=True))
        yield "unread border", any(left % step for left, step in zip(room, stride, strict=True))
        yield "window over the whole image", not any(room)
        yield "dilated kernel", tuple(reach) != tuple(kernel)
    except IMPOSSIBLE:  # Its shapes are not all known.
        return


def _pair(name: str, pair: Sequence[int]) -> _Found:
    yield name, max(pair)
    yield f"least {name}", min(pair)
    yield f"{name} height", pair[0]
    yield f"{name} width", pair[1]
    yield f"uneven {name}", pair[0] != pair[1]
    yield f"{name} height less width", pair[0] - pair[1]
    yield f"{name} area", pair[0] * pair[1]


def _parameters(layer: Layer, infos: Sequence[TensorInfo]) -> _Found:
    shape = _shape(infos[0]) if infos else ()
    for key, value in layer.params.items():
        name = key.replace("_", " ").lower()
        if isinstance(value, bool | str):
            yield name, value
        elif isinstance(value, int | np.integer):
            yield name, int(value)
        elif isinstance(value, float | np.floating) and math.isfinite(value):
            yield name, _rounded(float(value))
        elif isinstance(value, tuple) and value:
            yield from _sequence(name, value, shape, layer)
    for end in (each for each in ("begin", "end") if f"{each}_mask" in layer.params):
        places = enumerate(zip(layer.params[end], shape, strict=False))
        inner = (axis for axis, (place, size) in places if place not in (0, size, -size))
        yield f"{end} mask in effect", any(layer.params[f"{end}_mask"] >> axis & 1 for axis in inner)
    if isinstance(axis := layer.params.get("axis"), int) and shape:
        yield "axis from the last", len(shape) - 1 - axis
        yield from (("length of the axis", size) for size in shape[axis : axis + 1])
    if len(layer.outputs) > 1:
        yield "outputs", len(layer.outputs)
        yield "unlike outputs", len(set(map(_shape, layer.outputs))) > 1


def _sequence(name: str, value: tuple[Any, ...], shape: tuple[int, ...], layer: Layer) -> _Found:
    names = _axis_names(len(shape), layer)
    try:
        numbers = np.array(value, np.int64)
    except IMPOSSIBLE:
        return
    if name == "axes":
        yield "axes", ",".join(map(str, value))
        yield "number of axes", len(value)
        yield "gap between the axes", max(value) - min(value) >= len(value)
        if len(value) < len(shape) or len(_shape(layer.outputs[0])) < len(shape) or "keep_dims" in layer.params:
            yield from ((f"{each} among the axes", axis in value) for axis, each in enumerate(names))
            yield from ((f"axis {axis} among the axes", axis in value) for axis in range(4))
        else:
            yield from ((f"{each} moved", value[axis] != axis) for axis, each in enumerate(names))
    elif numbers.shape == (2,) and (len(shape) != 2 or "layout" in layer.params):
        yield from _pair(name, numbers.tolist())
    elif numbers.shape == (4,) and name == "padding":
        yield name, int(numbers.max())
        yield "uneven padding", bool((numbers[::2] != numbers[1::2]).any())
        yield from (("padding before", int(numbers[::2].max())), ("padding after", int(numbers[1::2].max())))
        yield from ((f"{name} {side}", int(size)) for side, size in zip(_SIDES, numbers, strict=True))
    else:
        yield name, int(numbers.max())
        yield f"least {name}", int(numbers.min())
        is_sides = name in ("padding", "crops") and numbers.ndim == 2
        if is_sides:
            yield from ((f"{name} before", int(numbers[:, 0].max())), (f"{name} after", int(numbers[:, 1].max())))
            yield f"uneven {name}", bool((numbers[:, 0] != numbers[:, 1]).any())
        # A row for each axis, or else for each output.
        along = numbers if numbers.ndim == 1 else numbers.sum(1) if is_sides else numbers.max(0)
        if len(along) == len(shape):
            yield from ((f"{name} of {each}", int(size)) for each, size in zip(names, along, strict=True))
            yield from ((f"{name} of axis {axis}", int(size)) for axis, size in enumerate(along[:3]))
            for each, (before, after) in zip(names, numbers.tolist(), strict=True) if is_sides else ():
                yield from ((f"{name} before {each}", before), (f"{name} after {each}", after))
                yield f"uneven {name} of {each}", before != after
            if is_sides and along.any():
                yield "shortest padded axis", min(size for size, more in zip(shape, along, strict=True) if more)


def _neighbours(graph: Graph, layer: Layer, last: Layer) -> _Found:
    """A backend may fuse an operator with the one before it or after it."""
    sources = [graph[port.layer] for port in layer.inputs if not _is_constant(graph, port)]
    sources = [graph[each.inputs[0].layer] if is_fused(graph, each) else each for each in sources]
    source = next((each for each in sources if each.type not in _NO_OPERATORS), None)
    yield "source", source.type if source else NO_SOURCE
    if source:
        own = _parameters(source, [graph.info(port) for port in source.inputs])
        yield from ((f"source's {name}", value) for name, value in own)
    readers = [each for each in graph.consumers(last.id) if each.type != "Output"]
    yield "reader", readers[0].type if len(readers) == 1 else "several" if readers else NO_READER
    if len(readers) == 1:
        yield "reader's function", kind_of(readers[0])
    ports = [
        {port for each in some for port in each.inputs if port.layer == last.id} for some in (readers, graph.outputs)
    ]
    if not ports[0].isdisjoint(ports[1]):  # No condition should rest on the lack of it.
        yield "output that is also read", True
