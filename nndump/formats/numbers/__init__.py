"""Number text to arrays, and back."""

from nndump.formats.numbers.codec import codec_name
from nndump.formats.numbers.streams import BadNumber, Numbers, read_numbers, write_numbers

__all__ = ["BadNumber", "Numbers", "codec_name", "read_numbers", "write_numbers"]
