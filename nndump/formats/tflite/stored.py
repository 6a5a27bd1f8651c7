"""A .tflite file's tables, referring to each other and not to indices, so that they can be moved and written again."""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nndump.core import Array, Tensor, TensorInfo
from nndump.core.tensor import Packed
from nndump.formats.editor import CannotEdit
from nndump.formats.flatbuffer import NEWER, Record
from nndump.formats.tflite.decoding import Subgraphs
from nndump.formats.tflite.operands import after_the_tables, listed
from nndump.formats.tflite.schema import OPERATORS, OPTIONS, SCHEMA, TYPE_NAMES, operator_name

_PLACEHOLDER_CODE = 127  # In the one-byte field of old files, it says to read the wider one.
_UNIONS = ("BuiltinOptions", "BuiltinOptions2")
_FIRST_VERSIONS = {"BROADCAST_TO": 2}
_MEMORY_PLAN = "OfflineMemoryAllocation"
_UNNAMED, _REPEATED = "unnamed subgraph", "repeated tensor names"  # Files of bugs store these words.


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor."""

    table: Record
    data: Array | None = None
    # The tensors that hold its scales and zero points, if it is quantized in blocks. By the field that names each.
    scaling: Mapping[str, "Stored"] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Node:
    """An operator."""

    code: Record
    table: Record
    inputs: Sequence[Stored | None]
    outputs: Sequence[Stored]
    intermediates: Sequence[Stored] = ()  # They only hold the scales of a quantized LSTM's gates.

    @property
    def name(self) -> str:
        return operator_name(self.code)

    @property
    def settings(self) -> Record:
        """Its options, whichever union holds them."""
        return next((self.table[union][1] for union in _UNIONS if self.table.get(union)), {})

    @property
    def calls(self) -> dict[str, list[int]]:
        """The subgraphs that it runs, by the option that names them."""
        named = {name: value for name, value in self.settings.items() if "Subgraph" in name or "Computations" in name}
        return {name: np.ravel(value).tolist() for name, value in named.items() if value is not None}

    @property
    def called(self) -> list[int]:
        return [number for numbers in self.calls.values() for number in numbers]

    @property
    def operands(self) -> list[Stored]:
        return _with_scaling(filter(None, (*self.inputs, *self.outputs, *self.intermediates)))

    def with_settings(self, **settings: Any) -> "Node":
        """Those that its options lack are left out."""
        if not (kind := OPTIONS.get(self.name)):
            return self
        union = next(union for union in _UNIONS if kind in SCHEMA.unions[union])
        return replace(self, table=self.table | {union: (kind, self.settings | settings)})

    def rewired(self, others: Mapping[Stored, Stored]) -> "Node":
        inputs = [operand and others.get(operand, operand) for operand in self.inputs]
        return replace(self, inputs=inputs, outputs=[others.get(operand, operand) for operand in self.outputs])


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph."""

    inputs: Sequence[Stored]
    operators: Sequence[Node]
    outputs: Sequence[Stored]

    @property
    def operands(self) -> list[Stored]:
        inner = (operand for op in self.operators for operand in op.operands)
        return list(dict.fromkeys(_with_scaling([*self.inputs, *inner, *self.outputs])))

    @property
    def opaque(self) -> bool:
        """Whether it has tables of a later schema, which are valid only inside the source file."""
        return is_newer(self._tables)

    @property
    def is_movable(self) -> bool:
        """An operator or a tensor refers to others by index, so one with a later field cannot even stay in that."""
        return not any(NEWER in table for table in self._tables)

    @property
    def _tables(self) -> list[Record]:
        return [*(op.table for op in self.operators), *(each.table for each in self.operands)]

    def rewired(self, others: Mapping[Stored, Stored]) -> "Body":
        inputs, outputs = ([others.get(each, each) for each in ends] for ends in (self.inputs, self.outputs))
        return Body(inputs, [op.rewired(others) for op in self.operators], outputs)


def _with_scaling(operands: Iterable[Stored]) -> list[Stored]:
    return [each for operand in operands for each in (operand, *operand.scaling.values())]


def is_newer(value: Any) -> bool:
    """Whether a record, or any inside it, has fields of a later schema."""
    if isinstance(value, dict):
        return NEWER in value or any(map(is_newer, value.values()))
    return isinstance(value, tuple | list) and any(map(is_newer, value))


