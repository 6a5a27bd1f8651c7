"""Element types."""

from enum import Enum
from typing import Any

import numpy as np
import numpy.typing as npt

from nndump.core.errors import NndumpError


class DataType(Enum):
    """An element type. The value is Arm NN's name for it."""

    FLOAT32 = "Float32"
    FLOAT16 = "Float16"
    BFLOAT16 = "BFloat16"
    FLOAT64 = "Float64"  # No driver has it, but numpy references often do.
    QASYMM_U8 = "QAsymmU8"
    QASYMM_S8 = "QAsymmS8"
    QSYMM_S8 = "QSymmS8"
    QSYMM_S16 = "QSymmS16"
    SIGNED32 = "Signed32"
    SIGNED64 = "Signed64"
    BOOLEAN = "Boolean"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def parse(cls, name: str) -> "DataType":
        """From Arm NN's name or numpy's, in any letter case."""
        for dtype, numpy_name in _NUMPY_NAMES.items():
            if name.lower() in (dtype.value.lower(), numpy_name):
                return dtype
        known = ", ".join(dict.fromkeys(_NUMPY_NAMES.values()))
        raise NndumpError(f"type {name} is not supported; use {known}, or an Arm NN name such as QAsymmU8.")

    @classmethod
    def of(cls, dtype: npt.DTypeLike) -> "DataType":
        """The type that a numpy array of this dtype has."""
        return cls.parse(np.dtype(dtype).name)

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DataType.BFLOAT16:
            import ml_dtypes  # Slow to import, and few tensors need it.

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(_NUMPY_NAMES[self])

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self in _FRACTION_BITS

    @property
    def is_quantized(self) -> bool:
        return self.value.startswith("Q")

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value of a float type; 0 for the others."""
        return 2.0 ** -_FRACTION_BITS[self] if self.is_float else 0.0

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest finite stored value."""
        if self is DataType.BOOLEAN:
            return 0, 1
        if self.is_float:
            highest = (2 - self.epsilon) * 2.0**127 if self is DataType.BFLOAT16 else float(np.finfo(self.numpy).max)
            return -highest, highest
        return np.iinfo(self.numpy).min, np.iinfo(self.numpy).max


# Where two types share a numpy name, that name means the first.
_NUMPY_NAMES = {
    DataType.FLOAT32: "float32",
    DataType.FLOAT16: "float16",
    DataType.BFLOAT16: "bfloat16",
    DataType.FLOAT64: "float64",
    DataType.QASYMM_U8: "uint8",
    DataType.QASYMM_S8: "int8",
    DataType.QSYMM_S8: "int8",
    DataType.QSYMM_S16: "int16",
    DataType.SIGNED32: "int32",
    DataType.SIGNED64: "int64",
    DataType.BOOLEAN: "bool",
}
_FRACTION_BITS = {DataType.FLOAT32: 23, DataType.FLOAT16: 10, DataType.BFLOAT16: 7, DataType.FLOAT64: 52}
