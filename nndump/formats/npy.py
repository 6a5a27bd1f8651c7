"""NumPy's .npy and .npz files as tensors."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nndump.core import Array, DataType, FormatError, StoredTensor, Tensor, TensorInfo
from nndump.formats.hints import merged_info
from nndump.formats.masks import MASK_KEY, masked, with_mask_beside
from nndump.formats.npy_array import read_array, read_array_file, read_header, write_npy

_BEST_DEFLATION = 1032


def read_npy_header(path: Path) -> TensorInfo:
    with path.open("rb") as file:
        return read_header(path, file).info


def read_npy(path: Path, info: TensorInfo | None = None) -> Tensor:
    """The file's own shape and type, with the quantization in `info` if that is about the same type."""
    return with_mask_beside(path, _typed(path, read_array_file(path), info))


def index_npz(path: Path, info: TensorInfo | None = None) -> list[StoredTensor]:
    """The archive's arrays, unread. One called `NAME.missing` is the mask of NAME."""
    with _archive(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
        tensors = []
        for name, member in members.items():
            if name.endswith(MASK_KEY) and name.removesuffix(MASK_KEY) in members:
                continue
            with archive.open(member) as file:
                stated = merged_info(path, read_header(path, file).info, info)
            load = partial(_read_member, path, member, members.get(name + MASK_KEY), info)
            tensors.append(StoredTensor(name, stated, load, path))
    return tensors


def write_npz(file: BinaryIO, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Takes one tensor at a time, so that an archive may be larger than memory."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in tensors:
            arrays = {name: tensor.data} if tensor.complete else {name: tensor.data, name + MASK_KEY: tensor.missing}
            for key, data in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    write_npy(member, data)


def _check_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    most = _BEST_DEFLATION * path.stat().st_size
    for member in members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.file_size > most:
            raise FormatError(path, f"its entry {member.filename} is damaged, or is not packed as numpy packs it.")


def _typed(path: Path, data: Array, hint: TensorInfo | None) -> Tensor:
    return Tensor(data, merged_info(path, TensorInfo(data.shape, DataType.of(data.dtype)), hint))


def _read_member(path: Path, member: str, mask: str | None, hint: TensorInfo | None) -> Tensor:
    with _archive(path) as archive:

        def read(name: str) -> Array:
            with archive.open(name) as file:
                return read_array(path, file, archive.getinfo(name).file_size)

        tensor = _typed(path, read(member), hint)
        return masked(path, tensor, read(mask)) if mask else tensor


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_members(path, archive.infolist())
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError) as error:
            raise FormatError(path, f"is not a readable .npz archive: {str(error) or 'it is cut short'}.") from error
