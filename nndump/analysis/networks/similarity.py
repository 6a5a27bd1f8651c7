"""One number for how alike two aligned networks are."""

from nndump.analysis.networks.counterparts import Counterparts
from nndump.analysis.networks.kinds import BOUNDARY, carries
from nndump.analysis.networks.outline import Pair, distance
from nndump.analysis.networks.parameters import changed_parameters


def similarity(matched: list[Pair], counterparts: list[Counterparts], theirs: int | None, ours: int) -> float:
    """`theirs` and `ours` count the computing layers. For a partition `theirs` is None: the rest does not count."""
    arrivals = [arrival for pair in counterparts for arrival in pair.arrivals]
    if not arrivals:
        return 0.0
    wiring = sum(arrival.sound for arrival in arrivals) / len(arrivals)
    return _structure(matched, counterparts, theirs, ours) * (1 + wiring) / 2 * _weights(matched)


def _structure(matched: list[Pair], counterparts: list[Counterparts], theirs: int | None, ours: int) -> float:
    altered = {
        pair.candidate.id for pair in counterparts if pair.reference and changed_parameters(pair.reference, pair)
    }
    shared = sum(
        (1.0 if one.sizes == other.sizes or None in one.sizes + other.sizes else 0.2)
        * (1.0 if other.layer.id not in altered else 0.8 if one.kind == other.kind else 0.2)
        for one, other in matched
        if one.layer.type not in BOUNDARY
    )
    # Activations that are fused or left to saturation, and other rewrites, are no difference.
    sound = [arrival.link for pair in counterparts for arrival in pair.arrivals if arrival.sound]
    ours -= len({layer.id for link in sound for layer in link.actual.via if not carries(layer)})
    rewritten = len({layer.id for link in sound for layer in link.expected.via if not carries(layer)})
    total = ours + (ours if theirs is None else theirs - rewritten)
    if total <= 0:
        return float(all(one.sizes == other.sizes for one, other in matched))
    return min(1.0, 2 * shared / total)


def _weights(matched: list[Pair]) -> float:
    """About 0.5 for unrelated weights."""
    gaps = [distance(one.sample, other.sample) for one, other in matched]
    gaps += [distance(one.bias, other.bias) for one, other in matched]
    known = [gap for gap in gaps if gap is not None]
    return 1 - 0.7 * sum(known) / len(known) if known else 1.0
