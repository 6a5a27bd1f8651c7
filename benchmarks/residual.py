"""A network of any depth, for the benchmarks that need many layers."""

import numpy as np

from nndump import DataType, Graph, Layer, Port, Tensor, TensorInfo

SHAPE = (1, 16, 16, 32)

_IMAGE = (TensorInfo(SHAPE, DataType.FLOAT32),)
_WINDOW = {"padding": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1), "layout": "NHWC"}
_TANH = {"function": "TanH", "a": 1.0, "b": 1.0}


def residual_network(count: int) -> Graph:
    """Blocks of a convolution, a tanh and an addition, `count` layers in all, between an Input and an Output."""
    generator = np.random.default_rng(0)
    layers = [Layer(0, "Input", outputs=_IMAGE, params={"binding": 0})]
    for at in range(0, count, 3):
        weights = {"weights": Tensor(generator.normal(0, 0.03, (SHAPE[3], 1, 1, SHAPE[3])).astype(np.float32))}
        name = f"model/block_{at // 3}"
        layers += [
            Layer(at + 1, "Convolution2d", f"{name}/Conv2D", (Port(at),), _IMAGE, _WINDOW, weights),
            Layer(at + 2, "Activation", f"{name}/Tanh", (Port(at + 1),), _IMAGE, _TANH),
            Layer(at + 3, "Addition", f"{name}/Add", (Port(at), Port(at + 2)), _IMAGE),
        ]
    return Graph([*layers, Layer(len(layers), "Output", inputs=(Port(len(layers) - 1),), params={"binding": 0})])
