"""A few numbers that stand for a tensor when looking for its counterpart among many."""

import numpy as np

from nndump.analysis.tensors.hypothesis import sample
from nndump.core import FloatArray, NndumpError, StoredTensor, Tensor

_LENGTH = 48


def fingerprint(tensor: Tensor) -> FloatArray:
    """Real values at fixed places, then the means of stretches, which tell sparse tensors apart."""
    flat = tensor.data.reshape(-1)
    if not flat.size:
        return np.zeros(0)
    width = -(-flat.size // _LENGTH)
    whole = (flat.size - 1) // width * width
    with np.errstate(all="ignore"):
        sums = np.einsum("ij->i", flat[:whole].reshape(-1, width), dtype=np.float32, casting="unsafe")
        last = flat[whole:].mean(dtype=np.float64)
        values = np.concatenate([flat[sample(flat.size, _LENGTH)].astype(np.float64), sums / width, [last]])
    if quantization := tensor.info.quantization:
        values = (values - quantization.zero_point) * max(quantization.scales)
    return np.where(np.abs(values) < 1e100, values, 0.0)


def read_fingerprint(stored: StoredTensor) -> FloatArray:
    """Empty for a file that cannot be read, which comparing it will report."""
    try:
        return fingerprint(stored.load())
    except (NndumpError, OSError):
        return np.zeros(0)


def distances(one: FloatArray, others: FloatArray) -> FloatArray:
    """To each row of `others`: from 0 for the same values to 1 for opposite ones."""
    lengths = np.linalg.norm(others, axis=-1) + np.linalg.norm(one)
    result: FloatArray = np.linalg.norm(others - one, axis=-1) / np.maximum(lengths, 1e-300)
    return result


def likeness(one: FloatArray, others: FloatArray) -> FloatArray:
    """To each row of `others`, from 0 to 1. Half of it is correlation, which survives an unknown scale."""
    centred, rows = one - one.mean(), others - others.mean(-1, keepdims=True)
    correlation = rows @ centred / np.maximum(np.linalg.norm(rows, axis=-1) * np.linalg.norm(centred), 1e-300)
    apart = distances(one, others)
    return (np.where(apart == 0, 1, correlation**2) + 1 / (1 + 10 * apart)) / 2


def alike(one: FloatArray, other: FloatArray) -> float:
    return float(likeness(one, other[None])[0]) if one.size == other.size > 0 else 0.0
