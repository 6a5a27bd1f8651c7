"""Reasons not to accuse a device whose values do not follow from replay: replay may be the one that is wrong."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.evidence import Evidence, Measured, MeasuredLayer, remark
from nndump.analysis.graphdiff.alignment import align
from nndump.analysis.locate.surveyor import Survey
from nndump.analysis.pairing.delegate import lowered_as
from nndump.analysis.trials.non_finite import scaled_error
from nndump.analysis.trials.observation import Observation
from nndump.capture.signatures import UNKNOWN_SIGNATURE, fitting_dumps, which_one
from nndump.core import Array, FloatArray, Network, Port, Problem, Request, Tensor
from nndump.core.wording import some
from nndump.devices import RunError, SetupError
from nndump.devices.base import UnheldType
from nndump.devices.reference import Reference, reference_for
from nndump.devices.sources import Source
from nndump.formats.models import format_of, has_weights, open_model
from nndump.replay.masks import ordinary
from nndump.replay.rounding import rms

_ASKED = 2  # Wrong requests that the reference runtime is given. Its kernels are slow.


def disputes(network: Network, source: Source | None, found: Survey) -> list[Problem]:
    """For a survey that found a fault. If there is any, the device is not to be accused."""
    if not found.findings and not any(one.agreement.exceeds for one in found.outputs.values()):
        return []
    model = source.path if source else network.model_path
    opened = open_model(model) if model and not network.signature else None
    if opened and opened.others and len(rivals := fitting_dumps(opened, network.requests)) > 1:
        return [Problem(f"{UNKNOWN_SIGNATURE}: {which_one(rivals)}.", what=UNKNOWN_SIGNATURE)]
    if _sides_with_its_test(network, found):
        words = "the test's own reference agrees with the driver, and nndump's replay disagrees with both"
        return [Problem(f"network {network.id}: {words}.")]
    if not (source and source.reference):
        return []
    try:
        return list(_second_opinion(network, source, source.reference, found))
    except (SetupError, OSError) as error:
        runtime = source.reference.runtime.name
        why = f"its values do not follow from replay, and {runtime} could not be asked to confirm that: {error}"
        return [Problem(f"network {network.id}: {why.removesuffix('.')}.")]


def _sides_with_its_test(network: Network, found: Survey) -> bool:
    """In every request that is wrong. A test's reference has the standing of its format's own runtime."""
    graph, wrong = network.graph, {key.request for key, one in found.outputs.items() if one.agreement.exceeds}
    asked = [request for request in network.requests if request.number in wrong or not wrong]
    if not graph or not all(request.expected for request in asked):
        return False

    def expected(request: Request) -> dict[Port, Tensor]:
        return {graph.outputs[index].inputs[0]: stored.load() for index, stored in request.expected.items()}

    return all(_is_nearer(Observation(graph, request), found, expected(request)) for request in asked)


def unconfirmed(network: Network, source: Source | None, found: Survey) -> Problem | None:
    """A warning beside an accusation that the format's reference runtime could have checked, were it installed."""
    model = source.path if source else network.model_path
    if not found.findings or not model or not has_weights(model) or (source and source.reference):
        return None
    device = format_of(model).reference_device
    why = f"`{device}` is not installed to confirm that it reads the model rightly"
    return remark(f"the findings rest on replay alone: {why}.") if device and not reference_for(model) else None


def withdrawn(evidence: Evidence) -> Evidence:
    """With all that was measured, and nothing that accuses."""

    def output(measured: Measured) -> Measured:
        if not measured.differs:
            return measured
        agreement = measured.agreement._replace(exceeds=False, doubtful=True)
        return replace(measured, agreement=agreement, note="there is no replay that can be trusted")

    def layer(row: MeasuredLayer) -> MeasuredLayer:
        agreement = row.agreement._replace(exceeds=False, partial=True) if row.agreement.exceeds else row.agreement
        return replace(row, agreement=agreement, blamed=False, by_request=tuple(map(layer, row.by_request)))

    outputs = {key: output(measured) for key, measured in evidence.by_replay.items()}
    return replace(evidence, by_replay=outputs, layers=tuple(map(layer, evidence.layers)), findings=(), disputed=True)


