"""Records what Arm NN's CpuRef backend computes for single layers, in armnn_cases.jsonl.

These are the layers and options that LiteRT lacks. Run it with a Python that has pyarmnn, such as Debian's:

    /usr/bin/python3 tests/replay/record_armnn_cases.py
"""

import json
from pathlib import Path

import numpy as np
import pyarmnn as ann

RANDOM = np.random.default_rng(0)
TYPES = {
    "Float32": np.float32,
    "Float16": np.float16,
    "QAsymmU8": np.uint8,
    "QAsymmS8": np.int8,
    "QSymmS16": np.int16,
    "Signed32": np.int32,
}
SCALES = {"QAsymmU8": (0.03, 120), "QAsymmS8": (0.04, -9), "QSymmS16": (0.0007, 0)}
# Graph parameter -> descriptor fields, or the field and the prefix of its enum.
FIELDS = {
    "padding": ["PadTop", "PadBottom", "PadLeft", "PadRight"],
    "stride": ["StrideY", "StrideX"],
    "dilation": ["DilationY", "DilationX"],
    "Pooling2d.size": ["PoolHeight", "PoolWidth"],
    "Resize.size": ["TargetHeight", "TargetWidth"],
    "Normalization.size": "NormSize",
    "layout": ("DataLayout", "DataLayout"),
    "function": ("Function", "ActivationFunction"),
    "Pooling2d.method": ("PoolType", "PoolingAlgorithm"),
    "Resize.method": ("Method", "ResizeMethod"),
    "Normalization.method": ("NormMethodType", "NormalizationAlgorithmMethod"),
    "channels": ("NormChannelType", "NormalizationAlgorithmChannel"),
    "rounding": ("OutputShapeRounding", "OutputShapeRounding"),
    "padding_method": ("PaddingMethod", "PaddingMethod"),
    "half_pixel": "HalfPixelCenters",
    "SpaceToBatchNd.padding": "PadList",
}


def described(kind, params):
    descriptor = getattr(ann, kind.removeprefix("Log") + "Descriptor")()
    for name, value in params.items():
        field = FIELDS.get(f"{kind}.{name}", FIELDS.get(name, name.title().replace("_", "")))
        if isinstance(field, tuple):
            field, value = field[0], getattr(ann, f"{field[1]}_{value}")
        for each, number in zip(field, value, strict=True) if isinstance(field, list) else [(field, value)]:
            getattr(descriptor, f"m_{each}")
            setattr(descriptor, f"m_{each}", number)
    return descriptor


def tensor(shape, dtype, low=-2.0, quantization=None):
    scale, zero_point = quantization or SCALES.get(dtype, (0.0, 0))
    real = RANDOM.uniform(low, 2, shape)
    values = np.round(real / scale) + zero_point if scale else np.round(real * 64) / 64
    values = values.astype(TYPES[dtype]).ravel().tolist()
    return {"shape": shape, "dtype": dtype, "scale": float(np.float32(scale)), "zero_point": zero_point, "data": values}


def info(stored):
    dtype = getattr(ann, f"DataType_{stored['dtype']}")
    return ann.TensorInfo(ann.TensorShape(tuple(stored["shape"])), dtype, stored["scale"], stored["zero_point"])


def constant(stored, axes=None):
    """`axes` takes the graph model's layout of weights to Arm NN's."""
    values = np.array(stored["data"], TYPES[stored["dtype"]]).reshape(stored["shape"])
    values = np.ascontiguousarray(axes(values) if axes else values)
    return ann.ConstTensor(info(stored | {"shape": values.shape}), values)


def add_layer(network, kind, params, weights, channels):
    add = getattr(network, f"Add{kind}Layer")
    if not params and not weights:
        return add()
    descriptor = described(kind, params)
    if "weights" not in weights:
        return add(descriptor, *map(constant, weights.values()))
    descriptor.m_BiasEnabled = True
    layouts = {
        "DepthwiseConvolution2d": lambda w: w.reshape(*w.shape[1:3], channels, -1).transpose(3, 2, 0, 1),
        "other": lambda w: w.transpose(0, 3, 1, 2) if params["layout"] == "NCHW" else w,
    }
    return add(descriptor, constant(weights["weights"], layouts.get(kind, layouts["other"])), constant(weights["bias"]))


