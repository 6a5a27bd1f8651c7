"""Input text for Arm NN's ExecuteNetwork."""

from pathlib import Path

from nndump.api.converters import Converter
from nndump.core import Tensor
from nndump.formats.executenetwork import write_input
from nndump.formats.files import atomic_write


def _write(tensor: Tensor, path: Path, force: bool) -> list[Path]:
    with atomic_write(path, force=force) as file:
        write_input(file, tensor)
    return [path]


CONVERTER = Converter((".txt",), (Tensor,), _write)
