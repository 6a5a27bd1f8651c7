"""Constant tensors in two precisions: when they agree, and how one is stored like the other."""

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from nndump.core import Array, DataType, FloatArray, Quantization, Tensor, TensorInfo

_SLACK = 1.02  # Converters round in float32, and nudge a range so that zero is exact.


def disagreeing(expected: Tensor, actual: Tensor) -> npt.NDArray[np.bool_]:
    """Where the real values differ by more than the two sides' rounding explains."""
    first, second = expected.real, actual.real
    steps = [steps_of(tensor) for tensor in (expected, actual)]
    # On one grid, both sides round alike, so a whole step is a change.
    allowed = np.where(
        np.isclose(steps[0], steps[1], rtol=1e-6, atol=0), steps[0] / 2, (steps[0] + steps[1]) / 2 * _SLACK
    )
    with np.errstate(all="ignore"):
        gap = np.abs(first - second)
        wrong = ~(gap <= allowed + 4 * DataType.FLOAT32.epsilon * np.abs(first))
        if wrong.any():
            wrong &= ~((first == second) | (np.isnan(first) & np.isnan(second)))
            epsilon = max(_epsilon(expected), _epsilon(actual))
            wrong &= ~(gap <= allowed + epsilon * np.maximum(np.abs(first), 2.0**-14) * 0.51)
    return np.asarray(wrong)


def steps_of(tensor: Tensor) -> FloatArray:
    quantization = tensor.info.quantization
    return np.abs(quantization.scale_array(len(tensor.shape))) if quantization else np.zeros(())


def _epsilon(tensor: Tensor) -> float:
    """A float32 tensor that was once stored as float16 is only as fine as that."""
    if tensor.dtype is DataType.FLOAT32 and np.array_equal(tensor.data.astype(np.float16), tensor.data):
        return DataType.FLOAT16.epsilon
    return tensor.dtype.epsilon


def agree(expected: Tensor, actual: Tensor) -> bool:
    if expected.shape != actual.shape:
        return False
    if expected.info == actual.info and np.array_equal(expected.data, actual.data):
        return True
    # Most explanations are wrong, and that shows in the first rows.
    if expected.data.size > 4096 and disagreeing(_first_rows(expected), _first_rows(actual)).any():
        return False
    return not disagreeing(expected, actual).any()


def _first_rows(tensor: Tensor) -> Tensor:
    quantization = tensor.info.quantization
    if quantization and quantization.axis == 0:
        quantization = replace(quantization, scales=quantization.scales[:2])
    return Tensor(tensor.data[:2], replace(tensor.info, quantization=quantization))


def stored_like(expected: Tensor, actual: Tensor, axis: int = 0) -> Tensor:
    """The reference's values in the candidate's precision."""
    if expected.dtype is actual.dtype:
        return expected
    if actual.info.quantization is None or not np.isfinite(expected.real).all():
        return Tensor.from_real(expected.real, TensorInfo(expected.shape, actual.dtype))
    if expected.shape == actual.shape:
        kept = Tensor.from_real(expected.real, actual.info)
        if agree(expected, kept) and steps_of(actual).max() <= np.abs(expected.real).max() / 60:
            return kept
    return Tensor.from_real(expected.real, replace(actual.info, quantization=_calibrated(expected, actual, axis)))


def _calibrated(expected: Tensor, actual: Tensor, axis: int) -> Quantization:
    low, high = actual.dtype.limits
    middle = int(low + high + 1) // 2
    per_channel = actual.info.quantization is not None and actual.info.quantization.axis is not None
    peaks = np.abs(by_channel(expected.real, axis) if per_channel else expected.real.reshape(1, -1)).max(axis=1)
    scales = np.where(peaks > 0, peaks, 1.0) / (high - middle)
    return Quantization(tuple(scales.tolist()), middle, axis if per_channel else None)


def by_channel(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1) if values.ndim else values.reshape(1, 1)
