"""The small networks that are captured. Each takes a seed, for its weights and for the order of its blocks."""

import numpy as np

from benchmarks.armnn.net import Net


def classifier(seed: int) -> Net:
    """An inverted residual, branches, a difference and a stride, in random order."""
    net, channels = Net(seed), 16  # The Compute Library needs 16 channels to choose Winograd.
    x = net.conv(net.input(1, 8, 8, 3), channels, act="BoundedReLu", gain=3)
    for block in net.random.permutation(["residual", "branches", "difference", "stride", "plain"]):
        match block:
            case "residual":
                wide = net.conv(x, 2 * channels, 1, act="BoundedReLu")
                wide = net.conv(wide, 2 * channels, depthwise=True, act="BoundedReLu")
                x = net.binary("Add", x, net.conv(wide, channels, 1, gain=0.6))
            case "branches":
                x = net.concat(net.conv(x, channels // 2, act="ReLu"), net.conv(x, channels // 2, 1, act="ReLu"))
            case "difference":
                x = net.binary("Sub", net.conv(x, channels, gain=0.6), net.conv(x, channels, 1, gain=0.6))
            case "stride":
                x = net.conv(x, channels, stride=2, act="ReLu")
            case "plain":
                x = net.conv(x, channels, act="ReLu")
    net.output(net.fc(net.flat(net.pool(x, "Max", 2, 2)), 24, 0.5))
    return net


def mobilenet(seed: int, *, rescaled: bool = False) -> Net:
    """Version 3's parts: hard swish, squeeze and excite, a Pad before a stride, and softmax."""
    net = Net(seed)
    x = net.act(net.conv(net.input(1, 16, 16, 3), 8, stride=2, gain=2), "HardSwish")
    for k in (3, 5):
        wide = net.conv(net.conv(x, 16, 1, act="ReLu"), 16, k, depthwise=True, act="ReLu")
        squeezed = net.conv(net.mean(wide, rescaled=rescaled), 4, 1, act="ReLu")
        gate = net.act(net.conv(squeezed, 16, 1), "Sigmoid")
        x = net.binary("Add", x, net.conv(net.binary("Mul", wide, gate), 8, 1))
    x = net.conv(net.pad(x), 16, stride=2, depthwise=True, act="BoundedReLu", same=False)
    net.output(net.add("softmax", [net.fc(net.flat(net.pool(x, "Average", 4, 4)), 10)]))
    return net


def rescaled_mean(seed: int) -> Net:
    """Each Mean has an output range of its own, as TFLite's converter gives it. CpuAcc gets those wrong."""
    return mobilenet(seed, rescaled=True)


def pooled(seed: int) -> Net:
    """A classifier that ends in such a Mean, as MobileNet-v2 does, and is small enough to keep as a sample."""
    net = Net(seed)
    x = net.conv(net.input(1, 12, 12, 3), 8, act="BoundedReLu", gain=2)
    wide = net.conv(net.conv(x, 12, 1, act="BoundedReLu"), 12, depthwise=True, act="BoundedReLu")
    x = net.binary("Add", x, net.conv(wide, 8, 1))
    x = net.conv(x, 16, stride=2, act="ReLu")
    net.output(net.fc(net.flat(net.mean(x, rescaled=True)), 10))
    return net


def segmenter(seed: int) -> Net:
    """A small U-Net with dilation, a split, two resizes and two outputs."""
    net = Net(seed)
    skip = net.act(net.conv(net.input(1, 10, 10, 3), 12, 5, gain=2), "LeakyReLu")
    x = net.conv(net.conv(net.pool(skip, "Max", 2, 2), 12, act="ReLu"), 12, dilation=2, act="ReLu")
    halves = net.add("split", [x], [1, 5, 5, 6])
    blurred = net.pool(f"{halves}:1", "Average", 3, 1, same=True)
    mixed = net.act(net.binary("Add", halves, blurred), "ReLu", fused=True)
    x = net.concat(net.resize(x, "Bilinear", 10, half=1), net.resize(mixed, "NearestNeighbour", 10), skip)
    x = net.conv(x, 4, 5, act="BoundedReLu")
    net.output(net.conv(x, 3, 1))
    net.output(net.act(net.transpose(net.conv(x, 2, 1), 0, 3, 1, 2), "TanH"))
    return net


def padded(seed: int) -> Net:
    """A Pad that the optimizer cannot fold into its reader."""
    net = Net(seed)
    x = net.pad(net.conv(net.input(1, 6, 6, 3), 4, act="ReLu"))
    net.output(net.binary("Add", x, net.conv(x, 4, 1)))
    return net


def branches(seed: int) -> Net:
    """If the pooling falls back to CpuRef, copies delay its branch, and the DOT is no longer in running order."""
    net = Net(seed)
    x = net.conv(net.input(1, 8, 8, 3), 8)
    pooled = net.conv(net.pool(x, "Max", 3, 1, same=True), 16, 5)
    net.output(net.concat(pooled, net.conv(net.conv(net.conv(x, 2, 1), 3, 1), 4, 1)))
    return net


def twins(seed: int) -> Net:
    """Parallel layers of one shape, which only the order of their making tells apart, and a split."""
    net = Net(seed)
    x = net.conv(net.input(1, 3, 3, 2), 4, 1, act="ReLu")
    halves = net.add("split", [x], [1, 3, 3, 2])
    x = net.concat(net.conv(halves, 2, 1, act="ReLu"), net.conv(f"{halves}:1", 2, act="ReLu"))
    x = net.binary("Sub", net.conv(x, 4, 1), net.pool(x, "Max", 3, 1, same=True))
    net.output(net.fc(net.flat(x), 5))
    return net


def rewritten(seed: int) -> Net:
    """What the optimizer merges, moves, splits, adds and removes, one after another."""
    net = Net(seed)
    x = net.conv(net.input(1, 3, 2, 3), 4, 1, gain=4)
    x = net.add("batchtospace", [net.transpose(x, 3, 1, 2, 0)], [1, 6, 4, 1])  # Becomes a DepthToSpace.
    x = net.pool(net.pad(net.conv(x, 3, 1)), "Average", 3, 1)  # The Pad may be folded in.
    x = net.binary("Add", x, net.const(net.random.normal(0, 1, 3)))  # The constant gains a Reshape.
    x = net.transpose(net.act(net.transpose(x, 0, 3, 1, 2), "ReLu"), 0, 2, 3, 1)  # They meet, and cancel.
    net.output(net.add("sum", [x], [1, 1, 1, 3]))  # Becomes a Reduce for each axis.
    x = net.binary("Maximum", x, net.const(np.full((1, 1, 1, 1), 0.25)))
    x = net.binary("Minimum", x, net.const(np.full((1, 1, 1, 1), 2.0)))
    net.output(net.fc(net.flat(net.reshape(x, 1, 24, 3)), 4))  # The Reshapes merge.
    return net


def floored(seed: int) -> Net:
    """CpuRef misspells the workload of a Floor."""
    net = Net(seed)
    net.output(net.conv(net.add("floor", [net.conv(net.input(1, 3, 3, 2), 3, 1, gain=4)]), 2, 1))
    return net