def record(kind, shape, result, dtype="Float32", weights=None, low=-2.0, result_dtype=None, **params):
    """Shapes are NHWC whatever the layout."""
    channels = shape[-1]
    if params.get("layout") == "NCHW":
        shape, result = ((n, c, h, w) for n, h, w, c in (shape, result))
    x, y = tensor(shape, dtype, low), tensor(result, result_dtype or dtype)
    held = {name: tensor(size, dtype, 0.1 if name == "variance" else -2.0) for name, size in (weights or {}).items()}
    if "bias" in held and x["scale"]:
        held["bias"] = tensor(weights["bias"], "Signed32", quantization=(x["scale"] * x["scale"], 0))
        y["scale"] *= 4
    network = ann.INetwork()
    first, layer, last = (
        network.AddInputLayer(0),
        add_layer(network, kind, params, held, channels),
        network.AddOutputLayer(0),
    )
    for source, target, stored in ((first, layer, x), (layer, last, y)):
        source.GetOutputSlot(0).SetTensorInfo(info(stored))
        source.GetOutputSlot(0).Connect(target.GetInputSlot(0))
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, _ = ann.Optimize(network, [ann.BackendId("CpuRef")], runtime.GetDeviceSpec(), ann.OptimizerOptions())
    loaded, _ = runtime.LoadNetwork(optimized)
    outputs = [(0, ann.Tensor(info(y)))]
    runtime.EnqueueWorkload(loaded, [(0, constant(x))], outputs)
    y["data"] = [
        float(f"{value:.8g}") if not y["scale"] else value for value in outputs[0][1].get_memory_area().tolist()
    ]
    return {"type": kind, "params": params, "weights": held, "input": x, "output": y}


def cases():
    x, nchw = (1, 5, 4, 2), {"layout": "NCHW"}
    window = {"padding": (2, 0, 0, 1), "stride": (2, 1), **nchw}
    for dtype in ("Float32", "Float16", "QAsymmU8", "QAsymmS8"):
        weights = {"weights": (3, 2, 3, 2), "bias": (3,)}
        yield record("Convolution2d", x, (1, 3, 3, 3), dtype, weights, dilation=(2, 1), **window)
        yield record("TransposeConvolution2d", x, (1, 8, 5, 3), dtype, weights, **window)
        weights = {"weights": (1, 2, 3, 4), "bias": (4,)}
        yield record("DepthwiseConvolution2d", x, (1, 3, 1, 4), dtype, weights, dilation=(1, 2), **window)
        statistics = dict.fromkeys(("mean", "variance", "beta", "gamma"), (2,))
        yield record("BatchNormalization", x, x, dtype, statistics, eps=0.01, **nchw)
    yield record("BatchNormalization", x, x, "Float32", statistics, eps=0.01, layout="NHWC")
    for method in ("Max", "Average", "L2"):
        for counting in ("IgnoreValue", "Exclude"):
            pool = {"method": method, "padding_method": counting, "size": (3, 2), "stride": (2, 2), **nchw}
            yield record("Pooling2d", x, (1, 3, 3, 2), padding=(1, 0, 1, 0), rounding="Ceiling", **pool)
            yield record("Pooling2d", x, (1, 4, 2, 2), "QSymmS16", padding=(3, 1, 1, 0), rounding="Floor", **pool)
    for layout in ("NHWC", "NCHW"):
        yield record("InstanceNormalization", (2, 3, 2, 3), (2, 3, 2, 3), gamma=1.5, beta=-0.5, eps=0.1, layout=layout)
        yield record("L2Normalization", x, x, eps=0.5, layout=layout)
        # CpuRef's Within reads every tensor as NCHW, whatever the layout.
        for channels in ("Across", "Within") if layout == "NCHW" else ("Across",):
            numbers = {"size": 3, "alpha": 0.25, "beta": 0.75, "k": 1.5, "layout": layout}
            shape = (1, 3, 4, 4)
            yield record("Normalization", shape, shape, channels=channels, method="LocalBrightness", **numbers)
    for method in ("Bilinear", "NearestNeighbor"):
        for corners, half in ((False, False), (True, False), (False, True)):
            geometry = {"size": (3, 7), "align_corners": corners, "half_pixel": half}
            yield record("Resize", x, (1, 3, 7, 2), method=method, **geometry, **nchw)
    yield record("SpaceToDepth", (1, 4, 6, 2), (1, 2, 3, 8), block_size=2, **nchw)
    yield record("DepthToSpace", (1, 2, 3, 8), (1, 4, 6, 2), block_size=2, **nchw)
    yield record("SpaceToBatchNd", x, (6, 2, 3, 2), block_shape=[3, 2], padding=[(1, 0), (0, 2)], **nchw)
    yield record("BatchToSpaceNd", (6, 2, 3, 2), x, block_shape=[3, 2], crops=[(1, 0), (0, 2)], **nchw)
    for dtype in ("Float32", "Float16", "QAsymmU8", "QSymmS16"):
        for function in ("Linear", "TanH", "SoftReLu", "LeakyReLu", "BoundedReLu", "Abs"):
            yield record("Activation", (12,), (12,), dtype, function=function, a=1.25, b=-0.5)
    for kind in ("Softmax", "LogSoftmax"):
        yield record(kind, (2, 4, 3), (2, 4, 3), beta=1.5, axis=1)
    for dtype in SCALES:
        yield record("Quantize", (40,), (40,), result_dtype=dtype)
        yield record("Dequantize", (12,), (12,), dtype, result_dtype="Float32")
    yield record("Quantize", (40,), (40,), "QAsymmU8", result_dtype="QAsymmS8")


if __name__ == "__main__":
    lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in cases()]
    Path(__file__).with_name("armnn_cases.jsonl").write_text("".join(lines))
