"""Each layer's own error on a backend, against exact arithmetic, from networks of one layer."""

import json
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.armnn.cases import MODES
from benchmarks.armnn.device import Device
from benchmarks.armnn.exact import DTYPES, exact_values
from benchmarks.armnn.net import Net, Request, quantized

_POSITIVE_INPUTS = ("Div", "Log", "Rsqrt")


def _image(net: Net, channels: int = 16, size: int = 8) -> str:
    return net.input(1, size, size, channels)


def _binary(fn: str, net: Net) -> str:
    return net.binary(fn, _image(net), _image(net))


def _activation(fn: str, net: Net) -> str:
    return net.act(_image(net), fn)


def _unary(fn: str, net: Net) -> str:
    return net.add("unary", [_image(net)], fn=fn)


LAYERS = {
    "conv1x1": lambda net: net.conv(_image(net, 64), 16, 1),
    "conv3x3": lambda net: net.conv(_image(net, 32), 16),
    "conv3x3_relu6": lambda net: net.conv(_image(net, 8), 16, act="BoundedReLu", gain=3),
    "conv5x5": lambda net: net.conv(_image(net), 16, 5),
    "conv3x3_stride2": lambda net: net.conv(_image(net, 32), 32, stride=2),
    "depthwise": lambda net: net.conv(_image(net), 16, depthwise=True),
    "depthwise_x2": lambda net: net.conv(_image(net, 8), 16, depthwise=True),
    "depthwise_dilated": lambda net: net.conv(_image(net), 16, depthwise=True, dilation=2),
    "fc1024": lambda net: net.fc(net.input(8, 1024), 32),
    "matmul": lambda net: net.add("matmul", [net.input(2, 16, 64), net.input(2, 64, 16)], [2, 16, 16]),
    **{fn: partial(_binary, fn) for fn in ("Add", "Sub", "Mul", "Maximum", "Div")},
    **{fn: partial(_activation, fn) for fn in ("ReLu", "BoundedReLu", "LeakyReLu", "Elu")},
    **{fn: partial(_activation, fn) for fn in ("Sigmoid", "TanH", "HardSwish")},
    **{fn: partial(_unary, fn) for fn in ("Exp", "Log", "Rsqrt", "Sin")},
    "softmax": lambda net: net.add("softmax", [net.input(8, 64)]),
    "logsoftmax": lambda net: net.add("logsoftmax", [net.input(8, 64)]),
    "l2norm": lambda net: net.add("l2norm", [_image(net)]),
    "instancenorm": lambda net: net.add("instancenorm", [_image(net)]),
    "prelu": lambda net: net.add("prelu", [_image(net), net.const(net.random.uniform(0, 0.5, (1, 1, 1, 16)))]),
    "average2x2": lambda net: net.pool(_image(net, 32), "Average", 2, 2),
    "average3x3_same": lambda net: net.pool(_image(net), "Average", 3, 1, same=True),
    "average7x7": lambda net: net.pool(_image(net, 128, 7), "Average", 7, 1),
    "mean": lambda net: net.mean(_image(net, 128, 7)),
    "mean_rescaled": lambda net: net.mean(_image(net, 128, 7), rescaled=True),
    "bilinear": lambda net: net.resize(_image(net, 4), "Bilinear", 13),
    "bilinear_half": lambda net: net.resize(_image(net, 4), "Bilinear", 16, half=1),
    "bilinear_align": lambda net: net.resize(_image(net, 4), "Bilinear", 13, align=1),
    "nearest_half": lambda net: net.resize(_image(net, 4), "NearestNeighbour", 13, half=1),
    "concat": lambda net: net.concat(_image(net), _image(net)),
}


def measure(device: Device, name: str, mode: str, seed: int, folder: Path) -> np.ndarray:
    """The error of each output value. The capture stays in the folder, with `expected.json`.

    Quantized errors are in steps: correct rounding has bias 0 and deviation 0.29. Float errors are in units of
    epsilon x sqrt(value^2 + mean square of the tensor).
    """
    kind, options = MODES[mode]
    net = Net(seed)
    output = net.output(LAYERS[name](net))
    requests = [_random_request(net, positive=name in _POSITIVE_INPUTS) for _ in range(2)]
    if kind != "f32":
        net = quantized(net, kind, requests)
    requests = [net.stored(request) for request in requests]
    captured = device.capture(folder / "candidate", net, requests, options)

    expected = {"group": "healthy", "check": {"verdict": ["same", "noise"]}}
    if name == "mean_rescaled" and kind != "f32" and device.backend == "CpuAcc":
        expected = {"group": "fault", "check": {"verdict": ["different"], "layers": [{"type": "Mean"}]}}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")

    if options.fp16:  # Rounding what goes in is not the layer's error.
        requests = [[x.astype(np.float16) for x in request] for request in requests]
        for key in net.keys_of("const"):
            net[key].data = net[key].data.astype(np.float16)
    exact = np.concatenate([exact_values(net.layers, request)[output].ravel() for request in requests])
    layer = net[output]
    actual = layer.real(np.frombuffer(captured.outputs, DTYPES[layer.type]))
    if kind == "f32":
        epsilon = np.finfo(np.float16 if options.fp16 else np.float32).eps
        return (actual - exact) / np.sqrt(exact**2 + np.mean(exact**2)) / float(epsilon)
    limits = np.iinfo(DTYPES[layer.type])
    return (actual - exact.clip(*layer.real(np.array([limits.min, limits.max])))) / layer.scale


def _random_request(net: Net, *, positive: bool) -> Request:
    """A second input has a smaller spread, so that the two get different scales."""
    request = [net.random.normal(0.3, 2 - 0.7 * at, net[key].shape) for at, key in enumerate(net.keys_of("input"))]
    return [np.abs(x) + 0.5 for x in request] if positive else request
