"""What each operator is like, apart from what it computes. Every operator that replay runs has a row in `OPS`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from nndump.core.graph import PLUMBING, Graph, Layer, Port
from nndump.core.tensor import Array


class Rounding(Enum):
    """How an integer kernel arrives at its output."""

    COPY = auto()  # Each output is an input value or a constant, though it may be stored at another scale.
    MULTIPLIER = auto()  # An exact sum or product is scaled once.
    COARSE = auto()  # By a table, an approximation or an integer division.


class Operands(Enum):
    FIXED = auto()  # There is one, or each has a role of its own.
    COMMUTATIVE = auto()
    ORDERED = auto()  # They are alike, so a backend can exchange them, and that changes the result.
    INDEXED = auto()  # Those after the first are indices, which are never narrowed to float16.


LSTMS = frozenset({"Lstm", "QLstm", "QuantizedLstm", "UnidirectionalSequenceLstm"})
RECURRENT = LSTMS | {"Rnn", "Svdf"}
"""Layer types that take a state besides their input, and give the next one."""

Terms = Callable[[Layer, Sequence[Array]], int]


@dataclass(frozen=True)
class OpSpec:
    """No field has a default, so that a new operator cannot get a wrong property by omission."""

    rounding: Rounding
    operands: Operands
    discontinuous: bool  # A hair's difference at a near tie makes a large one.
    windowed: bool  # It slides a window over an image, with `padding` as (top, bottom, left, right).
    weight_axes: str | None  # The order of the axes of `weights["weights"]`: `OHWI`, `1HWC` or `OI`.
    sum_length: Terms  # From the inputs, the most terms that are added up for one output element, bias aside.

    @property
    def channel_axis(self) -> int:
        """The axis of the weights that follows the output's channels."""
        return 3 if self.weight_axes == "1HWC" else 0


def _one(layer: Layer, inputs: Sequence[Array]) -> int:
    return 1


def _filter_shape(layer: Layer, inputs: Sequence[Array]) -> tuple[int, ...]:
    """In the order of `weight_axes`, whether the weights are constant or computed."""
    if "weights" in layer.weights:
        return layer.weights["weights"].shape
    shape = inputs[1].shape
    if layer.type == "FullyConnected":
        return shape if layer.params.get("transpose_weights") else shape[::-1]
    if layer.type != "DepthwiseConvolution2d" and layer.params["layout"] == "NCHW":
        return (shape[0], *shape[2:], shape[1])
    return shape


def _filter(layer: Layer, inputs: Sequence[Array]) -> int:
    return math.prod(_filter_shape(layer, inputs)[1:])


def _depthwise_filter(layer: Layer, inputs: Sequence[Array]) -> int:
    return math.prod(_filter_shape(layer, inputs)[1:3])


def _overlapping_filters(layer: Layer, inputs: Sequence[Array]) -> int:
    _, height, width, channels = _filter_shape(layer, inputs)
    rows, columns = layer.params["stride"]
    return int(math.ceil(height / rows) * math.ceil(width / columns) * channels)


