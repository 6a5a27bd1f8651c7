"""Loading and saving one tensor."""

import math
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import numpy.typing as npt

from nndump.capture.archive import on_disk
from nndump.capture.directory import dump_in_context
from nndump.core import DataType, NndumpError, NndumpWarning, Quantization, Tensor, TensorInfo
from nndump.formats.tensor_files import stored_tensor


def load(
    path: str | PathLike[str],
    info: TensorInfo | None = None,
    *,
    dtype: DataType | npt.DTypeLike | None = None,
    scale: float | None = None,
    zero_point: int | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """Read a dump, .npy, raw, Debug or ExecuteNetwork file that holds one tensor.

    What the file does not state comes from the network beside a dump, else from the arguments, else it is inferred.
    Missing elements and inferred types raise an `NndumpWarning`.
    """
    given = described(info, dtype, scale, zero_point, shape)
    file = on_disk(Path(path))
    stored, doubts = dump_in_context(file, given) if file.is_file() else (None, [])
    tensor = (stored or stored_tensor(file, given)).load()
    for note in [doubt.message for doubt in doubts] + notes_on(Path(path), tensor, given):
        warnings.warn(note, NndumpWarning, stacklevel=2)
    return tensor


def save(
    path: str | PathLike[str], array: Tensor | npt.ArrayLike, *, to: str | None = None, force: bool = False
) -> None:
    """Write one tensor in the format that `to` or the suffix names. An incomplete one gets its mask beside it."""
    from nndump.api.converters import find_converter  # Slow to import, and `load` has no use for it.

    tensor = array if isinstance(array, Tensor) else Tensor(array)
    find_converter(Tensor, Path(path), to).write(tensor, Path(path), force)
    if not tensor.complete:
        warnings.warn(f"{path}: some values are missing; a mask marks them.", NndumpWarning, stacklevel=2)


def notes_on(path: Path, tensor: Tensor, given: TensorInfo | None = None, *, inference: bool = True) -> list[str]:
    """What the user must know of a tensor that was read: losses, guesses, and arguments that were overruled."""
    notes = list(tensor.warnings)
    if tensor.inferred and inference:
        notes.append(f"{path}: states no type, so {tensor.dtype} was inferred; pass --dtype to set it.")
    if given and _overruled(given, tensor.info):
        notes.append(f"{path}: is read as {tensor.info}; the file and its network overrule what was given.")
    return notes


def described(
    info: TensorInfo | None,
    dtype: DataType | npt.DTypeLike | None,
    scale: float | None,
    zero_point: int | None,
    shape: Sequence[int] | None,
) -> TensorInfo | None:
    """One hint from a user's separate arguments, which take the place of those parts of `info`."""
    if dtype is None and scale is None and zero_point is None and shape is None:
        return info
    base = info or TensorInfo(None)
    element = base.dtype if dtype is None else _data_type(dtype)
    sizes = base.shape if shape is None else tuple(None if size == -1 else int(size) for size in shape)
    if shape is not None and (list(shape).count(-1) > 1 or min(shape, default=0) < -1):
        raise NndumpError(f"shape {list(shape)} is not valid; only one size may be -1, and none lower.")
    return TensorInfo(sizes, element, _quantization(element, scale, zero_point) or base.quantization, base.scalar)


def _data_type(dtype: DataType | npt.DTypeLike) -> DataType:
    if isinstance(dtype, DataType):
        return dtype
    return DataType.parse(dtype) if isinstance(dtype, str) else DataType.of(dtype)


def _quantization(dtype: DataType | None, scale: float | None, zero_point: int | None) -> Quantization | None:
    if scale is None:
        if zero_point is not None:
            raise NndumpError("a zero point needs a scale; pass --scale too.")
        return None
    if not (math.isfinite(scale) and scale > 0):
        raise NndumpError(f"scale {scale} is not valid; it must be a positive number.")
    if dtype and (dtype.is_float or dtype is DataType.BOOLEAN):
        raise NndumpError(f"{dtype} is not quantized, so it takes no scale.")
    low, high = (dtype or DataType.SIGNED32).limits
    if not low <= (zero_point or 0) <= high:
        raise NndumpError(f"zero point {zero_point} is outside the type's range, {low} to {high}.")
    return Quantization.per_tensor(float(np.float32(scale)), zero_point or 0)


def _overruled(given: TensorInfo, actual: TensorInfo) -> bool:
    parts = [
        (given.known_shape, actual.shape),
        (given.dtype and given.dtype.numpy.name, actual.dtype and actual.dtype.numpy.name),
        (given.quantization and str(given.quantization), str(actual.quantization)),  # To the digits that `ls` prints.
    ]
    return any(asked is not None and asked != used for asked, used in parts)
