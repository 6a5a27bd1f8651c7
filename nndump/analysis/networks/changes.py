"""What differs between two aligned networks, and the candidate with that undone."""

from collections.abc import Iterable
from dataclasses import replace

from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.networks.calibration import changed_quantization
from nndump.analysis.networks.contents import changed_contents
from nndump.analysis.networks.draft import Change, Draft
from nndump.analysis.networks.wiring import changed_bindings, changed_operands
from nndump.analysis.results import Finding
from nndump.core import Graph, NndumpError

Origin = tuple[int | None, int | None]


def find_changes(reference: Graph, candidate: Graph, alignment: Alignment) -> tuple[Finding, ...]:
    """One finding for each layer at which the networks differ by more than precision or a harmless rewrite."""
    return tuple(
        replace(changes[0].finding, evidence="; ".join(dict.fromkeys(change.evidence for change in changes)))
        for changes in _by_origin(reference, candidate, alignment).values()
    )


def undo(reference: Graph, candidate: Graph, alignment: Alignment, findings: Iterable[Finding]) -> Graph | None:
    """The candidate, in its own precision, with these findings of `find_changes` undone.

    Its layers keep their ids, and restored layers get new ones. None if no graph that can run results.
    """
    if reference.structure_only or candidate.structure_only:
        return None
    known = _by_origin(reference, candidate, alignment)
    draft = Draft(reference, candidate, alignment)
    try:
        for origin in dict.fromkeys(map(_origin, findings)):
            if origin not in known:
                return None
            for change in known[origin]:
                change.mend(draft)
        return draft.finish()
    except NndumpError:
        return None


def _origin(finding: Finding) -> Origin:
    theirs, ours = (finding.layer.reference, finding.layer.candidate) if finding.layer else (None, None)
    return theirs.id if theirs else None, ours.id if ours else None


def _by_origin(reference: Graph, candidate: Graph, alignment: Alignment) -> dict[Origin, list[Change]]:
    changes = list(changed_bindings(reference, candidate, alignment))
    for pair in alignment.counterparts:
        changes += changed_operands(reference, candidate, alignment, pair)
        changes += changed_contents(reference, candidate, pair)
    changes += changed_quantization(reference, candidate, alignment)
    origins: dict[Origin, list[Change]] = {}
    for change in changes:
        origins.setdefault(change.origin, []).append(change)
    return origins