def _second_opinion(network: Network, source: Source, reference: Reference, found: Survey) -> Iterator[Problem]:
    graph, runtime = network.graph, reference.runtime
    assert graph is not None
    model = lowered_as(source.graph, graph)
    ports = align(model, graph, partition=True).ports
    as_aligned = align(model, model, partition=True).ports  # An output that is only reshaped stands for its source.
    wrong = {key.request for key, one in found.outputs.items() if one.agreement.exceeds}
    wrong |= {number for finding in found.findings for number in finding.requests}
    # The runtime begins each request afresh, so of any other it can say only whether it runs.
    afresh = [one for one in network.requests if one not in found.state.continued and one not in found.state.unknown]
    asked = sorted((one for one in afresh if one.number in wrong), key=lambda one: one.warmup)[:_ASKED]
    agrees = []
    for request in asked or network.requests[:1]:
        seen = Observation(graph, request)
        given = {ports.get(port): tensor.values for port, tensor in seen.inputs.items()}
        if not all(Port(layer.id) in given for layer in model.inputs):
            return  # The network is only a part of the model.
        stored = [source.stored(layer, given[Port(layer.id)]) for layer in model.inputs]
        try:
            kernels, theirs = _run(source, reference, stored, bool(seen.logged))
        except UnheldType as error:
            words = f"{runtime.name} gives no second opinion, so the device is not accused"
            yield Problem(f"{str(error).rstrip('.')}; {words}.", what=str(source.path))
            return
        except RunError as error:
            # An operator of the application's own is no flaw in the model.
            if runtime.foreign not in str(error).lower():
                why = str(error).partition(f": {runtime.name} ")[2] or str(error)
                words = f"the device is not accused, since the model may be at fault: {runtime.name} {why}"
                yield Problem(f"{source.path}: {words}", what=str(source.path))
            return
        theirs = {as_aligned.get(port, port): tensor for port, tensor in theirs.items()} | theirs
        agrees.append(_is_nearer(seen, found, {own: theirs[other] for own, other in ports.items() if other in theirs}))
    if asked and all(agrees):
        blamed = [finding.layer.candidate for finding in found.findings if finding.layer]
        labels = some(layer.label for layer in blamed if layer)
        words = f"{kernels} agree with the device, and nndump's replay disagrees with both"
        yield Problem(f"network {network.id}: {words}{f', at {labels}' if labels else ''}.")


def _run(source: Source, reference: Reference, inputs: Sequence[Array], layers: bool) -> tuple[str, dict[Port, Tensor]]:
    try:
        return reference.runtime.reference_kernels, source.run(reference, inputs, layers=layers)
    except RunError:
        if not reference.default:
            raise
        return f"{reference.runtime.name}'s default kernels", source.run(reference.default, inputs)


def _is_nearer(seen: Observation, found: Survey, theirs: Mapping[Port, Tensor]) -> bool:
    """Whether what the device gave is far nearer to the runtime's values than to replay's."""
    compared = [(port, tensor.values, seen.replayed.values.get(port)) for port, tensor in seen.logged.items()]
    for key, measured in found.outputs.items():
        if key.request == seen.request.number and measured.reference and key.position in seen.outputs:
            port = seen.graph.outputs[key.position].inputs[0]
            compared.append((port, seen.outputs[key.position].values, measured.reference.load().real))
    distances = [
        (_distance(theirs[port].real, actual), _distance(replayed, actual))
        for port, actual, replayed in compared
        if port in theirs and replayed is not None
    ]
    from_runtime, from_replay = np.max(distances or [(0.0, 0.0)], axis=0)
    return bool(from_runtime * thresholds.RUNTIME_NEARER < from_replay)


def _distance(expected: FloatArray, actual: FloatArray) -> float:
    """As a share of the values."""
    if expected.size != actual.size:
        return math.inf
    error, size = scaled_error(expected.ravel(), actual.ravel()), max(rms(ordinary(expected)), rms(ordinary(actual)))
    return rms(error) / (size or 1.0) if np.isfinite(error).all() else math.inf
