"""Tells whether layers that are written differently compute the same, by running both on random values."""

from collections.abc import Iterable, Mapping
from itertools import permutations

import numpy as np

from nndump.core import FloatArray, Layer, NndumpError, Port, TensorInfo
from nndump.replay.layers import UnsupportedLayer, compute

View = tuple[int, ...] | None
"""How the candidate holds a tensor: as the reference's with its axes in this order, or for None as it is.

Either may then be reshaped.
"""


def random_values(info: TensorInfo, seed: int) -> FloatArray | None:
    """Values of both signs and of many magnitudes, so that every clamp shows."""
    if info.known_shape is None:
        return None
    generator = np.random.default_rng(seed)
    if info.dtype and not info.dtype.is_float and not info.dtype.is_quantized:
        return generator.integers(0, 2, info.known_shape).astype(np.float64)
    values: FloatArray = generator.normal(size=info.known_shape) * 10 ** generator.uniform(-1, 1.3, info.known_shape)
    return values


def seen_as(values: FloatArray | None, view: View, info: TensorInfo) -> FloatArray | None:
    """The reference's values as the candidate would hold them."""
    if values is None or info.known_shape is None or info.size != values.size:
        return None
    return (values if view is None else values.transpose(view)).reshape(info.known_shape)


def outputs_of(layer: Layer, inputs: list[FloatArray | None]) -> tuple[FloatArray, ...] | None:
    """None where the layer cannot run: a DOT omits parameters, and a damaged layer may not fit its inputs."""
    known = [values for values in inputs if values is not None]
    if len(known) < len(inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            return tuple(compute(layer, known))
    except (UnsupportedLayer, NndumpError, LookupError, ValueError):
        return None


def run(layers: Iterable[Layer], given: Mapping[Port, FloatArray | None], end: Port) -> FloatArray | None:
    values = dict(given)
    for layer in layers:
        for slot, output in enumerate(outputs_of(layer, [values.get(port) for port in layer.inputs]) or ()):
            values[Port(layer.id, slot)] = output
    return values.get(end)


def views_between(expected: FloatArray, actual: FloatArray, tolerance: float = 1e-6) -> list[View]:
    """The view in which `actual` holds `expected`, as a list that is empty if there is none."""
    if expected.size != actual.size:
        return []
    orders: list[View] = [None, *permutations(range(expected.ndim))] if expected.ndim <= 5 else [None]
    for view in orders:
        moved = (expected if view is None else expected.transpose(view)).flat
        # Nearly every wrong order fails on the first few values.
        if all(
            np.allclose(moved[:size], actual.flat[:size], tolerance, tolerance, equal_nan=True)
            for size in (64, expected.size)
        ):
            return [view]
    return []


def simplified(view: View, info: TensorInfo) -> View:
    """None for a view that moves only axes of size 1."""
    if view is None or info.shape is None or len(view) != len(info.shape):
        return None
    order = [axis for axis in view if info.shape[axis] != 1]
    return None if order == sorted(order) else view


def same_order(first: View, second: View, info: TensorInfo) -> bool:
    if info.shape is None:
        return True
    shape = info.shape
    orders = [[axis for axis in view or range(len(shape)) if shape[axis] != 1] for view in (first, second)]
    return orders[0] == orders[1]
