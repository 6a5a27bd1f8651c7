"""The driver's text, in either dialect."""

from functools import partial

from nndump.api.converters import Converter
from nndump.api.tensor_sets import write_with_mask
from nndump.core import Tensor
from nndump.formats.dump import write_dump

CONVERTER = Converter((".dump",), (Tensor,), partial(write_with_mask, write_dump))
LEGACY_CONVERTER = Converter((".dump",), (Tensor,), partial(write_with_mask, partial(write_dump, legacy=True)))
