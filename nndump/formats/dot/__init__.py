"""The optimized graph that Arm NN writes in Graphviz's language."""

from nndump.formats.dot.reader import read_dot
from nndump.formats.dot.writer import write_dot

__all__ = ["read_dot", "write_dot"]
