"""Records to FlatBuffer bytes."""

import re
from typing import Any, NamedTuple

import numpy as np

from nndump.core import NndumpError
from nndump.formats.armnn.schema import ENUMS, TABLES, UNIONS, Field, Record, fields

_SLOT_WRITERS = {"?": "Bool", "b": "Int8", "i": "Int32", "I": "Uint32", "f": "Float32"}


class Foreign(NamedTuple):
    """A layer of a release later than the schema. All but its base stays in the file that it came from."""

    tag: int
    base: Record
    tables: dict[int, int]  # By field id: how far before the end of that file each starts.


def encode(root: Record, source: bytes = b"") -> bytes:
    """Fields that a record lacks, or that have their default, are left out, as Arm NN leaves them.

    `source` is the file of any `Foreign` layers. It ends the result, so that distances from the end still hold.
    """
    import flatbuffers

    builder = flatbuffers.Builder(2**16)
    if source:
        builder.CreateByteVector(source)
    builder.Finish(_table(builder, "SerializedGraph", root))
    return bytes(builder.Output())


def _table(builder: Any, name: str, record: Record) -> int:
    given = [field for field in fields(name) if record.get(field.name) is not None]
    # A table's children must be complete before it is started.
    children = {field.name: _child(builder, field, record[field.name]) for field in given}
    builder.StartObject(fields(name)[-1].id + 1)
    for field in given:
        value = record[field.name]
        if field.type in UNIONS:
            tag = value.tag if isinstance(value, Foreign) else UNIONS[field.type].index(value[0])
            builder.PrependUint8Slot(field.id - 1, tag, 0)
        if children[field.name] is not None:
            builder.PrependUOffsetTRelativeSlot(field.id, children[field.name], 0)
        elif field.type == "Connection":
            builder.Prep(4, 8)
            builder.PrependUint32(value[1])
            builder.PrependUint32(value[0])
            builder.PrependStructSlot(field.id, builder.Offset(), 0)
        else:
            prepend = getattr(builder, f"Prepend{_SLOT_WRITERS[field.code]}Slot")
            prepend(field.id, _number(field, value), _number(field, field.default))
    return int(builder.EndObject())


def _child(builder: Any, field: Field, value: Any) -> Any:
    """The offset of what is stored outside the table; None for what is stored in it."""
    if field.vector and field.code:
        return builder.CreateNumpyVector(np.asarray(value, "<" + field.code))
    if field.vector:
        offsets = [_table(builder, field.type, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    if isinstance(value, Foreign):
        tables = {0: _table(builder, "LayerBase", value.base), **value.tables}
        builder.StartObject(max(tables) + 1)
        for number, offset in tables.items():
            builder.PrependUOffsetTRelativeSlot(number, offset, 0)
        return builder.EndObject()
    if field.type in UNIONS:
        return _table(builder, *value)
    if field.type in TABLES:
        return _table(builder, field.type, value)
    return builder.CreateString(value, errors="replace") if field.type == "string" else None


def _number(field: Field, value: Any) -> Any:
    if field.type not in ENUMS:
        return value
    if re.fullmatch(r"Unknown-?\d+", value):  # As the decoder names a later release's value.
        return int(value.removeprefix("Unknown"))
    if value not in ENUMS[field.type]:
        raise NndumpError(f"an .armnn has no {field.type} called {value}.")
    return ENUMS[field.type].index(value)
