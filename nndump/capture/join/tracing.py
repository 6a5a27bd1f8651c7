"""Finds each layer's DOT node by walking both graphs back from their outputs, in step.

Both files keep a layer's inputs in slot order, so the walk never has to choose between look-alike layers.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import islice, pairwise, product
from typing import NamedTuple

from nndump.capture.join.axis_order import Order, before_layer, before_node, order_of
from nndump.capture.join.likeness import (
    OPAQUE,
    REDUCTIONS,
    RESHAPABLE,
    alike,
    differences,
    ends_chain,
    same_output,
    same_shape,
)
from nndump.core import Graph, Layer
from nndump.core.graph import MOVES, PAD_FOLDING, PLUMBING

_LOOK_AHEAD = 4  # Layers to skip on either side, at most, to get back in step.


class Place(NamedTuple):
    node: Layer
    fused: bool = False


class _Step(NamedTuple):
    layer: Layer
    node: Layer  # The node that should give the same value.
    reader: Layer  # The node that the walk came from.
    order: Order = ()


def trace(model: Graph, optimized: Graph, outputs: Iterable[tuple[Layer, Layer]]) -> dict[int, Place]:
    """Layer id -> its place, for the layers that have one. `outputs` pairs the two graphs' Output layers."""
    tracer = _Tracer(model, optimized)
    for layer, node in outputs:
        tracer.bind([layer], node)
    while tracer.pending:
        step = tracer.pending.popleft()
        if (step.layer.id, step.node.id) not in tracer.seen:
            tracer.seen.add((step.layer.id, step.node.id))
            tracer.take(step)
    return tracer.forwards(tracer.places)


def _removable(layer: Layer, reader: Layer) -> bool:
    """Whether the optimizer can do without the layer, and leave its work to the node that read it."""
    if layer.type == "Pad":
        return reader.type in PAD_FOLDING
    return layer.type in MOVES or layer.type == "BroadcastTo"


