"""What the differences between two graphs do to the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nndump.analysis.diagnosis.findings import culprit, described, heirs, with_errors
from nndump.analysis.diagnosis.non_finite import trace
from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.networks.changes import find_changes, undo
from nndump.analysis.results import Finding
from nndump.analysis.tensors.metrics import absolute_error
from nndump.core import FloatArray, Graph, Request

_MEASURED = 4  # Requests on which the size of an effect is measured.
_TRIED_ALONE = 8  # With more changes than this it is another network, and they are all reported.


@dataclass(frozen=True)
class Effects:
    findings: tuple[Finding, ...] = ()  # The changes that reach an output.
    warnings: tuple[str, ...] = ()  # Those that do not.
    mended: Graph | None = None  # The candidate as it was meant to be, if there are findings and it can be built.


def weigh_changes(
    reference: Graph,
    candidate: Graph,
    alignment: Alignment,
    requests: Sequence[tuple[Request | None, Request]],
) -> Effects:
    """`requests` pairs each of the candidate's with the reference's, where there is one."""
    changes = find_changes(reference, candidate, alignment)
    if not changes:
        return Effects()
    ours = [request for _, request in requests]
    mended = undo(reference, candidate, alignment, changes)

    def matters(change: Finding) -> bool:
        # One fault may mask another, so it is tried both with the others in place and with them undone.
        alone = undo(reference, candidate, alignment, [change])
        others = undo(reference, candidate, alignment, [other for other in changes if other is not change])
        return _differ(candidate, alone, ours) or _differ(mended, others, ours)

    harmful = [change for change in changes if not ours or len(changes) > _TRIED_ALONE or matters(change)]
    warnings = [
        f"the networks differ, with no effect on these requests: {described(change)}."
        for change in changes
        if change not in harmful
    ]
    sized = _sizes(reference, candidate, mended, requests[-_MEASURED:]) if harmful and mended else None
    origin = trace(candidate, Observation(candidate, ours[-1]).values) if harmful and ours else None
    findings = []
    for change in harmful:
        finding = replace(change, requests=tuple(request.number for request in ours))
        if layer := culprit(change):
            finding = replace(finding, inherited=heirs(candidate, layer))
            if origin and (start := culprit(origin)) and start.id in candidate.downstream(layer.id):
                finding = replace(finding, evidence=f"{finding.evidence}; {origin.evidence}")
        findings.append(with_errors(finding, *sized) if sized else finding)
    return Effects(tuple(findings), tuple(warnings), mended if findings else None)


def _outputs(graph: Graph, request: Request) -> list[FloatArray | None]:
    values = Observation(graph, request).replayed.values
    return [values.get(layer.inputs[0]) for layer in graph.outputs]


def _differ(one: Graph | None, other: Graph | None, requests: Sequence[Request]) -> bool:
    """What cannot be replayed may differ."""
    if one is None or other is None or len(one.outputs) != len(other.outputs):
        return True
    return any(
        first is None or second is None or not np.array_equal(first, second, equal_nan=True)
        for request in requests
        for first, second in zip(_outputs(one, request), _outputs(other, request), strict=True)
    )


def _sizes(
    reference: Graph, candidate: Graph, mended: Graph, requests: Sequence[tuple[Request | None, Request]]
) -> tuple[list[FloatArray], list[FloatArray], float | None] | None:
    """For the worst output: its errors as dumped, those left with the changes undone, and its step."""
    before: dict[int, list[FloatArray]] = {}
    after: dict[int, list[FloatArray]] = {}
    for theirs, ours in requests:
        dumped, wanted = Observation(candidate, ours).outputs, theirs and Observation(reference, theirs).outputs
        for index, repaired in enumerate(_outputs(mended, ours)):
            target = wanted[index].values if wanted and index in wanted else repaired
            if repaired is None or target is None or index not in dumped or dumped[index].missing is not None:
                continue
            if dumped[index].values.size == target.size == repaired.size:
                before.setdefault(index, []).append(absolute_error(target.ravel(), dumped[index].values.ravel()))
                if target is not repaired:
                    after.setdefault(index, []).append(absolute_error(target.ravel(), repaired.ravel()))
    if not before:
        return None
    worst = max(before, key=lambda index: max(error.max(initial=0.0) for error in before[index]))
    return before[worst], after.get(worst, []), candidate.info(candidate.outputs[worst].inputs[0]).step
