"""Pairs of layers that their weights alone identify."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nndump.analysis.networks.outline import Node
from nndump.core import FloatArray

CLOSE = 0.05  # Above the distance that 8-bit quantization makes, and far below that of other weights.
MOST = 128  # Seeds sought among layers of one shape. Matching spreads from them, so this keeps the time linear.


def seeds(reference: list[Node], candidate: list[Node]) -> Iterator[tuple[Node, Node]]:
    theirs = _by_shape(reference)
    for key, ours in _by_shape(candidate).items():
        if key in theirs:
            yield from _mutual(theirs[key], ours)


def _by_shape(nodes: list[Node]) -> dict[object, list[Node]]:
    groups = defaultdict[object, list[Node]](list)
    for node in nodes:
        if node.sample is not None and node.sample.size >= 4:
            groups[node.kind, node.sample.size, node.sizes].append(node)
    return groups


def _mutual(reference: list[Node], candidate: list[Node]) -> Iterator[tuple[Node, Node]]:
    theirs, ours = (np.array([node.sample for node in side]) for side in (reference, candidate))
    asked = np.arange(0, len(candidate), -(-len(candidate) // MOST))
    found = _only_match(ours[asked], theirs)
    back = _only_match(theirs[found], ours)
    for index, match, returned in zip(asked, found, back, strict=True):
        if match >= 0 and returned == index:
            yield reference[match], candidate[index]


def _only_match(rows: FloatArray, among: FloatArray) -> list[int]:
    """For each row, the one sample that is close to it, or -1 if there are none or several."""
    lengths, others = np.linalg.norm(rows, axis=1)[:, None], np.linalg.norm(among, axis=1)
    close = lengths**2 + others**2 - 2 * rows @ among.T < (CLOSE * (lengths + others)) ** 2
    return [int(row.argmax()) if row.sum() == 1 else -1 for row in close]
