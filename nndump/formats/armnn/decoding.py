"""FlatBuffer bytes to records. Every offset is checked, which the flatbuffers package does not do."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from nndump.core import FormatError
from nndump.core.limits import MAX_LAYERS
from nndump.formats.armnn.schema import ENUMS, TABLES, UNIONS, Field, Record, fields

UNKNOWN_LAYER = "UnknownLayer"
_ADVICE = "the file is cut short, corrupt or not an .armnn"


def decode(path: Path, data: bytes) -> Record:
    """The root table. Vectors of numbers are views of `data`, and an absent one is None."""
    decoder = _Decoder(path, data)
    return decoder.table("SerializedGraph", decoder.follow(0))


class _Decoder:
    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self.data = data
        # Offsets that share a target could make a small file unfold into a huge one.
        self.allowance = 2 * len(data)

    def fail(self, cause: str, position: int) -> FormatError:
        return FormatError(self.path, f"{cause}; {_ADVICE}.", f"byte {min(max(position, 0), len(self.data))}")

    def unpack(self, code: str, position: int) -> tuple[Any, ...]:
        if not 0 <= position <= len(self.data) - struct.calcsize("<" + code):
            raise self.fail(f"an offset points outside the file's {len(self.data):,} bytes", position)
        return struct.unpack_from("<" + code, self.data, position)

    def follow(self, position: int) -> int:
        target: int = position + self.unpack("I", position)[0]
        if target + 4 > len(self.data):
            raise self.fail(f"an offset points outside the file's {len(self.data):,} bytes", position)
        return target

    def spend(self, size: int, position: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise self.fail("its tables overlap", position)

    def table(self, name: str, position: int) -> Record:
        layout = fields(name)
        vtable = position - self.unpack("i", position)[0]
        size = self.unpack("H", vtable)[0]
        if size < 4 or size % 2:
            raise self.fail(f"no {name} table is here", position)
        self.spend(4, position)
        offsets = self.unpack(f"{min(size // 2 - 2, layout[-1].id + 1)}H", vtable + 4)
        record = {}
        for field in layout:
            if field.id >= len(offsets) or not offsets[field.id]:
                record[field.name] = field.default
            elif field.type in UNIONS:
                tag = self.unpack("B", position + offsets[field.id - 1])[0] if offsets[field.id - 1] else 0
                record[field.name] = self.member(field.type, tag, self.follow(position + offsets[field.id]))
            else:
                record[field.name] = self.value(field, position + offsets[field.id])
        return record

    def member(self, union: str, tag: int, position: int) -> tuple[str, Record]:
        members = UNIONS[union]
        if 0 < tag < len(members):
            return members[tag], self.table(members[tag], position)
        if union == "Layer":
            # Whatever a later release adds, it starts with the same base table.
            return f"{UNKNOWN_LAYER}{tag}", self.table("AdditionLayer", position)
        # Arm NN 20.08 writes the bytes of QAsymmS8 constants, but no tag for them.
        return "ByteData", self.table("ByteData", position)

    def value(self, field: Field, position: int) -> Any:
        if field.vector:
            return self.vector(field, self.follow(position))
        if field.type in ENUMS:
            number, names = self.unpack(field.code, position)[0], ENUMS[field.type]
            return names[number] if 0 <= number < len(names) else f"Unknown{number}"
        if field.code:
            return self.unpack(field.code, position)[0]
        if field.type in TABLES:
            return self.table(field.type, self.follow(position))
        if field.type == "Connection":
            return self.unpack("II", position)
        start = self.follow(position)
        return self.data[start + 4 : start + 4 + self.length(start, 1)].decode(errors="replace")

    def length(self, position: int, itemsize: int) -> int:
        length: int = self.unpack("I", position)[0]
        if position + 4 + length * itemsize > len(self.data):
            raise self.fail(f"a list of {length:,} items runs past the end", position)
        self.spend(length * itemsize, position)
        return length

    def vector(self, field: Field, position: int) -> Any:
        if field.code:
            dtype = np.dtype("<" + field.code)
            return np.frombuffer(self.data, dtype, self.length(position, dtype.itemsize), position + 4)
        length = self.length(position, 4)
        if length > MAX_LAYERS:
            cause = f"has {length:,} {field.name}; the limit is {MAX_LAYERS:,}."
            raise FormatError(self.path, cause, f"byte {position}")
        return [self.table(field.type, self.follow(position + 4 + 4 * index)) for index in range(length)]
