"""Changes inside a pair of layers: their parameters, their weights and the constants that they read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from nndump.analysis.networks.biases import explain_bias
from nndump.analysis.networks.counterparts import Counterparts
from nndump.analysis.networks.detours import Arrival
from nndump.analysis.networks.draft import Change, Draft
from nndump.analysis.networks.kinds import TRANSPOSES
from nndump.analysis.networks.links import Route
from nndump.analysis.networks.parameters import changed_parameters
from nndump.analysis.networks.precision import agree
from nndump.analysis.networks.probing import View
from nndump.analysis.networks.weights import Explanation, Weights, explain
from nndump.analysis.results import Cause
from nndump.core import Graph, Layer, Tensor


def changed_contents(reference: Graph, candidate: Graph, pair: Counterparts) -> Iterator[Change]:
    theirs, ours = pair.reference, pair.candidate
    if theirs is None:
        return
    clauses = changed_parameters(theirs, pair)
    if clauses:
        yield Change(Cause.PARAMETERS, "; ".join(clauses), theirs, ours, partial(_restore_parameters, theirs, pair))
    if theirs.weights and ours.weights and (theirs.type == ours.type or not clauses):
        yield from _changed_weights(theirs, ours)
    for arrival in pair.arrivals:
        if arrival.link.constant:
            yield from _changed_constant(reference, candidate, pair, arrival)


def _restore_parameters(theirs: Layer, pair: Counterparts, draft: Draft) -> None:
    ours = draft.layers[pair.candidate.id]
    if pair.relaid and theirs.type == ours.type:
        draft.edit(ours.id, params={**theirs.params, "layout": ours.params["layout"]})
    else:
        like = [ours.outputs[min(slot, len(ours.outputs) - 1)] for slot in range(len(theirs.outputs))]
        outputs = tuple(replace(own, shape=info.shape) for own, info in zip(like, theirs.outputs, strict=True))
        weights = ours.weights if theirs.type == ours.type else theirs.weights
        draft.edit(ours.id, type=theirs.type, params=theirs.params, outputs=outputs, weights=weights)
    for arrival, wanted in zip(pair.arrivals, pair.wanted, strict=True):
        if any(arrival.pads):
            draft.reroute(ours, arrival, wanted)


def _changed_weights(theirs: Layer, ours: Layer) -> Iterator[Change]:
    found: dict[str, Explanation] = {}
    for name in sorted((theirs.weights.keys() & ours.weights.keys()) - {"bias"}):
        expected, actual = theirs.weights[name], ours.weights[name]
        if theirs.type != ours.type and expected.data.size == actual.data.size:
            expected = Tensor(expected.data.reshape(actual.shape), expected.info)
        if explanation := explain(Weights(expected, actual, "weight" if name == "weights" else name, ours.type)):
            found[name] = explanation
    if explanation := explain_bias(theirs, ours):
        found["bias"] = explanation
    # A bias's scales are derived from the weights', so they go wrong together.
    derived = "weights" in found and "bias" in found and _bias_follows_scales(found["weights"], theirs, ours)
    for name, explanation in found.items():
        told = found["weights"] if derived and name == "bias" else explanation
        yield Change(told.cause, told.evidence, theirs, ours, partial(_store, ours.id, name, explanation.mended))


def _bias_follows_scales(weights: Explanation, theirs: Layer, ours: Layer) -> bool:
    used, right = ours.weights["weights"].info.quantization, weights.mended.info.quantization
    if not (used and right and used.scales != right.scales and "bias" in theirs.weights and "bias" in ours.weights):
        return False
    expected, actual = theirs.weights["bias"].real.ravel(), ours.weights["bias"].real.ravel()
    if expected.size != actual.size or {len(used.scales), len(right.scales)} - {1, actual.size}:
        return False
    with np.errstate(all="ignore"):
        rescaled = actual * np.array(right.scales) / np.array(used.scales)
    return bool(np.linalg.norm(rescaled - expected) <= 0.05 * np.linalg.norm(expected))


def _store(layer_id: int, name: str, tensor: Tensor, draft: Draft) -> None:
    layer = draft.layers[layer_id]
    outputs = (tensor.info,) if layer.type == "Constant" else layer.outputs
    draft.edit(layer_id, weights={**layer.weights, name: tensor}, outputs=outputs)


def _changed_constant(reference: Graph, candidate: Graph, pair: Counterparts, arrival: Arrival) -> Iterator[Change]:
    link = arrival.link
    theirs, ours = reference[link.expected.source.layer], candidate[link.actual.source.layer]
    if "value" not in theirs.weights or "value" not in ours.weights:
        return
    expected, actual = theirs.weights["value"], ours.weights["value"]
    view = next((other.view for other in pair.arrivals if other.view), None)
    arriving = _arriving(expected, link.expected, view), _arriving(actual, link.actual, None)
    if _broadcast_alike(*arriving):
        return
    if expected.shape != actual.shape and expected.data.size == actual.data.size and not _per_axis(expected):
        expected = Tensor(expected.data.reshape(actual.shape), expected.info)
    if explanation := explain(Weights(expected, actual, "constant", "Constant")):
        mend = partial(_store, ours.id, "value", explanation.mended)
        yield Change(explanation.cause, explanation.evidence, theirs, ours, mend)
    elif any(layer.type in TRANSPOSES for layer in link.expected.via + link.actual.via):
        evidence = f"constant operand {link.slot} is transposed"
        yield Change(Cause.WEIGHT_LAYOUT, evidence, theirs, ours, lambda d: d.reroute(pair.candidate, arrival, view))


def _per_axis(tensor: Tensor) -> bool:
    return tensor.info.quantization is not None and tensor.info.quantization.axis is not None


def _arriving(tensor: Tensor, route: Route, view: View) -> Tensor:
    """A constant as its user gets it. One with per-axis scales is left as it is."""
    data = tensor.data
    for layer in route.via:
        if layer.type in TRANSPOSES and len(layer.params.get("axes", ())) == data.ndim:
            data = data.transpose(layer.params["axes"])
        elif layer.outputs[0].size == data.size:
            data = data.reshape(layer.outputs[0].known_shape or data.shape)
    if view and data.ndim <= len(view):
        data = data.reshape((1,) * (len(view) - data.ndim) + data.shape).transpose(view)
    return tensor if _per_axis(tensor) else Tensor(data, tensor.info)


def _broadcast_alike(expected: Tensor, actual: Tensor) -> bool:
    if _per_axis(expected) or _per_axis(actual):
        return agree(expected, actual)
    try:
        first, second = np.broadcast_arrays(expected.data, actual.data)
    except ValueError:
        return False
    return agree(Tensor(first, expected.info), Tensor(second, actual.info))
