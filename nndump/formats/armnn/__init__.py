"""Arm NN's serialized network."""

from nndump.formats.armnn.reader import read_armnn
from nndump.formats.armnn.writer import write_armnn

__all__ = ["read_armnn", "write_armnn"]
