"""Each operator, read from a .tflite file and replayed, against LiteRT's reference kernels."""

import numpy as np
import pytest

from nndump.core import Tensor
from nndump.formats.tflite import read_tflite
from nndump.replay.executor import input_ports, replay
from tests.tflite_builder import PRECISIONS, Builder, litert
from tests.tflite_writer import pack, unpack

ALL = PRECISIONS
SIGNED = ("float32", "int8", "int16")
BYTES = ("float32", "uint8", "int8")
INT8 = ("float32", "int8")
FLOAT = ("float32",)


def image(net, **bounds):
    return net.input(2, 7, 6, 4, **bounds)


def unary(name, *parameters, low=-4.0, **options):
    return lambda net: net.op(name, image(net, low=low, high=4.0), *parameters, **options)


def binary(name, low=-1.0, **options):
    return lambda net: net.op(name, net.input(2, 1, 6, 4, low=low), net.input(5, 1, 4, low=low, high=2.0), **options)


def integers(net, *shape, low=-20, high=20, dtype=np.int32):
    return net.input(values=net.random.integers(low, high, shape).astype(dtype))


def comparison(name):
    return lambda net: net.op(name, *(integers(net, *s, low=0, high=3) for s in ((4, 6), (6,))), dtype=bool)


def flags(net, *shape):
    return integers(net, *shape, low=0, high=2, dtype=bool)


def resize(method, size, corners, half):
    return unary(f"RESIZE_{method}", size, AlignCorners=corners, HalfPixelCenters=half)


def matmul(adjoint_x, adjoint_y):
    def build(net):
        x, y = net.input(2, 1, *(3, 5)[:: -1 if adjoint_x else 1]), net.input(3, *(5, 4)[:: -1 if adjoint_y else 1])
        return net.op("BATCH_MATMUL", x, y, AdjX=adjoint_x, AdjY=adjoint_y)

    return build


def computed_weights(name, *shape, channels, **options):
    return lambda net: net.op(name, image(net), net.input(*shape), net.input(channels), **options)


def scalars(net):
    sizes = net.op("SHAPE", image(net), dtype=np.int32, OutType=2)
    first = net.op("STRIDED_SLICE", sizes, [0], [1], [1], ShrinkAxisMask=1)
    return net.op("PACK", first, net.op("RANK", image(net), dtype=np.int32), 9, ValuesCount=3, Axis=0)


def attention(net):
    x = net.input(1, 6, 8)
    query, key, value = (net.dense(x, 8, keep_dims=True) for _ in range(3))
    scores = net.op("SOFTMAX", net.op("BATCH_MATMUL", query, key, AdjY=True), Beta=0.35)
    return net.op("GELU", net.add(x, net.op("BATCH_MATMUL", scores, value, AdjX=False)), Approximate=False)


def spectrum(part, size=(1, 16)):
    def build(net):
        transformed = net.op("RFFT2D", net.input(3, 2, 12), list(size), dtype=np.complex64)
        return net.op(part, net.op("RESHAPE", transformed, [3, -1]), dtype=np.float32)

    return build


def given(net, *values):
    """An input, so that the reader cannot know what it holds."""
    return net.input(values=np.int32(values))


def ties(net, *shape):
    return net.input(values=net.random.integers(-6, 7, shape).astype(np.float32) / 2)


def suppression(name, *sigma):
    def build(net):
        corners = net.random.uniform(0, 1, (30, 4))
        limits = 12, 0.3, 0.4, *sigma
        types = [np.int32, *[np.float32] * len(sigma), np.int32]
        return net.op(name, net.input(values=corners), net.input(30, low=0), *limits, dtype=types)

    return build


def unsorted(name):
    return unary(f"UNSORTED_SEGMENT_{name}", [[0, 2, 2, -1, 0, 0, 2], [2, 0, 0, 0, 2, -1, 2]], 4, low=-1.0)


def sized_by_another(net):
    """Sizes and margins that the model works out from a shape."""
    x, sizes = image(net), net.op("SHAPE", net.input(3, 2), dtype=np.int32, OutType=2)
    padded = net.op("PAD", x, net.op("PACK", [0, 0], sizes, [1, 0], [0, 0], ValuesCount=4, Axis=0))
    doubled = net.op("MUL", sizes, 2, FusedActivationFunction=0)
    resized = net.op("RESIZE_BILINEAR", padded, doubled, AlignCorners=False)
    return net.op("MEAN", resized, net.op("SLICE", sizes, [1], [1]), KeepDims=False)