def _intact(value: Any) -> Any:
    """A table inside an operator or a tensor, with any of a later schema as it is in the source file."""
    if isinstance(value, dict):
        return value.get(NEWER) or {name: _intact(each) for name, each in value.items()}
    return [_intact(each) for each in value] if is_newer(value) else value


def new_node(name: str, inputs: Sequence[Stored | None], outputs: Sequence[Stored], **settings: Any) -> Node:
    is_builtin = name in OPERATORS
    number = OPERATORS.index(name if is_builtin else "CUSTOM")
    code = {"DeprecatedBuiltinCode": min(number, _PLACEHOLDER_CODE), "CustomCode": "" if is_builtin else name}
    code |= {"Version": _FIRST_VERSIONS.get(name, 1), "BuiltinCode": number}
    return Node(code, {}, inputs, outputs).with_settings(**settings)


def new_stored(info: TensorInfo, value: Tensor | None = None, name: str = "") -> Stored:
    if info.dtype is None or info.known_shape is None:
        raise CannotEdit("a tensor has no fixed type or shape")
    shape, scaling = info.known_shape, {}
    table = SCHEMA.defaults("Tensor") | {"Shape": () if info.scalar else shape, "Type": TYPE_NAMES[info.dtype]}
    if quantization := info.quantization:
        zero_points = [quantization.zero_point] * len(quantization.scales)
        table["Quantization"] = _per_channel(quantization.scales, zero_points, quantization.axis or 0)
    elif blocks := info.blocks:
        *outer, last = sizes = blocks.sizes(shape)
        parted = [axis for axis, parts in enumerate(blocks.scales.shape) if parts > 1]
        if blocks.zero_points.any() and len(parted) == 1 and sizes[parted[0]] == 1:
            table["Quantization"] = _per_channel(blocks.scales.ravel(), blocks.zero_points.ravel(), parted[0])
        else:
            details = {"ZeroPoints": -1, "BlockSize": last, "BlockShape": sizes if max(outer, default=1) > 1 else None}
            table["Quantization"] = {"Details": ("BlockwiseQuantization", details)}
            held = {"Scales": blocks.scales, **({"ZeroPoints": blocks.zero_points} if blocks.zero_points.any() else {})}
            scaling = {role: new_stored((tensor := Tensor(each)).info, tensor) for role, each in held.items()}
    return Stored(table | {"Name": name}, Packed.pack(value) if value else None, scaling)


def _per_channel(scales: Any, zero_points: Any, axis: int) -> Record:
    return {"Scale": np.array(scales, np.float32), "ZeroPoint": zero_points, "QuantizedDimension": axis}


def write_new(bodies: Sequence[Body], source: bytes = b"") -> bytes:
    """A model of these subgraphs alone, with no name from any other. Their operators call each other by position."""
    if not all(body.is_movable for body in bodies):
        raise CannotEdit("an operator or a tensor has a field of a later schema, which a copy would lose")
    contents = _Contents([], [])
    tables = [
        contents.add(body, _neutral_names(body, name and f"{name}_"), {}) | {"Name": name or "main"}
        for name, body in ((f"subgraph{number}" if number else "", body) for number, body in enumerate(bodies))
    ]
    return SCHEMA.encode(contents.model({}, tables), source if any(body.opaque for body in bodies) else b"")