class _Tracer:
    def __init__(self, model: Graph, optimized: Graph) -> None:
        self.model = model
        self.optimized = optimized
        self.places: dict[int, Place] = {}
        self.bound: set[int] = set()  # Layers with a node of their own, which nothing displaces.
        self.pending: deque[_Step] = deque()
        self.seen: set[tuple[int, int]] = set()
        self.borders: dict[int, int] = {}  # Node that feeds an opaque one -> the layer taken for it.
        self.real: dict[int, Layer] = {}  # Node id -> the node whose value it passes on.
        for node in optimized:
            self.real[node.id] = self.real[node.inputs[0].layer] if node.type in PLUMBING and node.inputs else node

    def producers(self, layer: Layer) -> list[Layer]:
        return [self.model[port.layer] for port in layer.inputs]

    def sources(self, node: Layer) -> list[Layer]:
        return [self.real[port.layer] for port in node.inputs]

    def take(self, step: _Step) -> None:
        layer, node, reader, order = step
        if layer.id in self.bound:
            return
        if node.type in OPAQUE:
            self.swallow(layer, node)
        elif group := self.group(layer, node, order):
            self.bind(group, node, order if layer.type in RESHAPABLE else ())
        elif node.type in MOVES and node.inputs and self.added(step):
            self.pending.append(_Step(layer, self.sources(node)[0], reader, before_node(order, node)))
        elif layer.inputs and _removable(layer, reader):
            self.places.setdefault(layer.id, Place(reader, fused=True))
            self.pending.append(_Step(self.producers(layer)[0], node, reader, before_layer(order, layer)))
        else:
            self.resume(step)

    def group(self, layer: Layer, node: Layer, order: Order = ()) -> list[Layer]:
        """The layers that `node` computes, from `layer` back to the first; none if it does not compute `layer`."""
        if layer.type in MOVES and node.type in MOVES:
            return [layer] if not order and same_output(layer, node) else []
        if pair := self.replaced_pair(layer, node):
            return pair
        group = [layer]
        if node.params.get("fused_function") == "BoundedReLu" and (clamp := self.clamp(layer)):
            group = [*clamp, self.producers(clamp[-1])[0]]
        elif layer.type == "Activation" and "fused_function" in node.params:
            group += self.producers(layer)[:1]
            # Permutes around the activation may have cancelled before it was fused.
            while group[-1].type in MOVES and len(group) <= _LOOK_AHEAD:
                group += self.producers(group[-1])[:1]
        if group[-1].type == "BatchNormalization" and node.type in ("Convolution2d", "DepthwiseConvolution2d"):
            group += self.producers(group[-1])[:1]
        while node.type == "Constant" and group[-1].type in ("Dequantize", *MOVES) and len(group) <= _LOOK_AHEAD:
            group += self.producers(group[-1])[:1]
        return group if alike(group[-1], node) else []

    def replaced_pair(self, layer: Layer, node: Layer) -> list[Layer]:
        """The layer and the one before it, if the optimizer makes a node of this other type from two such layers."""
        if not (layer.inputs and same_output(layer, node)):
            return []
        first = self.producers(layer)[0]
        if (layer.type, node.type) == ("BatchToSpaceNd", "DepthToSpace") and first.params.get("axes") == (3, 1, 2, 0):
            return [layer, first]
        return self.clamp(layer) if node.params.get("function") == "BoundedReLu" else []

    def clamp(self, layer: Layer) -> list[Layer]:
        """A Minimum and the Maximum that it reads, which releases from 2024 turn into a BoundedReLu."""
        maxima = [source for source in self.producers(layer) if source.type == "Maximum"]
        return [layer, maxima[0]] if layer.type == "Minimum" and maxima else []

    def added(self, step: _Step) -> bool:
        """Of a moving node and a layer that it does not compute: whether to pass over the node, not the layer."""
        layer, node, _, order = step
        if layer.type not in (*MOVES, "Pad"):
            return True
        for later, earlier in pairwise(islice(self.upstream(node, self.optimized), _LOOK_AHEAD)):
            if later.type not in MOVES:
                break
            order = before_node(order, later)
            if self.group(layer, earlier, order):
                return True
        # A permute never moves past a reshape, so permutes are used up first.
        return bool(order_of(node)) and not order_of(layer)

    def bind(self, group: list[Layer], node: Layer, order: Order = ()) -> None:
        # An activation that was fused in, and is not found here, still changes the node's value.
        activated = "fused_function" in node.params and group[0].type not in ("Activation", "Minimum")
        for layer in group:
            if layer.id not in self.bound:
                elsewhere = activated or bool(order) or layer is not group[0] or not same_output(layer, node)
                self.places[layer.id] = Place(node, elsewhere)
        self.bound.add(group[0].id)
        producers, sources = self.producers(group[-1]), self.operands(group[-1], node)
        if len(producers) == len(sources) == 2 and self.agreeing(producers, sources) == 0:
            sources = sources[::-1] if self.agreeing(producers, sources[::-1]) == 2 else sources
        if node.type != "DepthToSpace":  # It does the work of the permute that it was made from.
            order = before_node(reduce(before_layer, group, order), node)
        # The DOT's further inputs are the Constant layers of weights.
        self.pending.extend(_Step(*pair, node, order) for pair in zip(producers, sources, strict=False))

    def operands(self, layer: Layer, node: Layer) -> list[Layer]:
        """The nodes that give the layer's inputs: those that `node` reads, unless the layer became several nodes."""
        sources = self.sources(node)
        if ends_chain(layer, node):
            for _ in layer.params["axes"][1:]:
                if sources and sources[0].type in REDUCTIONS:
                    sources = self.sources(sources[0])
        return sources

    def agreeing(self, layers: list[Layer], nodes: list[Layer]) -> int:
        pairs = zip(layers, nodes, strict=True)
        return sum(
            layer.type in MOVES or node.type in (*MOVES, *OPAQUE) or bool(self.group(layer, node))
            for layer, node in pairs
        )

    def resume(self, step: _Step) -> None:
        """After a rewrite that is not known here, go on from the nearest layer and node that agree."""
        layers = enumerate(islice(self.upstream(step.layer, self.model), _LOOK_AHEAD))
        nodes = enumerate(islice(self.upstream(step.node, self.optimized), _LOOK_AHEAD))
        for (_, layer), (_, node) in sorted(product(layers, nodes), key=lambda pair: pair[0][0] + pair[1][0]):
            if self.group(layer, node) and not differences(layer, node):
                self.pending.append(_Step(layer, node, step.reader))
                return

    def upstream(self, layer: Layer, graph: Graph) -> Iterator[Layer]:
        """The layer, then those behind its first input."""
        yield layer
        while layer.inputs:
            layer = (self.producers if graph is self.model else self.sources)(layer)[0]
            yield layer

    def swallow(self, last: Layer, node: Layer) -> None:
        """Give an opaque node all the layers from `last` back to those that the node's own sources compute."""
        self.places[last.id] = Place(node)
        self.bound.add(last.id)
        sources, waiting = self.sources(node), deque(self.producers(last))
        while waiting:
            layer = waiting.popleft()
            if source := next((source for source in sources if self.is_border(layer, source)), None):
                self.borders[source.id] = layer.id
                self.pending.append(_Step(layer, source, node))
            elif layer.id not in self.places and layer.type != "Input":
                self.places[layer.id] = Place(node, fused=True)
                waiting.extend(self.producers(layer))

    def is_border(self, layer: Layer, source: Layer) -> bool:
        if (known := self.borders.get(source.id, self.from_inputs.get(source.id))) is not None:
            return known == layer.id
        if source.type in OPAQUE:
            return any(same_shape(ours, theirs) for ours, theirs in product(layer.outputs, source.outputs))
        return bool(self.group(layer, source)) and not differences(layer, source)

    @cached_property
    def from_inputs(self) -> dict[int, int]:
        """Node id -> layer id, as far as a walk from the inputs gets."""
        places = self.forwards({}).items()
        return {place.node.id: layer for layer, place in places if "fused_function" not in place.node.params}

    def forwards(self, known: dict[int, Place]) -> dict[int, Place]:
        """Add the layers that no output leads back to. Of look-alikes, the first made is the first node."""
        places = dict(known)
        taken = {place.node.id for place in places.values()}
        free = defaultdict(list)
        for node in sorted(self.optimized, key=lambda node: (node.params.get("binding", 0), node.id)):
            if node.id not in taken and node.type not in PLUMBING and node.type not in ("Constant", "Output"):
                free[self.sources(node)[0].id if node.inputs else None].append(node)
        for layer in (*self.model.inputs, *self.model):
            if layer.id in places or (layer.inputs and layer.inputs[0].layer not in places):
                continue
            nodes = free[places[layer.inputs[0].layer].node.id if layer.inputs else None]
            if match := next((node for node in nodes if alike(layer, node) and not differences(layer, node)), None):
                nodes.remove(match)
                places[layer.id] = Place(match)
        return places
