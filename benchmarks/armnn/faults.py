"""Faults that are put in by editing the network. Arm NN then runs the wrong network rightly."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.armnn.exact import Layer
from benchmarks.armnn.net import Net
from benchmarks.armnn.networks import classifier, mobilenet, segmenter


class Fault(NamedTuple):
    network: Callable[[int], Net]
    fits: Callable[[Net, Layer], bool]
    spoil: Callable[[Net, Layer], None]
    causes: tuple[str, ...]  # Any of these names it rightly.
    modes: tuple[str, ...]
    printed: tuple[str, str] | None = None  # What the DOT says with the fault, and without.


def _is(op: str, **params) -> Callable[[Net, Layer], bool]:
    return lambda net, layer: layer.op == op and params.items() <= layer.params.items()


def _has_window(net: Net, layer: Layer) -> bool:
    return layer.op in ("conv", "dw") and net[layer.inputs[1]].shape[1] > 1


def _sets(**params) -> Callable[[Net, Layer], None]:
    return lambda net, layer: layer.params.update(params)


def _transpose_kernel(net: Net, layer: Layer) -> None:
    weights = net[layer.inputs[1]]
    weights.data = weights.data.transpose(0, 2, 1, 3)


def _flip_kernel(net: Net, layer: Layer) -> None:
    weights = net[layer.inputs[1]]
    weights.data = weights.data[:, ::-1, ::-1]


def _use_first_scale(net: Net, layer: Layer) -> None:
    for key in layer.inputs[1:]:
        net[key].scale = np.full_like(net[key].scale, net[key].scale[0])


def _move_weight_zero_point(net: Net, layer: Layer) -> None:
    net[layer.inputs[1]].zero_point += 9


def _drop_bias(net: Net, layer: Layer) -> None:
    net[layer.inputs[2]].data[:] = 0


def _swap_operands(net: Net, layer: Layer) -> None:
    layer.inputs.reverse()


def _zero_strongest_filter(net: Net, layer: Layer) -> None:
    weights = net[layer.inputs[1]].data
    weights[np.abs(weights.astype(np.float64)).sum((1, 2, 3)).argmax()] = 0


FAULTS = {
    "kernel_transposed": Fault(classifier, _has_window, _transpose_kernel, ("weight_layout",), ("s8", "fast", "u8")),
    "kernel_flipped": Fault(mobilenet, _has_window, _flip_kernel, ("weight_layout",), ("f32", "u8", "s8")),
    "first_scale": Fault(classifier, _is("conv"), _use_first_scale, ("quantization", "channel_gain"), ("s8",)),
    "weight_zero_point": Fault(classifier, _is("conv"), _move_weight_zero_point, ("quantization",), ("u8",)),
    "bias_dropped": Fault(segmenter, _is("conv"), _drop_bias, ("weights", "channel_offset"), ("f32", "s8", "fp16")),
    "padding": Fault(
        classifier,
        _is("conv", stride=2),
        _sets(pad=[1, 0, 1, 0]),
        ("parameters", "shift"),
        ("u8", "fp16", "f32"),
        ("(1,1,0,0)", "(0,0,1,1)"),
    ),
    "operands": Fault(
        classifier, _is("binary", fn="Sub"), _swap_operands, ("wiring", "negated"), ("s8", "f32", "fast")
    ),
    "average_for_max": Fault(
        segmenter,
        _is("pool", fn="Max"),
        _sets(fn="Average"),
        ("parameters",),
        ("u8", "f32", "s8"),
        ("Type : Average", "Type : Max"),
    ),
    "half_pixel": Fault(
        segmenter,
        _is("resize", half=1),
        _sets(half=0),
        ("parameters",),
        ("f32", "s8", "u8"),
        ("HalfPixelCenters : 0", "HalfPixelCenters : 1"),
    ),
    "dead_filter": Fault(
        classifier,
        _is("conv"),
        _zero_strongest_filter,
        ("weights", "unwritten", "channel_gain", "kernel"),
        ("f32", "s8", "fast"),
    ),
}


def hide(fault: Fault, dot: Path, node: int) -> None:
    """Take the fault out of the DOT, where a backend's own bug would not show."""
    lines = dot.read_text().splitlines(keepends=True)
    if fault.spoil is _swap_operands:
        first, second = (at for at, line in enumerate(lines) if f" -> {node} [" in line)
        lines[first], lines[second] = lines[second], lines[first]
    elif fault.printed:
        (at,) = (at for at, line in enumerate(lines) if line.startswith(f"    {node} [") and fault.printed[0] in line)
        lines[at] = lines[at].replace(*fault.printed)
    dot.write_text("".join(lines))
