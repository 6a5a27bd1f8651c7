"""The graph files of one preparation of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nndump.capture.dumps import RequestDumps, contradiction, latest
from nndump.capture.join import contradictions, join
from nndump.capture.listing import Listing
from nndump.capture.names import Kind, NetworkFile, Stamp
from nndump.capture.problems import reported
from nndump.capture.recorded_dot import numbered_by_recorder
from nndump.core import Graph, NndumpError, Problem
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

    def of(self, network: int) -> Export:
        """The files that bear this id, together with those that were attributed to it."""
        parts = [self.named.get(network, Export())]
        parts += [export for export, owner in self.owners.items() if owner == network]
        model = next((part.model for part in parts if part.model), None)
        dot = next((part.dot for part in parts if part.dot), None)
        return Export(model, dot, [problem for part in parts for problem in part.problems])


def strict_join(model: Graph, optimized: Graph) -> Graph:
    """The join, if no layer's parameters differ: a stale model may be a near twin of the one that ran."""
    joined = join(model, optimized)
    if differences := contradictions(joined, optimized):
        raise NndumpError(f"{differences[0]}.")
    return joined


def recorded_graph(model: GraphFile | None, dot: GraphFile | None) -> Graph | None:
    """The model with its guids, if the DOT is the one that a Recorder wrote for it."""
    if not (model and model.graph and dot and dot.graph):
        return None
    return numbered_by_recorder(model.graph, model.path, dot.graph)


def belong_together(model: GraphFile | None, dot: GraphFile | None) -> bool:
    """Whether the DOT can be the optimized model. A file that is absent or unreadable contradicts nothing."""
    if not (model and model.graph and dot and dot.graph):
        return True
    try:
        strict_join(model.graph, dot.graph)
    except NndumpError:
        return False
    return True


def read_exports(listing: Listing) -> Exports:
    ids = {file.network for file in listing.network_files if file.network is not None and file.kind is not Kind.MARKER}
    named = {network: Export() for network in sorted(ids | {file.network for file in listing.dumps})}
    files = listing.of_kind(Kind.MODEL) + listing.of_kind(Kind.DOT)
    for file in files:
        if file.network is not None:
            _add(named[file.network], file)
    return Exports(named, _pair_unnamed([file for file in files if file.network is None]))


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
