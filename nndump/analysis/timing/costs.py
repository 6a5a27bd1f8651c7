"""How much arithmetic and memory a layer needs, whatever kernel runs it."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from nndump.core import Graph, Layer, Port
from nndump.core.graph import PLUMBING


class Cost(NamedTuple):
    macs: int
    ops: int  # Two for each MAC, and one for each other sum, product, comparison or function value.


_OPS_PER_OUTPUT = {
    **dict.fromkeys(("Addition", "Subtraction", "Multiplication", "Division", "Maximum", "Minimum", "Floor"), 1),
    **dict.fromkeys(("Activation", "Prelu", "ElementwiseBinary", "ElementwiseUnary", "Comparison", "LogicalBinary"), 1),
    **dict.fromkeys(("Quantize", "Dequantize", "BatchNormalization"), 2),
    **dict.fromkeys(("Softmax", "LogSoftmax", "L2Normalization"), 3),
    **dict.fromkeys(("Input", "Output", "Constant", "Cast", "Fill", "Shape", "Rank", *PLUMBING), 0),
    **dict.fromkeys(("Reshape", "Permute", "Transpose", "Concat", "Splitter", "Stack", "Pad", "Tile", "ReverseV2"), 0),
    **dict.fromkeys(("Slice", "StridedSlice", "Gather", "GatherNd", "ChannelShuffle"), 0),
    **dict.fromkeys(("SpaceToDepth", "DepthToSpace", "SpaceToBatchNd", "BatchToSpaceNd"), 0),
    "InstanceNormalization": 6,
}


def total_cost(graph: Graph, layers: Iterable[Layer]) -> Cost | None:
    """None if the cost of any layer is unknown, as that of a compiled `ethos-u` operator is."""
    macs = ops = 0
    for layer in layers:
        if (cost := _cost(graph, layer)) is None:
            return None
        macs, ops = macs + cost.macs, ops + cost.ops
    return Cost(macs, ops)


def _cost(graph: Graph, layer: Layer) -> Cost | None:
    if _OPS_PER_OUTPUT.get(layer.type) == 0:
        return Cost(0, 0)
    shapes = [info.known_shape for info in (*layer.outputs[:1], *map(graph.info, layer.inputs))]
    known = [shape for shape in shapes if shape and all(shape)]
    if not layer.outputs or not layer.inputs or len(known) < len(shapes):
        return None
    output, *inputs = known
    size = math.prod(output)
    if (macs := _macs(layer, inputs, output)) is not None:
        biased = "bias" in layer.weights or len(inputs) > 2 or bool(layer.params.get("bias_enabled"))
        return Cost(macs, 2 * macs + size * (biased + ("fused_function" in layer.params)))
    if layer.type in ("Mean", "Reduce", "ArgMinMax"):
        return Cost(0, math.prod(inputs[0]))
    each = _ops_per_output(layer)
    return None if each is None else Cost(0, each * size)


def _ops_per_output(layer: Layer) -> int | None:
    size = layer.params.get("size")
    if layer.type == "Pooling2d" and size:
        return int(math.prod(size))
    if layer.type == "Normalization" and size:
        return 2 * int(size) + 4
    if layer.type == "Resize":
        return 9 if layer.params.get("method") == "Bilinear" else 0  # Three interpolations.
    return _OPS_PER_OUTPUT.get(layer.type)


def _macs(layer: Layer, inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int | None:
    size = math.prod(output)
    if layer.type == "FullyConnected":
        return math.prod(inputs[0]) * output[-1]
    if layer.type == "BatchMatMul" and len(inputs[0]) > 1:
        flipped = layer.params.get("transpose_x") or layer.params.get("adjoint_x")
        return size * inputs[0][-2 if flipped else -1]
    if not layer.type.endswith("Convolution2d") or len(inputs[0]) != 4 or len(output) != 4:
        return None
    channel = 1 if layer.params.get("layout") == "NCHW" else 3
    if "weights" in layer.weights or len(inputs) > 1:
        weights = math.prod(layer.weights["weights"].shape if "weights" in layer.weights else inputs[1])
    elif "kernel" in layer.params:  # A DOT prints the kernel's size, and has no weights.
        weights = math.prod(layer.params["kernel"]) * inputs[0][channel] * output[channel]
    else:
        return None
    # Every weight is used once at each place of the output, or of the input where the convolution is transposed.
    walked = inputs[0] if layer.type == "TransposeConvolution2d" else output
    return weights * (math.prod(walked) // walked[channel])


def weight_bytes(graph: Graph, layers: Sequence[Layer]) -> int | None:
    """Weights, biases and constant inputs. A constant counts once, however many of the layers read it."""
    if graph.structure_only:
        return None
    read = {graph[port.layer] for layer in layers for port in layer.inputs}
    holders = {*layers, *(layer for layer in read if layer.type == "Constant")}
    return sum_known(tensor.info.nbytes for layer in holders for tensor in layer.weights.values()) or 0


def _results(graph: Graph, layers: Sequence[Layer]) -> list[Port]:
    """The outputs that are stored: not those that only the same operator's next layer reads."""
    inner = {port for layer in layers for port in layer.inputs}
    ports = (Port(layer.id, slot) for layer in layers for slot in range(len(layer.outputs)))
    return [port for port in ports if port not in inner]


def output_bytes(graph: Graph, layers: Sequence[Layer]) -> int | None:
    sizes = [graph.info(port).nbytes for port in _results(graph, layers)]
    return None if None in sizes else sum_known(sizes) or 0


def peak_bytes(graph: Graph, steps: Sequence[Sequence[Layer]]) -> int | None:
    """The most that tensors take at once, if each lives from its writer to its last reader and none is overwritten."""
    born = {Port(layer.id): 0 for layer in graph.inputs if layer.outputs}
    born |= {port: at for at, layers in enumerate(steps) for port in _results(graph, layers)}
    last = born | {port: at for at, layers in enumerate(steps) for layer in layers for port in layer.inputs}
    last |= {port: len(steps) - 1 for layer in graph.outputs for port in layer.inputs}
    changes = [0] * (len(steps) + 1)
    for port, start in born.items():
        if (size := graph.info(port).nbytes) is None:
            return None
        changes[start] += size
        changes[last[port] + 1] -= size
    return max(accumulate(changes))


def sum_known(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
