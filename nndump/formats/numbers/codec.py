"""Chooses between the C extension and its numpy twin."""

import os
from importlib import import_module
from typing import Protocol, cast

from nndump.core import Array
from nndump.formats.numbers import fallback


class Codec(Protocol):
    """Works on one block of text. Arrays are flat and contiguous, of float32 or a native integer type."""

    NAME: str

    def count(self, text: memoryview, /) -> int:
        """The number of tokens."""

    def parse(self, text: memoryview, out: Array, /) -> int:
        """Fill `out` from the first tokens. Returns the offset of the first bad one, or -1."""

    def format(self, values: Array, separator: bytes, row: int, column: int, /) -> bytes:
        """Each value as `%g` or `%d`, then the separator. A line ends every `row` values, counting from `column`."""


def _choose() -> Codec:
    if os.environ.get("NNDUMP_CODEC") == "numpy":
        return fallback
    try:
        return cast(Codec, import_module("nndump.formats.numbers._native"))
    except ImportError:
        return fallback


CODEC = _choose()


def codec_name() -> str:
    """`numpy`, or `C` and the vector instructions in use."""
    return CODEC.NAME
