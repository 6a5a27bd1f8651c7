"""Which network and which request goes with which on the other side. Ids change between runs; content does not."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from nndump.analysis.compare_tensors import in_threads
from nndump.analysis.networks import align
from nndump.analysis.tensors.borrowing import borrow
from nndump.analysis.tensors.fingerprint import alike, distances, read_fingerprint
from nndump.core import FloatArray, Network, Request, StoredTensor, TensorInfo

ROLES = ("inputs", "outputs")
_RELATED = 0.6  # The similarity from which two graphs are versions of one model.
_SAME_VALUES = 0.03  # The distance between fingerprints that quantizing a tensor may cause.
_REQUESTS_TRIED = 3
CHOICES = 8  # The best counterparts kept for each item, so that sorting them is not quadratic.


def best_pairs(scores: Iterable[tuple[Any, int, int]]) -> dict[int, int]:
    """From (score, row, column), each row's column. The highest score is served first, and the earlier of equals."""
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for _, row, column in sorted(scores, key=lambda entry: entry[0], reverse=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return pairs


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
                for first in _real(reference.requests)[:_REQUESTS_TRIED]
                for second in _real(candidate.requests)[:_REQUESTS_TRIED]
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
    matches = [_sizes_match(*(_sizes(network, role) for network in (reference, candidate))) for role in ROLES]
    if True in matches and False not in matches:
        return True
    if (similarity := _similarity(reference, candidate)) is not None:
        return similarity >= _RELATED
    if matches == [None, None]:
        return reference.id == candidate.id
    return bool(matches[0]) and bool(_by_inputs(_real(reference.requests)[:1], _real(candidate.requests)[:1]))


def _similarity(reference: Network, candidate: Network) -> float | None:
    return align(reference.graph, candidate.graph).similarity if reference.graph and candidate.graph else None


def _sizes(network: Network, role: str) -> Counter[int]:
    """How many inputs or outputs there are of each size, as far as is known."""
    infos: list[TensorInfo] = [
        stored.info
        for stored in max((getattr(request, role) for request in network.requests), key=len, default={}).values()
    ]
    if not infos and (graph := network.graph):
        inputs = [info for layer in graph.inputs for info in layer.outputs]
        infos = inputs if role == "inputs" else [graph.info(port) for layer in graph.outputs for port in layer.inputs]
    return Counter(info.size for info in infos if info.size is not None)


def _sizes_match(one: Counter[int], other: Counter[int]) -> bool | None:
    return (one <= other or other <= one) if one and other else None


def _real(requests: Sequence[Request]) -> list[Request]:
    return [request for request in requests if not request.warmup]


def _shared_tensors(one: Request, other: Request) -> list[tuple[StoredTensor, StoredTensor]]:
    sides = ((one.inputs, other.inputs), (one.outputs, other.outputs))
    return [(first[index], second[index]) for first, second in sides for index in first if index in second]


@dataclass
class RequestPairs:
    pairs: list[tuple[Request, Request]] = field(default_factory=list)  # (reference, candidate)
    unpaired: dict[str, list[Request]] = field(default_factory=dict)  # By side.
    single: bool = False  # One side has no request numbers, so it can keep only one request.


def pair_requests(references: Sequence[Request], candidates: Sequence[Request]) -> RequestPairs:
    """A warm-up that only one side has is dropped. Each side borrows the types that it lacks."""
    warmups = [request for side in (references, candidates) for request in side if request.warmup]
    one, other = _real(references), _real(candidates)
    single = any([request.number for request in side] == [None] for side in (one, other))
    if single and len(warmups) == 1:  # The support library's files are the warm-up's until a request replaces them.
        one, other = one or warmups, other or warmups
    chosen = _choose(one, other, single)
    pairs = [(one[column], other[row]) for row, column in sorted(chosen.items())]
    if len(warmups) == 2:
        pairs.insert(0, (warmups[0], warmups[1]))
    columns = set(chosen.values())
    unpaired = {
        "reference": [request for column, request in enumerate(one) if column not in columns],
        "candidate": [request for row, request in enumerate(other) if row not in chosen],
    }
    return RequestPairs([_typed(*pair) for pair in pairs], unpaired, single)


def _choose(references: Sequence[Request], candidates: Sequence[Request], single: bool) -> dict[int, int]:
    """For each candidate's position, its reference's."""
    numbers = [request.number for request in references]
    # With the same numbers, other inputs are a finding and not a reason to look elsewhere.
    if numbers == [request.number for request in candidates] or len(references) == len(candidates) == 1:
        return {index: index for index in range(len(numbers))}
    if not references or not candidates:
        return {}
    chosen = _by_inputs(references, candidates)
    if single:
        return chosen or _by_outputs(references, candidates)
    free = {number: column for column, number in enumerate(numbers)}
    for column in chosen.values():
        free.pop(numbers[column], None)
    for row, request in enumerate(candidates):
        if row not in chosen and request.number in free:
            chosen[row] = free.pop(request.number)
    if len(references) == len(candidates) and not set(numbers) & {request.number for request in candidates}:
        chosen |= zip((row for row in range(len(numbers)) if row not in chosen), free.values(), strict=False)
    return chosen


def _by_inputs(references: Sequence[Request], candidates: Sequence[Request]) -> dict[int, int]:
    apart = _distances(references, candidates, "inputs")
    numbers = [request.number for request in references]
    # Among repeats of one input, the support library keeps the last.
    keeps_last = None in (*numbers, *(request.number for request in candidates))
    columns, known = np.arange(len(references)), np.array(numbers, float)
    scores = []
    for row, request in enumerate(candidates):
        keys = (row + columns if keeps_last else -abs(row - columns), known == request.number, -apart[row])
        best = [column for column in np.lexsort(keys)[-CHOICES:].tolist() if apart[row, column] <= _SAME_VALUES]
        scores += [([key[column] for key in reversed(keys)], row, column) for column in best]
    return best_pairs(scores)


def _by_outputs(references: Sequence[Request], candidates: Sequence[Request]) -> dict[int, int]:
    """The one nearest pair, or else the last requests."""
    apart = _distances(references, candidates, "outputs")
    return best_pairs(((-apart[row, column], row + column), row, column) for row, column in np.ndindex(apart.shape))


def _distances(references: Sequence[Request], candidates: Sequence[Request], role: str) -> FloatArray:
    """[candidate, reference]: the largest distance over the tensors that both hold, or infinity if there are none."""
    apart = np.full((len(candidates), len(references)), np.nan)
    sides = [[getattr(request, role) for request in side] for side in (references, candidates)]
    for index in set().union(*sides[0]) & set().union(*sides[1]):
        columns, rows = (_prints(own, other, index) for own, other in (sides, sides[::-1]))
        for size in {values.size for values in rows.values() if values.size}:
            fitting = [column for column, values in columns.items() if values.size == size]
            table = np.array([columns[column] for column in fitting]).reshape(-1, size)
            for row, values in rows.items():
                if values.size == size:
                    apart[row, fitting] = np.fmax(apart[row, fitting], distances(values, table))
    return np.where(np.isnan(apart), np.inf, apart)


def _prints(
    own: Sequence[Mapping[int, StoredTensor]], other: Sequence[Mapping[int, StoredTensor]], index: int
) -> dict[int, FloatArray]:
    like = next(tensors[index].info for tensors in other if index in tensors)
    held = {position: borrow(tensors[index], like) for position, tensors in enumerate(own) if index in tensors}
    return dict(zip(held, in_threads(read_fingerprint, list(held.values()), like.size or 0), strict=True))


def _typed(reference: Request, candidate: Request) -> tuple[Request, Request]:
    reference, candidate = _renumbered(reference, candidate), _renumbered(candidate, reference)
    return _borrowing(reference, candidate), _borrowing(candidate, reference)


def _borrowing(request: Request, other: Request) -> Request:
    inputs, outputs = (
        {index: borrow(stored, theirs[index].info) if index in theirs else stored for index, stored in own.items()}
        for own, theirs in ((request.inputs, other.inputs), (request.outputs, other.outputs))
    )
    return replace(request, inputs=inputs, outputs=outputs)


def _renumbered(request: Request, other: Request) -> Request:
    """The support library skips outputs that a backend imports, and numbers the rest from 0: match those by shape."""
    if request.number is not None or len(request.outputs) >= len(other.outputs):
        return request
    placed = {}
    for index, stored in request.outputs.items():
        places = [at for at, theirs in other.outputs.items() if at >= index and theirs.info.shape == stored.info.shape]
        placed[min((at for at in places if at not in placed), default=index)] = stored
    return replace(request, outputs=placed) if len(placed) == len(request.outputs) else request
