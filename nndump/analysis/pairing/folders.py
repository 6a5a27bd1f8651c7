"""Reads a folder of tensor files, such as `input0.npy` and `output0.npy`, as the requests of a network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from nndump.analysis.pairing.requests import best_pairs
from nndump.analysis.pairing.types import holds_as_many, infer_type
from nndump.analysis.tensors.metrics import alike, read_fingerprint
from nndump.capture.names import DRIVER_PREFIX, REQUEST, parse_role
from nndump.core import Network, Request, StoredTensor

_REQUESTS_TRIED = 8

Slot = tuple[str, int]
"""`Input` or `Output`, and the position."""


@dataclass(frozen=True)
class _Name:
    """What a file's name says of it."""

    network: int | None
    request: int | None
    role: str | None
    index: int | None

    @classmethod
    def parse(cls, name: str) -> "_Name":
        said = parse_role(name)
        word, index = (said.role, said.index) if said else (None, None)
        numbered = REQUEST.search(name)
        if (driver := DRIVER_PREFIX.search(name)) and not numbered:
            return cls(int(driver["network"]), int(driver["request"]) if driver["request"] else None, word, index)
        return cls(None, int(numbered[1]) if numbered else None, word, index)


def names_inputs_and_outputs(tensors: Sequence[StoredTensor]) -> bool:
    """Whether each name says which input or output the file is."""
    names = [_Name.parse(stored.name) for stored in tensors]
    places = {replace(name, index=name.index or 0) for name in names}
    return len(places) == len(names) > 0 and all(name.role for name in names)


def as_networks(tensors: Sequence[StoredTensor], others: Sequence[Network]) -> tuple[list[Network], list[StoredTensor]]:
    """Networks with no graph, and the files that have no place in them. `others` are those of the other side."""
    groups: dict[int | None, dict[int | None, list[tuple[StoredTensor, _Name]]]] = {}
    for stored in tensors:
        name = _Name.parse(stored.name)
        groups.setdefault(name.network, {}).setdefault(name.request, []).append((stored, name))
    networks, left = [], []
    for network, files in groups.items():
        # Scripts count from 0, which to a driver is the warm-up.
        shift = 1 if network is None and 0 in files else 0
        requests = []
        for number in sorted(files, key=lambda number: (number is None, number)):
            slots = max([_place(files[number], other) for other in others] or [_place(files[number], None)], key=len)
            placed = {id(stored) for stored in slots.values()}
            left += [stored for stored, _ in files[number] if id(stored) not in placed]
            if slots:
                requests.append(_request(None if number is None else number + shift, slots))
        if requests:
            networks.append(Network(network if network is not None else 0, tuple(requests)))
    return networks, left


def _request(number: int | None, slots: dict[Slot, StoredTensor]) -> Request:
    inputs, outputs = (
        {index: replace(slots[role, index], name=f"{role}{index}") for role, index in sorted(slots) if role == wanted}
        for wanted in ("Input", "Output")
    )
    return Request(number, inputs, outputs)


def _place(files: Sequence[tuple[StoredTensor, _Name]], other: Network | None) -> dict[Slot, StoredTensor]:
    """By name, then by shape and content."""
    known, labels = _slots(other), _labels(other)
    placed: dict[Slot, StoredTensor] = {}
    rest = []
    for stored, name in files:
        slot = labels.get(stored.name.casefold())
        if slot is None and name.role and (name.index is not None or not known):
            slot = (name.role, name.index or 0)
        if slot and slot not in placed and (slot in known or not any(role == slot[0] for role, _ in known)):
            placed[slot] = stored
        else:
            rest.append((stored, name))
    free, prints = [slot for slot in known if slot not in placed], cache(read_fingerprint)
    scores = []
    for row, (stored, name) in enumerate(rest):
        for column, slot in enumerate(free):
            info = known[slot][0].info
            sole = name.role == slot[0] and sum(role == slot[0] for role, _ in known) == 1
            if name.role in (None, slot[0]) and (sole or holds_as_many(stored, info)):
                own = read_fingerprint(infer_type(stored, info))
                content = max(alike(own, prints(theirs)) for theirs in known[slot])
                scores.append(((name.role is not None, content + (stored.info.shape == info.shape) / 4), row, column))
    return placed | {free[column]: rest[row][0] for row, column in best_pairs(scores).items()}


def _slots(network: Network | None) -> dict[Slot, list[StoredTensor]]:
    """The other side's tensors in its first few requests."""
    slots: dict[Slot, list[StoredTensor]] = {}
    for request in network.requests[:_REQUESTS_TRIED] if network else ():
        for role, tensors in (("Input", request.inputs), ("Output", request.outputs)):
            for index, stored in tensors.items():
                slots.setdefault((role, index), []).append(stored)
    return slots


def _labels(network: Network | None) -> dict[str, Slot]:
    """The names that the model gives its inputs and outputs."""
    if not network or not (graph := network.graph):
        return {}
    bound = (("Input", graph.inputs), ("Output", graph.outputs))
    return {
        layer.name.casefold(): (role, index)
        for role, layers in bound
        for index, layer in enumerate(layers)
        if layer.name
    }
