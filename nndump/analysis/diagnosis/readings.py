"""Observed tensors, as real values in the shape and units of the network that is replayed."""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from nndump.core import DataType, FloatArray, NndumpError, StoredTensor, Tensor, TensorInfo


@dataclass(frozen=True, eq=False)
class Reading:
    values: FloatArray
    digits: int | None = None  # Significant digits that the file kept, if that lost any.
    missing: npt.NDArray[np.bool_] | None = None
    half: bool = False  # The run that logged it held it in float16, though the network says float32.

    def prints_as(self, expected: FloatArray, error: FloatArray) -> bool:
        """Whether an error is no more than the file's own rounding."""
        if not self.digits:
            return not error.any()
        return bool((error <= 0.51 * 10.0 ** (1 - self.digits) * np.nan_to_num(np.abs(expected), posinf=0.0)).all())


def read(stored: StoredTensor, info: TensorInfo) -> Reading:
    """Read the tensor that stands for a network's `info`. Stored integers take the network's quantization."""
    tensor = stored.load()
    shape = info.known_shape or tensor.shape
    if tensor.data.size != np.prod(shape):
        raise NndumpError(
            f"{stored.path or stored.name}: has shape {tensor.info.shape_text}, but the network's is {info.shape_text}."
        )
    if info.quantization and not tensor.dtype.is_float and (tensor.dtype is info.dtype or not tensor.info.quantization):
        tensor = _quantized(tensor, info, stored)
    # A value that is printed with six digits may look like an integer, and then nothing says that digits were lost.
    digits = tensor.digits or (6 if tensor.inferred and info.dtype is DataType.FLOAT32 else None)
    missing = None if tensor.complete else tensor.missing.reshape(shape)
    half = (tensor.dtype, info.dtype) == (DataType.FLOAT16, DataType.FLOAT32)
    return Reading(tensor.real.reshape(shape), digits, missing, half)


def _quantized(tensor: Tensor, info: TensorInfo, stored: StoredTensor) -> Tensor:
    assert info.dtype is not None
    low, high = info.dtype.limits
    if tensor.data.size and not low <= tensor.data.min() <= tensor.data.max() <= high:
        raise NndumpError(
            f"{stored.path or stored.name}: holds values outside {info.dtype}, the network's type for it."
        )
    return Tensor(tensor.data.astype(info.dtype.numpy), replace(info, shape=tensor.shape), missing=tensor.missing)