class File:
    """`main` is the subgraph that is edited, and `called` has those that it runs, however indirectly, by index."""

    def __init__(self, subgraphs: Subgraphs, number: int) -> None:
        self.subgraphs, self._number = subgraphs, number
        self.main, self.operands = self._body(number)
        self.called: dict[int, Body] = {}
        pending = list(self.main.operators)
        while pending:
            for each in set(pending.pop().called) - self.called.keys():
                self.called[each], _ = self._body(each)
                pending += self.called[each].operators

    def _body(self, number: int) -> tuple[Body, list[Stored]]:
        """With its tensors by index."""
        subgraphs = self.subgraphs
        subgraphs[number]  # It is checked as it is read.
        table = subgraphs.model["Subgraphs"][number]
        plain = [
            Stored(each, data if (data := subgraphs.stored(each)).size else None) for each in table["Tensors"] or ()
        ]
        operands = [replace(operand, scaling=_scaling(operand, plain)) for operand in plain]

        def named(record: Record, key: str) -> list[Any]:
            return [None if index < 0 else operands[index] for index in listed(record[key])]

        def node(record: Record) -> Node:
            own = _with_options_inside(record, subgraphs) | {"DebugMetadataIndex": None}
            code = subgraphs.model["OperatorCodes"][record["OpcodeIndex"]]
            return Node(code, own, *(named(record, key) for key in ("Inputs", "Outputs", "Intermediates")))

        operators = [node(record) for record in table["Operators"] or ()]
        return Body(named(table, "Inputs"), operators, named(table, "Outputs")), operands

    def write_with(self, operators: Sequence[Node]) -> bytes:
        """The source with other operators in its main subgraph. It keeps its signatures, metadata and labels."""
        # What is kept refers to tensors, buffers and operator codes by their old indices.
        model = all_inside(self.subgraphs)
        contents, tables = _Contents(model["Buffers"], list(model["OperatorCodes"] or ())), model["Subgraphs"]
        tables[:] = [_with_names(table, number) for number, table in enumerate(tables)]
        kept = dict(zip(self.operands, tables[self._number]["Tensors"], strict=True))
        main = replace(self.main, operators=operators)
        tables[self._number] |= contents.add(main, _neutral_names(main, f"nndump{len(kept)}_"), kept)
        # A plan of the memory is for the tensors that there were.
        model["Metadata"] = [each for each in model["Metadata"] or () if each["Name"] != _MEMORY_PLAN] or None
        return with_labels(SCHEMA.encode(contents.model(model, tables)), self.subgraphs.data)

    @property
    def omissions(self) -> set[str]:
        names = [each.table["Name"] or "" for each in self.operands]
        has_name = self.subgraphs.model["Subgraphs"][self._number]["Name"]
        return {*(() if has_name else [_UNNAMED]), *([_REPEATED] if len(set(names)) < len(names) else ())}

    def with_omissions(self) -> dict[str, bytes]:
        model = all_inside(self.subgraphs)
        tables, main = model["Subgraphs"], model["Subgraphs"][self._number]
        pairs = zip(main["Tensors"], self.operands, strict=True)
        tensors = [table if operand.data is None else table | {"Name": ""} for table, operand in pairs]
        changes = {_UNNAMED: {"Name": None}, _REPEATED: {"Tensors": tensors}}
        return {
            omission: SCHEMA.encode(model | {"Subgraphs": [each | change if each is main else each for each in tables]})
            for omission, change in changes.items()
        }


def _with_names(subgraph: Record, number: int) -> Record:
    """As the converter writes it: some runtimes need a subgraph's name, and tell tensors apart by theirs."""
    tensors, taken = list(subgraph["Tensors"] or ()), {"", None}
    for index in dict.fromkeys([*listed(subgraph["Inputs"]), *listed(subgraph["Outputs"]), *range(len(tensors))]):
        if (name := tensors[index]["Name"]) in taken:
            tensors[index] = tensors[index] | {"Name": f"{name or 'tensor'}_nndump{number}_{index}"}
        taken.add(name)
    return subgraph | {"Tensors": tensors, "Name": subgraph["Name"] or (f"subgraph{number}" if number else "main")}


def _with_options_inside(operator: Record, subgraphs: Subgraphs) -> Record:
    custom = np.frombuffer(subgraphs.custom_options(operator), np.uint8)
    moved = {"CustomOptions": custom if custom.size else None}
    return operator | moved | {"LargeCustomOptionsOffset": 0, "LargeCustomOptionsSize": 0}


