"""Finds the ways in which logged layers can be those of a network, from the surest evidence to the least."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nndump.capture.join import join
from nndump.capture.layer_guids import match_relative_guids, match_same_guids
from nndump.capture.layer_logs import Logged
from nndump.capture.layer_structure import Groups, find_inputs, match_structure
from nndump.core import Graph, Layer, Network, NndumpError


@dataclass(frozen=True)
class Match:
    """Logged layers that look like one network's."""

    network: Network
    graph: Graph
    layers: Mapping[int, Logged]
    groups: Groups
    same_process: bool


def matches_by_guid(network: Network, layers: Mapping[int, Logged], *, printing: bool) -> Iterator[Match]:
    dot = network.optimized
    if (
        network.graph
        and dot
        and any(node.type == "Debug" for node in dot) == printing
        and (nodes := match_same_guids(layers, dot))
    ):
        own = {guid: layers[guid] for guid in nodes}
        yield Match(network, network.graph, own, _computed_by(nodes, network.graph, network.graph), same_process=True)


def matches_by_structure(
    network: Network, layers: Mapping[int, Logged], dots: Sequence[Graph], ordered: bool
) -> Iterator[Match]:
    graph = network.graph
    if exact := list(matches_by_guid(network, layers, printing=False)):
        yield from exact
        return
    if not graph or not (inputs := find_inputs(layers, graph)):
        return
    groups: Groups = {}
    for dot in dots:
        if not groups and not graph.structure_only and (nodes := match_same_guids(layers, dot)):
            groups = _through_own_dot(nodes, graph, dot)
    if not groups and network.optimized and ordered:
        groups = _computed_by(match_relative_guids(layers, network.optimized, inputs), graph, graph)
    if not groups and not graph.structure_only:
        groups = match_structure(layers, graph, inputs, ordered=ordered)
    if groups:
        yield Match(network, graph, layers, groups, same_process=False)


def _through_own_dot(nodes: Mapping[int, int], graph: Graph, dot: Graph) -> Groups:
    bare = graph.replacing(*(replace(layer, guid=None, backend=None, fused=False, half=False) for layer in graph))
    try:
        return _computed_by(nodes, join(bare, dot), graph)
    except NndumpError:
        return {}


def _computed_by(nodes: Mapping[int, int], joined: Graph, graph: Graph) -> Groups:
    members: dict[int | None, list[Layer]] = {}
    for layer in sorted(joined, key=lambda layer: not layer.fused):
        members.setdefault(layer.guid, []).append(layer)
    groups = {}
    for guid, node in nodes.items():
        # A node may stand for no one result: a whole compiled subgraph has several, and a moved permute none.
        if len({(layer.type, layer.inputs) for layer in members.get(node, ()) if not layer.fused}) == 1:
            groups[guid] = tuple(graph[layer.id] for layer in members[node])
    return groups
