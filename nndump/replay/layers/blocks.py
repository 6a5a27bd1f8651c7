"""Layers that move blocks of pixels between space and the channel or batch axis."""

import math

from nndump.core import FloatArray, Layer
from nndump.replay.layers.base import Kernel, from_nhwc, image, padded, require, to_nhwc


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


KERNELS: dict[str, Kernel] = {
    "SpaceToDepth": space_to_depth,
    "DepthToSpace": depth_to_space,
    "SpaceToBatchNd": space_to_batch,
    "BatchToSpaceNd": batch_to_space,
}
