"""Operands, NNAPI's rules for them, and the TensorInfo that the driver makes of one."""

from dataclasses import dataclass

import numpy as np

from nndump.core import NndumpError, Quantization, TensorInfo
from nndump.nnapi.operand_types import DRIVER_TYPES, FIRST_EXTENSION, ZERO_POINTS, Hal, OperandType

MAX_DRIVER_RANK = 5


class InvalidOperand(NndumpError):
    """An operand that breaks NNAPI's rules."""


class UnsupportedOperand(NndumpError):
    """An operand that NNAPI allows and the driver refuses."""


@dataclass(frozen=True)
class Operand:
    """An operand as NNAPI describes it. For a tensor, no dimensions mean unknown rank, and a 0 an unknown size."""

    type: OperandType | int  # A plain number is a vendor's extension, or unknown.
    dimensions: tuple[int, ...] = ()
    scale: float = 0.0
    zero_point: int = 0
    scales: tuple[float, ...] = ()  # This and the next are for TENSOR_QUANT8_SYMM_PER_CHANNEL.
    channel_dim: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", next((known for known in OperandType if known == self.type), self.type))
        object.__setattr__(self, "dimensions", tuple(map(int, self.dimensions)))
        object.__setattr__(self, "scales", tuple(map(float, self.scales)))

    @property
    def type_name(self) -> str:
        return self.type.name if isinstance(self.type, OperandType) else hex(self.type)

    def validate(self, *, hal: Hal = Hal.V1_3, constant: bool = False) -> None:
        """Raise InvalidOperand, naming the first rule that this operand breaks."""
        problem = self._type_problem(hal) or self._shape_problem(hal, constant)
        if problem := problem or self._scale_problem() or self._channel_problem():
            raise InvalidOperand(f"an operand of type {self.type_name} {problem}.")

    def _type_problem(self, hal: Hal) -> str | None:
        if not isinstance(self.type, OperandType) and self.type < FIRST_EXTENSION:
            return "does not exist in NNAPI"
        since = self.type.since if isinstance(self.type, OperandType) else Hal.V1_2
        return f"needs {since} or later" if hal < since else None

    def _shape_problem(self, hal: Hal, constant: bool) -> str | None:
        known = isinstance(self.type, OperandType)
        if isinstance(self.type, OperandType) and not self.type.is_tensor:
            return "is a scalar, so it must have no dimensions" if self.dimensions else None
        if any(size < 0 for size in self.dimensions):
            return "cannot have a negative dimension; 0 means unknown"
        if constant and (0 in self.dimensions or (known and not self.dimensions)):
            return "must have a fully specified shape to be a constant"
        return f"needs a known rank before {Hal.V1_2}" if not self.dimensions and hal < Hal.V1_2 else None

    def _scale_problem(self) -> str | None:
        if self.type in (OperandType.OEM, OperandType.TENSOR_OEM_BYTE):
            return None
        if self.type in ZERO_POINTS:
            scale_fits, wanted = self.scale > 0, "a scale above 0"
        elif self.type is OperandType.TENSOR_INT32:
            scale_fits, wanted = self.scale >= 0, "a scale of 0 or more"
        else:
            scale_fits, wanted = self.scale == 0, "scale 0"
        if not scale_fits:
            return f"needs {wanted}, not {self.scale:g}"
        allowed = ZERO_POINTS.get(self.type, range(1))
        if self.zero_point not in allowed:
            wanted = f"a zero point from {allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else "zero point 0"
            return f"needs {wanted}, not {self.zero_point}"
        return None

    def _channel_problem(self) -> str | None:
        if self.type is not OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL:
            return "cannot have per-channel scales" if self.scales or self.channel_dim is not None else None
        if self.channel_dim is None or not 0 <= self.channel_dim < len(self.dimensions):
            return f"needs a channel_dim below its rank of {len(self.dimensions)}, not {self.channel_dim}"
        channels = self.dimensions[self.channel_dim]
        if not channels:
            return f"needs a known size for dimension {self.channel_dim}, which its scales follow"
        if len(self.scales) != channels:
            return f"needs one scale for each of its {channels} channels, not {len(self.scales)}"
        return None if all(scale > 0 for scale in self.scales) else "needs every scale to be above 0"


def tensor_info(operand: Operand, *, hal: Hal = Hal.V1_3) -> TensorInfo:
    """The TensorInfo that this build of the driver makes of an operand."""
    refused = f"operand type {operand.type_name} is not supported by the Arm NN driver"
    if operand.type not in DRIVER_TYPES:
        raise UnsupportedOperand(f"{refused}; it takes {', '.join(OperandType(code).name for code in DRIVER_TYPES)}.")
    dtype, since = DRIVER_TYPES[operand.type]
    if hal < since:
        raise UnsupportedOperand(f"{refused} for {hal}; it needs {since} or later.")
    operand.validate(hal=hal)
    if len(operand.dimensions) > MAX_DRIVER_RANK:
        raise UnsupportedOperand(f"an operand has rank {len(operand.dimensions)}; Arm NN's limit is {MAX_DRIVER_RANK}.")
    if operand.type is OperandType.INT32:
        return TensorInfo((1,), dtype, scalar=True)
    shape = tuple(size or None for size in operand.dimensions) or None
    return TensorInfo(shape, dtype, _quantization(operand))


def _quantization(operand: Operand) -> Quantization | None:
    if operand.scales:
        return Quantization(operand.scales, axis=operand.channel_dim)
    return Quantization.per_tensor(operand.scale, operand.zero_point) if operand.scale else None


def bias_info(bias: Operand, source: Operand, weights: Operand) -> TensorInfo:
    """The TensorInfo of a convolution's bias, whose scales the driver derives from the input's and the weights'."""
    info = tensor_info(bias)
    if not (is_quantized(source) and is_quantized(weights)):
        return info
    if bias.type is not OperandType.TENSOR_INT32:
        raise InvalidOperand(f"the bias of a quantized layer must be TENSOR_INT32, not {bias.type_name}.")
    scales = tuple(float(np.float32(source.scale) * np.float32(scale)) for scale in weights.scales or (weights.scale,))
    if weights.scales:
        if bias.scale or bias.dimensions != (len(scales),):
            raise InvalidOperand(f"the bias of per-channel weights needs scale 0 and dimensions ({len(scales)},).")
        return TensorInfo(info.shape, info.dtype, Quantization(scales, axis=0))
    if abs(bias.scale - scales[0]) > 0.01 * min(bias.scale, scales[0]):
        raise InvalidOperand(f"a bias has scale {bias.scale:g}, over 1% from input times weights, {scales[0]:g}.")
    return TensorInfo(info.shape, info.dtype, Quantization(scales))


def is_dynamic(info: TensorInfo) -> bool:
    """Whether the rank or any dimension is left for run time. A scalar's never is."""
    return not info.scalar and not info.known_shape


def is_quantized(operand: Operand | OperandType, *, hal: Hal = Hal.V1_3) -> bool:
    """The driver's test: false for TENSOR_QUANT16_ASYMM, which it refuses, and for a TENSOR_INT32 with a scale."""
    driver_type = DRIVER_TYPES.get(operand.type if isinstance(operand, Operand) else operand)
    return driver_type is not None and driver_type[0].is_quantized and hal >= driver_type[1]
