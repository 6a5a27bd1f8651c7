"""The optimized graph that Arm NN writes in Graphviz's language."""

from nndump.formats.dot.reader import read_dot

__all__ = ["read_dot"]
