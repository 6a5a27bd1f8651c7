"""A .tflite file as operators and operands that refer to each other, and not to indices, so that they can be moved."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nndump.core import Array, DataType, Tensor, TensorInfo
from nndump.formats.editing.editor import CannotEdit
from nndump.formats.editing.tflite_tables import Original, Source, Table, Writer, enum, layout

_PLACEHOLDER_CODE = 127  # In the one-byte field of old files, it says to read the wider one.
_MEMORY_PLAN = b"OfflineMemoryAllocation"


@dataclass(frozen=True, eq=False)
class Operand:
    table: Table
    data: Array | None = None
    index: int | None = None  # In the source file.


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    code: Table
    table: Table
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]
    intermediates: Sequence[Operand] = ()  # They only hold the scales of a quantized LSTM's gates.

    @property
    def options(self) -> Table | Original | None:
        options: Table | Original | None = self.table.fields.get("BuiltinOptions")
        return options

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in (*self.inputs, *self.outputs, *self.intermediates) if operand]

    def with_options(self, options: Table | None) -> "Operator":
        kind = enum("BuiltinOptions")[options.kind] if options else None
        return replace(self, table=self.table.updated(BuiltinOptionsType=kind, BuiltinOptions=options))

    def rewired(self, others: Mapping[Operand, Operand]) -> "Operator":
        inputs = [operand and others.get(operand, operand) for operand in self.inputs]
        return replace(self, inputs=inputs, outputs=[others.get(operand, operand) for operand in self.outputs])


def new_code(name: str) -> Table:
    number = enum("BuiltinOperator")[name]
    return Table("OperatorCode", {"DeprecatedBuiltinCode": min(number, _PLACEHOLDER_CODE), "BuiltinCode": number})


def new_operand(name: str, info: TensorInfo, value: Tensor | None = None) -> Operand:
    if info.dtype is None or info.known_shape is None:
        raise CannotEdit("a tensor has no fixed type or shape")
    type_name = "BOOL" if info.dtype is DataType.BOOLEAN else info.dtype.numpy.name.upper()
    shape = _indices(() if info.scalar else info.known_shape)
    fields: dict[str, Any] = {"Shape": shape, "Type": enum("TensorType")[type_name], "Name": name.encode()}
    if quantization := info.quantization:
        scales = np.array(quantization.scales, np.float32)
        zero_points = np.full(scales.shape, quantization.zero_point, np.int64)
        parameters = {"Scale": scales, "ZeroPoint": zero_points, "QuantizedDimension": quantization.axis}
        fields["Quantization"] = Table("QuantizationParameters", parameters)
    return Operand(Table("Tensor", fields), np.frombuffer(value.data.tobytes(), np.uint8) if value else None)


def _indices(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int32)


def _name(enum_name: str, number: int) -> str | None:
    return next((name for name, value in enum(enum_name).items() if value == number), None)


class File:
    def __init__(self, data: bytes) -> None:
        self._source = source = Source(data)
        self._model = source.table("Model", source.root)
        self._subgraphs = source.items(self._model.fields["Subgraphs"])
        self._main = source.table("SubGraph", self._subgraphs[0])
        self._buffers = source.items(self._model.fields.get("Buffers"))
        self._codes = [source.table("OperatorCode", at) for at in source.items(self._model.fields.get("OperatorCodes"))]
        self._tensors = source.items(self._main.fields.get("Tensors"))
        self.operands = [self._operand(index, at) for index, at in enumerate(self._tensors)]
        self.operators = [self._operator(at) for at in source.items(self._main.fields.get("Operators"))]
        self._metadata = self._kept_metadata()
        self._kept_buffers = [self._kept_buffer(index) for index in range(len(self._buffers))]
        self.inputs, self.outputs = (self._listed(self._main, name) for name in ("Inputs", "Outputs"))

    def _listed(self, table: Table, name: str) -> list[Operand]:
        return [self.operands[index] for index in table.fields.get(name, ())]

    def _outside(self, offset: int, size: int) -> Array:
        """Large models keep their weights after the FlatBuffer, at offsets from the start of the file."""
        return np.frombuffer(self._source.data, np.uint8, size, offset)

    def _data(self, index: int) -> Array | None:
        buffer = self._source.table("Buffer", self._buffers[index]).fields
        return self._outside(buffer["Offset"], buffer["Size"]) if buffer.get("Offset", 0) > 1 else buffer.get("Data")

    def _operand(self, index: int, at: Original) -> Operand:
        table = self._source.table("Tensor", at)
        if isinstance(self._source.whole_table("Tensor", at), Original):
            table = table.updated(Whole=at)  # No such field is written, but it has the source file kept.
        if parameters := table.fields.get("Quantization"):
            table = table.updated(Quantization=self._source.whole_table("QuantizationParameters", parameters))
        buffer = table.fields.get("Buffer")
        data = self._data(buffer) if buffer else None
        return Operand(table, data if data is not None and data.size else None, index)

    def _operator(self, at: Original) -> Operator:
        table = self._source.table("Operator", at).updated(DebugMetadataIndex=None)
        fields = table.fields
        if fields.get("BuiltinOptions"):
            kind = _name("BuiltinOptions", fields.get("BuiltinOptionsType") or -1)
            fields["BuiltinOptions"] = self._source.whole_table(kind, fields["BuiltinOptions"])
        offset, size = fields.pop("LargeCustomOptionsOffset", 0), fields.pop("LargeCustomOptionsSize", 0)
        if offset > 1:
            fields["CustomOptions"] = self._outside(offset, size)
        code = self._codes[fields.get("OpcodeIndex", 0)]
        number = max(code.fields.get("DeprecatedBuiltinCode", 0), code.fields.get("BuiltinCode", 0))
        inputs = [None if index < 0 else self.operands[index] for index in fields.get("Inputs", ())]
        written = (self._listed(table, name) for name in ("Outputs", "Intermediates"))
        return Operator(_name("BuiltinOperator", number) or "", code, table, inputs, *written)

    def needs_source(self, operators: Iterable[Operator]) -> bool:
        """Whether they have tables that nndump cannot copy, or call other subgraphs."""
        for op in operators:
            if op.table.opaque or any(operand.table.opaque for operand in op.operands):
                return True
            if isinstance(op.options, Table) and any("Subgraph" in f.name for f in layout(op.options.kind).values()):
                return True
        return False

    def write(
        self,
        inputs: Sequence[Operand],
        operators: Sequence[Operator],
        outputs: Sequence[Operand],
        *,
        same_interface: bool = False,
    ) -> bytes:
        """A model with this main subgraph. With `same_interface`, it keeps the source's signatures and metadata."""
        embedding = same_interface or self.needs_source(operators)
        used = dict.fromkeys([*inputs, *(operand for op in operators for operand in op.operands), *outputs])
        # What is kept from the source refers to tensors, buffers and operator codes by their old indices.
        operands = list(dict.fromkeys([*self.operands, *used]) if embedding else used)
        buffers = list(self._kept_buffers) if embedding else []
        buffers = buffers or [Table("Buffer")]  # The first stands for no data.
        codes = {_identity(code): code for code in (op.code for op in operators)}
        listed_codes = [*self._codes, *codes.values()] if embedding else list(codes.values())
        code_index = {_identity(code): index for index, code in reversed(list(enumerate(listed_codes)))}
        index: dict[Operand | None, int] = {operand: position for position, operand in enumerate(operands)}
        index[None] = -1

        tensors: list[Table | Original] = list(self._tensors) if embedding else []
        ends, names = {*inputs, *outputs}, set[bytes]()
        for operand in operands[len(tensors) :]:
            name = operand.table.fields.get("Name")
            if operand in ends and (not name or name in names):  # Runtimes bind inputs and outputs by name.
                name = (name or b"tensor") + b"_%d" % len(tensors)
            names.add(name or b"")
            buffer = None
            if operand.data is not None:
                buffer = len(buffers)
                buffers.append(Table("Buffer", {"Data": operand.data}))
            tensors.append(operand.table.updated(Name=name or b"", Buffer=buffer))

        def listed(some: Iterable[Operand | None]) -> Array:
            return _indices(index[operand] for operand in some)

        tables = [
            op.table.updated(
                OpcodeIndex=code_index[_identity(op.code)],
                Inputs=listed(op.inputs),
                Outputs=listed(op.outputs),
                Intermediates=listed(op.intermediates) if op.intermediates else None,
            )
            for op in operators
        ]
        main = Table("SubGraph", {"Name": self._main.fields.get("Name") if same_interface else b"main"})
        main = main.updated(Tensors=tensors, Inputs=listed(inputs), Outputs=listed(outputs), Operators=tables)
        model = self._model.updated(Metadata=self._metadata) if same_interface else Table("Model")
        subgraphs = [main, *self._subgraphs[1:]] if embedding else [main]
        model = model.updated(Version=3, OperatorCodes=listed_codes, Subgraphs=subgraphs, Buffers=buffers)
        return Writer(self._source).finish(model, embedding=embedding)

    def _kept_buffer(self, index: int) -> Table | Original:
        outside = self._source.table("Buffer", self._buffers[index]).fields.get("Offset", 0) > 1
        return Table("Buffer", {"Data": self._data(index)}) if outside else self._buffers[index]

    def _kept_metadata(self) -> list[Original]:
        """A plan of the memory is for the tensors that there were."""
        entries = self._source.items(self._model.fields.get("Metadata"))
        return [at for at in entries if self._source.table("Metadata", at).fields.get("Name") != _MEMORY_PLAN]


def _identity(code: Table) -> tuple[Any, ...]:
    return tuple(sorted(code.fields.items()))
