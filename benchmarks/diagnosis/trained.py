"""Small vision networks with the scales of trained ones, and the pictures that they are fitted to.

Each convolution is normalized on a batch of pictures, as batch normalization folded into it would be. The last layer
is then fitted to the task, so that scores are confident on some pictures and close on others.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from benchmarks.diagnosis.model import Model
from tests.tflite_builder import Builder, Node
from tests.tflite_writer import Operator, Stored, pack, serialize, unpack

CLASSES = 6
SIDE = 32
_BATCH = 48
_CELL = 4  # Pixels between a detector's anchors.
_COLOURS = np.array([(9, 2, 2), (2, 8, 3), (2, 3, 9), (8, 8, 2), (7, 3, 8), (8, 5, 2)]) / 10
_BOX_SCALES = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}


class Scene(NamedTuple):
    picture: np.ndarray  # [H, W, 3], from 0 to 1.
    mask: np.ndarray  # [H, W]: 0 for the background, and else a class plus 1.
    boxes: np.ndarray  # [H, W, 4]: centre y and x, height and width of the object there, as shares of the picture.


def scene(random: np.random.Generator, height: int = SIDE, width: int = SIDE, objects: int = 3) -> Scene:
    """Striped ellipses on a shaded, grainy background. The class sets the colour and the stripes' direction."""
    y, x = np.meshgrid((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width, indexing="ij")
    picture = random.uniform(0.3, 0.6, 3) + np.stack([y - 0.5, x - 0.5], -1) @ random.normal(0, 0.2, (2, 3))
    mask, boxes = np.zeros((height, width), int), np.zeros((height, width, 4))
    for kind in random.integers(CLASSES, size=objects):
        centre, size = random.uniform(0.2, 0.8, 2), random.uniform(0.3, 0.6, 2)
        inside = np.hypot((y - centre[0]) / size[0], (x - centre[1]) / size[1]) < 0.5
        stripes = 0.12 * np.sin(40 * (y * np.cos(kind / 2) + x * np.sin(kind / 2)))
        picture[inside] = _COLOURS[kind] + random.normal(0, 0.1, 3) + stripes[inside, None]
        mask[inside], boxes[inside] = kind + 1, [*centre, *size]
    return Scene(np.clip(picture + random.normal(0, 0.03, picture.shape), 0, 1), mask, boxes)


def _normalized(net: Builder, x: Node, channels: int | None, kernel: int, stride: int = 1, relu6: bool = True) -> Node:
    """A convolution, depthwise if it has no `channels`, whose sums have a learned-looking mean and deviation."""
    options = {"StrideH": stride, "StrideW": stride, "Padding": 0}
    if channels is None:
        name, shape, axis = "DEPTHWISE_CONV_2D", (1, kernel, kernel, x.shape[3]), 3
        options["DepthMultiplier"] = 1
    else:
        name, shape, axis = "CONV_2D", (channels, kernel, kernel, x.shape[3]), 0
    # Trained kernels are smoother than random ones, and do not amplify rounding as those do.
    weights = net.random.normal(0, 0.5, shape) + net.random.normal(0, 1, (shape[0], 1, 1, shape[3]))
    trial = Builder()
    sums = trial.op(name, trial.input(values=x.values), weights, np.zeros(shape[axis]), **options).values
    gain = net.random.uniform(0.6, 1.4, shape[axis]) / np.sqrt(sums.var((0, 1, 2)) + 0.01 * sums.var())
    bias = net.random.normal(0.5 * relu6, 0.4, shape[axis]) - gain * sums.mean((0, 1, 2))
    weights *= gain.reshape([-1 if each == axis else 1 for each in range(4)])
    return net.op(name, x, weights, bias, FusedActivationFunction=3 * relu6, **options)


def _backbone(net: Builder, scenes: list[Scene], blocks: int) -> Node:
    """MobileNet-v2's inverted residual blocks, ending at a quarter of the picture's side."""
    x = _normalized(net, net.input(values=2 * np.stack([each.picture for each in scenes]) - 1), 16, 3, stride=2)
    for block in range(blocks):
        stride = 2 if block == 0 else 1
        wide = _normalized(net, _normalized(net, x, 48, 1), None, 3, stride)
        narrow = _normalized(net, wide, 16, 1, relu6=False)
        x = narrow if stride == 2 else net.add(x, narrow)
    return _normalized(net, x, 64, 1)


def _fitted_scores(features: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights and bias, by gradient descent on the cross entropy."""
    rows, wanted = features.reshape(-1, features.shape[-1]), np.eye(classes, dtype=np.float32)[labels.ravel()]
    mean, deviation = rows.mean(0), rows.std()
    centred = np.c_[(rows - mean) / deviation, np.ones(len(rows), np.float32)]
    fitted, rate = np.zeros((centred.shape[1], classes), np.float32), 3 * len(rows) / np.linalg.norm(centred, 2) ** 2
    for _ in range(300):
        odds = np.exp(centred @ fitted)
        fitted -= rate * centred.T @ (odds / odds.sum(1, keepdims=True) - wanted) / len(rows)
    weights = fitted[:-1].T / deviation
    return weights, fitted[-1] - weights @ mean


def _fitted_values(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights and bias, by ridge regression."""
    centred = features - features.mean(0)
    weights = np.linalg.solve(centred.T @ centred + 10 * np.eye(features.shape[1]), centred.T @ targets).T
    return weights, targets.mean(0) - weights @ features.mean(0)


def _pointwise(net: Builder, x: Node, weights: np.ndarray, bias: np.ndarray) -> Node:
    return net.op("CONV_2D", x, weights[:, None, None].astype(float), bias.astype(float), StrideH=1, StrideW=1)


def _at_anchors(maps: list[np.ndarray]) -> np.ndarray:
    return np.stack(maps)[:, _CELL // 2 :: _CELL, _CELL // 2 :: _CELL]


def _anchors() -> np.ndarray:
    """[H, W, 4], as a scene's boxes are."""
    centres = (np.arange(SIDE // _CELL) + 0.5) * _CELL / SIDE
    return np.stack(np.broadcast_arrays(centres[:, None], centres, 0.45, 0.45), -1)


def _classifier(net: Builder, scenes: list[Scene], blocks: int) -> list[Node]:
    pooled = net.op("MEAN", _backbone(net, scenes, blocks), [1, 2], KeepDims=False)
    weights, bias = _fitted_scores(pooled.values, np.array([each.mask.max() - 1 for each in scenes]), CLASSES)
    return [net.op("SOFTMAX", net.op("FULLY_CONNECTED", pooled, weights, bias, KeepNumDims=False), Beta=1.0)]


def _class_map(net: Builder, x: Node, scenes: list[Scene]) -> Node:
    return _pointwise(net, x, *_fitted_scores(x.values, _at_anchors([each.mask for each in scenes]), CLASSES + 1))


def _segmenter(net: Builder, scenes: list[Scene]) -> list[Node]:
    logits = _class_map(net, _backbone(net, scenes, 3), scenes)
    large = net.op("RESIZE_BILINEAR", logits, [SIDE, SIDE], HalfPixelCenters=True)
    return [net.op("ARG_MAX", large, 3, dtype=np.int32, OutputType=2)]


def _boxes_and_scores(net: Builder, scenes: list[Scene], targets: np.ndarray) -> list[Node]:
    x, found = _backbone(net, scenes, 3), _at_anchors([each.mask for each in scenes]) > 0
    boxes, logits = _pointwise(net, x, *_fitted_values(x.values[found], targets[found])), _class_map(net, x, scenes)
    rows = [net.op("RESHAPE", each, [-1, found[0].size, each.shape[3]]) for each in (boxes, logits)]
    return [rows[0], net.op("LOGISTIC", rows[1])]


def _one_tensor_detector(net: Builder, scenes: list[Scene], side: float) -> list[Node]:
    """As YOLO has it: each row is a box, in a picture with this `side`, and then its scores."""
    rows = _boxes_and_scores(net, scenes, side * _at_anchors([each.boxes for each in scenes]))
    return [net.op("CONCATENATION", *rows, Axis=2)]


def _ssd(net: Builder, scenes: list[Scene]) -> list[Node]:
    boxes, anchors = _at_anchors([each.boxes for each in scenes]), _anchors()
    offsets, sizes = (boxes - anchors)[..., :2] / anchors[..., 2:], np.maximum(boxes[..., 2:], 0.1) / anchors[..., 2:]
    return _boxes_and_scores(net, scenes, np.concatenate([10 * offsets, 5 * np.log(sizes)], -1))


def _with_post_processing(content: bytes) -> bytes:
    """SSD's last operator, which decodes the boxes and keeps the best ten that do not overlap."""
    body = Model.parse(content, fused=True)
    operators, heads = list(body.operators), body.outputs
    if heads[0].scales:
        heads = [Stored(f"{head.name}_real", head.data.astype(np.float32)) for head in heads]
        operators += [Operator("DEQUANTIZE", [old], [new]) for old, new in zip(body.outputs, heads, strict=True)]
    anchors = Stored("anchors", _anchors().reshape(-1, 4).astype(np.float32), constant=True)
    shapes = {"boxes": (1, 10, 4), "classes": (1, 10), "scores": (1, 10), "count": (1,)}
    outputs = [Stored(name, np.zeros(shape, np.float32)) for name, shape in shapes.items()]
    operators.append(Operator("TFLite_Detection_PostProcess", [*heads, anchors], outputs))
    model = unpack(serialize(body.inputs, operators, outputs))
    counts = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": CLASSES}
    options = counts | _BOX_SCALES | {"nms_score_threshold": 1e-8, "nms_iou_threshold": 0.6}
    model.subgraphs[0].operators[-1].customOptions = list(flexbuffers.Dumps(options))
    return pack(model)


class Family(NamedTuple):
    build: Callable[[Builder, list[Scene]], list[Node]]
    precisions: tuple[str, ...]
    objects: int  # In each picture.


_ALL = ("float32", "int8", "uint8", "int16")
FAMILIES = {
    "classifier": Family(partial(_classifier, blocks=3), _ALL, 1),
    "deep": Family(partial(_classifier, blocks=12), _ALL, 1),
    "segmenter": Family(_segmenter, ("float32", "int8", "uint8"), 3),  # LiteRT has no int16 ARG_MAX.
    # One 8-bit scale cannot hold both pixels and scores, so quantized detectors give boxes as shares of the picture.
    "pixel_detector": Family(partial(_one_tensor_detector, side=320), ("float32",), 3),
    "unit_detector": Family(partial(_one_tensor_detector, side=1), ("int8", "uint8"), 3),
    "ssd": Family(_ssd, ("float32", "int8", "uint8"), 3),
}


@cache
def _fitted(family: str, seed: int) -> tuple[Builder, list[Node]]:
    net = Builder([seed, list(FAMILIES).index(family)])
    scenes = [scene(net.random, objects=FAMILIES[family].objects) for _ in range(_BATCH)]
    return net, FAMILIES[family].build(net, scenes)


@cache
def model_file(family: str, seed: int, precision: str) -> bytes:
    """A .tflite for one picture, from -1 to 1, with ranges that were calibrated on the whole batch."""
    net, ends = _fitted(family, seed)
    with TemporaryDirectory() as folder:
        model = Model.parse(net.save(Path(folder, "model.tflite"), *ends, precision=precision).read_bytes(), fused=True)
    for tensor in [*model.inputs, *(op.outputs[0] for op in model.operators)]:
        tensor.data = tensor.data[:1]
    return _with_post_processing(model.to_bytes()) if family == "ssd" else model.to_bytes()
