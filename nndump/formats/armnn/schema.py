"""The layout of an `.armnn` file, from schema.json. Releases only append to it, so one layout reads them all.

A table lists its fields in id order, as `type` or `type=default`; `[type]` is a vector. A union takes two ids.
"""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from nndump.core import DataType

Record = dict[str, Any]
"""A table, by the schema's field names. A union's value is a pair: the member's name and its record."""

_SCHEMA = json.loads(files(__package__).joinpath("schema.json").read_text(encoding="utf-8"))
ENUMS: dict[str, list[str]] = _SCHEMA["enums"]
UNIONS: dict[str, list[str]] = _SCHEMA["unions"]
TABLES: dict[str, dict[str, str]] = _SCHEMA["tables"]

SCALARS = {"bool": "?", "int8": "b", "int16": "h", "int32": "i", "uint32": "I", "int64": "q", "float32": "f"}
"""Format characters, which struct and numpy share."""

DATA_TYPES = {dtype.value: dtype for dtype in DataType if dtype.value in ENUMS["DataType"]} | {
    "QuantisedAsymm8": DataType.QASYMM_U8,
    "QuantisedSymm16": DataType.QSYMM_S16,
}


class Field(NamedTuple):
    name: str
    id: int  # A union's tag has the id before this one.
    type: str
    vector: bool
    default: Any
    code: str  # The format character of a scalar or an enum, or of a vector's scalars; otherwise empty.


@cache
def fields(table: str) -> tuple[Field, ...]:
    found: list[Field] = []
    for name, declaration in TABLES[table].items():
        kind, _, default = declaration.partition("=")
        vector, kind = kind.startswith("["), kind.strip("[]")
        number = (found[-1].id + 1 if found else 0) + (kind in UNIONS)
        code = ("I" if kind == "LayerType" else "b") if kind in ENUMS else SCALARS.get(kind, "")
        found.append(Field(name, number, kind, vector, None if vector else _default(kind, default), code))
    return tuple(found)


def _default(kind: str, text: str) -> Any:
    if kind in ENUMS:
        return text or ENUMS[kind][0]
    if kind in SCALARS:
        return {"bool": bool, "float32": float}.get(kind, int)(json.loads(text or "0"))
    return "" if kind == "string" else None
