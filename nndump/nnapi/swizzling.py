"""The driver's rearrangement of 4-D tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from nndump.core import DataType, NndumpError, Tensor, TensorInfo

NHWC_TO_NCHW = (0, 2, 3, 1)
NCHW_TO_NHWC = (0, 3, 1, 2)

_TYPES = (
    DataType.FLOAT32,
    DataType.FLOAT16,
    DataType.QASYMM_U8,
    DataType.QASYMM_S8,
    DataType.QSYMM_S8,
    DataType.QSYMM_S16,
)


def swizzle(tensor: Tensor | npt.ArrayLike, mapping: Sequence[int]) -> Tensor:
    """Move dimension i to `mapping[i]`, and the quantization axis with it. An empty mapping moves nothing.

    This is the inverse of what `np.transpose` does with the same numbers.
    """
    source = tensor if isinstance(tensor, Tensor) else Tensor(tensor)
    if len(source.shape) != 4:
        raise NndumpError(f"only 4-D tensors can be swizzled, not {source.info.shape_text}.")
    if source.dtype not in _TYPES:
        raise NndumpError(f"the driver does not swizzle {source.dtype}; it takes {', '.join(map(str, _TYPES))}.")
    if not len(mapping):
        return source
    if sorted(mapping) != [0, 1, 2, 3]:
        raise NndumpError(f"the mapping {list(mapping)} must hold each of 0, 1, 2 and 3 once.")
    axes = np.argsort(mapping)
    quantization = source.info.quantization
    if quantization and quantization.axis is not None:
        quantization = replace(quantization, axis=int(mapping[quantization.axis]))
    return Tensor(
        source.data.transpose(axes).copy(),
        TensorInfo(None, source.dtype, quantization),
        missing=None if source.complete else source.missing.transpose(axes).copy(),
        inferred=source.inferred,
        digits=source.digits,
        warnings=source.warnings,
    )
