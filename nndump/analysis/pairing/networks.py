"""Which network goes with which on the other side. Ids change between runs; content does not."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from nndump.analysis.networks import align
from nndump.analysis.pairing.choosing import best_pairs
from nndump.analysis.pairing.requests import match_inputs, without_warmup
from nndump.analysis.tensors.fingerprint import alike, read_fingerprint
from nndump.core import Network, Request, StoredTensor, TensorInfo

_ROLES = ("inputs", "outputs")
_RELATED = 0.6  # The similarity from which two graphs are versions of one model.
_REQUESTS_TRIED = 3


def pair_networks(references: Sequence[Network], candidates: Sequence[Network]) -> list[tuple[Network, Network]]:
    """Pairs in the candidates' order. A network that resembles none on the other side is left out."""
    prints = cache(read_fingerprint)
    options = [
        (row, column)
        for row, candidate in enumerate(candidates)
        for column, reference in enumerate(references)
        if _may_pair(reference, candidate)
    ]
    rows, columns = Counter(row for row, _ in options), Counter(column for _, column in options)

    def score(row: int, column: int) -> tuple[float, bool]:
        reference, candidate = references[column], candidates[row]
        if rows[row] == columns[column] == 1:
            return 0, True
        values = max(
            (
                np.mean([alike(prints(one), prints(other)) for one, other in _shared_tensors(first, second)] or 0)
                for first in without_warmup(reference.requests)[:_REQUESTS_TRIED]
                for second in without_warmup(candidate.requests)[:_REQUESTS_TRIED]
            ),
            default=0.0,
        )
        similarity = _similarity(reference, candidate)
        # Where both have weights, those decide, since a fault changes the outputs more than it does the model.
        total = 3 * (_RELATED if similarity is None else similarity) + float(values)
        return round(total, 6), reference.id == candidate.id

    chosen = best_pairs((score(row, column), row, column) for row, column in options)
    return [(references[column], candidates[row]) for row, column in sorted(chosen.items())]


def _may_pair(reference: Network, candidate: Network) -> bool:
    matches = [_sizes_match(*(_sizes(network, role) for network in (reference, candidate))) for role in _ROLES]
    if True in matches and False not in matches:
        return True
    if (similarity := _similarity(reference, candidate)) is not None:
        return similarity >= _RELATED
    if matches == [None, None]:
        return reference.id == candidate.id
    return bool(matches[0]) and bool(
        match_inputs(without_warmup(reference.requests)[:1], without_warmup(candidate.requests)[:1])
    )


def _similarity(reference: Network, candidate: Network) -> float | None:
    return align(reference.graph, candidate.graph).similarity if reference.graph and candidate.graph else None


def _sizes(network: Network, role: str) -> Counter[int]:
    """How many inputs or outputs there are of each size, as far as is known."""
    infos: list[TensorInfo] = [
        stored.info
        for stored in max((getattr(request, role) for request in network.requests), key=len, default={}).values()
    ]
    if not infos and (graph := network.graph):
        infos = list(graph.bound_infos("Input" if role == "inputs" else "Output"))
    return Counter(info.size for info in infos if info.size is not None)


def _sizes_match(one: Counter[int], other: Counter[int]) -> bool | None:
    return (one <= other or other <= one) if one and other else None


def _shared_tensors(one: Request, other: Request) -> list[tuple[StoredTensor, StoredTensor]]:
    sides = ((one.inputs, other.inputs), (one.outputs, other.outputs))
    return [(first[index], second[index]) for first, second in sides for index in first if index in second]
