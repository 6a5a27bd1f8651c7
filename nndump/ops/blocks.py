"""Layers that move blocks of pixels between space and the channel or batch axis."""

import math
from functools import partial

from nndump.core import FloatArray, Layer, Port
from nndump.ops.base import from_nhwc, image, padded, require, to_nhwc
from nndump.ops.cases import CaseBuilder, alone, cases
from nndump.ops.forms.axes import DEPTH_BLOCKS, FROM_BATCH, TO_BATCH
from nndump.ops.movement import moving
from nndump.ops.record import Shape, register
from nndump.ops.windows import in_nhwc


def space_to_depth(layer: Layer, x: FloatArray) -> FloatArray:
    x = image(layer, x)
    block = layer.params["block_size"]
    batch, height, width, channels = x.shape
    blocks = x.reshape(batch, height // block, block, width // block, block, channels)
    return from_nhwc(layer, blocks.swapaxes(2, 3).reshape(batch, height // block, width // block, -1))


def depth_to_space(layer: Layer, x: FloatArray) -> FloatArray:
    x = image(layer, x)
    block = layer.params["block_size"]
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height, width, block, block, -1)
    return from_nhwc(layer, blocks.swapaxes(2, 3).reshape(batch, height * block, width * block, -1))


def space_to_batch(layer: Layer, x: FloatArray) -> FloatArray:
    block = layer.params["block_shape"]
    require(x.ndim == len(block) + 2, "its block shape does not fit the rank of its input")
    x = padded(to_nhwc(layer, x), ((0, 0), *layer.params["padding"], (0, 0)))
    sizes = [size // step for size, step in zip(x.shape[1:-1], block, strict=True)]
    # [N, H/bh, bh, W/bw, bw, C] -> [bh, bw, N, H/bh, W/bw, C]
    split = x.reshape(len(x), *(size for pair in zip(sizes, block, strict=True) for size in pair), x.shape[-1])
    last = split.ndim - 1
    moved = split.transpose(*range(2, last, 2), 0, *range(1, last, 2), last)
    return from_nhwc(layer, moved.reshape(-1, *sizes, x.shape[-1]))


def batch_to_space(layer: Layer, x: FloatArray) -> FloatArray:
    block = layer.params["block_shape"]
    rank = len(block)
    require(x.ndim == rank + 2, "its block shape does not fit the rank of its input")
    x = to_nhwc(layer, x)
    batch = len(x) // math.prod(block)
    # [bh, bw, N, H, W, C] -> [N, H, bh, W, bw, C]
    split = x.reshape(*block, batch, *x.shape[1:])
    moved = split.transpose(rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), split.ndim - 1)
    sizes = [size * step for size, step in zip(x.shape[1:-1], block, strict=True)]
    kept = (slice(before, size - after) for size, (before, after) in zip(sizes, layer.params["crops"], strict=True))
    return from_nhwc(layer, moved.reshape(batch, *sizes, x.shape[-1])[:, *kept])


def _batch_case(net: CaseBuilder, batch: int, channels: int, block_shape: Shape, sides: Shape) -> Port:
    if net.kind == "BatchToSpaceNd":
        x = net.values((batch * math.prod(block_shape), 4, 3, channels))
        return net.own(x, block_shape=block_shape, crops=(sides, sides), layout="NHWC")
    x = net.values((batch, 12 - sum(sides), 6 - sum(sides), channels))
    return net.own(x, block_shape=block_shape, padding=(sides, sides), layout="NHWC")


_DEPTH = cases(partial(alone, layout="NHWC"), shape=((1, 6, 12, 36), (2, 12, 6, 72)), block_size=(2, 3))
_SIDES = ((0, 0), (1, 1), (0, 2))
_BATCH = cases(_batch_case, batch=(1, 2), channels=(5, 8), block_shape=((2, 2), (3, 2)), sides=_SIDES)
register(
    moving("SpaceToDepth", space_to_depth, _DEPTH, expand=in_nhwc, forms=DEPTH_BLOCKS),
    moving("DepthToSpace", depth_to_space, _DEPTH, expand=in_nhwc, forms=DEPTH_BLOCKS),
    moving("SpaceToBatchNd", space_to_batch, _BATCH, expand=in_nhwc, forms=TO_BATCH),
    moving("BatchToSpaceNd", batch_to_space, _BATCH, expand=in_nhwc, forms=FROM_BATCH),
)
