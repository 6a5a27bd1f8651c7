"""Real values to stored ones and back, as Arm NN computes them."""

import numpy as np
import numpy.typing as npt

from nndump.core import Array, NndumpError, Tensor, TensorInfo


def quantize(values: npt.ArrayLike, info: TensorInfo) -> Tensor:
    """Divide in float32, round halves away from zero, add the zero point and clamp. Float types are only rounded."""
    real = np.asarray(values)
    _check_scales(real, info)
    if info.dtype and not info.dtype.is_float and np.isnan(real).any():
        raise NndumpError(f"NaN has no {info.dtype} value; replace it before quantizing.")
    return Tensor.from_real(real, info)


def dequantize(stored: npt.ArrayLike, info: TensorInfo) -> Array:
    """(stored - zero point) * scale, in float32 unless that would lose digits."""
    given = np.asarray(stored)
    _check_scales(given, info)
    with np.errstate(all="ignore"):
        data = given.astype(info.dtype.numpy) if info.dtype else given
    if info.dtype and not info.dtype.is_float and not np.array_equal(data, given):
        low, high = info.dtype.limits
        raise NndumpError(f"{info.dtype} stores whole numbers from {low} to {high}, and these values are not.")
    missing = stored.missing if isinstance(stored, Tensor) else None
    return Tensor(data, info, missing=missing).dequantize()


def _check_scales(values: Array, info: TensorInfo) -> None:
    quantization = info.quantization
    if quantization is None:
        if info.dtype and info.dtype.is_quantized:
            raise NndumpError(f"{info.dtype} needs a scale; give the TensorInfo a Quantization.")
        return
    if not all(scale > 0 for scale in quantization.scales):
        raise NndumpError("every scale must be above 0.")
    axis, scales = quantization.axis, len(quantization.scales)
    if axis is not None and not (0 <= axis < values.ndim and values.shape[axis] == scales):
        raise NndumpError(f"{scales} scales on axis {axis} do not fit values of shape {list(values.shape)}.")
