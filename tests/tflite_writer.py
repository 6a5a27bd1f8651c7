"""Serializes tensors and operators as a .tflite file, through LiteRT's own schema classes."""

import re
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

# The options tables that are not named after their operator.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "L2_POOL_2D": "Pool2D",
    "L2_NORMALIZATION": "L2Norm",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
    **dict.fromkeys(("REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_TABLES = {name.lower(): name for name in vars(schema.BuiltinOptions)}


@dataclass(eq=False)
class Stored:
    """A tensor as the file has it. `data` gives the shape and type, and is written only for a constant."""

    name: str
    data: np.ndarray
    constant: bool = False
    scales: tuple = ()
    zero_point: int = 0
    axis: int = 0
    variable: bool = False
    signature: tuple | None = None  # The shape, with -1 for each size that is left to run time.
    type: str | None = None  # The schema's name for a type that numpy lacks.


@dataclass
class Operator:
    name: str  # Any name that the schema lacks is a custom operator.
    inputs: list
    outputs: list
    options: dict | bytes = field(default_factory=dict)  # A custom operator's are bytes.
    intermediates: list = field(default_factory=list)


def _table(kind, **fields):
    table = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        getattr(table, name)  # A misspelt field would be dropped silently.
        setattr(table, name, value)
    return table


def _tensor(tensor, buffer):
    zero_points = [tensor.zero_point] * len(tensor.scales)
    fields = {"scale": list(tensor.scales), "zeroPoint": zero_points, "quantizedDimension": tensor.axis}
    return _table(
        "Tensor",
        name=tensor.name,
        shape=list(tensor.data.shape),
        type=getattr(schema.TensorType, tensor.type or tensor.data.dtype.name.upper()),
        isVariable=tensor.variable,
        shapeSignature=tensor.signature,
        buffer=buffer,
        quantization=_table("QuantizationParameters", **fields) if tensor.scales else None,
    )


def _code(name):
    code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
    custom = name if code == schema.BuiltinOperator.CUSTOM else None
    codes = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "customCode": custom}
    return _table("OperatorCode", **codes, version=2 if name == "BROADCAST_TO" else 1)


def _operator(op, code, index):
    inputs, outputs = [index.get(each, -1) for each in op.inputs], [index[each] for each in op.outputs]
    table = _table("Operator", opcodeIndex=code, inputs=inputs, outputs=outputs)
    table.intermediates = [index[each] for each in op.intermediates] or None
    if isinstance(op.options, bytes):
        table.customOptions = np.frombuffer(op.options, np.uint8)
    elif op.name == "STABLEHLO_COMPOSITE":
        table.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        table.builtinOptions2 = _table("StableHLOCompositeOptions", compositeAttributes=[0, 0, 1], **op.options)
    elif op.options:
        kind = _TABLES[_OPTIONS.get(op.name, op.name).replace("_", "").lower() + "options"]
        fields = {re.sub("^.", lambda first: first[0].lower(), name): value for name, value in op.options.items()}
        table.builtinOptionsType, table.builtinOptions = getattr(schema.BuiltinOptions, kind), _table(kind, **fields)
    return table


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data):
    """The schema's objects, to change and `pack` again."""
    return schema.ModelT.InitFromPackedBuf(data)


def _subgraph(inputs, operators, outputs, names, contents):
    """Adds a buffer to `contents` for each of its tensors."""
    wired = (each for op in operators for each in (*op.inputs, *op.outputs, *op.intermediates) if each)
    index = {tensor: position for position, tensor in enumerate(dict.fromkeys([*inputs, *wired, *outputs]))}
    tensors = [_tensor(tensor, len(contents) + position) for tensor, position in index.items()]
    contents += (tensor.data.tobytes() if tensor.constant else b"" for tensor in index)
    return _table(
        "SubGraph",
        tensors=tensors,
        inputs=[index[each] for each in inputs],
        outputs=[index[each] for each in outputs],
        operators=[_operator(op, names.index(op.name), index) for op in operators],
    )


def serialize(inputs, operators, outputs, *, external=False, called=()):
    """`called` has the inputs, operators and outputs of subgraph 1 and those after it."""
    parts, contents = [(inputs, operators, outputs), *called], [b""]
    names = list(dict.fromkeys(op.name for _, listed, _ in parts for op in listed))
    subgraphs = [_subgraph(*part, names, contents) for part in parts]
    model = _table("Model", version=3, operatorCodes=[_code(name) for name in names], subgraphs=subgraphs)
    if external:
        return _with_external_buffers(model, contents)
    model.buffers = [_table("Buffer", data=np.frombuffer(data, np.uint8) if data else None) for data in contents]
    return pack(model)


def _with_external_buffers(model, contents):
    model.buffers = [_table("Buffer", offset=bool(data), size=len(data)) for data in contents]
    start = -(-len(pack(model)) // 16) * 16  # Offsets have a fixed width, so setting them moves nothing.
    tail = b""
    for buffer, data in zip(model.buffers, contents, strict=True):
        buffer.offset = start + len(tail) if data else 0
        tail += data + bytes(-len(data) % 16)
    return pack(model).ljust(start, b"\0") + tail
