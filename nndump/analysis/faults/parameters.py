"""Faults with a layer's operands and parameters."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nndump.analysis.evidence import Cause
from nndump.analysis.faults.fault import Fault, Odds, on_inputs, with_params
from nndump.core import Graph, Layer, Tensor
from nndump.core.ops import Operands, spec


def swapped_operands(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if spec(layer).operands is Operands.ORDERED and len(layer.inputs) > 1:
        evidence = "operands are swapped" if len(layer.inputs) == 2 else "inputs are taken in reverse order"
        yield Fault("operands_reversed", Cause.WIRING, evidence, layer, on_inputs(lambda inputs: inputs[::-1]))


def _sides(padding: tuple[int, ...]) -> str:
    return ",".join(map(str, padding))


def padding_on_wrong_side(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if not spec(layer).windowed:
        return
    top, bottom, left, right = own = tuple(layer.params["padding"])
    variants = {
        "mirrored": ((bottom, top, right, left), Odds.COMMON),
        "all_before": ((top + bottom, 0, left + right, 0), Odds.COMMON),
        "all_after": ((0, top + bottom, 0, left + right), Odds.COMMON),
        "rows_mirrored": ((bottom, top, left, right), Odds.RARE),
        "columns_mirrored": ((top, bottom, right, left), Odds.RARE),
    }
    tried = {own}
    for variant, (padding, odds) in variants.items():
        if padding not in tried:
            tried.add(padding)
            evidence = f"padding is applied as {_sides(padding)}, not {_sides(own)} (top,bottom,left,right)"
            wrong = with_params(layer, padding=padding)
            yield Fault(f"padding_{variant}", Cause.PARAMETERS, evidence, wrong, odds=odds)


def dropped_activation(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if layer.type == "Activation":
        function = layer.params["function"]
        linear = with_params(layer, function="Linear", a=1.0, b=0.0)
        yield Fault(f"{function}_dropped", Cause.MISSING_LAYER, f"the {function} is not applied", linear)
        if function == "BoundedReLu":
            evidence = f"the upper bound of {layer.params['a']:g} is ignored"
            yield Fault("upper_bound_ignored", Cause.PARAMETERS, evidence, with_params(layer, a=np.inf))


def wrong_sampling(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if layer.type != "Resize":
        return
    modes = {(False, False): "neither", (True, False): "align-corners", (False, True): "half-pixel"}
    own = (bool(layer.params["align_corners"]), bool(layer.params["half_pixel"]))
    for (align_corners, half_pixel), name in modes.items():
        if (align_corners, half_pixel) != own:
            wanted = modes.get(own, "align-corners with half-pixel")
            evidence = f"{wanted} is ignored" if name == "neither" else f"{name} is applied, though it is off"
            wrong = with_params(layer, align_corners=align_corners, half_pixel=half_pixel)
            yield Fault(f"sampling_{name}", Cause.PARAMETERS, evidence, wrong)
    other = "NearestNeighbor" if layer.params["method"] == "Bilinear" else "Bilinear"
    yield Fault(
        f"resize_{other}", Cause.PARAMETERS, f"it resizes by {other}", with_params(layer, method=other), odds=Odds.RARE
    )


def ignored_dilation(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if "weights" not in layer.weights or max(dilation := layer.params.get("dilation", (1, 1))) == 1:
        return
    weights = layer.weights["weights"]
    sizes, padding = weights.shape[1:3], layer.params["padding"]
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilation, strict=True)]
    # The dense kernel sits in the dilated one's window: at its start, or centred if the padding was worked out anew.
    for variant, share in (("padding_kept", 0), ("padding_worked_out", 2 if any(padding) else 0)):
        data = np.zeros((weights.shape[0], *spans, weights.shape[3]))
        top, left = ((span - size) // share if share else 0 for span, size in zip(spans, sizes, strict=True))
        data[:, top : top + sizes[0], left : left + sizes[1]] = weights.real
        wrong = replace(with_params(layer, dilation=(1, 1)), weights={**layer.weights, "weights": Tensor(data)})
        yield Fault(f"dilation_ignored_{variant}", Cause.PARAMETERS, "the dilation is ignored", wrong)


def wrong_beta(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if layer.type in ("Softmax", "LogSoftmax"):
        beta = layer.params["beta"]
        if beta != 1:
            yield Fault("beta_ignored", Cause.PARAMETERS, f"beta {beta:g} is ignored", with_params(layer, beta=1.0))
        yield Fault(
            "base_2", Cause.PARAMETERS, "it raises 2, not e, to the power", with_params(layer, beta=beta * np.log(2))
        )


def wrong_pooling(layer: Layer, graph: Graph) -> Iterator[Fault]:
    if layer.type == "Pooling2d":
        own = layer.params["method"]
        other = "Average" if own != "Average" else "Max"
        yield Fault(
            f"pooling_{other}",
            Cause.PARAMETERS,
            f"it pools by {other}, not {own}",
            with_params(layer, method=other),
            odds=Odds.RARE,
        )


FAULTS = (
    swapped_operands,
    padding_on_wrong_side,
    dropped_activation,
    wrong_sampling,
    ignored_dilation,
    wrong_beta,
    wrong_pooling,
)
