"""The networks under test. Each builds itself from a seed, and gives its builder and outputs."""

import numpy as np

from tests.tflite_builder import Builder, Node, mobilenet_v1

Network = tuple[Builder, list[Node]]


def _pick(net: Builder, *options):
    return options[net.random.integers(len(options))]


def _activation(net: Builder) -> str | None:
    return _pick(net, "RELU", "RELU", "RELU6", None)


def _plain(net: Builder, x: Node) -> Node:
    dilation = _pick(net, 1, 1, 2)
    return net.conv(x, _pick(net, 6, 8, 12, 16), _pick(net, 1, 3, 3, 5), dilation=dilation, activation=_activation(net))


def _separable(net: Builder, x: Node) -> Node:
    x = net.depthwise(x, multiplier=_pick(net, 1, 1, 2), activation="RELU6")
    return net.conv(x, _pick(net, 8, 16), 1, activation=_activation(net))


def _residual(net: Builder, x: Node) -> Node:
    inner = net.conv(net.conv(x, _pick(net, 8, 12), activation="RELU"), x.shape[3])
    return net.add(x, inner, activation=_activation(net))


def _twins(net: Builder, x: Node) -> Node:
    return net.op("SUB", net.conv(x, 8, activation="RELU"), net.conv(x, 8, activation="RELU"))


def _inception(net: Builder, x: Node) -> Node:
    pooled = net.pool(x, _pick(net, "MAX", "AVERAGE"), 3, stride=1, padding="SAME")
    branches = [net.conv(x, 4, 1, activation="RELU"), net.conv(x, 6, activation="RELU"), net.conv(pooled, 4, 1)]
    return net.op("CONCATENATION", *branches, Axis=3)


def _gated(net: Builder, x: Node) -> Node:
    # A ReLU could leave all four values at zero, and then no range could be calibrated.
    squeezed = net.op("HARD_SWISH", net.conv(net.op("MEAN", x, [1, 2], KeepDims=True), 4, 1))
    return net.op("MUL", x, net.op("LOGISTIC", net.conv(squeezed, x.shape[3], 1)))


def _hourglass(net: Builder, x: Node) -> Node:
    small = net.conv(x, 8, stride=2, activation=_activation(net))
    flags = _pick(net, {"AlignCorners": True}, {"HalfPixelCenters": True})
    large = net.op(_pick(net, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), small, list(x.shape[1:3]), **flags)
    return net.conv(net.op("CONCATENATION", large, x, Axis=3), 8, 1, activation="RELU")


def _reduced(net: Builder, x: Node) -> Node:
    if x.shape[1] < 8:
        return _plain(net, x)
    if net.random.random() < 0.5:
        return net.conv(x, 12, stride=2, activation=_activation(net))
    return net.pool(x, _pick(net, "MAX", "AVERAGE"))


def _beyond_half(net: Builder, x: Node) -> Node:
    """Two convolutions with values between them that float16 cannot hold."""
    gain = 2e5 / np.abs(x.values).max()
    for scale in (gain, 1 / gain):
        weights = net.random.normal(0, x.shape[3] ** -0.5, (8, 1, 1, x.shape[3])) * scale
        x = net.op("CONV_2D", x, weights, np.zeros(8), StrideH=1, StrideW=1, Padding=0)
    return x


_BLOCKS = (_plain, _separable, _residual, _twins, _inception, _gated, _hourglass, _reduced)


def cnn(seed: int, large_values: bool = False) -> Network:
    """Three to six random blocks, ending in class scores, a feature map, or both."""
    net = Builder(seed)
    size = _pick(net, 12, 16, 20, 24)
    x = net.conv(net.input(1, size, size, 3), 8, stride=_pick(net, 1, 2), activation="RELU6")
    if large_values:
        x = _beyond_half(net, x)
    for _ in range(net.random.integers(3, 7)):
        x = _pick(net, *_BLOCKS)(net, x)
    heads = _pick(net, [_scores], [_scores], [_feature_map], [_scores, _feature_map])
    return net, [head(net, x) for head in heads]


def _scores(net: Builder, x: Node) -> Node:
    if net.random.random() < 0.5:
        x = net.op("MEAN", x, [1, 2], KeepDims=False)
    else:
        x = net.pool(x, "AVERAGE", x.shape[1] // 2)
        x = net.dense(net.op("RESHAPE", x, [1, x.values.size]), 24, activation="RELU")
    x = net.dense(x, _pick(net, 10, 20))
    return net.op("SOFTMAX", x, Beta=1.0) if net.random.random() < 0.6 else x


def _feature_map(net: Builder, x: Node) -> Node:
    return net.conv(x, 4, 1)


def _layer_norm(net: Builder, x: Node) -> Node:
    centred = net.op("SUB", x, net.op("MEAN", x, [2], KeepDims=True))
    variance = net.op("MEAN", net.op("MUL", centred, centred), [2], KeepDims=True)
    scaled = net.op("MUL", centred, net.op("RSQRT", net.add(variance, np.float32([0.01]))))
    return net.op("MUL", scaled, net.random.uniform(0.5, 1.0, x.shape[2]))


def transformer(seed: int) -> Network:
    """One encoder block: attention with two heads, and a feed-forward part."""
    net = Builder(seed)
    tokens, width = _pick(net, 8, 12), _pick(net, 16, 32)
    x = net.input(1, tokens, width)
    normed = _layer_norm(net, x)

    def heads() -> Node:
        split = net.op("RESHAPE", net.dense(normed, width, keep_dims=True), [1, tokens, 2, width // 2])
        return net.op("TRANSPOSE", split, [0, 2, 1, 3])

    scores = net.op("MUL", net.op("BATCH_MATMUL", heads(), heads(), AdjY=True), np.float32([(width / 2) ** -0.5]))
    mixed = net.op("TRANSPOSE", net.op("BATCH_MATMUL", net.op("SOFTMAX", scores, Beta=1.0), heads()), [0, 2, 1, 3])
    x = net.add(x, net.dense(net.op("RESHAPE", mixed, [1, tokens, width]), width, keep_dims=True))
    hidden = net.dense(_layer_norm(net, x), 2 * width, activation="RELU", keep_dims=True)
    return net, [net.add(x, net.dense(hidden, width, keep_dims=True))]


def mobilenet(seed: int) -> Network:
    """MobileNet-v1 at 224 x 224, with 4.2 million weights."""
    net, output = mobilenet_v1(seed=seed)
    return net, [output]
