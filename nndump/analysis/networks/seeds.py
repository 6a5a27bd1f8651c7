"""Pairs of layers that their weights alone, or their places alone, identify."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from nndump.analysis.networks.kinds import same_parameters
from nndump.analysis.networks.outline import Node, Pair, distance, inner
from nndump.core import FloatArray

CLOSE = 0.05  # Above the distance that 8-bit quantization makes, and far below that of other weights.
WINDOW = 32  # Of many layers of one shape, each is compared with this many, which keeps the time linear.


def seeds(reference: list[Node], candidate: list[Node]) -> Iterator[Pair]:
    theirs = _by_shape(reference)
    for key, ours in _by_shape(candidate).items():
        if key in theirs:
            yield from _mutual(theirs[key], ours)


def in_unique_places(reference: list[Node], candidate: list[Node]) -> Iterator[Pair]:
    """Layers that alone have a certain structure before them, then after them, unless their contents disagree."""
    for mark in (attrgetter("ancestry"), attrgetter("progeny")):
        often = Counter(map(mark, reference + candidate))
        places = {mark(node): node for node in inner(reference) if often[mark(node)] == 2}
        for node in candidate:
            if (other := places.get(mark(node))) and _agree(other, node):
                yield other, node


def _agree(first: Node, second: Node) -> bool:
    gap = distance(first.sample, second.sample)
    return same_parameters(first.layer, second.layer) if gap is None else gap < CLOSE


def _by_shape(nodes: list[Node]) -> dict[object, list[Node]]:
    groups = defaultdict[object, list[Node]](list)
    for node in nodes:
        if node.sample is not None and node.sample.size >= 4:
            groups[node.kind, node.sample.size, node.sizes].append(node)
    return groups


def _mutual(reference: list[Node], candidate: list[Node]) -> Iterator[Pair]:
    theirs, ours = (np.array([node.sample for node in side]) for side in (reference, candidate))
    found, back = _only_match(ours, theirs), _only_match(theirs, ours)
    for index, match in enumerate(found):
        if match >= 0 and back[match] == index:
            yield reference[match], candidate[index]


def _only_match(rows: FloatArray, among: FloatArray) -> list[int]:
    """For each row, the one sample that is close to it, or -1 if there are none or several."""
    # Close samples are close along any line, so only neighbours along one line are tried.
    line = np.cos(np.arange(rows.shape[1]) ** 2)
    order, width = np.argsort(among @ line), min(WINDOW, len(among))
    starts = np.clip(np.searchsorted((among @ line)[order], rows @ line) - width // 2, 0, len(among) - width)
    tried = order[starts + np.arange(width)[:, None]]  # [width, rows]
    lengths = np.linalg.norm(rows, axis=1) + np.linalg.norm(among, axis=1)[tried]
    close = np.array([np.linalg.norm(rows - among[each], axis=1) for each in tried]) < CLOSE * lengths
    matches: list[int] = np.where(close.sum(axis=0) == 1, (tried * close).sum(axis=0), -1).tolist()
    return matches
