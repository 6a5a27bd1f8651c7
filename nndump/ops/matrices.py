"""Products of matrices: fully connected layers and batched multiplication."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nndump.core import Array, FloatArray, Layer, Port
from nndump.ops.base import expect, require
from nndump.ops.cases import FLAG, CaseBuilder, cases
from nndump.ops.forms.products import DENSE, MATMUL
from nndump.ops.gradients import summed_to, times
from nndump.ops.record import Cost, Gradients, Op, Operands, Rounding, Shape, Traits, register
from nndump.ops.weighted import (
    as_multiplied,
    biased,
    drawn_weights,
    filter_shape,
    filter_terms,
    misfit,
    product_cost,
    weights_of,
)


def _dense_shape(layer: Layer, *inputs: Array) -> Shape:
    x, filters, declared = inputs[0], filter_shape(layer, inputs), layer.outputs[0].shape
    if len(filters) != 2 or not all(filters) or x.size % filters[1]:
        raise misfit(filters, x)
    keeps_rank = declared is not None and len(declared) != 2  # TFLite's keep_num_dims.
    return (*x.shape[:-1], filters[0]) if keeps_rank else (x.size // filters[1], filters[0])


def fully_connected(layer: Layer, x: FloatArray, *computed: FloatArray) -> FloatArray:
    require(computed or "weights" in layer.weights, "the file does not hold its weights")
    expect(layer, shape := _dense_shape(layer, x, *computed))
    parts = layer.weights["weights"].in_slices() if "weights" in layer.weights else [weights_of(layer, computed)]
    x = as_multiplied(layer, x)
    sums = [x.reshape(-1, part.shape[1]) @ part.T for part in parts]
    return biased(layer, sums[0] if len(sums) == 1 else np.concatenate(sums, axis=1), computed).reshape(shape)


def _dense_backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    return [times(gradient, weights_of(layer, inputs[1:]).astype(np.float32)).reshape(len(gradient), *inputs[0].shape)]


def _dense_case(net: CaseBuilder, shape: Shape, channels: int, bias: bool, outer_axes: str) -> Port:
    depth = math.prod(shape[1:]) if outer_axes == "flattened" else shape[-1]
    x, weights = net.values(shape), drawn_weights(net, (channels, depth), channels, bias)
    output = net.info(x).shaped((None,) * len(shape) if outer_axes == "kept" else None)
    return net.own(x, output=output, weights=weights)


def _adjugate(x: FloatArray) -> FloatArray:
    """Arm NN's "adjoint" is the transposed matrix of cofactors. Through the SVD, singular matrices have one too."""
    require(x.shape[-1] == x.shape[-2], "it takes the adjoint of a matrix that is not square")
    u, singular, vt = np.linalg.svd(x)
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1.0, singular[..., None, :]).prod(-1)
    signed = others * np.linalg.det(u @ vt)[..., None]
    return np.asarray((vt.mT * signed[..., None, :]) @ u.mT)


def matmul_operand(layer: Layer, values: FloatArray, side: str) -> FloatArray:
    require(values.ndim >= 2, "an input is not a matrix")
    if layer.params.get(f"transpose_{side}"):
        return values.mT
    return _adjugate(values) if layer.params.get(f"adjoint_{side}") else values


def _matmul_shape(layer: Layer, x: Array, y: Array) -> Shape:
    require(min(x.ndim, y.ndim) >= 2, "an input is not a matrix")
    x, y = (each.mT if layer.params.get(f"transpose_{side}") else each for each, side in ((x, "x"), (y, "y")))
    require(x.shape[-1] == y.shape[-2], "its matrices have different inner sizes")
    return (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])


def batch_matmul(layer: Layer, x: FloatArray, y: FloatArray) -> FloatArray:
    expect(layer, _matmul_shape(layer, x, y))
    return as_multiplied(layer, matmul_operand(layer, x, "x")) @ matmul_operand(layer, y, "y")


def _inner_size(layer: Layer, inputs: Sequence[Array]) -> int:
    return int(inputs[0].shape[-2 if layer.params.get("transpose_x") else -1])


def _matmul_cost(layer: Layer, inputs: Sequence[Shape], output: Shape) -> Cost | None:
    if len(inputs[0]) < 2:
        return None
    flipped = layer.params.get("transpose_x") or layer.params.get("adjoint_x")
    return product_cost(layer, inputs, output, math.prod(output) * inputs[0][-2 if flipped else -1])


def _matmul_backward(layer: Layer, inputs: Sequence[FloatArray], output: FloatArray, gradient: Array) -> Gradients:
    turned = [bool(layer.params.get(f"transpose_{side}")) for side in "xy"]
    x, y = (values.mT if turn else values for values, turn in zip(inputs, turned, strict=True))
    found = (
        summed_to(x.shape, gradient @ y.mT.astype(np.float32)),
        summed_to(y.shape, x.mT.astype(np.float32) @ gradient),
    )
    return [one.mT if turn else one for one, turn in zip(found, turned, strict=True)]


def _matmul_case(net: CaseBuilder, batches: tuple[Shape, Shape], sizes: Shape, constant: bool, **params: Any) -> Port:
    rows, inner, last = sizes
    x = net.values((*batches[0], *((inner, rows) if params["transpose_x"] else (rows, inner))))
    second = (last, inner) if params["transpose_y"] else (inner, last)
    y = net.values((*batches[1], *second), -1, 1, constant=constant)
    return net.own(x, y, **params, adjoint_x=False, adjoint_y=False)


_BATCHES = (((2,), (2,)), ((), ()), ((1, 3), (1, 3)), ((2, 3), (2, 3)), ((3,), ()), ((2, 3), (1, 3)))
_PRODUCTS = ((6, 5, 7), (8, 16, 8), (3, 19, 17), (1, 12, 9))
_OUTER_AXES = ("merged", "kept", "flattened")
_ROWS = ((1, 19), (3, 19), (1, 64), (1, 6, 19), (2, 3, 16), (1, 2, 3, 5), (1, 1, 1, 24), (4, 130))
register(
    Op(
        "FullyConnected",
        Traits(Rounding.MULTIPLIER, Operands.FIXED, filter_terms, weight_axes="OI"),
        fully_connected,
        None,
        _dense_shape,
        lambda layer, inputs, output: product_cost(layer, inputs, output, math.prod(inputs[0]) * output[-1]),
        _dense_backward,
        cases(_dense_case, shape=_ROWS, channels=(7, 1, 16, 37), bias=(True, False), outer_axes=_OUTER_AXES),
        forms=DENSE,
    ),
    Op(
        "BatchMatMul",
        Traits(Rounding.MULTIPLIER, Operands.ORDERED, _inner_size),
        batch_matmul,
        None,
        _matmul_shape,
        _matmul_cost,
        _matmul_backward,
        cases(_matmul_case, batches=_BATCHES, sizes=_PRODUCTS, constant=FLAG, transpose_x=FLAG, transpose_y=FLAG),
        forms=MATMUL,
    ),
)
