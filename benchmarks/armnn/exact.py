"""A layer as run.cpp takes it, and its exact output in float64. Shares no code with nndump."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

DTYPES = {"f32": np.float32, "u8": np.uint8, "s8": np.int8, "sym8": np.int8, "i32": np.int32}


@dataclass
class Layer:
    op: str
    inputs: list[str]  # Keys of earlier layers. `key:1` is the second output of a split.
    shape: list[int]
    params: dict[str, Any] = field(default_factory=dict)
    type: str = "f32"
    scale: Any = None  # One, or an array with one for each index on `axis`.
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None  # A constant's stored values.
    backend: str | None = None  # A hint that moves the layer off the preferred backend.

    def real(self, stored: np.ndarray) -> np.ndarray:
        scale = np.asarray(1 if self.scale is None else self.scale, np.float32).astype(np.float64)
        shape = [-1 if axis == self.axis else 1 for axis in range(stored.ndim)]
        return (stored.astype(np.float64) - self.zero_point) * scale.reshape(shape)

    def stored(self, real: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return real.astype(np.float32)
        limits = np.iinfo(DTYPES[self.type])
        return np.clip(np.round(real / self.scale) + self.zero_point, limits.min, limits.max).astype(limits.dtype)


_ACTIVATIONS = {
    "ReLu": lambda x, a: np.maximum(x, 0),
    "BoundedReLu": lambda x, a: np.clip(x, 0, a),
    "LeakyReLu": lambda x, a: np.where(x > 0, x, a * x),
    "Elu": lambda x, a: np.where(x > 0, x, a * np.expm1(x)),
    "TanH": lambda x, a: np.tanh(x),
    "Sigmoid": lambda x, a: 1 / (1 + np.exp(-x)),
    "HardSwish": lambda x, a: x * np.clip(x + 3, 0, 6) / 6,
}
_ELEMENTWISE = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Rsqrt": lambda x: x**-0.5,
}


def _windows(layer: Layer, x: np.ndarray, kernel: tuple[int, ...], fill: float = 0.0) -> np.ndarray:
    """[N, H, W, kernel rows, kernel columns, C]"""
    top, bottom, left, right = layer.params["pad"]
    stride, dilation = layer.params["stride"], layer.params.get("dilation", 1)
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(x, [(size - 1) * dilation + 1 for size in kernel], (1, 2))
    return view[:, ::stride, ::stride, :, ::dilation, ::dilation].transpose(0, 1, 2, 4, 5, 3)


def _convolve(layer: Layer, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return np.einsum("nhwijc,oijc->nhwo", _windows(layer, x, weights.shape[1:3]), weights) + bias


def _depthwise(layer: Layer, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    x = np.repeat(x, len(bias) // x.shape[3], 3)
    return (_windows(layer, x, weights.shape[1:3]) * weights).sum((3, 4)) + bias


def _pool(layer: Layer, x: np.ndarray) -> np.ndarray:
    reduce = np.nanmax if layer.params["fn"] == "Max" else np.nanmean
    return reduce(_windows(layer, x, (layer.params["k"],) * 2, np.nan), (3, 4))


def _resize(layer: Layer, x: np.ndarray) -> np.ndarray:
    offset = layer.params.get("half", 0) / 2
    for axis in (1, 2):
        old, new = x.shape[axis], layer.shape[axis]
        ratio = (old - 1) / (new - 1) if layer.params.get("align") else old / new
        places = (np.arange(new) + offset) * ratio
        places = np.clip(places - offset if layer.params["fn"] == "Bilinear" else np.floor(places), 0, old - 1)
        below = places.astype(int)
        share = np.expand_dims(places - below, [other for other in range(4) if other != axis])
        x = (1 - share) * x.take(below, axis) + share * x.take(np.minimum(below + 1, old - 1), axis)
    return x


def _batch_to_space(layer: Layer, x: np.ndarray) -> np.ndarray:
    return x.reshape(2, 2, -1, *x.shape[1:]).transpose(2, 3, 0, 4, 1, 5).reshape(layer.shape)


_OPS = {
    "conv": _convolve,
    "dw": _depthwise,
    "pool": _pool,
    "resize": _resize,
    "batchtospace": _batch_to_space,
    "fc": lambda layer, x, weights, bias: x @ weights.T + bias,
    "matmul": lambda layer, x, y: x @ y,
    "act": lambda layer, x: _ACTIVATIONS[layer.params["fn"]](x, layer.params["a"]),
    "binary": lambda layer, x, y: _ELEMENTWISE[layer.params["fn"]](x, y),
    "unary": lambda layer, x: _ELEMENTWISE[layer.params["fn"]](x),
    "floor": lambda layer, x: np.floor(x),
    "prelu": lambda layer, x, slope: np.where(x > 0, x, x * slope),
    "softmax": lambda layer, x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "logsoftmax": lambda layer, x: x - np.log(np.exp(x).sum(-1, keepdims=True)),
    "mean": lambda layer, x: x.mean((1, 2), keepdims=True),
    "sum": lambda layer, x: x.sum((1, 2), keepdims=True),
    "l2norm": lambda layer, x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    "instancenorm": lambda layer, x: (x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True),
    "concat": lambda layer, *parts: np.concatenate(parts, layer.params["axis"]),
    "transpose": lambda layer, x: x.transpose(layer.params["axes"]),
    "pad": lambda layer, x: np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]),
    "reshape": lambda layer, x: x.reshape(layer.shape),
    "output": lambda layer, x: x,
}


def exact_values(layers: dict[str, Layer], request: list[np.ndarray]) -> dict[str, np.ndarray]:
    """The real value of every output, by its key, from a request's stored inputs."""
    values = {}
    for key, layer in layers.items():
        inputs = [values[source] for source in layer.inputs]
        if layer.op == "input":
            values[key] = layer.real(request[layer.params["bind"]])
        elif layer.op == "const":
            values[key] = layer.real(layer.data)
        elif layer.op == "split":
            values[key], values[f"{key}:1"] = np.split(inputs[0], 2, 3)
        else:
            values[key] = _OPS[layer.op](layer, *inputs)
    return values
