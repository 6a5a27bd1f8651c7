"""What a tensor converter is given. One that accepts `Tensor` is called once for each file to write."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from nndump.core import Tensor
from nndump.formats.files import atomic_write, refuse_overwrite
from nndump.formats.masks import mask_path
from nndump.formats.npy_array import write_npy


@dataclass(frozen=True)
class TensorSet:
    """Named tensors for a format that holds many in one file. They are read as they are asked for, once."""

    items: Iterator[tuple[str, Tensor]]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self.items


def write_with_mask(
    write: Callable[[BinaryIO, Tensor], None], tensor: Tensor, path: Path, force: bool
) -> Sequence[Path]:
    """Write a format that cannot mark missing elements, with their mask in a file beside it."""
    beside = mask_path(path)
    refuse_overwrite(path, force)
    refuse_overwrite(beside, force)
    with atomic_write(path, force=force) as file:
        write(file, Tensor(tensor.data, tensor.info))
        if not tensor.complete:
            # The mask lands first, so that placeholders are never on disk without it.
            file.flush()
            with atomic_write(beside, force=force) as mask_file:
                write_npy(mask_file, tensor.missing)
    if tensor.complete:
        beside.unlink(missing_ok=True)  # It described the file that was just replaced.
        return [path]
    return [path, beside]