def _inner_size(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(inputs[0].shape[-2 if layer.params.get("transpose_x") else -1])


def _window(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(math.prod(layer.params["size"]))


def _axes(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(math.prod(inputs[0].shape[axis] for axis in layer.params["axes"]))


def _axis(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(inputs[0].shape[layer.params["axis"]])


def _channels(layer: Layer, inputs: Sequence[Array]) -> int:
    shape = (1, 1, 1, *inputs[0].shape)
    return int(shape[-3 if layer.params["layout"] == "NCHW" else -1])


def _pixels(layer: Layer, inputs: Sequence[Array]) -> int:
    shape = inputs[0].shape
    return math.prod(shape[2:] if layer.params["layout"] == "NCHW" else shape[1:3])


def _neighbourhood(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(layer.params["size"] ** (2 if layer.params["channels"] == "Within" else 1))


def _corners(layer: Layer, inputs: Sequence[Array]) -> int:
    return 4


def _operands(layer: Layer, inputs: Sequence[Array]) -> int:
    return len(inputs)


def _rows(layer: Layer, inputs: Sequence[Array]) -> int:
    return len(inputs[0])


def _input_and_state(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(inputs[0].shape[-1] + inputs[1].shape[-1])


_COPY, _MULTIPLIER, _COARSE = Rounding
_FIXED, _COMMUTATIVE, _ORDERED, _INDEXED = Operands

# Columns: rounding, operands, discontinuous, windowed, weight axes, sum length.
_MOVE = OpSpec(_COPY, _FIXED, False, False, None, _one)
_CURVE = OpSpec(_COARSE, _FIXED, False, False, None, _one)
_STEPPED = OpSpec(_COARSE, _FIXED, True, False, None, _one)
_LOOK_UP = OpSpec(_COPY, _INDEXED, False, False, None, _one)
OPS: dict[str, OpSpec] = {
    "Convolution2d": OpSpec(_MULTIPLIER, _FIXED, False, True, "OHWI", _filter),
    "DepthwiseConvolution2d": OpSpec(_MULTIPLIER, _FIXED, False, True, "1HWC", _depthwise_filter),
    "TransposeConvolution2d": OpSpec(_MULTIPLIER, _FIXED, False, True, "OHWI", _overlapping_filters),
    "FullyConnected": OpSpec(_MULTIPLIER, _FIXED, False, False, "OI", _filter),
    "BatchMatMul": OpSpec(_MULTIPLIER, _ORDERED, False, False, None, _inner_size),
    "Addition": OpSpec(_MULTIPLIER, _COMMUTATIVE, False, False, None, _one),
    "Subtraction": OpSpec(_MULTIPLIER, _ORDERED, False, False, None, _one),
    "Multiplication": OpSpec(_MULTIPLIER, _COMMUTATIVE, False, False, None, _one),
    "Division": OpSpec(_COARSE, _ORDERED, False, False, None, _one),
    "Maximum": OpSpec(_COPY, _COMMUTATIVE, False, False, None, _one),
    "Minimum": OpSpec(_COPY, _COMMUTATIVE, False, False, None, _one),
    "ElementwiseBinary": OpSpec(_COARSE, _ORDERED, False, False, None, _one),
    "Comparison": OpSpec(_COARSE, _ORDERED, True, False, None, _one),
    "LogicalBinary": OpSpec(_COARSE, _COMMUTATIVE, False, False, None, _one),
    "Quantize": OpSpec(_MULTIPLIER, _FIXED, False, False, None, _one),
    **dict.fromkeys(("Activation", "ElementwiseUnary", "Prelu", "BatchNormalization", "Dequantize"), _CURVE),
    **dict.fromkeys(("Floor", "Cast", "ArgMinMax"), _STEPPED),
    "Pooling2d": OpSpec(_COARSE, _FIXED, False, True, None, _window),
    "Mean": OpSpec(_COARSE, _FIXED, False, False, None, _axes),
    "Reduce": OpSpec(_COARSE, _FIXED, False, False, None, _axes),
    "Softmax": OpSpec(_COARSE, _FIXED, False, False, None, _axis),
    "LogSoftmax": OpSpec(_COARSE, _FIXED, False, False, None, _axis),
    "InstanceNormalization": OpSpec(_COARSE, _FIXED, False, False, None, _pixels),
    "L2Normalization": OpSpec(_COARSE, _FIXED, False, False, None, _channels),
    "Normalization": OpSpec(_COARSE, _FIXED, False, False, None, _neighbourhood),
    "Resize": OpSpec(_COARSE, _FIXED, False, False, None, _corners),
    "AddN": OpSpec(_MULTIPLIER, _COMMUTATIVE, False, False, None, _operands),
    "CumulativeSum": OpSpec(_COARSE, _FIXED, False, False, None, _axis),
    "Rfft2d": OpSpec(_COARSE, _FIXED, False, False, None, _window),
    **dict.fromkeys(("ComplexPart", "Range"), _CURVE),
    **dict.fromkeys(("ScatterAdd", "SegmentReduce"), OpSpec(_COARSE, _INDEXED, False, False, None, _rows)),
    **dict.fromkeys(RECURRENT, OpSpec(_COARSE, _FIXED, False, False, None, _input_and_state)),
    **dict.fromkeys(("DetectionPostProcess", "NonMaxSuppression", "FakeQuantize"), _STEPPED),
    "TopK": OpSpec(_COPY, _INDEXED, True, False, None, _one),
    **dict.fromkeys(("Select", "If", "Where", "OneHot", "UpdateSlice", "SparseToDense", "BroadcastShapes"), _MOVE),
    **dict.fromkeys(("DynamicReshape", "DynamicPad", "DynamicTile", "BroadcastTo"), _LOOK_UP),
    **dict.fromkeys(("DynamicSlice", "DynamicStridedSlice"), _LOOK_UP),
    **dict.fromkeys(("Variable", "Assign", "Identity"), _MOVE),
    **dict.fromkeys(("Concat", "Stack"), OpSpec(_COPY, _ORDERED, False, False, None, _one)),
    **dict.fromkeys(("Gather", "GatherNd", "ReverseV2"), _LOOK_UP),
    **dict.fromkeys(("Reshape", "Permute", "Transpose", "Pad", "Tile", "ChannelShuffle"), _MOVE),
    **dict.fromkeys(("Splitter", "Slice", "StridedSlice"), _MOVE),
    **dict.fromkeys(("SpaceToDepth", "DepthToSpace", "SpaceToBatchNd", "BatchToSpaceNd"), _MOVE),
    **dict.fromkeys(("Constant", "Fill", "Shape", "Rank", *PLUMBING), _MOVE),
}

# Choices of `function`, `operation` or `method` that make an operator behave otherwise than its row.
_VARIANTS: dict[tuple[str, str], OpSpec] = {
    ("Activation", "ReLu"): _MOVE,
    ("Activation", "BoundedReLu"): _MOVE,
    ("Pooling2d", "Max"): replace(_MOVE, windowed=True),
    ("Reduce", "Max"): _MOVE,
    ("Reduce", "Min"): _MOVE,
    ("Resize", "NearestNeighbor"): _MOVE,
    ("ElementwiseBinary", "SqDiff"): replace(OPS["ElementwiseBinary"], operands=_COMMUTATIVE),
    ("ElementwiseBinary", "FloorDiv"): replace(OPS["ElementwiseBinary"], discontinuous=True),
    ("ElementwiseBinary", "FloorMod"): replace(OPS["ElementwiseBinary"], discontinuous=True),
    ("ElementwiseBinary", "Atan2"): replace(OPS["ElementwiseBinary"], discontinuous=True),
    ("ElementwiseUnary", "Ceil"): _STEPPED,
    ("ElementwiseUnary", "Round"): _STEPPED,
    ("ElementwiseUnary", "Sign"): _STEPPED,
    ("Comparison", "Equal"): replace(OPS["Comparison"], operands=_COMMUTATIVE),
    ("Comparison", "NotEqual"): replace(OPS["Comparison"], operands=_COMMUTATIVE),
}


class Parameter(NamedTuple):
    """What a parameter's name means, in every operator that has it."""

    default: object = None  # What a backend that never reads it would go by.
    choices: tuple[tuple[str, ...], ...] = ()  # For an enum, its values, in groups that one kernel serves.


PARAMETERS: dict[str, Parameter] = {
    **dict.fromkeys(("stride", "dilation"), Parameter((1, 1))),
    **dict.fromkeys(("beta", "gamma", "k", "alpha"), Parameter(1.0)),
    **dict.fromkeys(("eps", "value"), Parameter(0.0)),
    **dict.fromkeys(("begin_mask", "end_mask", "batch_dims"), Parameter(0)),
    "method": Parameter(choices=(("Max", "Average", "L2"), ("Bilinear", "NearestNeighbor"))),
    "padding_method": Parameter(choices=(("Exclude", "IgnoreValue"),)),
    "mode": Parameter("Constant", (("Constant", "Reflect", "Symmetric"),)),
    "channels": Parameter(choices=(("Across", "Within"),)),
    "function": Parameter(choices=(("Min", "Max"), ("Gelu", "GeluTanh"))),
    "operation": Parameter(
        choices=(
            ("Sum", "Max", "Min", "Prod"),
            ("Equal", "NotEqual", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
            ("LogicalAnd", "LogicalOr"),
            ("Sqrt", "Rsqrt"),
            ("Ceil", "Round"),
            ("Sin", "Cos"),
            ("FloorDiv", "FloorMod"),
        )
    ),
}
"""Flags, axes and pairs need no row: their type says how they can be wrong."""

_WINOGRAD_KERNELS = (3, 5, 7)
_WINOGRAD_CHANNELS = 8  # The fewest input channels, on GpuAcc. CpuAcc asks for 16.

_CHOICES = {
    "Activation": "function",
    "ElementwiseBinary": "operation",
    "ElementwiseUnary": "operation",
    "Pooling2d": "method",
    "Reduce": "operation",
    "Resize": "method",
}

_NOT_REPLAYED = _CURVE  # Inputs, outputs, and operators with no kernel, of which nothing is assumed.


def spec(layer: Layer) -> OpSpec:
    variant = layer.params.get("function") or layer.params.get("operation") or layer.params.get("method") or ""
    return _VARIANTS.get((layer.type, variant)) or OPS.get(layer.type, _NOT_REPLAYED)


def kind_of(layer: Layer) -> str:
    """The type, or the function that it is told to compute: `Softmax`, `Sigmoid`, `Average`."""
    return str(layer.params.get(_CHOICES.get(layer.type, ""), layer.type))


def moves_only(layer: Layer) -> bool:
    return spec(layer).rounding is Rounding.COPY


def is_scratch(graph: Graph, port: Port) -> bool:
    """Whether a backend may leave anything in this tensor.

    NNAPI makes an LSTM's working memory its first output. Arm NN gives a sequence LSTM two outputs for its state even
    where the model has none, and does not write them.
    """
    layer = graph[port.layer]
    if graph.structure_only or layer.type not in LSTMS:
        return False
    unread = not any(port in reader.inputs for reader in graph.consumers(layer.id))
    return unread or (layer.type == "Lstm" and port.slot == 0)


def scratch_outputs(graph: Graph | None) -> set[int]:
    outputs = enumerate(graph.outputs if graph else ())
    return {index for index, layer in outputs if graph and layer.inputs and is_scratch(graph, layer.inputs[0])}


def commutes(layer: Layer) -> bool:
    return spec(layer).operands is Operands.COMMUTATIVE


def may_be_winograd(layer: Layer) -> bool:
    """Whether the Compute Library can choose Winograd's method for it, and no profile shows that it did not.

    That rounds several times as much as a plain sum. In float16 it takes the fast-math option, which no DOT shows.
    """
    weights = layer.weights.get("weights")
    if layer.type != "Convolution2d" or weights is None or layer.winograd is False:
        return False
    if weights.dtype.is_quantized or len(weights.shape) != 4:
        return False
    _, height, width, channels = weights.shape
    dense = layer.params.get("stride") == layer.params.get("dilation") == (1, 1)
    return dense and max(height, width) in _WINOGRAD_KERNELS and channels >= _WINOGRAD_CHANNELS


def sum_length(layer: Layer, inputs: Sequence[Array]) -> int:
    """At least 1. For a layer and inputs that replay accepts."""
    return max(1, spec(layer).sum_length(layer, inputs))