STEP = {"StrideH": 1, "StrideW": 2}
CASES = {
    "conv": (ALL, lambda net: net.conv(image(net), 5, (3, 2), stride=(2, 1), activation="RELU6")),
    "conv_valid": (ALL, lambda net: net.conv(image(net), 3, stride=2, padding="VALID", activation="RELU_N1_TO_1")),
    "conv_dilated": (ALL, lambda net: net.conv(image(net), 3, dilation=(2, 3), activation="RELU")),
    "conv_pointwise": (ALL, lambda net: net.conv(image(net), 3, 1, stride=3)),
    "conv_grouped": (INT8, lambda net: net.conv(image(net), 6, groups=2)),
    "conv_in_bands": (FLOAT, lambda net: net.conv(net.input(2, 70, 60, 16), 2)),
    "conv_computed": (FLOAT, computed_weights("CONV_2D", 3, 2, 3, 4, channels=3, **STEP)),
    "depthwise": (ALL, lambda net: net.depthwise(image(net), (2, 3))),
    "depthwise_multiplier": (ALL, lambda net: net.depthwise(image(net), multiplier=3, stride=2)),
    "depthwise_dilated": (ALL, lambda net: net.depthwise(image(net), dilation=(3, 2), padding="VALID")),
    "depthwise_computed": (FLOAT, computed_weights("DEPTHWISE_CONV_2D", 1, 2, 3, 8, channels=8, **STEP)),
    "transpose_conv": (ALL, lambda net: net.transpose_conv(image(net), 3, (14, 12), (3, 4), activation="RELU")),
    "transpose_conv_odd": (ALL, lambda net: net.transpose_conv(image(net), 3, (13, 16), stride=(2, 3))),
    "transpose_conv_valid": (ALL, lambda net: net.transpose_conv(image(net), 3, (15, 14), padding="VALID")),
    "transpose_conv_gaps": (ALL, lambda net: net.transpose_conv(image(net), 3, (21, 18), 2, stride=3)),
    "dense": (ALL, lambda net: net.dense(image(net), 5, activation="RELU")),
    "dense_keep_dims": (ALL, lambda net: net.dense(image(net), 5, keep_dims=True, bias=False)),
    "dense_computed": (FLOAT, computed_weights("FULLY_CONNECTED", 3, 24, channels=3, KeepNumDims=False)),
    **{f"matmul_{x}_{y}": (SIGNED, matmul(x, y)) for x in (False, True) for y in (False, True)},
    "max_pool": (ALL, lambda net: net.pool(image(net), "MAX", (3, 2), stride=2, padding="SAME", activation="RELU")),
    "average_pool": (ALL, lambda net: net.pool(image(net), "AVERAGE", 3, stride=(1, 2), padding="SAME")),
    "average_pool_valid": (ALL, lambda net: net.pool(image(net), "AVERAGE", (2, 4))),
    "l2_pool": (FLOAT, lambda net: net.pool(image(net), "L2", 3, stride=2, padding="SAME")),
    **{name: (ALL, unary(name)) for name in ("RELU", "RELU6", "LOGISTIC", "TANH")},
    **{name: (BYTES, unary(name)) for name in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")},
    **{name: (INT8, unary(name)) for name in ("ELU", "ABS", "EXP")},
    **{name: (INT8, unary(name, low=0.2)) for name in ("RSQRT", "LOG")},
    **{name: (FLOAT, unary(name)) for name in ("SQUARE", "NEG", "SIN", "COS", "CEIL", "FLOOR")},
    "SQRT": (FLOAT, unary("SQRT", low=0.0)),
    "LEAKY_RELU": (ALL, unary("LEAKY_RELU", Alpha=0.2)),
    "GELU": (BYTES, unary("GELU", Approximate=False)),
    "GELU_approximate": (BYTES, unary("GELU", Approximate=True)),
    "SOFTMAX": (BYTES, unary("SOFTMAX", Beta=0.7)),
    "LOG_SOFTMAX": (BYTES, unary("LOG_SOFTMAX")),
    "L2_NORMALIZATION": (BYTES, unary("L2_NORMALIZATION", FusedActivationFunction=0)),
    "LRN": (FLOAT, unary("LOCAL_RESPONSE_NORMALIZATION", Radius=1, Bias=2.0, Alpha=0.3, Beta=0.75)),
    **{name: (ALL, binary(name, FusedActivationFunction=1)) for name in ("ADD", "SUB", "MUL")},
    **{name: (ALL, binary(name)) for name in ("MAXIMUM", "MINIMUM")},
    "add_constant": (ALL, lambda net: net.add(image(net), [0.5, -1.0, 2.0, 0.0])),
    "DIV": (BYTES, binary("DIV", low=0.3, FusedActivationFunction=0)),
    "PRELU": (BYTES, unary("PRELU", [[[0.1, -0.3, 0.5, 1.5]]])),
    "SQUARED_DIFFERENCE": (INT8, binary("SQUARED_DIFFERENCE")),
    "POW": (FLOAT, binary("POW", low=0.1)),
    "FLOOR_DIV": (FLOAT, lambda net: net.op("FLOOR_DIV", integers(net, 4, 5), [3, -3, 7, -1, 4])),
    "integer_div": (
        FLOAT,
        lambda net: net.op("DIV", integers(net, 4, 5), [3, -3, 7, -1, 4], FusedActivationFunction=0),
    ),
    **{name: (FLOAT, comparison(name)) for name in ("EQUAL", "GREATER", "LESS")},
    **{name: (FLOAT, comparison(name)) for name in ("NOT_EQUAL", "GREATER_EQUAL", "LESS_EQUAL")},
    "LOGICAL_AND": (FLOAT, lambda net: net.op("LOGICAL_AND", flags(net, 4, 6), flags(net, 6))),
    "LOGICAL_OR": (FLOAT, lambda net: net.op("LOGICAL_OR", flags(net, 4, 6), flags(net, 4, 1))),
    "LOGICAL_NOT": (FLOAT, lambda net: net.op("LOGICAL_NOT", flags(net, 4, 6))),
    "MEAN": (ALL, unary("MEAN", [2, 1], KeepDims=True)),
    "mean_of_all": (FLOAT, unary("MEAN", [0, 1, 2, -1], KeepDims=False)),
    "SUM": (INT8, unary("SUM", [-1, 1], KeepDims=False)),
    **{name: (ALL, unary(name, [1], KeepDims=False)) for name in ("REDUCE_MAX", "REDUCE_MIN")},
    "REDUCE_PROD": (FLOAT, unary("REDUCE_PROD", [0], KeepDims=True)),
    "ARG_MAX": (BYTES, unary("ARG_MAX", -1, dtype=np.int32, OutputType=2)),
    "ARG_MIN": (BYTES, unary("ARG_MIN", 1, dtype=np.int64, OutputType=4)),
    **{
        f"resize_{method}_{size[0]}_{corners}_{half}": (kinds, resize(method, size, corners, half))
        for method, kinds in (("BILINEAR", BYTES), ("NEAREST_NEIGHBOR", ALL))
        for size in ([13, 15], [4, 1])
        for corners, half in ((False, False), (True, False), (False, True))
    },
    "PAD": (ALL, unary("PAD", [[0, 1], [2, 0], [1, 3], [0, 0]], low=-1.0)),
    "PADV2": (ALL, unary("PADV2", [[0, 0], [2, 0], [1, 3], [0, 1]], [1.5])),
    "reflect": (ALL, unary("MIRROR_PAD", [[0, 0], [2, 1], [1, 3], [0, 1]], Mode=0)),
    "symmetric": (ALL, unary("MIRROR_PAD", [[0, 0], [2, 1], [1, 3], [0, 1]], Mode=1)),
    "CONCATENATION": (ALL, lambda net: net.op("CONCATENATION", image(net), net.input(2, 7, 1, 4), Axis=-2)),
    "PACK": (ALL, lambda net: net.op("PACK", net.input(2, 3), net.input(2, 3), ValuesCount=2, Axis=-1)),
    "UNPACK": (ALL, unary("UNPACK", outputs=4, Num=4, Axis=-1)),
    "SPLIT": (ALL, lambda net: net.op("SPLIT", 2, image(net), outputs=3, NumSplits=3)),
    "SPLIT_V": (ALL, unary("SPLIT_V", [2, -1, 1], -3, outputs=3, NumSplits=3)),
    "SLICE": (ALL, unary("SLICE", [1, 2, 0, 1], [1, -1, 3, 2])),
    "STRIDED_SLICE": (ALL, unary("STRIDED_SLICE", [0, -2, 1, 9], [9, 0, -1, 0], [1, -2, 3, -1], EndMask=8)),
    "slice_shrink": (ALL, unary("STRIDED_SLICE", [1, -1, 4], [2, 0, 3], [1, 1, 1], BeginMask=4, ShrinkAxisMask=3)),
    "slice_ellipsis": (FLOAT, unary("STRIDED_SLICE", [0, 0, 1], [0, 0, 3], [1, 1, 1], EllipsisMask=2, NewAxisMask=1)),
    "GATHER": (ALL, unary("GATHER", [[5, 0], [2, 2]], Axis=-2)),
    "gather_scalar": (ALL, unary("GATHER", 3, Axis=1)),
    "embedding": (INT8, lambda net: net.op("GATHER", net.random.normal(size=(20, 4)), integers(net, 1, 5, low=0))),
    "EMBEDDING_LOOKUP": (FLOAT, lambda net: net.op("EMBEDDING_LOOKUP", integers(net, 5, low=0), net.input(20, 3))),
    "GATHER_ND": (ALL, unary("GATHER_ND", [[1, 6], [0, 2], [1, 0]])),
    "REVERSE_V2": (ALL, unary("REVERSE_V2", [1])),
    "TILE": (BYTES, unary("TILE", [1, 2, 1, 3])),
    "RESHAPE": (ALL, unary("RESHAPE", [3, -1])),
    "SQUEEZE": (ALL, lambda net: net.op("SQUEEZE", net.input(1, 3, 1, 2), SqueezeDims=[2])),
    "EXPAND_DIMS": (ALL, unary("EXPAND_DIMS", 1)),
    "TRANSPOSE": (ALL, unary("TRANSPOSE", [2, 0, 3, 1])),
    "SPACE_TO_DEPTH": (BYTES, lambda net: net.op("SPACE_TO_DEPTH", net.input(2, 4, 6, 3), BlockSize=2)),
    "DEPTH_TO_SPACE": (BYTES, lambda net: net.op("DEPTH_TO_SPACE", net.input(2, 2, 3, 8), BlockSize=2)),
    "SPACE_TO_BATCH_ND": (ALL, unary("SPACE_TO_BATCH_ND", [2, 3], [[1, 0], [1, 2]], low=-1.0)),
    "BATCH_TO_SPACE_ND": (
        ALL,
        lambda net: net.op("BATCH_TO_SPACE_ND", net.input(12, 3, 2, 2), [2, 3], [[1, 0], [0, 2]]),
    ),
    "space_to_batch_1d": (FLOAT, lambda net: net.op("SPACE_TO_BATCH_ND", net.input(2, 7, 3), [4], [[1, 0]])),
    "batch_to_space_1d": (FLOAT, lambda net: net.op("BATCH_TO_SPACE_ND", net.input(4, 3, 2), [2], [[0, 1]])),
    "FILL": (FLOAT, lambda net: net.add(net.input(2, 3), net.op("FILL", [2, 3], 1.25))),
    "cast_to_integer": (BYTES, unary("CAST", dtype=np.int32)),
    "cast_to_half": (FLOAT, unary("CAST", dtype=np.float16)),
    "cast_to_boolean": (FLOAT, lambda net: net.op("CAST", integers(net, 20, low=-2, high=2), dtype=bool)),
    "cast_from_bytes": (FLOAT, lambda net: net.op("CAST", integers(net, 9, low=0, dtype=np.uint8), dtype=np.float32)),
    "SELECT_V2": (ALL, lambda net: net.op("SELECT_V2", flags(net, 6, 1), image(net), net.input(4))),
    "SELECT": (FLOAT, lambda net: net.op("SELECT", flags(net, 2, 7, 6, 4), image(net), image(net))),
    "select_rows": (FLOAT, lambda net: net.op("SELECT", flags(net, 5), net.input(5, 5), net.input(5, 5))),
    "WHERE": (FLOAT, lambda net: net.op("WHERE", flags(net, 4, 5), dtype=np.int64)),
    "TOPK_V2": (BYTES, lambda net: net.op("TOPK_V2", ties(net, 3, 20), 5, dtype=[np.float32, np.int32])),
    **{f"spectrum_{part}": (FLOAT, spectrum(part)) for part in ("COMPLEX_ABS", "REAL", "IMAG")},
    "spectrum_cut": (FLOAT, spectrum("IMAG", (4, 8))),
    **{name: (FLOAT, lambda net, name=name: net.op(name, ties(net, 30))) for name in ("ROUND", "SIGN", "ZEROS_LIKE")},
    "ATAN2": (FLOAT, lambda net: net.op("ATAN2", image(net), image(net))),
    "FLOOR_MOD": (FLOAT, lambda net: net.op("FLOOR_MOD", integers(net, 4, 5), [3, -3, 7, -1, 4])),
    "ADD_N": (FLOAT, lambda net: net.op("ADD_N", image(net), image(net), image(net))),
    "REDUCE_ANY": (FLOAT, lambda net: net.op("REDUCE_ANY", flags(net, 9, 2), [1], KeepDims=False)),
    "REDUCE_ALL": (FLOAT, lambda net: net.op("REDUCE_ALL", flags(net, 2, 9), [0], KeepDims=True)),
    **{
        f"CUMSUM_{exclusive}_{reverse}": (FLOAT, unary("CUMSUM", -2, Exclusive=exclusive, Reverse=reverse))
        for exclusive in (False, True)
        for reverse in (False, True)
    },
    "FAKE_QUANT": (FLOAT, unary("FAKE_QUANT", Min=-1.1, Max=2.3, NumBits=5)),
    "ONE_HOT": (FLOAT, lambda net: net.op("ONE_HOT", integers(net, 3, 4, low=-1, high=6), 5, 2.0, -1.0, Axis=1)),
    "one_hot_scalar": (FLOAT, lambda net: net.op("ONE_HOT", net.input(values=np.int32(2)), 5, 1.0, 0.0, Axis=-1)),
    "RANGE": (FLOAT, lambda net: net.op("RANGE", net.input(values=np.int32(9)), -4, -3)),
    "range_of_floats": (FLOAT, lambda net: net.add(net.input(7), net.op("RANGE", 0.5, 2.1, 0.25))),
    "BROADCAST_TO": (ALL, lambda net: net.op("BROADCAST_TO", net.input(3, 1), [2, 3, 4])),
    "BROADCAST_ARGS": (FLOAT, lambda net: net.op("BROADCAST_ARGS", given(net, 4, 1, 3), given(net, 2, 1))),
    "fill_computed": (FLOAT, lambda net: net.op("FILL", [2, 3], net.input(values=np.float32(1.5)))),
    "gather_batches": (INT8, unary("GATHER", [[5, 0, 1], [2, 2, 3]], Axis=2, BatchDims=1)),
    "SCATTER_ND": (FLOAT, lambda net: net.op("SCATTER_ND", [[1, 0], [0, 2], [1, 0]], net.input(3, 4), [2, 3, 4])),
    "SPARSE_TO_DENSE": (
        FLOAT,
        lambda net: net.op("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], net.input(2), 7.0, ValidateIndices=False),
    ),
    "SEGMENT_SUM": (FLOAT, lambda net: net.op("SEGMENT_SUM", net.input(5, 3), given(net, 0, 0, 1, 2, 2))),
    **{f"unsorted_{name}": (FLOAT, unsorted(name)) for name in ("SUM", "PROD", "MAX", "MIN")},
    "DYNAMIC_UPDATE_SLICE": (
        FLOAT,
        lambda net: net.op("DYNAMIC_UPDATE_SLICE", net.input(4, 6), net.input(2, 3), given(net, 1, 5)),
    ),
    "suppression": (FLOAT, suppression("NON_MAX_SUPPRESSION_V4")),
    "suppression_with_scores": (FLOAT, suppression("NON_MAX_SUPPRESSION_V5", 0.0)),
    "soft_suppression": (FLOAT, suppression("NON_MAX_SUPPRESSION_V5", 0.25)),
    "slice_by_offset": (FLOAT, unary("STRIDED_SLICE", [1, 3, 0, 2], [1, 2, 6, 1], [1] * 4, Offset=True)),
    "slice_computed": (INT8, lambda net: net.op("SLICE", image(net), given(net, 1, 2, 0, 1), [1, -1, 3, 2])),
    "strided_computed": (
        INT8,
        lambda net: net.op("STRIDED_SLICE", image(net), given(net, 1, 1), [2, 6], [1, 2], ShrinkAxisMask=1),
    ),
    "pad_computed": (INT8, lambda net: net.op("PAD", net.input(2, 3), given(net, [1, 0], [2, 1]))),
    "tile_computed": (FLOAT, lambda net: net.op("TILE", net.input(2, 3), given(net, 2, 3))),
    "reshape_computed": (FLOAT, lambda net: net.op("RESHAPE", image(net), given(net, 4, -1))),
    "sized_by_another": (FLOAT, sized_by_another),
    "scalars": (FLOAT, scalars),
    "attention": (("float32", "float16"), attention),
}
SIZED_BY_VALUES = {"WHERE", "RANGE", "SEGMENT_SUM"} | {
    f"{name}_computed" for name in ("slice", "strided", "pad", "tile", "reshape")
}
# Steps of error in kernels that interpolate in a table or keep 10 bits of a position.
COARSE = {("TANH", "int16"): 2, ("resize_BILINEAR_13_False_True", "int8"): 2}


def replayed(path, inputs, shapes=None):
    graph = read_tflite(path, shapes)
    real = [Tensor(x, layer.outputs[0]).real for x, layer in zip(inputs, graph.inputs, strict=True)]
    result = replay(graph, input_ports(graph, dict(enumerate(real))))
    assert not result.unsupported
    ports = [layer.inputs[0] for layer in graph.outputs]
    return [Tensor.from_real(result.values[port], graph.info(port)) for port in ports]


@pytest.mark.parametrize("name", CASES)
def test_replay_agrees_with_litert(name, tmp_path):
    precisions, build = CASES[name]
    net = Builder()
    outputs = build(net)
    for precision in precisions:
        path = net.save(
            tmp_path / "m.tflite", *(outputs if isinstance(outputs, list) else [outputs]), precision=precision
        )
        inputs = net.inputs(precision)
        # The reference LRN kernel leaves out the last channel of its window, unlike the optimized one and NNAPI.
        expected = litert(path, inputs, optimized=name == "LRN")
        for ours, theirs in zip(replayed(path, inputs), expected, strict=True):
            assert (ours.shape, ours.data.dtype) == (theirs.shape or (1,), theirs.dtype)
            if ours.dtype.is_float:
                np.testing.assert_allclose(ours.data, theirs, rtol=1e-5, atol=3e-6, err_msg=precision)
            else:
                steps = np.abs(ours.data.astype(int) - theirs).max()
                assert steps <= (COARSE.get((name, precision), 1) if ours.info.quantization else 0), precision


@pytest.mark.parametrize("name", CASES)
def test_shapes_follow_from_the_inputs(name, tmp_path):
    """As in a model whose sizes are left to run time, every shape that an operator's output stores is all ones."""
    net = Builder()
    outputs = CASES[name][1](net)
    path = net.save(tmp_path / "m.tflite", *(outputs if isinstance(outputs, list) else [outputs]))
    expected = [values.shape or (1,) for values in litert(path, net.inputs())]
    model = unpack(path.read_bytes())
    main = model.subgraphs[0]
    for tensor in (main.tensors[index] for op in main.operators for index in op.outputs):
        tensor.shape, tensor.shapeSignature = [1] * len(tensor.shape), [-1] * len(tensor.shape)
    path.write_bytes(pack(model))
    declared = [info.known_shape for info in read_tflite(path).bound_infos("Output")]
    assert declared == ([None] if name in SIZED_BY_VALUES else expected)
    assert [tensor.shape for tensor in replayed(path, net.inputs())] == expected
