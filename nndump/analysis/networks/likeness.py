"""How alike two layers are, before it is known what their neighbours pair with."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from nndump.analysis.networks.kinds import same_parameters
from nndump.analysis.networks.outline import CROWD, SIDES, Node, Pair, distance, inner
from nndump.analysis.networks.seeds import CLOSE


def likeness(first: Node, second: Node) -> float:
    """How alike two layers are in themselves. Agreeing weights outweigh anything but agreeing neighbours."""
    one, other = first.layer, second.layer
    score = 1.0 if first.sizes == second.sizes else -1.0
    score -= len(first.before) != len(second.before)
    score += 0.6 * same_parameters(one, other)
    score += 0.5 * (_ranges(first) == _ranges(second)) + 0.25 * (bool(one.name) and one.name == other.name)
    score += 0.4 * (first.ancestry == second.ancestry) + 0.3 * (first.progeny == second.progeny)
    for weight, gap in ((3.0, distance(first.sample, second.sample)), (1.0, distance(first.bias, second.bias))):
        if gap is not None:
            score += weight * ((gap < CLOSE) - gap)
    return score


def _ranges(node: Node) -> list[object]:
    """The same for int8 and for its rewrite as uint8."""
    return [(info.shape, info.real_range) for info in node.layer.outputs]


def resemblance(first: Node, second: Node, depth: int) -> float:
    """The likeness of two layers and of their surroundings."""
    score = likeness(first, second)
    for side in SIDES if depth else ():
        for ours in inner(getattr(second, side))[:3]:
            alike = [node for node in getattr(first, side) if node.kind == ours.kind][:3]
            score += max((resemblance(theirs, ours, depth - 1) for theirs in alike), default=0.0) / 2
    return score


def zip_alike(reference: list[Node], candidate: list[Node], mark: str) -> Iterator[Pair]:
    """Pairs with the same hash: all of them in a small group, and one each in a large one."""
    groups = defaultdict[int, tuple[list[Node], list[Node]]](lambda: ([], []))
    for index, nodes in enumerate((reference, candidate)):
        for node in nodes:
            groups[getattr(node, mark)][index].append(node)
    for theirs, ours in groups.values():
        if len(theirs) * len(ours) <= CROWD**2:
            yield from product(theirs, ours)
        else:
            yield from zip(sorted(theirs, key=_rank), sorted(ours, key=_rank), strict=False)


def _rank(node: Node) -> tuple[float, int, int]:
    return 0.0 if node.sample is None else float(node.sample.sum()), node.ancestry, node.progeny
