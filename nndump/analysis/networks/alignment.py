"""Which layers and tensors of two networks correspond."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from nndump.analysis.networks.counterparts import Counterparts, Follower
from nndump.analysis.networks.detours import Arrival
from nndump.analysis.networks.kinds import TRANSPOSES, carries, converts
from nndump.analysis.networks.links import Linker
from nndump.analysis.networks.matching import match
from nndump.analysis.networks.outline import inner, outline
from nndump.analysis.networks.probing import View
from nndump.analysis.networks.similarity import similarity
from nndump.core import Graph, Layer, Port
from nndump.core.graph import PLUMBING


@dataclass(frozen=True)
class Alignment:
    """Layers with no partner are not faults in themselves: `find_changes` says which of them matter."""

    pairs: Mapping[int, int]  # Reference layer id -> candidate layer id.
    only_reference: tuple[int, ...]  # With `partition`, this includes the rest of the model.
    only_candidate: tuple[int, ...]
    ports: Mapping[Port, Port]
    """Candidate tensor -> the reference tensor that should hold the same real values, in the same order.

    Their shapes are equal, except that a network's inputs and outputs may be reshaped.
    """
    similarity: float  # 1 for the same network, about 0.5 with other weights, and near 0 for an unrelated one.
    partition: bool = False
    counterparts: tuple[Counterparts, ...] = field(default=(), repr=False)
    views: Mapping[Port, View] = field(default_factory=dict, repr=False)  # Candidate tensors held transposed.


def align(reference: Graph, candidate: Graph, *, partition: bool = False) -> Alignment:
    """Match by structure and weights. With `partition`, the candidate may be any part of the reference."""
    theirs, ours = outline(reference), outline(candidate)
    if partition and not inner(ours):
        theirs, ours = (outline(graph, lambda layer: layer.type in PLUMBING) for graph in (reference, candidate))
    matched = match(theirs, ours, partition)
    linker = Linker(reference, candidate, {one.layer.id: other.layer.id for one, other in matched}, partition)
    follower = Follower(linker)
    counterparts = []
    for layer in candidate:
        if layer.id in linker.partners:
            partner = reference[linker.partners[layer.id]]
            counterparts.append(follower.follow(partner, layer, linker.links(partner, layer)))
    for layer in candidate.outputs if partition else ():
        if link := linker.exit(layer):
            counterparts.append(follower.follow(None, layer, (link,)))
    pairs = _with_carriers(linker, counterparts)
    partners = set(pairs.values())
    return Alignment(
        pairs,
        tuple(layer.id for layer in reference if layer.id not in pairs and layer.type not in PLUMBING),
        tuple(layer.id for layer in candidate if layer.id not in partners and layer.type not in PLUMBING),
        _ports(linker, counterparts, follower.views),
        similarity(matched, counterparts, None if partition else len(inner(theirs)), len(inner(ours))),
        partition,
        tuple(counterparts),
        follower.views,
    )


def _twins(arrival: Arrival) -> list[tuple[Layer, Layer]]:
    """The layers on a sound link, if they are the same on both sides."""
    link = arrival.link
    theirs, ours = ([layer for layer in way.via if layer.type not in PLUMBING] for way in (link.expected, link.actual))
    if len(theirs) != len(ours):
        theirs, ours = ([layer for layer in side if not converts(layer)] for side in (theirs, ours))
    steps = [[(layer.outputs[0].shape, layer.params.get("axes")) for layer in side] for side in (theirs, ours)]
    return list(zip(theirs, ours, strict=True)) if arrival.sound and steps[0] == steps[1] else []


def _with_carriers(linker: Linker, counterparts: list[Counterparts]) -> dict[int, int]:
    """The pairs, with the Constants, moves and conversions that lie between them."""
    pairs, taken = dict(linker.pairs), set(linker.partners)
    for arrival in (arrival for pair in counterparts for arrival in pair.arrivals):
        link = arrival.link
        found = [(one.id, other.id) for one, other in _twins(arrival) if carries(one) and carries(other)]
        if link.constant:
            found.append((link.expected.source.layer, link.actual.source.layer))
        for theirs, ours in found:
            if theirs not in pairs and ours not in taken:
                pairs[theirs] = ours
                taken.add(ours)
    return pairs


def _ports(linker: Linker, counterparts: list[Counterparts], views: Mapping[Port, View]) -> dict[Port, Port]:
    reference, candidate = linker.reference, linker.candidate
    found = [both for pair in counterparts for both in _own_outputs(pair, views)]
    found += [both for pair in counterparts for arrival in pair.arrivals for both in _on_link(pair, arrival, views)]
    edges = {Port(layer.id) for layer in candidate.inputs} | {layer.inputs[0] for layer in candidate.outputs}
    ports = {}
    for ours, theirs in [*found, *linker.bound.items()]:
        one, other = reference.info(theirs), candidate.info(ours)
        if one.shape == other.shape or None in (one.size, other.size) or (ours in edges and one.size == other.size):
            ports[ours] = theirs
    for layer in candidate:
        if converts(layer) and layer.inputs[0] in ports:
            ports.setdefault(Port(layer.id), ports[layer.inputs[0]])
    return ports


def _own_outputs(pair: Counterparts, views: Mapping[Port, View]) -> Iterator[tuple[Port, Port]]:
    if pair.reference:
        for slot in range(min(len(pair.reference.outputs), len(pair.candidate.outputs))):
            if Port(pair.candidate.id, slot) not in views:
                yield Port(pair.candidate.id, slot), Port(pair.reference.id, slot)


def _on_link(pair: Counterparts, arrival: Arrival, views: Mapping[Port, View]) -> Iterator[tuple[Port, Port]]:
    expected, actual = arrival.link.expected, arrival.link.actual
    if arrival.link.constant:
        yield actual.source, expected.source
    if actual.source not in views:
        yield from ((Port(other.id), Port(one.id)) for one, other in _twins(arrival))
    if arrival.sound and arrival.view is None and not arrival.link.constant and not any(arrival.pads):
        # Where an activation is fused or left to saturation, the tensor before it already holds its result.
        absorbed = [layer for layer in expected.via if layer.type == "Activation"]
        unturned = actual.source not in views and not any(layer.type in TRANSPOSES for layer in expected.via)
        if absorbed and unturned and all(map(carries, actual.via)):
            yield actual.source, Port(absorbed[-1].id)
        yield actual.end, expected.end
    elif pair.reference is None:
        yield actual.end, expected.end
