"""The graph files of one preparation of a model, and which network those with no id belong to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nndump.capture.dumps import RequestDumps, contradiction, latest
from nndump.capture.join import join
from nndump.capture.listing import Listing
from nndump.capture.names import Kind, NetworkFile, Stamp
from nndump.capture.problems import reported
from nndump.capture.sequences import certain_pairs
from nndump.core import Graph, NndumpError, Problem
from nndump.core.wording import ranges
from nndump.formats.models import read_graph

_PREPARED_AT_ONCE = 4  # How many other models may be exported between a model and its own DOT.


@dataclass(frozen=True, eq=False)
class GraphFile:
    path: Path
    graph: Graph | None  # None if it cannot be read.
    stamp: Stamp | None = None


@dataclass(eq=False)
class Export:
    model: GraphFile | None = None
    dot: GraphFile | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def files(self) -> list[GraphFile]:
        return [file for file in (self.model, self.dot) if file]

    def fits(self, requests: Sequence[RequestDumps]) -> bool:
        graphs = [file.graph for file in self.files if file.graph]
        return bool(graphs) and not (requests and any(contradiction(graph, latest(requests)) for graph in graphs))


@dataclass
class Exports:
    named: dict[int, Export]  # Every network has an entry, with whichever files bear its id.
    unnamed: list[Export]  # In order of time.
    owners: dict[Export, int] = field(default_factory=dict)
    reasons: dict[Export, str] = field(default_factory=dict)  # Why each of the others has no owner.


def belong_together(model: GraphFile | None, dot: GraphFile | None) -> bool:
    """Whether the DOT can be the optimized model. A file that is absent or unreadable contradicts nothing."""
    if not (model and model.graph and dot and dot.graph):
        return True
    try:
        join(model.graph, dot.graph)
    except NndumpError:
        return False
    return True


def read_exports(listing: Listing, requests: Mapping[int, Sequence[RequestDumps]]) -> Exports:
    ids = {file.network for file in listing.network_files if file.network is not None and file.kind is not Kind.MARKER}
    named = {network: Export() for network in sorted(ids | set(requests))}
    files = listing.of_kind(Kind.MODEL) + listing.of_kind(Kind.DOT)
    for file in files:
        if file.network is not None:
            _add(named[file.network], file)
    exports = Exports(named, _pair_unnamed([file for file in files if file.network is None]))
    _attribute(exports, requests)
    return exports


def _add(export: Export, file: NetworkFile) -> None:
    if used := export.model if file.kind is Kind.MODEL else export.dot:
        export.problems.append(Problem(f"{file.path}: is ignored in favour of {used.path.name}.", file.path, False))
        return
    graph = None
    with reported(export.problems, file.path, blocking=file.network is not None):
        graph = read_graph(file.path)
    if file.kind is Kind.MODEL:
        export.model = GraphFile(file.path, graph, file.stamp)
    else:
        export.dot = GraphFile(file.path, graph, file.stamp)


def _pair_unnamed(files: list[NetworkFile]) -> list[Export]:
    """The driver writes a model, optimizes it, then writes its DOT under a later timestamp."""
    exports: list[Export] = []
    for file in sorted(files, key=lambda file: file.stamp or (0, 0)):
        new = Export()
        _add(new, file)
        waiting = [export for export in exports[-_PREPARED_AT_ONCE:] if new.dot and export.model and not export.dot]
        if owner := next((export for export in reversed(waiting) if belong_together(export.model, new.dot)), None):
            owner.dot = new.dot
            owner.problems += new.problems
        else:
            exports.append(new)
    return exports


def _attribute(exports: Exports, requests: Mapping[int, Sequence[RequestDumps]]) -> None:
    def fits(export: Export, network: int) -> bool:
        own = exports.named[network]
        if (export.model and own.model) or (export.dot and own.dot) or not export.fits(requests.get(network, ())):
            return False
        return belong_together(own.model, export.dot) and belong_together(export.model, own.dot)

    # A model with no DOT most often failed to optimize, so it gets only a network that nothing else can claim.
    free = [network for network, own in exports.named.items() if not (own.model and own.dot)]
    for with_dot in (True, False):
        candidates = [export for export in exports.unnamed if bool(export.dot) == with_dot]
        free = _match(exports, candidates, free, fits)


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
