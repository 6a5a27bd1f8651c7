"""Layers that choose values or places by other tensors' values."""

import numpy as np

from nndump.core import Array, FloatArray, Layer
from nndump.replay.layers.base import Kernel, affordable, choose, expect, integers, require

_FLOAT32_MOST = float(np.finfo(np.float32).max)
# How values that land on one place are combined, and what a place holds that gets none.
_COMBINATIONS: dict[str, tuple[np.ufunc, float]] = {
    "Sum": (np.add, 0.0),
    "Prod": (np.multiply, 1.0),
    "Max": (np.maximum, -_FLOAT32_MOST),
    "Min": (np.minimum, _FLOAT32_MOST),
}


def _is_scalar(layer: Layer, indices: FloatArray, rank_if_scalar: int) -> bool:
    """A scalar arrives with the shape (1,), and only the output's rank tells it from a vector."""
    declared = layer.outputs[0].shape
    return indices.shape == (1,) and declared is not None and len(declared) == rank_if_scalar


def _places(indices: FloatArray) -> tuple[Array, ...]:
    """As numpy takes them, from a last axis of coordinates."""
    whole = integers(indices)
    require((whole >= 0).all(), "an index is negative")
    return tuple(np.moveaxis(whole, -1, 0))


def _shape(layer: Layer, sizes: FloatArray) -> tuple[int, ...]:
    shape = tuple(integers(sizes).ravel().tolist())
    expect(layer, shape or (1,))
    return shape


def gather(layer: Layer, x: FloatArray, indices: FloatArray) -> FloatArray:
    axis, shared = layer.params["axis"], layer.params.get("batch_dims", 0)
    if _is_scalar(layer, indices, x.ndim - 1) and not shared:
        indices = indices.reshape(())
    shape = (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])
    affordable(shape)
    if not shared:
        return x.take(integers(indices), axis)
    require(0 < shared <= axis < x.ndim, "its axis is not one that follows its batch axes")
    # Each index of the leading axes has indices of its own.
    spread = (*indices.shape[:shared], *(1,) * (axis - shared), -1, *(1,) * (x.ndim - axis - 1))
    return np.take_along_axis(x, integers(indices).reshape(spread), axis).reshape(shape)


def gather_nd(layer: Layer, x: FloatArray, indices: FloatArray) -> FloatArray:
    affordable((*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    return np.asarray(x[tuple(np.moveaxis(integers(indices), -1, 0))])


def select(layer: Layer, condition: FloatArray, then: FloatArray, otherwise: FloatArray) -> FloatArray:
    if layer.params.get("by_row"):
        condition = condition.reshape(-1, *(1,) * (then.ndim - 1))
    expect(layer, np.broadcast_shapes(condition.shape, then.shape, otherwise.shape))
    return np.where(condition != 0, then, otherwise)


def branch(layer: Layer, condition: FloatArray, *results: FloatArray) -> tuple[FloatArray, ...]:
    half = len(results) // 2
    return results[:half] if condition.item() else results[half:]


def top_k(layer: Layer, x: FloatArray, k: FloatArray) -> tuple[Array, Array]:
    """Of equal values, the first comes first."""
    require(0 <= k.item() <= x.shape[-1], "it asks for more values than there are")
    order = np.argsort(-x, kind="stable")[..., : int(k.item())]
    return np.take_along_axis(x, order, -1), order


def one_hot(layer: Layer, indices: FloatArray) -> FloatArray:
    params = layer.params
    if _is_scalar(layer, indices, 1):
        indices = indices.reshape(())
    affordable((*indices.shape, params["depth"]))
    hot = np.moveaxis(indices[..., None] == np.arange(params["depth"]), -1, params["axis"])
    return np.asarray(np.where(hot, params["on"], params["off"]))


def update_slice(layer: Layer, x: FloatArray, update: FloatArray, begin: FloatArray) -> FloatArray:
    """A start that would take the update past an end is moved back."""
    starts = integers(begin).clip(0, np.subtract(x.shape, update.shape))
    result: FloatArray = x.copy()
    result[tuple(slice(start, start + size) for start, size in zip(starts, update.shape, strict=True))] = update
    return result


def scatter_add(layer: Layer, updates: FloatArray, indices: FloatArray, sizes: FloatArray) -> FloatArray:
    result = np.zeros(_shape(layer, sizes))
    np.add.at(result, _places(indices), updates)
    return result


def sparse_to_dense(
    layer: Layer, indices: FloatArray, sizes: FloatArray, values: FloatArray, default: FloatArray
) -> FloatArray:
    result = np.full(_shape(layer, sizes), default.item())
    result[_places(indices.reshape(-1, result.ndim))] = values
    return result


def segment_reduce(layer: Layer, x: FloatArray, segments: FloatArray, number: FloatArray | None = None) -> FloatArray:
    """Rows of a negative segment are dropped."""
    combine, neutral = choose(layer, "operation", _COMBINATIONS)
    ids = integers(segments)
    shape = (int(ids.max(initial=-1) + 1 if number is None else number.item()), *x.shape[ids.ndim :])
    expect(layer, shape)
    result = np.full(shape, neutral)
    combine.at(result, ids[ids >= 0], x[ids >= 0])
    return result


def number_range(layer: Layer, start: FloatArray, limit: FloatArray, delta: FloatArray) -> FloatArray:
    (size,) = layer.outputs[0].known_shape or integers(np.ceil(np.abs((limit - start) / delta)))
    expect(layer, (size,))
    return np.asarray(start + delta * np.arange(size))


KERNELS: dict[str, Kernel] = {
    "Gather": gather,
    "GatherNd": gather_nd,
    "Select": select,
    "If": branch,
    "Where": lambda layer, condition: np.argwhere(condition).astype(np.float64),
    "TopK": top_k,
    "OneHot": one_hot,
    "UpdateSlice": update_slice,
    "ScatterAdd": scatter_add,
    "SparseToDense": sparse_to_dense,
    "SegmentReduce": segment_reduce,
    "Range": number_range,
    "Fill": lambda layer, sizes: np.full(_shape(layer, sizes), layer.params["value"], np.float64),
    "BroadcastTo": lambda layer, x, sizes: np.broadcast_to(x, _shape(layer, sizes) or (1,)),
    "BroadcastShapes": lambda layer, *shapes: np.array(np.broadcast_shapes(*(integers(each) for each in shapes))),
}
