"""Arm NN's serialized network."""

from nndump.formats.armnn.reader import read_armnn

__all__ = ["read_armnn"]
