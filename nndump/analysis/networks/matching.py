"""Pairs the computing layers of two graphs: from those that weights identify, outwards, the surest pair first."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, islice, product

from nndump.analysis.networks.kinds import BOUNDARY, commutes
from nndump.analysis.networks.likeness import likeness, resemblance, zip_alike
from nndump.analysis.networks.outline import CROWD, SIDES, Node, Pair, inner, nearby
from nndump.analysis.networks.seeds import in_unique_places, seeds

MOST_ANCHORS = 64  # Each costs a pass over the reference.
_CLEAR_LEAD = 2.0  # In resemblance, what another shape costs.


def match(reference: list[Node], candidate: list[Node], partition: bool) -> list[Pair]:
    """(reference, candidate) pairs. A partition's Inputs and Outputs stand for tensors, so they are left unpaired."""
    matcher = _Matcher(partition)
    matcher.grow(seeds(inner(reference), inner(candidate)))
    if not partition:
        matcher.grow(in_unique_places(reference, candidate))
        for mark in ("ancestry", "progeny"):
            matcher.propose(zip_alike(matcher.free(reference), matcher.free(candidate), mark))
        matcher.grow([])
    for part in islice(_untouched_parts(candidate, matcher.partner), MOST_ANCHORS):
        matcher.grow(matcher.anchor(matcher.free(reference), part))
    if not partition:
        matcher.pair_boundary(reference, candidate)
    matcher.any_kind = True
    for node in matcher.free(candidate):
        for side in SIDES:
            for neighbour in getattr(node, side)[:CROWD]:
                if neighbour in matcher.partner:
                    matcher.propose(matcher.around(matcher.partner[neighbour], neighbour))
    matcher.grow([])
    return [(matcher.partner[node], node) for node in candidate if node in matcher.partner]


