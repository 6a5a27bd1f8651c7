"""A .tflite file as a Graph. An operator's layer has the operator's index as its id."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nndump.core import FormatError, Graph, NndumpError, Port
from nndump.formats.tflite.decoding import Subgraphs
from nndump.formats.tflite.operands import Operand, allowed
from nndump.formats.tflite.wiring import Wiring

Shapes = Sequence[tuple[int, ...]]


def read_tflite(path: Path, input_shapes: Shapes | None = None) -> Graph:
    """The main subgraph, as the NNAPI driver would convert it, with the subgraphs that it calls written out in it.

    With `input_shapes`, it is the graph that LiteRT runs once the inputs are resized to those.
    """
    return read_with_ports(path, input_shapes)[0]


def read_with_ports(path: Path, input_shapes: Shapes | None = None) -> tuple[Graph, dict[int, Port]]:
    """`read_tflite`'s graph, and where in it each tensor of the main subgraph is, by the tensor's index."""
    subgraphs = Subgraphs(path)
    stored = subgraphs[0].inputs
    inputs = stored if input_shapes is None else _resized(path, stored, input_shapes)
    wiring = Wiring(subgraphs, resized=any(new.shape != old.shape for new, old in zip(inputs, stored, strict=True)))
    try:
        ports = wiring.wire(inputs)
        return Graph(wiring.layers), ports
    except FormatError:
        raise
    except NndumpError as error:
        raise FormatError(path, str(error), "subgraph 0") from error


def tensor_ports(path: Path) -> dict[int, Port]:
    """Where in `read_tflite`'s graph each tensor that an operator writes is, by the tensor's index."""
    graph, ports = read_with_ports(path)
    return {index: port for index, port in ports.items() if graph[port.layer].operator}


def _resized(path: Path, inputs: Sequence[Operand], shapes: Shapes) -> tuple[Operand, ...]:
    if len(shapes) != len(inputs):
        raise NndumpError(f"{path}: takes {len(inputs)} inputs, and {len(shapes)} shapes were given.")
    for index, (stored, shape) in enumerate(zip(inputs, shapes, strict=True)):
        if len(shape) != stored.rank or not allowed(shape):
            raise NndumpError(f"{path}: Input{index}, {stored.info}, cannot be resized to {list(shape)}.")
    pairs = zip(inputs, shapes, strict=True)
    return tuple(replace(stored, info=replace(stored.info, shape=tuple(shape))) for stored, shape in pairs)
