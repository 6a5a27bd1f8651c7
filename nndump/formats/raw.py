"""Bare little-endian values, as in a memory pool or an Ethos-U IFM or OFM file."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nndump.core import DataType, FormatError, StoredTensor, Tensor, TensorInfo
from nndump.core.wording import count
from nndump.formats.hints import fitted_shape, merged_info
from nndump.formats.masks import with_mask_beside


def read_raw(path: Path, info: TensorInfo | None) -> Tensor:
    """`info` must give the type. With no shape the tensor is flat."""
    if info is None or info.dtype is None:
        raise FormatError(path, "a raw file does not say what it holds; pass --dtype and --shape, or --model.")
    length = path.stat().st_size
    elements, left_over = divmod(length, info.dtype.itemsize)
    if not length:
        raise FormatError(path, "is empty; the inference probably failed.")
    if left_over:
        raise FormatError(path, f"{count(length, 'byte')} is not a whole number of {info.dtype} values.")
    whole = merged_info(path, TensorInfo(fitted_shape(path, elements, info)), info)
    return with_mask_beside(path, _read_part(path, 0, whole))


def split_raw(path: Path, parts: Mapping[str, TensorInfo]) -> list[StoredTensor]:
    """Named tensors that lie back to back and fill the file."""
    offset, tensors = 0, []
    for name, info in parts.items():
        if info.nbytes is None:
            raise FormatError(path, f"cannot be split, because the size of {name} is not known: {info}.")
        tensors.append(StoredTensor(name, info, partial(_read_part, path, offset, info), path))
        offset += info.nbytes
    if (length := path.stat().st_size) != offset:
        raise FormatError(path, f"holds {count(length, 'byte')}, but {', '.join(parts)} would take {offset:,}.")
    return tensors


def write_raw(file: BinaryIO, tensor: Tensor) -> None:
    file.write(np.asarray(tensor.data, tensor.dtype.numpy.newbyteorder("<"), order="C").reshape(-1).view(np.uint8).data)


def _read_part(path: Path, offset: int, info: TensorInfo) -> Tensor:
    assert info.dtype is not None
    assert info.nbytes is not None
    raw = np.fromfile(path, np.uint8, info.nbytes, offset=offset)
    if raw.size < info.nbytes:
        raise FormatError(path, "was cut short while it was being read.")
    data = raw != 0 if info.dtype is DataType.BOOLEAN else raw.view(info.dtype.numpy)
    return Tensor(data.reshape(info.known_shape), info)
