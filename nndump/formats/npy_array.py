"""One array in NumPy's format. numpy rejects Arm NN's header, which writes a shape as `(3)`, so it is parsed here."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from nndump.core import Array, DataType, FormatError, TensorInfo
from nndump.formats.hints import checked_shape

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_000
_BLOCK_BYTES = 1 << 22
_DESCR = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?)(\w+)['"]""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(((?:\s*\d{1,20}L?\s*,)*\s*(?:\d{1,20}L?\s*)?)\)""")
_TYPES = {
    "f2": DataType.FLOAT16,
    "f4": DataType.FLOAT32,
    "f8": DataType.FLOAT64,
    "V2": DataType.BFLOAT16,  # What np.save makes of it.
    "b1": DataType.BOOLEAN,
    "i1": DataType.QASYMM_S8,
    "i2": DataType.QSYMM_S16,
    "i4": DataType.SIGNED32,
    "i8": DataType.SIGNED64,
    "u1": DataType.QASYMM_U8,
    "u2": DataType.SIGNED32,
    "u4": DataType.SIGNED64,
}


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: DataType
    stored: np.dtype[Any]
    fortran: bool

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.shape, self.dtype)


def read_header(path: Path, file: IO[bytes]) -> Header:
    lead = file.read(8)
    if len(lead) < 8 or not lead.startswith(MAGIC):
        raise FormatError(path, "does not start as a .npy file does; it is cut short or of another format.", "byte 0")
    length = int.from_bytes(file.read(2 if lead[6] == 1 else 4), "little")
    text = file.read(min(length, _MAX_HEADER))
    descr, order, shape = _DESCR.search(text), _ORDER.search(text), _SHAPE.search(text)
    if len(text) < length or not (descr and order and shape):
        raise FormatError(path, "the .npy header is damaged, or is not that of an array of numbers.", "byte 8")
    code = descr[2].decode()
    if code not in _TYPES:
        held = "pickled objects, which are never loaded" if code[0] == "O" else f"type {code}, which no driver has"
        raise FormatError(path, f"holds {held}; save it as an array of floats or signed integers.", "byte 8")
    stored = _TYPES[code].numpy if code == "V2" else np.dtype(descr[1].decode() + code)
    sizes = [int(size) for size in re.findall(rb"\d+", shape[1])]
    return Header(checked_shape(path, sizes, "byte 8"), _TYPES[code], stored, order[1] == b"True")


def read_array_file(path: Path) -> Array:
    with path.open("rb") as file:
        return read_array(path, file, path.stat().st_size)


def read_array(path: Path, file: IO[bytes], length: int) -> Array:
    header = read_header(path, file)
    wanted, held = math.prod(header.shape) * header.stored.itemsize, length - file.tell()
    if held == wanted:
        raw = np.empty(wanted, np.uint8)
        held = 0
        while block := file.read(min(_BLOCK_BYTES, wanted - held)):
            raw[held : held + len(block)] = np.frombuffer(block, np.uint8)
            held += len(block)
    if held != wanted:
        cause = f"holds {held:,} bytes of data where its header promises {wanted:,}; it is cut short or damaged."
        raise FormatError(path, cause)
    flat = raw if header.dtype is DataType.BOOLEAN else raw.view(header.stored)
    return flat.reshape(header.shape, order="F" if header.fortran else "C").astype(header.dtype.numpy, "C", copy=False)


def write_npy(file: IO[bytes], data: Array) -> None:
    """Little-endian and in C order, which is all that Arm NN's reader takes."""
    np.lib.format.write_array(file, np.asarray(data, data.dtype.newbyteorder("<"), order="C"), allow_pickle=False)
