"""Many NumPy arrays in one archive."""

from pathlib import Path

from nndump.api.converters import Converter
from nndump.api.tensor_sets import TensorSet
from nndump.core import Tensor
from nndump.formats.files import atomic_write
from nndump.formats.npy import write_npz


def _write(subject: Tensor | TensorSet, path: Path, force: bool) -> list[Path]:
    with atomic_write(path, force=force) as file:
        write_npz(file, [("arr_0", subject)] if isinstance(subject, Tensor) else subject)
    return [path]


CONVERTER = Converter((".npz",), (Tensor, TensorSet), _write)
