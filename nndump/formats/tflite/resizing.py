"""A .tflite whose inputs are given their sizes at run time, as a copy in which those sizes are stored.

Whatever reads or runs a model can then take the copy, and needs to know nothing of resizing.
"""

import math
import struct
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from nndump.core import DataType, Graph, Layer, Port
from nndump.core.ops import OPS
from nndump.core.tensor import squeezed
from nndump.formats.tflite.decoding import decode
from nndump.formats.tflite.operands import allowed
from nndump.formats.tflite.reader import read_tflite, read_with_ports

Shape = tuple[int, ...]

_SHAPE_FIELD = 4  # Its place in a tensor's vtable.


def sized_for(path: Path, given: Sequence[Shape | None], *, any_size: bool = False, stacks: bool = True) -> Path:
    """A copy of the model that takes inputs of these shapes, or `path` if it need not or cannot be resized.

    A file that states no shape is flat, and one of which nothing is known is None. `any_size` resizes even what the
    model calls fixed, as LiteRT does when asked. With `stacks`, a batch that can be run row by row needs no copy.
    """
    inputs = decode(path).inputs
    if len(given) != len(inputs):
        return path
    shapes = []
    for operand, shape in zip(inputs, given, strict=True):
        free = (-1,) * operand.rank if any_size and not operand.info.scalar else operand.signature or operand.shape
        if shape is None or squeezed(shape) in (squeezed(operand.shape), [operand.info.size]):
            shapes.append(operand.shape)
        elif fitted := _fitted(shape, free):
            shapes.append(fitted)
        else:
            return path
    if shapes == [operand.shape for operand in inputs] or (stacks and _is_stack(path, shapes)):
        return path
    state = path.stat()
    return Path(_written(path, tuple(shapes), (state.st_size, state.st_mtime_ns)).name, path.name)


def _fitted(shape: Shape, signature: Shape) -> Shape | None:
    """`shape` in the signature's rank. It may be flat, or lack a batch of 1."""
    if len(shape) == 1 < len(signature):
        return _unflattened(shape[0], signature)
    shape = (1, *shape) if len(shape) == len(signature) - 1 else shape
    fits = len(shape) == len(signature) and all(free in (-1, size) for free, size in zip(signature, shape, strict=True))
    return shape if fits and all(shape) else None


def _unflattened(values: int, signature: Shape) -> Shape | None:
    """A batch that is left open is taken as 1, since a longer one cannot be told from a wider type."""
    sizes = (abs(signature[0]), *signature[1:])
    others = abs(math.prod(sizes))
    if sizes.count(-1) != 1 or not values or not others or values % others:
        return None
    return tuple(values // others if size == -1 else size for size in sizes)


def _is_stack(path: Path, shapes: Sequence[Shape]) -> bool:
    """Whether inputs of these shapes are only a batch of requests, each of which can as well be run alone."""
    stored, rows = [operand.shape for operand in decode(path).inputs], shapes[0][0]
    if any(old[0] != 1 or new != (rows, *old[1:]) for old, new in zip(stored, shapes, strict=True)):
        return False
    if not all(map(allowed, shapes)):
        return True
    graph = read_tflite(path, shapes)
    varying = graph.downstream(*(layer.id for layer in graph.inputs))
    return not any(_mixes_rows(layer, rows) for layer in graph if layer.id in varying)


def _mixes_rows(layer: Layer, rows: int) -> bool:
    # Converters compute shapes in int32, and those have no batch.
    shapes = [info.known_shape for info in layer.outputs if info.dtype is not DataType.SIGNED32]
    along_rows = layer.params.get("axis") == 0 or layer.params.get("time_major")
    return any(shape and (along_rows or shape[0] % rows) for shape in shapes)


@cache
def _written(path: Path, shapes: tuple[Shape, ...], version: tuple[int, int]) -> tempfile.TemporaryDirectory[str]:
    """A folder that holds the copy under the model's name, and lasts as long as the process."""
    import tflite

    graph, ports = read_with_ports(path, shapes)
    content = bytearray(path.read_bytes())
    subgraph = tflite.Model.GetRootAs(bytes(content)).Subgraphs(0)
    for index, port in ports.items():
        _store_shape(content, subgraph.Tensors(index), graph, port)
    home = tempfile.TemporaryDirectory(prefix="nndump-")
    Path(home.name, path.name).write_bytes(content)
    return home


def _store_shape(content: bytearray, tensor: Any, graph: Graph, port: Port) -> None:
    """In place, since resizing changes no rank. All else in the file stays where it is."""
    layer, shape, rank = graph[port.layer], graph.info(port).known_shape, tensor.ShapeLength()
    if not rank or layer.type == "Constant":
        return
    start = tensor._tab.Vector(tensor._tab.Offset(_SHAPE_FIELD))
    if shape and len(shape) == rank:
        struct.pack_into(f"<{rank}i", content, start, *shape)
    elif not shape and layer.type not in OPS:
        struct.pack_into("<I", content, start - 4, 0)  # No shape, as converters store it for a custom operator.
