"""Builds .tflite files. Describe a float network once, and save it in any precision:

    net = Builder(seed=1)
    x = net.conv(net.input(1, 16, 16, 3), 8, stride=2, activation="RELU6")
    x = net.op("MEAN", x, [1, 2], KeepDims=False)
    net.save(path, net.op("SOFTMAX", net.dense(x, 10), Beta=1.0), precision="int8")
    inputs = net.inputs("int8")

LiteRT runs each operator as it is added, so shapes and quantization ranges owe nothing to nndump.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.tflite_writer import Operator, Stored, serialize

PRECISIONS = ("float32", "float16", "uint8", "int8", "int16")
"""float16 is float16 weights behind DEQUANTIZE. int8 and int16 have int8 weights, per channel in convolutions."""

_ACTIVATIONS = {None: 0, "RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
_PADDINGS = {"SAME": 0, "VALID": 1}
# Positions of the input, weights and bias, and the weights' axis of output channels.
_WEIGHTED = {
    "CONV_2D": (0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 2, 3),
    "TRANSPOSE_CONV": (2, 1, 3, 0),
    "FULLY_CONNECTED": (0, 1, 2, None),
}
# Kernels that copy stored values, so all their tensors need one scale.
_ONE_SCALE = """
    AVERAGE_POOL_2D BATCH_TO_SPACE_ND CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MAXIMUM MAX_POOL_2D
    MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2
    SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
    BROADCAST_TO SELECT_V2 TOPK_V2 REVERSE_SEQUENCE
"""
# Kernels that insist on an output range.
_FIXED = {"SOFTMAX": (0, 1), "LOGISTIC": (0, 1), "TANH": (-1, 1), "L2_NORMALIZATION": (-1, 1), "LOG_SOFTMAX": (-16, 0)}


@dataclass(eq=False)
class Node:
    """A tensor, with its values in the float network."""

    name: str
    values: np.ndarray
    constant: bool = False
    fixed: tuple | None = None
    peers: list = field(default_factory=list)  # Those that share its scale, and itself.

    @property
    def shape(self):
        return self.values.shape


def interpreter(model, *, optimized=False):
    """LiteRT, ready to run a path or bytes, with its reference kernels unless `optimized`."""
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if optimized else OpResolverType.BUILTIN_REF
    content = model if isinstance(model, bytes) else Path(model).read_bytes()
    result = Interpreter(model_content=content, experimental_op_resolver_type=kernels, num_threads=1)
    result.allocate_tensors()
    return result


def litert(model, inputs, *, optimized=False):
    """LiteRT's stored outputs for stored inputs."""
    running = interpreter(model, optimized=optimized)
    for details, values in zip(running.get_input_details(), inputs, strict=True):
        running.set_tensor(details["index"], values)
    running.invoke()
    return [running.get_tensor(details["index"]) for details in running.get_output_details()]


def _pair(value):
    return (value, value) if isinstance(value, int) else value


def _window(stride, padding, activation):
    return {
        "StrideH": _pair(stride)[0],
        "StrideW": _pair(stride)[1],
        "Padding": _PADDINGS[padding],
        "FusedActivationFunction": _ACTIVATIONS[activation],
    }


