"""Measures each layer's own error on LiteRT's backends: one operator, against float64 arithmetic on the same inputs.

A cell is `mean / rms / largest` over several draws of weights, inputs and ranges. The mean is that of the draw where
it is furthest from zero. Quantized errors are in steps and include the final rounding, which alone gives
0 / 0.29 / 0.50. Float errors are in units of float32's epsilon x sqrt(value^2 + the tensor's mean square).
A dash means that the backend has no kernel of its own. Needs the litert extra.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import backends
from benchmarks.diagnosis.devices import TERMS, same_padding
from benchmarks.diagnosis.model import Model
from benchmarks.measuring import markdown
from tests.tflite_builder import Builder, Node
from tests.tflite_writer import Operator

PRECISIONS = ("float32", "int8", "uint8", "int16")
_IMAGE = (1, 14, 14, 32)


@dataclass(frozen=True)
class Trial:
    build: Callable[[Builder], Node]
    exact: Callable[..., np.ndarray]  # Of the operator and its real operands.


def _signed(net: Builder, shape: tuple[int, ...] = _IMAGE, deviation: float = 1.5) -> Node:
    spread = deviation * net.random.uniform(0.7, 1.4)
    return net.input(values=net.random.normal(net.random.uniform(-0.3, 0.3), spread, shape))


def _rectified(net: Builder, shape: tuple[int, ...] = _IMAGE) -> Node:
    return net.input(values=np.maximum(net.random.normal(0.5, net.random.uniform(0.7, 1.4), shape), 0))


def _positive(net: Builder) -> Node:
    return net.input(*_IMAGE, low=0.25, high=net.random.uniform(3, 5))


def _weighted(build: Callable[[Builder], Node]) -> Trial:
    def exact(op: Operator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | float = 0.0) -> np.ndarray:
        return sum(TERMS[op.name](op, x, weights)) + bias

    return Trial(build, exact)


def _simple(name: str, exact: Callable[..., np.ndarray], *sources: Callable, **options: object) -> Trial:
    def build(net: Builder) -> Node:
        return net.op(name, *(source(net) for source in sources or [_signed]), **options)

    return Trial(build, lambda op, *operands: exact(*operands))


def _average(size: int, stride: int, padding: str) -> Trial:
    def exact(op: Operator, x: np.ndarray) -> np.ndarray:
        padded = np.pad(x, [(0, 0), *same_padding(op, (size, size)), (0, 0)], constant_values=np.nan)
        return np.nanmean(sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride], (4, 5))

    return Trial(
        lambda net: net.pool(_rectified(net, (1, 14, 14, 128)), "AVERAGE", size, stride=stride, padding=padding), exact
    )


def _bilinear(size: int, **flags: bool) -> Trial:
    side, steps = _IMAGE[1], np.arange(size)
    places = (steps + 0.5) * side / size - 0.5 if "HalfPixelCenters" in flags else steps * side / size
    if "AlignCorners" in flags:
        places = steps * (side - 1) / (size - 1)
    weights = np.maximum(1 - np.abs(np.clip(places, 0, side - 1)[:, None] - np.arange(side)), 0)

    def exact(x: np.ndarray, _: np.ndarray) -> np.ndarray:
        return np.einsum("ah,bw,nhwc->nabc", weights, weights, x, optimize=True)

    return _simple("RESIZE_BILINEAR", exact, _signed, lambda net: [size, size], **flags)


def _reduction(name: str, exact: Callable[..., np.ndarray], shape: tuple[int, ...], *axes: int) -> Trial:
    sources = (lambda net: _rectified(net, shape), lambda net: list(axes))
    return _simple(name, lambda x, _: exact(x, axes, keepdims=True), *sources, KeepDims=True)


def _logits(classes: int) -> Callable[[Builder], Node]:
    return lambda net: _signed(net, (64, classes), 3.0)


def _softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _gate(net: Builder) -> Node:
    return net.input(1, 1, 1, _IMAGE[3], low=0, high=1)


def _slopes(net: Builder) -> np.ndarray:
    return net.random.uniform(0, 0.5, (1, 1, _IMAGE[3]))


TRIALS = {
    "conv 1x1, 32 terms": _weighted(lambda net: net.conv(_rectified(net), 32, 1)),
    "conv 3x3, 288 terms": _weighted(lambda net: net.conv(_rectified(net), 32)),
    "conv 3x3, 2304 terms": _weighted(lambda net: net.conv(_rectified(net, (1, 7, 7, 256)), 32)),
    "conv 5x5, stride 2": _weighted(lambda net: net.conv(_rectified(net), 32, 5, stride=2)),
    "depthwise 3x3": _weighted(lambda net: net.depthwise(_rectified(net))),
    "depthwise 5x5, x2": _weighted(lambda net: net.depthwise(_rectified(net), 5, multiplier=2)),
    "fully connected, 1024 terms": _weighted(lambda net: net.dense(_rectified(net, (8, 1024)), 128)),
    "matmul, 64 terms": _weighted(
        lambda net: net.op("BATCH_MATMUL", _signed(net, (2, 32, 64)), _signed(net, (2, 64, 32)), AdjY=False)
    ),
    "add": _simple("ADD", np.add, _signed, _rectified, PotScaleInt16=False),
    "sub": _simple("SUB", np.subtract, _signed, _rectified, PotScaleInt16=False),
    "mul": _simple("MUL", np.multiply, _signed, _rectified, FusedActivationFunction=0),
    "mul, broadcast": _simple("MUL", np.multiply, _signed, _gate, FusedActivationFunction=0),
    "div": _simple("DIV", np.divide, _signed, _positive, FusedActivationFunction=0),
    "squared difference": _simple("SQUARED_DIFFERENCE", lambda x, y: (x - y) ** 2, _signed, _signed),
    "maximum": _simple("MAXIMUM", np.maximum, _signed, _signed),
    "relu": _simple("RELU", lambda x: np.maximum(x, 0)),
    "relu6": _simple("RELU6", lambda x: np.clip(x, 0, 6)),
    "leaky relu": _simple("LEAKY_RELU", lambda x: np.maximum(x, 0.2 * x), Alpha=0.2),
    "prelu": _simple("PRELU", lambda x, slopes: np.where(x > 0, x, slopes * x), _signed, _slopes),
    "logistic": _simple("LOGISTIC", lambda x: 1 / (1 + np.exp(-x))),
    "tanh": _simple("TANH", np.tanh),
    "hard swish": _simple("HARD_SWISH", lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "elu": _simple("ELU", lambda x: np.where(x > 0, x, np.expm1(x))),
    "exp": _simple("EXP", np.exp, _positive),
    "log": _simple("LOG", np.log, _positive),
    "sqrt": _simple("SQRT", np.sqrt, _positive),
    "rsqrt": _simple("RSQRT", lambda x: x**-0.5, _positive),
    "sin": _simple("SIN", np.sin),
    "softmax, 10": _simple("SOFTMAX", _softmax, _logits(10), Beta=1.0),
    "softmax, 1000": _simple("SOFTMAX", _softmax, _logits(1000), Beta=1.0),
    "log softmax": _simple("LOG_SOFTMAX", lambda x: np.log(_softmax(x)), _logits(10)),
    "l2 norm": _simple("L2_NORMALIZATION", lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    "average 2x2": _average(2, 2, "VALID"),
    "average 3x3, same": _average(3, 1, "SAME"),
    "average 7x7": _average(7, 7, "VALID"),
    "bilinear": _bilinear(23),
    "bilinear, half pixel, x2": _bilinear(28, HalfPixelCenters=True),
    "bilinear, half pixel": _bilinear(23, HalfPixelCenters=True),
    "bilinear, aligned": _bilinear(27, AlignCorners=True),
    "mean of 7x7": _reduction("MEAN", np.mean, (1, 7, 7, 512), 1, 2),
    "mean of 32x32": _reduction("MEAN", np.mean, (1, 32, 32, 128), 1, 2),
    "mean of 32 channels": _reduction("MEAN", np.mean, _IMAGE, 3),
    "sum of 32 channels": _reduction("SUM", np.sum, _IMAGE, 3),
}


@cache
def _drawn(name: str, precision: str, seed: int) -> tuple[bytes, list[np.ndarray], np.ndarray, np.ndarray]:
    """The model, its inputs, the exact output as it would be stored without rounding, and the unit of error."""
    net = Builder(seed)
    end = TRIALS[name].build(net)
    with TemporaryDirectory() as folder:
        content = net.save(Path(folder, "model.tflite"), end, precision=precision).read_bytes()
    model, inputs = Model.parse(content), net.inputs(precision)
    (op,), (output,), given = model.operators, model.outputs, dict(zip(model.inputs, inputs, strict=True))
    operands = [backends.real(tensor, given.get(tensor, tensor.data)) for tensor in op.inputs]
    exact = TRIALS[name].exact(op, *operands).reshape(output.data.shape)
    if not output.scales:
        return content, inputs, exact, np.finfo(np.float32).eps * np.sqrt(exact**2 + np.mean(exact**2))
    limits = np.iinfo(output.data.dtype)
    return content, inputs, np.clip(exact / output.scales[0] + output.zero_point, limits.min, limits.max), np.ones(1)


def measure(name: str, precision: str, backend: str, draws: int) -> tuple[float, float, float]:
    """The mean, rms and largest error."""
    errors = []
    for seed in range(draws):
        content, inputs, exact, unit = _drawn(name, precision, seed)
        errors.append((backends.run(backend, content, inputs, whole=True)[0] - exact) / unit)
    mean = max((float(error.mean()) for error in errors), key=abs)
    return mean, float(np.sqrt(np.mean(np.square(errors)))), float(np.abs(errors).max())


def _cell(worker: backends.Worker, *trial: object) -> str:
    try:
        return "{:+.2f} / {:.2f} / {:.2f}".format(*worker.call(measure, *trial))
    except backends.UnsupportedError:
        return "-"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer_errors", description=__doc__)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="only these layers, such as 'conv*'")
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--draws", type=int, default=4, help="of each layer (4)")
    arguments = parser.parse_args()
    names, found = [name for name in TRIALS if fnmatch(name, arguments.only)], backends.available()
    if not names:
        parser.error(f"no layer matches {arguments.only!r}; they are: {'; '.join(TRIALS)}")
    with backends.Worker() as worker:
        for precision in arguments.precision or PRECISIONS:
            rows = [
                [name, *(_cell(worker, name, precision, each, arguments.draws) for each in found)] for name in names
            ]
            print(markdown([precision, *found], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
