"""Attaches a model, or the part of it that ran, to a network that was dumped without one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from nndump.analysis.graphdiff.alignment import align
from nndump.capture.join import join
from nndump.core import Graph, Network, NndumpError, Port, Request, StoredTensor, Tensor, TensorInfo

_SAMPLED = 3


def has_model(network: Network) -> bool:
    """Whether its graph has types and weights, so that it can be replayed."""
    return bool(network.graph and not network.graph.structure_only)


class Runs(NamedTuple):
    """Two networks, and those of their requests that go together."""

    reference: Network
    candidate: Network
    requests: Sequence[tuple[Request, Request]]


def share_model(runs: Runs, model: Graph | None = None) -> Runs | None:
    """A side with no model gets the other's, or the reference gets `model`. None if none needs one, or fits."""
    reference, candidate, requests = runs
    references, candidates = (tuple(side) for side in zip(*requests, strict=True))
    if has_model(reference):
        assert reference.graph is not None
        attached = (
            None if has_model(candidate) else attach_model(reference.graph, replace(candidate, requests=candidates))
        )
        return Runs(reference, attached, list(zip(references, attached.requests, strict=True))) if attached else None
    model = candidate.graph if has_model(candidate) else model
    attached = attach_model(model, replace(reference, requests=references)) if model else None
    return Runs(attached, candidate, list(zip(attached.requests, candidates, strict=True))) if attached else None


def attach_model(model: Graph, network: Network) -> Network | None:
    """The network, with the part of `model` that it ran as its graph; None if no part fits its dumps."""
    graph = _part(model, network)
    graph = graph and _typed_as_dumped(graph, network.requests)
    if graph is None:
        return None
    graph = Graph(replace(layer, guid=None, backend=None, fused=False, half=False) for layer in graph)
    if network.optimized:
        try:
            graph = join(graph, network.optimized)
        except NndumpError:
            return None
    by_guid = {layer.guid: layer.id for layer in graph if layer.guid is not None and not layer.fused}

    def rekeyed(request: Request) -> Request:
        guids = {port: network.graph[port.layer].guid for port in request.layers if network.graph}
        ports = {port: Port(by_guid[guid], port.slot) for port, guid in guids.items() if guid in by_guid}
        return replace(request, layers={new: request.layers[old] for old, new in ports.items()})

    attached = replace(network, graph=graph, requests=tuple(map(rekeyed, network.requests)))
    if dumped_in_float(attached):
        # A float layer's value may lie far outside the quantized layer's range, so it cannot be judged alone.
        return replace(attached, requests=tuple(replace(request, layers={}) for request in attached.requests))
    return attached


def dumped_in_float(network: Network) -> bool:
    """Whether a quantized graph has float dumps, which only the model that it was quantized from can have made."""
    assert network.graph is not None
    return any(
        network.graph.info(port).quantization and tensor.dtype.is_float
        for port, tensor in _samples(network.graph, network.requests)
    )


def _ends(graph: Graph, request: Request) -> Iterator[tuple[Port, StoredTensor]]:
    inputs, outputs = [Port(layer.id) for layer in graph.inputs], [layer.inputs[0] for layer in graph.outputs]
    for ports, dumps in ((inputs, request.inputs), (outputs, request.outputs)):
        yield from ((ports[index], stored) for index, stored in dumps.items() if index < len(ports))


def _samples(graph: Graph, requests: Sequence[Request]) -> Iterator[tuple[Port, Tensor]]:
    for request in islice((request for request in requests if not request.warmup), _SAMPLED):
        for port, stored in _ends(graph, request):
            try:
                yield port, stored.load()
            except NndumpError:
                continue  # Whoever compares this file reports it.


def _part(model: Graph, network: Network) -> Graph | None:
    request = max(network.requests, key=lambda request: len(request.inputs) + len(request.outputs), default=None)
    if request is None:
        return None
    counts_agree = (len(request.inputs), len(request.outputs)) == (len(model.inputs), len(model.outputs))
    if network.graph:
        ports = align(model, network.graph, partition=True).ports
        inputs = [ports.get(Port(layer.id)) for layer in network.graph.inputs]
        outputs = [ports.get(layer.inputs[0]) for layer in network.graph.outputs]
        if part := _between(model, inputs, outputs):
            return part if _shapes_agree(part, request) else None
    if counts_agree and _shapes_agree(model, request):
        return model

    def only_port(stored: StoredTensor) -> Port | None:
        """The last tensor of this shape, if all of that shape are one value and its activations."""
        ports = [Port(layer.id, slot) for layer in model for slot in range(len(layer.outputs))]
        alike = [
            port
            for port in ports
            if model.info(port).shape == stored.info.shape and model[port.layer].type != "Constant"
        ]
        return alike[-1] if alike and all(model[port.layer].type == "Activation" for port in alike[1:]) else None

    return _between(
        model, *([only_port(dumps[i]) for i in sorted(dumps)] for dumps in (request.inputs, request.outputs))
    )


def _shapes_agree(graph: Graph, request: Request) -> bool:
    return all(stored.info.size in (None, graph.info(port).size) for port, stored in _ends(graph, request))


def _between(model: Graph, inputs: Sequence[Port | None], outputs: Sequence[Port | None]) -> Graph | None:
    """None unless each of these tensors was found, and found once."""
    sources, targets = [port for port in inputs if port], [port for port in outputs if port]
    # A DOT states no slots, so it may give one port for two outputs of a Splitter.
    if not targets or len(set(sources)) < len(inputs) or len(set(targets)) < len(outputs):
        return None
    return model.subgraph(sources, targets)


def _typed_as_dumped(graph: Graph, requests: Sequence[Request]) -> Graph | None:
    """The graph, with int8 rewritten as uint8 or back if the dumps show that; None if they are of another type."""
    samples = [(graph.info(port), tensor) for port, tensor in _samples(graph, requests) if tensor.data.size]
    floats = [tensor for info, tensor in samples if info.dtype and info.dtype.is_float]
    if floats and not any(tensor.dtype.is_float for tensor in floats):
        return None
    integers = [(info, tensor) for info, tensor in samples if info.quantization and not tensor.dtype.is_float]
    if all(_holds(info, tensor) for info, tensor in integers):
        return graph
    if not all(_holds(info.with_other_sign(), tensor) for info, tensor in integers):
        return None
    return Graph(replace(layer, outputs=tuple(map(TensorInfo.with_other_sign, layer.outputs))) for layer in graph)


def _holds(info: TensorInfo, tensor: Tensor) -> bool:
    return bool(info.dtype and info.dtype.limits[0] <= tensor.data.min() and tensor.data.max() <= info.dtype.limits[1])
