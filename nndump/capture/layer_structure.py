"""Matches logged layers to a model when their guids are those of another process."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from nndump.capture.layer_guids import same_shapes
from nndump.capture.layer_logs import Logged
from nndump.capture.sequences import certain_pairs
from nndump.core import Graph, Layer
from nndump.core.graph import MOVES, PAD_FOLDING

Groups = dict[int, tuple[Layer, ...]]
"""Logged guid -> the model's layers that it computes, in running order. Its values are those of the last."""

_Fits = Callable[[Logged, Layer], bool]


def find_inputs(layers: Mapping[int, Logged], graph: Graph) -> list[Logged]:
    """The graph's inputs in the log: by name, or else among the first layers to run. Empty unless all are there."""
    found: list[Logged] = []
    for layer in graph.inputs:
        options = [logged for logged in layers.values() if logged not in found and same_shapes(logged, layer)]
        named = [logged for logged in options if logged.name == layer.name]
        if not (named or options):
            return []
        found.append((named or options)[0])
    return found


def is_weight(logged: Logged, graph_weights: set[tuple[int, ...]]) -> bool:
    """Whether this can be a Constant that holds weights. Those print too, in whichever layout their release has."""
    return any(_sizes(shape) in graph_weights for shape in logged.shapes.values())


def weight_sizes(graph: Graph) -> set[tuple[int, ...]]:
    return {_sizes(tensor.shape) for layer in graph if layer.type != "Constant" for tensor in layer.weights.values()}


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return (len(shape), *sorted(shape))


def match_structure(layers: Mapping[int, Logged], graph: Graph, inputs: list[Logged], *, ordered: bool) -> Groups:
    """The layers that can be matched beyond doubt. Nothing, if the log does not look like this graph."""
    weights = weight_sizes(graph)
    rest = [layer for _, layer in sorted(layers.items()) if not layer.is_plumbing and layer not in inputs]
    originals = [layer for layer in rest if not layer.is_combined]
    for guess in _guesses(originals, graph, inputs[0], _fitting(layers, graph), weights):
        groups = {logged.guid: (layer,) for logged, layer in zip(inputs, graph.inputs, strict=True)} | guess
        if not ordered:
            return groups
        groups |= _match_combined([layer for layer in rest if layer.is_combined], graph, groups)
        shapes = {output.shape or (1,) for layer in graph for output in layer.outputs}
        strangers = [layer for layer in rest if not is_weight(layer, weights) and set(layer.shapes.values()) - shapes]
        if len(strangers) <= len(rest) / 4 and _runs_in_order(groups, layers):
            return groups
    return {}


def _fitting(layers: Mapping[int, Logged], graph: Graph) -> _Fits:
    # A name that only one side knows, as when Arm NN parsed the .tflite itself, rules nothing out.
    common = {layer.name for layer in layers.values()} & {layer.name for layer in graph}
    return lambda logged, layer: (
        (logged.name == layer.name or not {logged.name, layer.name} & common) and same_shapes(logged, layer)
    )


def _guesses(
    originals: list[Logged], graph: Graph, first_input: Logged, fits: _Fits, weights: set[tuple[int, ...]]
) -> Iterator[Groups]:
    """Guids count up as layers are made, and layers are made in the file's order."""
    ends = sorted(layer.id for layer in (*graph.inputs, *graph.outputs))
    inner = sorted((layer for layer in graph if layer.type not in ("Input", "Output")), key=lambda layer: layer.id)
    inner_count = max(layer.id for layer in graph) + 1 - len(ends)
    # The deserializer makes the inputs after all the other layers. The driver makes them first.
    deserialized = {first_input.guid - inner_count + layer.id - bisect_left(ends, layer.id): layer for layer in inner}
    built = {first_input.guid - graph.inputs[0].id + layer.id: layer for layer in inner}
    for by_guid in (deserialized, built):
        if any(logged.guid in by_guid for logged in originals) and all(
            fits(logged, by_guid[logged.guid]) if logged.guid in by_guid else is_weight(logged, weights)
            for logged in originals
        ):
            yield {logged.guid: (by_guid[logged.guid],) for logged in originals if logged.guid in by_guid}
    pairs = certain_pairs([[fits(logged, layer) for layer in inner] for logged in originals])
    yield {originals[row].guid: (inner[column],) for row, column in pairs.items()}


def _merges_into(layer: Layer, consumer: Layer) -> bool:
    if consumer.type == "Activation":
        return layer.type not in ("Activation", "Pad", *MOVES)
    if layer.type == "Pad":
        return consumer.type in PAD_FOLDING
    if consumer.type == "BatchNormalization":
        return layer.type in ("Convolution2d", "DepthwiseConvolution2d")
    return layer.type in MOVES and consumer.type in MOVES


def _match_combined(combined: list[Logged], graph: Graph, groups: Groups) -> Groups:
    """Layers that left no record of their own form chains, and Arm NN runs layers in order of depth."""
    matched = {group[-1].id for group in groups.values()}
    chains: dict[int, tuple[Layer, ...]] = {}
    depth: dict[int, int] = {}
    for layer in graph:
        sources = [port.layer for port in layer.inputs]
        depth[layer.id] = 1 + max((depth[source] for source in sources), default=0)
        if layer.id in matched or layer.type in ("Output", "Constant"):
            continue
        chains[layer.id] = (layer,)
        if (
            sources
            and sources[0] in chains
            and len(graph.consumers(sources[0])) == 1
            and _merges_into(graph[sources[0]], layer)
        ):
            chains[layer.id] = (*chains.pop(sources[0]), layer)
            depth[layer.id] = depth[sources[0]]

    by_shape = defaultdict(list)
    for chain in chains.values():
        if len(chain) > 1:
            by_shape[chain[-1].outputs[0].shape].append(chain)
    found: Groups = {}
    for shape, alike in by_shape.items():
        logged = sorted((layer for layer in combined if layer.shapes.get(0) == shape), key=lambda layer: layer.position)
        if len(logged) == len(alike):
            ties = Counter(depth[chain[-1].id] for chain in alike)
            alike.sort(key=lambda chain: depth[chain[-1].id])
            found |= {
                layer.guid: chain for layer, chain in zip(logged, alike, strict=True) if ties[depth[chain[-1].id]] == 1
            }
    return found


def _runs_in_order(groups: Groups, layers: Mapping[int, Logged]) -> bool:
    position = {group[-1].id: layers[guid].position for guid, group in groups.items()}
    return all(
        position.get(port.layer, -1) < layers[guid].position
        for guid, group in groups.items()
        for layer in group
        for port in layer.inputs
    )
