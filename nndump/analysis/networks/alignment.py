"""Which layers and tensors of two networks correspond."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nndump.analysis.networks.counterparts import Counterparts, Follower
from nndump.analysis.networks.detours import Arrival
from nndump.analysis.networks.kinds import BOUNDARY, carries, converts
from nndump.analysis.networks.links import Linker
from nndump.analysis.networks.matching import Pair, match
from nndump.analysis.networks.outline import Node, distance, inner, outline
from nndump.analysis.networks.probing import View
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
        _similarity(matched, counterparts, ours if partition else theirs, ours),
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
    ports: dict[Port, Port] = {}

    def add(ours: Port, theirs: Port, reshaped: bool = False) -> None:
        one, other = reference.info(theirs), candidate.info(ours)
        if one.shape == other.shape or None in (one.size, other.size) or (reshaped and one.size == other.size):
            ports[ours] = theirs

    for pair in counterparts:
        for slot in range(min(len(pair.reference.outputs), len(pair.candidate.outputs)) if pair.reference else 0):
            if pair.reference and Port(pair.candidate.id, slot) not in views:
                add(Port(pair.candidate.id, slot), Port(pair.reference.id, slot), pair.candidate.type in BOUNDARY)
    for pair in counterparts:
        for arrival in pair.arrivals:
            link = arrival.link
            if link.joined and link.actual.source not in views:
                if link.constant:
                    add(link.actual.source, link.expected.source)
                for one, other in _twins(arrival):
                    add(Port(other.id), Port(one.id))
            leaves = pair.reference is None or (pair.candidate.type == "Output" and link.joined)
            if leaves or (arrival.sound and arrival.view is None and not link.constant and not any(arrival.pads)):
                # Where an activation is fused or left to saturation, this replaces the tensor before it.
                add(link.actual.end, link.expected.end, leaves)
                if all(map(converts, link.actual.via)) and not any(
                    layer.type != "Activation" for layer in link.expected.via
                ):
                    add(link.actual.source, link.expected.end)
    for ours, theirs in linker.bound.items():
        add(ours, theirs, reshaped=True)
    for layer in candidate:
        if converts(layer) and layer.inputs[0] in ports and Port(layer.id) not in ports:
            add(Port(layer.id), ports[layer.inputs[0]])
    return ports


def _similarity(matched: list[Pair], counterparts: list[Counterparts], theirs: list[Node], ours: list[Node]) -> float:
    arrivals = [arrival for pair in counterparts for arrival in pair.arrivals]
    wiring = sum(arrival.link.joined for arrival in arrivals) / len(arrivals) if arrivals else 1.0
    shared = sum(
        (1.0 if one.sizes == other.sizes or None in one.sizes + other.sizes else 0.2)
        * (1.0 if one.signature == other.signature else 0.9)
        for one, other in matched
        if one.layer.type not in BOUNDARY
    )
    # Activations that are fused or left to saturation, and other rewrites, are no difference.
    rewritten = {
        (side, layer.id)
        for arrival in arrivals
        if arrival.sound
        for side, route in enumerate((arrival.link.expected, arrival.link.actual))
        for layer in route.via
        if not carries(layer) and (side or theirs is not ours)
    }
    total = len(inner(theirs)) + len(inner(ours)) - len(rewritten) * (2 if theirs is ours else 1)
    if total <= 0:
        return wiring * float(bool(counterparts) and all(one.sizes == other.sizes for one, other in matched))
    gaps = [
        gap for a, b in matched for gap in (distance(a.sample, b.sample), distance(a.bias, b.bias)) if gap is not None
    ]
    weights = 1 - 0.7 * sum(gaps) / len(gaps) if gaps else 1.0
    return min(1.0, 2 * shared / total) * (1 + wiring) / 2 * weights
