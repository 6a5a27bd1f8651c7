"""Finds the network that a graph file with no id in its name belongs to."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nndump.capture.dumps import RequestDumps, latest
from nndump.capture.exports import Export, Exports, belong_together
from nndump.capture.sequences import certain_pairs
from nndump.core.wording import ranges


def attribute(exports: Exports, requests: Mapping[int, Sequence[RequestDumps]]) -> None:
    """Fill in `owners` and `reasons`. Owners that are already there were stated by the user, and stand."""

    held = {network: exports.of(network) for network in exports.named}
    # A test suite leaves thousands of networks, and the first input's shape quickly rules out most pairs.
    shapes = {export: _first_input_shape(export) for export in exports.unnamed}
    dumped = {
        network: dump.info.known_shape
        for network, dumps in requests.items()
        if (dump := latest(dumps).files["Input"].get(0))
    }

    def fits(export: Export, network: int) -> bool:
        own = held[network]
        if shapes[export] and dumped.get(network) and shapes[export] != dumped[network]:
            return False
        if (export.model and own.model) or (export.dot and own.dot) or not export.fits(requests.get(network, ())):
            return False
        return belong_together(own.model, export.dot) and belong_together(export.model, own.dot)

    # A model with no DOT most often failed to optimize, so it gets only a network that nothing else can claim.
    free = [network for network, own in held.items() if not (own.model and own.dot)]
    for with_dot in (True, False):
        candidates = [
            export for export in exports.unnamed if bool(export.dot) == with_dot and export not in exports.owners
        ]
        free = _match(exports, candidates, free, fits)


def _first_input_shape(export: Export) -> tuple[int, ...] | None:
    inputs = [info for file in export.files if file.graph for info in file.graph.bound_infos("Input")]
    return inputs[0].known_shape if inputs and all(inputs[0].shape or ()) else None


def _match(
    exports: Exports, candidates: list[Export], networks: list[int], fits: Callable[[Export, int], bool]
) -> list[int]:
    """Give candidates their owners where shapes, or shapes and order, leave no choice. Returns the unclaimed ids."""
    table = np.array([[fits(export, network) for export in candidates] for network in networks], bool)
    table = table.reshape(len(networks), len(candidates))
    alone = table & (table.sum(0, keepdims=True) == 1) & (table.sum(1, keepdims=True) == 1)
    pairs = {column: row for row, column in np.argwhere(alone).tolist()}
    if all(export.files[0].stamp for export in candidates):
        pairs = certain_pairs(table.T) | pairs
    for column, export in enumerate(candidates):
        possible = [networks[row] for row in np.flatnonzero(table[:, column])]
        if column in pairs:
            exports.owners[export] = networks[pairs[column]]
        elif len(possible) > 1:
            exports.reasons[export] = f"it fits networks {ranges(possible)} equally well"
        elif possible:
            exports.reasons[export] = f"it fits network {possible[0]}, but so does another file"
        else:
            exports.reasons[export] = _why_unclaimed(export)
    return [network for row, network in enumerate(networks) if not table[row].any()]


def _why_unclaimed(export: Export) -> str:
    if not any(file.graph for file in export.files):
        return "it cannot be read"
    if not export.dot:
        return "it fits no network that lacks a model, so its optimization probably failed"
    if export.model:
        return "it fits no network that lacks a graph, so it probably failed to load"
    return "it fits no network that lacks a graph, so it probably ran no request"
