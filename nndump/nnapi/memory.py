"""Views into the memory pools of a model or a request."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nndump.core import Array, DataType, NndumpError, Tensor, TensorInfo
from nndump.core.wording import count

Pool = bytes | bytearray | memoryview | mmap.mmap | Array


class DataLocation(NamedTuple):
    """Where an operand's bytes are."""

    pool_index: int
    offset: int
    length: int


def memory_from_pool(location: DataLocation, pools: Sequence[Pool]) -> memoryview:
    """The bytes at a location, not copied. Unlike the driver, this refuses any that lie outside the pool."""
    index, offset, length = map(int, location)
    if not 0 <= index < len(pools):
        raise NndumpError(f"pool index {index} is out of range for {count(len(pools), 'pool')}.")
    pool = pools[index]
    if isinstance(pool, np.ndarray) and not pool.flags.c_contiguous:
        raise NndumpError(f"pool {index} is not one run of memory; pass np.ascontiguousarray of it.")
    # The buffer protocol has no code for bfloat16, so an array goes through bytes.
    whole = pool.reshape(-1).view(np.uint8).data if isinstance(pool, np.ndarray) else memoryview(pool).cast("B")
    if offset < 0 or length < 0 or offset + length > len(whole):
        raise NndumpError(f"{length} bytes at offset {offset} lie outside pool {index}, which holds {len(whole)}.")
    return whole[offset : offset + length]


def tensor_from_pool(location: DataLocation, pools: Sequence[Pool], info: TensorInfo) -> Tensor:
    """The tensor at a location. It shares the pool's memory, and can be written if the pool can."""
    if info.dtype is None or info.known_shape is None or info.nbytes is None:
        raise NndumpError(f"a view needs a type and a full shape, and {info} lacks one.")
    memory = memory_from_pool(location, pools)
    if info.nbytes > len(memory):
        raise NndumpError(f"{info} takes {info.nbytes} bytes, but its location has only {len(memory)}.")
    data = np.frombuffer(memory[: info.nbytes], info.dtype.numpy).reshape(info.known_shape)
    if info.dtype is DataType.BOOLEAN and data.view(np.uint8).max(initial=0) > 1:
        # NNAPI takes any byte but 0 as true, and numpy's bool may hold only 0 or 1, so this one case is a copy.
        data = data.view(np.uint8) != 0
    return Tensor(data, info)
