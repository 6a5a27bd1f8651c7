"""Joins what a tensor file says of itself to what the network or the user says of it. The file wins."""

import math
from collections.abc import Sequence
from pathlib import Path

from nndump.core import DataType, FormatError, TensorInfo
from nndump.core.limits import MAX_ELEMENTS, MAX_RANK
from nndump.core.wording import count


def checked_shape(path: Path, shape: Sequence[int], position: str | None = None) -> tuple[int, ...]:
    """The shape that a header claims, if it is within the limits."""
    if len(shape) > MAX_RANK:
        raise FormatError(path, f"claims rank {len(shape)}, and the limit is {MAX_RANK}.", position)
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise FormatError(path, f"claims more than the limit of {MAX_ELEMENTS:,} elements.", position)
    return tuple(shape)


def merged_info(path: Path, stated: TensorInfo, hint: TensorInfo | None) -> TensorInfo:
    """`stated`, with its gaps filled from the hint. A hint about another stored type is dropped whole."""
    if hint is None or (stated.dtype and hint.dtype and stated.dtype.numpy != hint.dtype.numpy):
        return stated
    dtype, shape = hint.dtype or stated.dtype, hint.shape if stated.shape is None else stated.shape
    quantization = None if dtype and (dtype.is_float or dtype is DataType.BOOLEAN) else hint.quantization
    info = TensorInfo(shape, dtype, quantization, hint.scalar and shape == (1,))
    if quantization and quantization.axis is not None and info.known_shape is not None:
        channels = info.known_shape[quantization.axis :][:1]
        if channels != (len(quantization.scales),):
            raise FormatError(path, f"has shape {info.shape_text}, which does not fit {quantization}.")
    return info


def fitted_shape(path: Path, elements: int, hint: TensorInfo | None) -> tuple[int, ...]:
    """The shape for a file that states none. One unknown dimension takes up the rest."""
    if hint is None or hint.shape is None or hint.shape.count(None) > 1:
        return (elements,)
    known = math.prod(size for size in hint.shape if size is not None)
    shape = tuple(elements // max(known, 1) if size is None else size for size in hint.shape)
    if math.prod(shape) != elements:
        cause = f"holds {count(elements, 'value')}, which does not fit shape {hint.shape_text}"
        raise FormatError(path, f"{cause}; check the shape and the type.")
    return checked_shape(path, shape)
