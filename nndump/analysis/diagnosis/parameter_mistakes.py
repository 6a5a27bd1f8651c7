"""Mistakes with a layer's operands and parameters."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nndump.analysis.diagnosis.mistake import WINDOWED, Mistake, on_inputs, with_params
from nndump.analysis.results import Cause
from nndump.core import Graph, Layer, Tensor

_ORDERED = {"Subtraction", "Division", "Concat", "Stack", "Comparison", "BatchMatMul", "ElementwiseBinary"}


def swapped_operands(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type in _ORDERED and len(layer.inputs) > 1:
        evidence = "operands are swapped" if len(layer.inputs) == 2 else "inputs are taken in reverse order"
        yield Mistake(Cause.WIRING, evidence, layer, on_inputs(lambda inputs: inputs[::-1]))


def _sides(padding: tuple[int, ...]) -> str:
    return ",".join(map(str, padding))


def padding_on_wrong_side(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type not in WINDOWED:
        return
    top, bottom, left, right = own = tuple(layer.params["padding"])
    variants = {
        "mirrored": (bottom, top, right, left),
        "all before": (top + bottom, 0, left + right, 0),
        "all after": (0, top + bottom, 0, left + right),
        "only rows mirrored": (bottom, top, left, right),
        "only columns mirrored": (top, bottom, right, left),
    }
    tried = {own}
    for variant, padding in variants.items():
        if padding not in tried:
            tried.add(padding)
            evidence = f"padding is applied as {_sides(padding)}, not {_sides(own)} (top,bottom,left,right)"
            wrong = with_params(layer, padding=padding)
            yield Mistake(Cause.PARAMETERS, evidence, wrong, rare=variant.startswith("only"), variant=variant)


def dropped_activation(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type == "Activation":
        function = layer.params["function"]
        linear = with_params(layer, function="Linear", a=1.0, b=0.0)
        yield Mistake(Cause.MISSING_LAYER, f"the {function} is not applied", linear)
        if function == "BoundedReLu":
            evidence = f"the upper bound of {layer.params['a']:g} is ignored"
            yield Mistake(Cause.PARAMETERS, evidence, with_params(layer, a=np.inf))


def wrong_sampling(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type != "Resize":
        return
    modes = {(False, False): "neither", (True, False): "align-corners", (False, True): "half-pixel"}
    own = (bool(layer.params["align_corners"]), bool(layer.params["half_pixel"]))
    for (align_corners, half_pixel), name in modes.items():
        if (align_corners, half_pixel) != own:
            wanted = modes.get(own, "align-corners with half-pixel")
            evidence = f"{wanted} is ignored" if name == "neither" else f"{name} is applied, though it is off"
            wrong = with_params(layer, align_corners=align_corners, half_pixel=half_pixel)
            yield Mistake(Cause.PARAMETERS, evidence, wrong)
    other = "NearestNeighbor" if layer.params["method"] == "Bilinear" else "Bilinear"
    yield Mistake(Cause.PARAMETERS, f"it resizes by {other}", with_params(layer, method=other), rare=True)


def ignored_dilation(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if "weights" not in layer.weights or max(dilation := layer.params.get("dilation", (1, 1))) == 1:
        return
    weights = layer.weights["weights"]
    sizes, padding = weights.shape[1:3], layer.params["padding"]
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilation, strict=True)]
    # The dense kernel sits in the dilated one's window: at its start, or centred if the padding was worked out anew.
    for variant, share in (("padding kept", 0), ("padding worked out", 2 if any(padding) else 0)):
        data = np.zeros((weights.shape[0], *spans, weights.shape[3]))
        top, left = ((span - size) // share if share else 0 for span, size in zip(spans, sizes, strict=True))
        data[:, top : top + sizes[0], left : left + sizes[1]] = weights.real
        wrong = replace(with_params(layer, dilation=(1, 1)), weights={**layer.weights, "weights": Tensor(data)})
        yield Mistake(Cause.PARAMETERS, "the dilation is ignored", wrong, variant=variant)


def wrong_beta(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type in ("Softmax", "LogSoftmax"):
        beta = layer.params["beta"]
        if beta != 1:
            yield Mistake(Cause.PARAMETERS, f"beta {beta:g} is ignored", with_params(layer, beta=1.0))
        yield Mistake(Cause.PARAMETERS, "it raises 2, not e, to the power", with_params(layer, beta=beta * np.log(2)))


def wrong_pooling(layer: Layer, graph: Graph) -> Iterator[Mistake]:
    if layer.type == "Pooling2d":
        own = layer.params["method"]
        other = "Average" if own != "Average" else "Max"
        yield Mistake(Cause.PARAMETERS, f"it pools by {other}, not {own}", with_params(layer, method=other), rare=True)


MISTAKES = (
    swapped_operands,
    padding_on_wrong_side,
    dropped_activation,
    wrong_sampling,
    ignored_dilation,
    wrong_beta,
    wrong_pooling,
)
