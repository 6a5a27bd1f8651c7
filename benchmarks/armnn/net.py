"""Builds a network with random weights, a layer at a time, and quantizes it by NNAPI's rules."""

import copy
import math

import numpy as np

from benchmarks.armnn.exact import Layer, exact_values

Request = list[np.ndarray]

_ACTIVATION_A = {"BoundedReLu": 6, "TanH": 1, "LeakyReLu": 0.1, "Elu": 1}
_KEEP_RANGE = ("mean", "pool", "resize", "reshape", "transpose", "batchtospace", "pad", "split", "output")


class Net:
    """As in the driver, weights and fused activations are layers of their own. Methods return a layer's key."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.layers: dict[str, Layer] = {}

    def __getitem__(self, key: str) -> Layer:
        return self.layers[key.partition(":")[0]]

    def keys_of(self, *ops: str) -> list[str]:
        return [key for key, layer in self.layers.items() if layer.op in ops]

    def add(self, op: str, inputs: list[str], shape=None, **params) -> str:
        """The output has the first input's shape, unless another is given."""
        key = f"{op}{len(self.layers)}"
        self.layers[key] = Layer(op, list(inputs), list(shape or self[inputs[0]].shape), params)
        return key

    def input(self, *shape: int) -> str:
        return self.add("input", [], shape, bind=len(self.keys_of("input")))

    def output(self, x: str) -> str:
        return self.add("output", [x], bind=len(self.keys_of("output")))

    def const(self, data: np.ndarray) -> str:
        key = self.add("const", [], data.shape)
        self[key].data = data.astype(np.float32)
        return key

    def binary(self, fn: str, x: str, y: str) -> str:
        return self.add("binary", [x, y], fn=fn)

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("reshape", [x], shape)

    def flat(self, x: str) -> str:
        return self.reshape(x, 1, math.prod(self[x].shape))

    def transpose(self, x: str, *axes: int) -> str:
        return self.add("transpose", [x], [self[x].shape[axis] for axis in axes], axes=axes)

    def pad(self, x: str) -> str:
        batch, height, width, channels = self[x].shape
        return self.add("pad", [x], [batch, height + 2, width + 2, channels])

    def mean(self, x: str, *, rescaled: bool = False) -> str:
        """Over height and width. If `rescaled`, it gets a quantized range of its own and not its input's."""
        return self.add("mean", [x], [1, 1, 1, self[x].shape[3]], rescaled=rescaled)

    def act(self, x: str, fn: str, *, fused: bool = False) -> str:
        return self.add("act", [x], fn=fn, a=_ACTIVATION_A.get(fn, 0), b=int(fn == "TanH"), fused=fused)

    def conv(self, x, channels, k=3, stride=1, *, act=None, depthwise=False, gain=1.0, dilation=1, same=True) -> str:
        sizes, window = self._window(x, (k - 1) * dilation + 1, stride, same)
        if depthwise:
            op, weights = "dw", self._weights((1, k, k, channels), 3, gain)
        else:
            op, weights = "conv", self._weights((channels, k, k, self[x].shape[3]), 0, gain)
        key = self.add(op, [x, *weights], [1, *sizes, channels], dilation=dilation, **window)
        return self.act(key, act, fused=True) if act else key

    def fc(self, x: str, channels: int, gain: float = 1.0) -> str:
        rows, depth = self[x].shape
        return self.add("fc", [x, *self._weights((channels, depth), 0, gain)], [rows, channels])

    def pool(self, x: str, fn: str, k: int, stride: int, *, same: bool = False) -> str:
        sizes, window = self._window(x, k, stride, same)
        return self.add("pool", [x], [1, *sizes, self[x].shape[3]], fn=fn, k=k, **window)

    def resize(self, x: str, fn: str, size: int, **params) -> str:
        return self.add("resize", [x], [1, size, size, self[x].shape[3]], fn=fn, **params)

    def concat(self, *parts: str) -> str:
        channels = sum(self[x].shape[3] for x in parts)
        return self.add("concat", list(parts), [*self[parts[0]].shape[:3], channels], axis=3)

    def _weights(self, shape: tuple[int, ...], axis: int, gain: float) -> list[str]:
        """Weights that keep the signal's size, with another spread in each channel, and a bias."""
        spread = self.random.uniform(0.35, 1.65, [size if at == axis else 1 for at, size in enumerate(shape)])
        weights = self.random.normal(0, gain * (2 * shape[axis] / math.prod(shape)) ** 0.5, shape) * spread
        return [self.const(weights), self.const(self.random.normal(0, 0.2, shape[axis]))]

    def _window(self, x: str, k: int, stride: int, same: bool) -> tuple[list[int], dict]:
        """The output's height and width, and the stride and padding that give them."""
        sizes, pad = [], []
        for size in self[x].shape[1:3]:
            sizes.append(math.ceil(size / stride) if same else (size - k) // stride + 1)
            extra = max((sizes[-1] - 1) * stride + k - size, 0)
            pad += [extra // 2, extra - extra // 2]
        return sizes, {"stride": stride, "pad": pad}

    def pictures(self, count: int) -> list[Request]:
        """Requests of smooth synthetic pictures in [-1, 1]: a few waves in each channel, and some noise."""
        return [[self._picture(self[key].shape) for key in self.keys_of("input")] for _ in range(count)]

    def _picture(self, shape: list[int]) -> np.ndarray:
        y, x = np.mgrid[0 : 1 : shape[1] * 1j, 0 : 1 : shape[2] * 1j][..., None, None]
        down, across, phase = self.random.normal(0, 7, (3, shape[3], 4))
        waves = np.sin(down * y + across * x + phase).sum(-1) + self.random.normal(0, 0.15, shape)
        return ((waves - waves.min()) / np.ptp(waves) * 2 - 1).astype(np.float32)

    def stored(self, request: Request) -> Request:
        return [self[key].stored(x) for key, x in zip(self.keys_of("input"), request, strict=True)]


def quantized(source: Net, kind: str, requests: list[Request]) -> Net:
    """With the ranges that the requests reach. `u8` has one scale for a layer's weights, and `s8` one a channel."""
    net = copy.deepcopy(source)
    runs = [exact_values(source.layers, request) for request in requests]
    # A layer shares the range of the activation that is fused to it.
    ranged_by = {layer.inputs[0]: key for key, layer in net.layers.items() if layer.params.get("fused")}
    for key, layer in net.layers.items():
        layer.type = kind
        layer.scale, layer.zero_point = _range(net, layer, [run[ranged_by.get(key, key)] for run in runs])
        if layer.op == "const":
            layer.data = layer.stored(layer.data)
        elif layer.op in ("conv", "dw", "fc"):
            _quantize_weights(net, layer, *(source[name].data for name in layer.inputs[1:]))
    return net


def _range(net: Net, layer: Layer, seen: list[np.ndarray]) -> tuple[float, int]:
    lowest = -128 if layer.type == "s8" else 0
    if layer.op in _KEEP_RANGE and not layer.params.get("rescaled"):
        return net[layer.inputs[0]].scale, net[layer.inputs[0]].zero_point
    if layer.op == "softmax" or layer.params.get("fn") == "Sigmoid":
        return 1 / 256, lowest
    if layer.op == "l2norm" or layer.params.get("fn") == "TanH":
        return 1 / 128, lowest + 128
    low = min(0, *(values.min() for values in seen))
    high = max(1e-3, *(values.max() for values in seen))
    scale = float(np.float32((high - low) / 255))
    return scale, round(-low / scale) + lowest


def _quantize_weights(net: Net, layer: Layer, real_weights: np.ndarray, real_bias: np.ndarray) -> None:
    x, weights, bias = (net[key] for key in layer.inputs)
    if layer.type == "s8":
        axis = {"conv": 0, "dw": 3}.get(layer.op)
        others = tuple(other for other in range(real_weights.ndim) if other != axis)
        scales = np.abs(real_weights).max(others, keepdims=True) / 127
        weights.data, weights.scale, weights.zero_point = (
            np.round(real_weights / scales).astype(np.int8),
            scales.ravel(),
            0,
        )
        if axis is not None:
            weights.type, weights.axis = "sym8", axis
    bias.type, bias.zero_point = "i32", 0
    bias.scale = np.atleast_1d(np.float32(weights.scale) * np.float32(x.scale))
    bias.data = np.round(real_bias / bias.scale).astype(np.int32)
