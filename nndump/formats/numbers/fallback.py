"""The codec without a compiler: slower than the C extension, with identical results."""

import re
from decimal import Decimal

import numpy as np

from nndump.core import Array, FloatArray

NAME = "numpy"
SEPARATORS = b" \t\r\n,[]"
MAX_TOKEN = 100
TOKEN = re.compile(b"[^" + re.escape(SEPARATORS) + b"]+")

_TO_SPACES = bytes.maketrans(SEPARATORS, b" " * len(SEPARATORS))
# Python's float() and int() take more than the grammar does, such as underscores.
_ALPHABET = b" 0123456789+-.eEnNaAiIfFtTyY"


def count(text: memoryview, /) -> int:
    inside = np.frombuffer(b" " + bytes(text).translate(_TO_SPACES), np.uint8) != ord(" ")
    return int(np.count_nonzero(inside[1:] > inside[:-1]))


def parse(text: memoryview, out: Array, /) -> int:
    if _convert(bytes(text).translate(_TO_SPACES), out):
        return -1
    for index, token in zip(range(out.size), TOKEN.finditer(text), strict=False):
        if not _convert(token[0], out[index : index + 1]):
            return token.start()
    return -1


def _convert(text: bytes, out: Array) -> bool:
    tokens = text.split()[: out.size]
    if text.translate(None, _ALPHABET) or max(map(len, tokens), default=0) > MAX_TOKEN:
        return False
    try:
        if out.dtype.kind == "f":
            out[: len(tokens)] = _narrow(np.fromiter(map(float, tokens), np.float64, len(tokens)), tokens)
            return True
        out[: len(tokens)] = np.fromiter(map(int, tokens), out.dtype, len(tokens))
    except (ValueError, OverflowError):
        return False
    return b"-0" not in text  # Only a float prints so.


def _narrow(wide: FloatArray, tokens: list[bytes]) -> Array:
    """Round to float32 once: a double that landed exactly between two floats may have come from either side."""
    with np.errstate(all="ignore"):
        last_place = np.maximum(np.frexp(wide)[1] - 24, -149)
        for index in np.flatnonzero(np.ldexp(np.abs(wide), -last_place) % 1 == 0.5):
            exact, tie = Decimal(tokens[index].decode()), Decimal(float(wide[index]))
            if exact != tie:
                wide[index] = np.nextafter(wide[index], np.inf if exact > tie else -np.inf)
        return wide.astype(np.float32)


def format(values: Array, separator: bytes, row: int, column: int, /) -> bytes:
    pattern = b"%g" if values.dtype.kind == "f" else b"%d"
    tokens = [pattern % value + separator for value in values.tolist()]
    for index in np.flatnonzero(np.isnan(values) & np.signbit(values)):
        tokens[index] = b"-nan" + separator
    for last in range(row - 1 - column, len(tokens), row):
        tokens[last] += b"\n"
    return b"".join(tokens)
