"""NNAPI's operand types, and which of them each build of the driver takes."""

from enum import IntEnum

from nndump.core import DataType

FIRST_EXTENSION = 0x10000
"""Operand and operation codes from here up are a vendor's: the upper 16 bits number the extension."""


class Hal(IntEnum):
    """A build of the driver, by the interface that it serves."""

    V1_0 = 10
    V1_1 = 11
    V1_2 = 12
    V1_3 = 13
    SUPPORT_LIBRARY = 14

    def __str__(self) -> str:
        return "the support library" if self is Hal.SUPPORT_LIBRARY else f"HAL {self / 10}"


class OperandType(IntEnum):
    FLOAT32 = 0
    INT32 = 1
    UINT32 = 2
    TENSOR_FLOAT32 = 3
    TENSOR_INT32 = 4
    TENSOR_QUANT8_ASYMM = 5
    BOOL = 6
    TENSOR_QUANT16_SYMM = 7
    TENSOR_FLOAT16 = 8
    TENSOR_BOOL8 = 9
    FLOAT16 = 10
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11
    TENSOR_QUANT16_ASYMM = 12
    TENSOR_QUANT8_SYMM = 13
    TENSOR_QUANT8_ASYMM_SIGNED = 14
    SUBGRAPH = 15
    OEM = 10000
    TENSOR_OEM_BYTE = 10001

    @property
    def is_tensor(self) -> bool:
        return self.name.startswith("TENSOR_")

    @property
    def since(self) -> Hal:
        """The first interface that has this type."""
        if OperandType.BOOL <= self <= OperandType.TENSOR_QUANT8_SYMM:
            return Hal.V1_2
        return Hal.V1_3 if self in (OperandType.TENSOR_QUANT8_ASYMM_SIGNED, OperandType.SUBGRAPH) else Hal.V1_0


ZERO_POINTS: dict[int, range] = {
    OperandType.TENSOR_QUANT8_ASYMM: range(256),
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: range(-128, 128),
    OperandType.TENSOR_QUANT8_SYMM: range(1),
    OperandType.TENSOR_QUANT16_ASYMM: range(65536),
    OperandType.TENSOR_QUANT16_SYMM: range(1),
}
"""The types that need one positive scale, with the zero points that each allows."""

DRIVER_TYPES: dict[int, tuple[DataType, Hal]] = {
    OperandType.TENSOR_FLOAT32: (DataType.FLOAT32, Hal.V1_0),
    OperandType.TENSOR_INT32: (DataType.SIGNED32, Hal.V1_0),
    OperandType.TENSOR_QUANT8_ASYMM: (DataType.QASYMM_U8, Hal.V1_0),
    OperandType.TENSOR_FLOAT16: (DataType.FLOAT16, Hal.V1_2),
    OperandType.TENSOR_QUANT16_SYMM: (DataType.QSYMM_S16, Hal.V1_2),
    OperandType.TENSOR_QUANT8_SYMM: (DataType.QSYMM_S8, Hal.V1_2),
    OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL: (DataType.QSYMM_S8, Hal.V1_2),
    OperandType.TENSOR_BOOL8: (DataType.BOOLEAN, Hal.V1_2),
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: (DataType.QASYMM_S8, Hal.V1_3),
    OperandType.INT32: (DataType.SIGNED32, Hal.V1_3),
}
"""What the driver turns a type into, and the first build that does. It refuses every other type."""
