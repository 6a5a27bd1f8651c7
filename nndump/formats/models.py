"""Any file that holds a network."""

from pathlib import Path

from nndump.core import FormatError, Graph
from nndump.formats.armnn import read_armnn
from nndump.formats.dot import read_dot

MODEL_SUFFIXES = (".armnn", ".dot", ".gv", ".tflite")


def read_graph(path: Path) -> Graph:
    suffix = path.suffix.lower()
    if suffix not in MODEL_SUFFIXES:
        path.stat()  # A missing file is the likelier mistake, and has the better message.
        raise FormatError(path, "is not a network; give an .armnn, .dot or .tflite file.")
    if suffix == ".tflite":
        from nndump.formats.tflite import read_tflite

        return read_tflite(path)
    return read_armnn(path) if suffix == ".armnn" else read_dot(path)