class Builder:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self._inputs, self._operators = [], []
        self._count = 0

    def _node(self, stem, values, **traits):
        values = np.asarray(values)
        self._count += 1
        node = Node(f"{stem}_{self._count}", values.astype(np.float32) if values.dtype == float else values, **traits)
        node.peers.append(node)
        return node

    def input(self, *shape, low=-1.0, high=1.0, values=None):
        """An input of uniform random floats, or of the given `values`, whose type it keeps."""
        self._inputs.append(self._node("input", self.random.uniform(low, high, shape) if values is None else values))
        return self._inputs[-1]

    def constant(self, values):
        """Python integers become int32, and floats float32."""
        array = np.asarray(values)
        plain_integers = array.dtype == np.int64 and not isinstance(values, np.ndarray)
        return self._node("constant", array.astype(np.int32) if plain_integers else array, constant=True)

    def op(self, name, *inputs, outputs=1, dtype=None, shape=None, **options):
        """Add any operator. Inputs are nodes, constants or None; options have the schema's names, as in `Axis=3`.

        `dtype` is the output's type, or a list of them, where that is not the first float or else the last input's.
        With `shape`, the operator is not run, so it may be one that LiteRT lacks.
        """
        nodes = [each if each is None or isinstance(each, Node) else self.constant(each) for each in inputs]
        present = [node for node in nodes if node]
        floats = [node for node in present if node.values.dtype == np.float32]
        dtypes = dtype if isinstance(dtype, list) else [dtype or (floats or present)[0].values.dtype] * outputs
        if shape is None:
            arrays = _try_out(name, nodes, dtypes, options)
        else:
            arrays = [self.random.uniform(-1, 1, shape).astype(each) for each in dtypes]
        results = [self._node(name.lower(), array, fixed=_FIXED.get(name)) for array in arrays]
        if name in _ONE_SCALE.split():
            peers = list(dict.fromkeys(peer for node in floats + results for peer in node.peers))
            for node in peers:
                node.peers = peers
        self._operators.append(Operator(name, nodes, results, options))
        return results[0] if len(results) == 1 else results

    def _weights(self, shape, terms, axis):
        """Random, with a gain that keeps activations alive, and a different range in each output channel."""
        gains = self.random.uniform(0.4, 1.6, [size if each == axis else 1 for each, size in enumerate(shape)])
        return self.random.normal(0, (2 / terms) ** 0.5, shape) * gains

    def _bias(self, channels, wanted):
        return self.random.normal(0, 0.2, channels) * wanted

    def conv(
        self, x, channels, kernel=3, *, stride=1, dilation=1, padding="SAME", activation=None, groups=1, bias=True
    ):
        shape = (channels, *_pair(kernel), x.shape[3] // groups)
        dilations = dict(zip(("DilationHFactor", "DilationWFactor"), _pair(dilation), strict=True))
        tensors = self._weights(shape, np.prod(shape[1:]), 0), self._bias(channels, bias)
        return self.op("CONV_2D", x, *tensors, **_window(stride, padding, activation), **dilations)

    def depthwise(self, x, kernel=3, *, multiplier=1, stride=1, dilation=1, padding="SAME", activation=None):
        shape = (1, *_pair(kernel), x.shape[3] * multiplier)
        dilations = dict(zip(("DilationHFactor", "DilationWFactor"), _pair(dilation), strict=True))
        tensors = self._weights(shape, shape[1] * shape[2], 3), self._bias(shape[3], True)
        options = _window(stride, padding, activation) | dilations
        return self.op("DEPTHWISE_CONV_2D", x, *tensors, DepthMultiplier=multiplier, **options)

    def transpose_conv(self, x, channels, size, kernel=3, *, stride=2, padding="SAME", activation=None):
        """`size` is the output's height and width."""
        shape = (channels, *_pair(kernel), x.shape[3])
        weights, result = self._weights(shape, np.prod(shape[1:]), 0), [x.shape[0], *_pair(size), channels]
        options = _window(stride, padding, activation)
        return self.op("TRANSPOSE_CONV", result, weights, x, self._bias(channels, True), **options)

    def dense(self, x, units, *, activation=None, bias=True, keep_dims=False):
        tensors = self._weights((units, x.shape[-1]), x.shape[-1], 0), self._bias(units, True) if bias else None
        options = {"FusedActivationFunction": _ACTIVATIONS[activation], "KeepNumDims": keep_dims}
        return self.op("FULLY_CONNECTED", x, *tensors, **options)

    def pool(self, x, method="MAX", size=2, *, stride=None, padding="VALID", activation=None):
        """`method` is MAX, AVERAGE or L2."""
        height, width = _pair(size)
        options = _window(stride or size, padding, activation)
        return self.op(f"{method}_POOL_2D", x, FilterHeight=height, FilterWidth=width, **options)

    def add(self, x, y, *, activation=None):
        return self.op("ADD", x, y, FusedActivationFunction=_ACTIVATIONS[activation])

    def beyond_replay(self, x):
        """An operator that LiteRT has and replay lacks. It turns images upside down."""
        return self.op("REVERSE_SEQUENCE", x, [x.shape[1]] * x.shape[0], SeqDim=1, BatchDim=0)

    def inputs(self, precision="float32", *, seed=None):
        """Stored inputs for a model saved in this precision: those it was calibrated on, shuffled if given a seed."""
        arrays = [_stored(node, precision).data for node in self._inputs]
        if seed is None:
            return arrays
        return [np.random.default_rng(seed).permutation(array.ravel()).reshape(array.shape) for array in arrays]

    def save(self, path, *outputs, precision="float32", external=False):
        """Write the model and give its path. With `external`, weights follow the flatbuffer, as in large models."""
        stored, operators = {}, []

        def tensor(node):
            if node is not None and node not in stored:
                stored[node] = _stored(node, precision)
                if precision == "float16" and node.constant and node.values.dtype == np.float32:
                    half = Stored(f"{node.name}_half", node.values.astype(np.float16), constant=True)
                    stored[node] = Stored(node.name, node.values)
                    operators.append(Operator("DEQUANTIZE", [half], [stored[node]]))
            return stored.get(node)

        inputs = [tensor(node) for node in self._inputs]
        for op in self._operators:
            if op.name in _WEIGHTED and not precision.startswith("float"):
                stored |= _stored_weights(op, precision)
            read, written = [tensor(node) for node in op.inputs], [tensor(node) for node in op.outputs]
            operators.append(Operator(op.name, read, written, op.options))
        Path(path).write_bytes(serialize(inputs, operators, [tensor(node) for node in outputs], external=external))
        return Path(path)


def _try_out(name, nodes, dtypes, options):
    stored = {node: Stored(node.name, node.values, node.constant) for node in nodes if node}
    fed = [tensor for tensor in stored.values() if not tensor.constant]
    results = [Stored("result", np.zeros((), dtype)) for dtype in dtypes]
    model = serialize(fed, [Operator(name, [stored.get(node) for node in nodes], results, options)], results)
    return litert(model, [tensor.data for tensor in fed], optimized=True)


def _quantized(node, dtype, scales, zero_point=0, axis=0):
    scales = np.atleast_1d(scales).astype(np.float32)
    spread = scales.reshape([-1 if each == axis else 1 for each in range(node.values.ndim)])
    limits = np.iinfo(dtype)
    data = np.clip(np.round(node.values / spread.astype(float)) + zero_point, limits.min, limits.max).astype(dtype)
    return Stored(node.name, np.asarray(data), node.constant, tuple(scales), zero_point, axis)


def _stored(node, precision):
    if precision.startswith("float") or node.values.dtype != np.float32:
        return Stored(node.name, node.values, node.constant)
    fixed = next((peer.fixed for peer in node.peers if peer.fixed), None)
    ends = [0.0, *(float(end) for peer in node.peers for end in (peer.values.min(), peer.values.max()))]
    low, high = fixed or (min(ends), max(*ends, 1e-6))
    if precision == "int16":
        return _quantized(node, np.int16, max(-low, high) / (32768 if fixed else 32767))
    scale = (high - low) / (256 if fixed else 255)
    return _quantized(node, precision, scale, min(round(-low / scale), 255) + int(np.iinfo(precision).min))


def _stored_weights(op, precision):
    *positions, axis = _WEIGHTED[op.name]
    x, weights, bias = (op.inputs[position] for position in positions)
    if not weights.constant:
        return {}
    if precision == "uint8":
        result = {weights: _stored(weights, precision)}
    else:
        others = tuple(each for each in range(weights.values.ndim) if each != axis)
        result = {weights: _quantized(weights, np.int8, np.abs(weights.values).max(others) / 127, axis=axis or 0)}
    if bias:
        scales = np.array(result[weights].scales) * _stored(x, precision).scales[0]
        result[bias] = _quantized(bias, np.int64 if precision == "int16" else np.int32, scales)
    return result


def mobilenet_v1(size=224, width=1.0, classes=1001, seed=0):
    """MobileNet-v1 with random weights: the builder, and the output to save."""
    net = Builder(seed)
    x = net.conv(net.input(1, size, size, 3), int(32 * width), stride=2, activation="RELU6")
    blocks = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
    for channels, stride in blocks:
        x = net.depthwise(x, stride=stride, activation="RELU6")
        x = net.conv(x, int(channels * width), 1, activation="RELU6")
    x = net.conv(net.pool(x, "AVERAGE", x.shape[1]), classes, 1)
    return net, net.op("SOFTMAX", net.op("RESHAPE", x, [1, classes]), Beta=1.0)
