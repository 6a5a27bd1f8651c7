"""One NumPy array."""

from functools import partial
from typing import BinaryIO

from nndump.api.converters import Converter
from nndump.api.tensor_sets import write_with_mask
from nndump.core import Tensor
from nndump.formats.npy_array import write_npy


def _write(file: BinaryIO, tensor: Tensor) -> None:
    write_npy(file, tensor.data)


CONVERTER = Converter((".npy",), (Tensor,), partial(write_with_mask, _write))
