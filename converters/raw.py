"""Bare little-endian values."""

from functools import partial

from nndump.api.converters import Converter
from nndump.api.tensor_sets import write_with_mask
from nndump.core import Tensor
from nndump.formats.raw import write_raw

CONVERTER = Converter((".raw", ".bin"), (Tensor,), partial(write_with_mask, write_raw))