def all_inside(subgraphs: Subgraphs) -> Record:
    """A copy of the root table that holds all its data itself, so that it can be changed and written again."""
    model = subgraphs.model
    if is_newer(model):
        raise CannotEdit("it has fields of a later schema, which a copy would lose")
    buffers = [
        {"Data": after_the_tables(subgraphs.data, each["Offset"], each["Size"])} if each["Offset"] > 1 else each
        for each in model["Buffers"] or [SCHEMA.defaults("Buffer")]
    ]
    moved: dict[int, int] = {}

    def tensor(record: Record) -> Record:
        if (external := record["ExternalBuffer"]) and external not in moved:
            moved[external] = len(buffers)
            buffers.append({"Data": subgraphs.stored(record)})
        return record | {"Buffer": moved.get(external, record["Buffer"]), "ExternalBuffer": 0}

    def subgraph(record: Record) -> Record:
        operators = [_with_options_inside(each, subgraphs) for each in record["Operators"] or ()]
        return record | {"Tensors": [tensor(each) for each in record["Tensors"] or ()], "Operators": operators}

    tables = [subgraph(each) for each in model["Subgraphs"]]
    return model | {"Subgraphs": tables, "Buffers": buffers, "ExternalBuffers": None, "ExternalBufferGroups": None}


def with_labels(model: bytes, source: bytes) -> bytes:
    """With the archive of labels that ends the source file, if it has one."""
    try:
        with zipfile.ZipFile(io.BytesIO(source)) as old, zipfile.ZipFile(file := io.BytesIO(model), "a") as new:
            for entry in old.infolist():
                if entry.file_size <= len(source):
                    new.writestr(entry, old.read(entry))
    except zipfile.BadZipFile:
        return model
    return file.getvalue()


def _scaling(operand: Stored, operands: Sequence[Stored]) -> dict[str, Stored]:
    member = operand.table["Quantization"] and operand.table["Quantization"]["Details"]
    details: Record = member[1] if member else {}
    return {
        role: operands[index]
        for role in ("Scales", "ZeroPoints")
        if 0 <= (index := details.get(role, -1)) < len(operands)
    }


def _neutral_names(body: Body, prefix: str) -> dict[Stored, str]:
    """Each is unique in the model, since runtimes tell tensors apart by name."""
    names: dict[Stored, str] = {}
    for role, some in (("tensor", body.operands), ("output", body.outputs), ("input", body.inputs)):
        names |= {operand: f"{prefix}{role}{index}" for index, operand in enumerate(some)}
    return names


class _Contents:
    """The buffers and operator codes of a model that is being written, which its subgraphs share."""

    def __init__(self, buffers: list[Record], codes: list[Record]) -> None:
        self._buffers = buffers or [{}]  # The first stands for no data.
        self._codes = codes

    def add(self, body: Body, names: Mapping[Stored, str], kept: Mapping[Stored, Record]) -> Record:
        """Its table. The tensors start with `kept`, as the source has them."""
        operands = list(dict.fromkeys([*kept, *body.operands]))
        index: dict[Stored | None, int] = {None: -1, **{each: position for position, each in enumerate(operands)}}

        def indices(some: Iterable[Stored | None]) -> list[int]:
            return [index[operand] for operand in some]

        def operator(op: Node) -> Record:
            if op.code not in self._codes:
                self._codes.append(op.code)
            wired = {"Inputs": indices(op.inputs), "Outputs": indices(op.outputs)}
            own = {"OpcodeIndex": self._codes.index(op.code), "Intermediates": indices(op.intermediates) or None}
            return {name: _intact(value) for name, value in op.table.items()} | wired | own

        tensors = [kept.get(each) or self._tensor(each, names[each], index) for each in operands]
        ends = {"Inputs": indices(body.inputs), "Outputs": indices(body.outputs)}
        return {"Tensors": tensors, "Operators": [operator(op) for op in body.operators], **ends}

    def model(self, table: Record, subgraphs: Sequence[Record]) -> Record:
        return table | {"Version": 3, "OperatorCodes": self._codes, "Subgraphs": subgraphs, "Buffers": self._buffers}

    def _tensor(self, operand: Stored, name: str, index: Mapping[Stored | None, int]) -> Record:
        table: Record = operand.table | {"Name": name, "Buffer": 0, "ExternalBuffer": 0}
        if operand.data is not None:
            table["Buffer"] = len(self._buffers)
            self._buffers.append({"Data": operand.data})
        if operand.scaling:
            kind, details = table["Quantization"]["Details"]
            moved = {role: index[holder] for role, holder in operand.scaling.items()}
            table["Quantization"] = table["Quantization"] | {"Details": (kind, details | moved)}
        return {key: _intact(value) for key, value in table.items()}