class _Matcher:
    def __init__(self, partition: bool) -> None:
        self.partner: dict[Node, Node] = {}  # Both ways.
        self.partition = partition
        self.any_kind = False  # At the end, a layer may pair with one of another kind that sits in its place.
        self._queue: list[tuple[float, int, Node, Node]] = []
        self._order = count()

    def free(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node not in self.partner and node.layer.type not in BOUNDARY]

    def grow(self, given: Iterable[Pair]) -> None:
        """Accept those of these pairs that are still free, and then every proposal, the best first."""
        sure = []
        for first, second in given:
            if first not in self.partner and second not in self.partner:
                self._join(first, second)
                sure.append((first, second))
        self.propose(dict.fromkeys(pair for first, second in sure for pair in self.around(first, second)))
        while self._queue:
            promised, _, first, second = heapq.heappop(self._queue)
            if first in self.partner or second in self.partner:
                continue
            score = self._score(first, second)
            if score is not None and score < -promised:
                heapq.heappush(self._queue, (-score, next(self._order), first, second))
            elif score is not None:
                self._join(first, second)
                self.propose(self.around(first, second))

    def _join(self, first: Node, second: Node) -> None:
        self.partner[first], self.partner[second] = second, first

    def propose(self, pairs: Iterable[Pair]) -> None:
        for first, second in pairs:
            if (score := self._score(first, second)) is not None:
                heapq.heappush(self._queue, (-score, next(self._order), first, second))

    def around(self, first: Node, second: Node) -> Iterator[Pair]:
        for side in SIDES:
            yield from product(*(self.free(nearby(node, side, self.partner)) for node in (first, second)))
            if len(getattr(second, side)) > CROWD and not self.any_kind:
                yield from zip_alike(self.free(getattr(first, side)), self.free(getattr(second, side)), "progeny")

    def _score(self, first: Node, second: Node) -> float | None:
        """None if nothing speaks for the pair."""
        if first.kind != second.kind and not (self.any_kind and self._same_place(first, second)):
            return None
        support = sum(self._support(first, second, side) for side in SIDES)
        same_cone = first.ancestry == second.ancestry or first.progeny == second.progeny
        if not support and (self.partition or not same_cone):
            return None
        return 2 * support + 0.2 * bool(self._same_operand(first, second)) + likeness(first, second)

    def _same_operand(self, first: Node, second: Node) -> list[Node]:
        """The paired layers that read the two in the same position. Nothing else may tell siblings apart."""
        users = [user for user in second.after[:CROWD] if user in self.partner and len(user.before) <= CROWD]
        return [user for user in users if (first, second) in zip(self.partner[user].before, user.before, strict=False)]

    def _support(self, first: Node, second: Node, side: str) -> float:
        """From 0 to 1: how far the paired layers on this side of the two are each other's partners."""
        theirs, ours = nearby(first, side, self.partner), nearby(second, side, self.partner)
        shared = [(theirs[self.partner[node]], gap) for node, gap in ours.items() if self.partner.get(node) in theirs]
        expected = min(CROWD, max(len(getattr(first, side)), len(getattr(second, side)), 1))
        return min(1.0, sum(1 / (1 + there + here) for there, here in shared) / expected)

    def _same_place(self, first: Node, second: Node) -> bool:
        if len(first.layer.inputs) != len(second.layer.inputs):
            return False
        return all(
            {self.partner.get(node) for node in getattr(second, side)} == set(getattr(first, side))
            or (self.partition and not inner(getattr(second, side)))
            for side in SIDES
        )

    def anchor(self, reference: list[Node], part: list[Node]) -> list[Pair]:
        """A first pair for a part that neither weights nor hashes place: its rarest layer, where it fits best."""
        for mark in ("signature", "kind"):
            often = Counter(getattr(node, mark) for node in reference)
            if known := [node for node in part if often[getattr(node, mark)]]:
                rarest = min(known, key=lambda node: often[getattr(node, mark)])
                places = [node for node in reference if getattr(node, mark) == getattr(rarest, mark)]
                return self._best_place(places, rarest)
        return []

    def _best_place(self, places: list[Node], ours: Node) -> list[Pair]:
        """A partition's DOT would be replayed with the weights of its place, so it gets none that is in doubt."""
        beside = self._beside(ours)
        places = [node for node in places if node in beside] or places
        fits = {node: resemblance(node, ours, 3) + _CLEAR_LEAD * _reads_alike(node, ours) for node in places}
        best, *rivals = sorted(places, key=lambda node: -fits[node])
        from_dot = self.partition and not any(info.dtype for info in ours.layer.outputs)
        return [] if from_dot and rivals and fits[best] - fits[rivals[0]] < _CLEAR_LEAD / 2 else [(best, ours)]

    def _beside(self, node: Node) -> set[Node]:
        """The reference's layers that share an operand with the partner of a layer that this one shares one with."""
        siblings = [self.partner[other] for source in node.before for other in source.after if other in self.partner]
        return {other for sibling in siblings[:CROWD] for source in sibling.before for other in source.after}

    def pair_boundary(self, reference: list[Node], candidate: list[Node]) -> None:
        """Pair Inputs and Outputs by what they are wired to, and by binding where that leaves a choice."""
        for kind, side in (("Input", "after"), ("Output", "before")):
            theirs, ours = ([node for node in nodes if node.layer.type == kind] for nodes in (reference, candidate))
            options = list(zip_alike(theirs, ours, "signature"))
            if len(theirs) * len(ours) <= 4096:
                options = list(product(theirs, ours))
            for first, second in sorted(options, key=lambda pair: -self._binding_score(pair[0], pair[1], side)):
                if first not in self.partner and second not in self.partner:
                    self._join(first, second)

    def _binding_score(self, first: Node, second: Node, side: str) -> float:
        score = 4 * self._support(first, second, side) + (first.sizes == second.sizes)
        score += 0.75 * (first.layer.params.get("binding") == second.layer.params.get("binding"))
        return score + 0.5 * sum(not commutes(user.layer) for user in self._same_operand(first, second))


def _reads_alike(first: Node, second: Node) -> bool:
    return [source.sizes for source in first.before] == [source.sizes for source in second.before]


def _untouched_parts(nodes: list[Node], paired: dict[Node, Node]) -> Iterator[list[Node]]:
    """The parts of a graph, joined at most by an Input, in which nothing is paired yet."""
    seen: set[Node] = set()
    for start in inner(nodes):
        if start in seen:
            continue
        seen.add(start)
        part = [start]
        for node in part:
            fresh = [other for other in inner(dict.fromkeys(node.before + node.after)) if other not in seen]
            seen.update(fresh)
            part += fresh
        if not any(node in paired for node in part):
            yield part
