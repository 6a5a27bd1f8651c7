"""Small questions about a finding, and additions to one."""

from collections.abc import Sequence
from dataclasses import replace

from nndump.analysis.results import Cause, Finding, TensorResult
from nndump.core import FloatArray, Graph, Layer


def culprit(finding: Finding) -> Layer | None:
    """The candidate's layer that it blames."""
    return finding.layer.candidate if finding.layer else None


def is_explained(finding: Finding) -> bool:
    return finding.cause not in (Cause.UNKNOWN, Cause.KERNEL) or bool(finding.candidates)


def described(finding: Finding) -> str:
    """As a clause of a warning."""
    layer = finding.layer and (finding.layer.candidate or finding.layer.reference)
    return f"in {layer.label}, {finding.evidence}" if layer else finding.evidence


def besides(first: Sequence[Finding], second: Sequence[Finding]) -> list[Finding]:
    """The first findings, and those of the second that blame no layer twice."""
    blamed = {culprit(finding) for finding in first} - {None}
    return [*first, *(finding for finding in second if culprit(finding) not in blamed)]


def heirs(graph: Graph, layer: Layer) -> int:
    """How many layers compute from this one's output."""
    return sum(graph[other].type != "Output" for other in graph.downstream(layer.id) - {layer.id})


def reaches(finding: Finding, graph: Graph | None, row: TensorResult) -> bool:
    """Whether a fault can have spoiled this output."""
    if finding.requests and row.request not in finding.requests:
        return False
    layer = culprit(finding)
    if not layer or not graph or layer.type in ("Input", "Output"):
        return True
    return graph.outputs[int(row.name.removeprefix("Output"))].id in graph.downstream(layer.id)


def with_errors(
    finding: Finding, before: Sequence[FloatArray], after: Sequence[FloatArray], step: float | None
) -> Finding:
    """With the largest error as it is, and with the cause undone."""

    def largest(errors: Sequence[FloatArray]) -> float | None:
        if not errors:
            return None
        error = max(float(values.max(initial=0.0)) for values in errors)
        return round(error / step, 2) if step else error

    return replace(finding, error_before=largest(before), error_after=largest(after), unit="steps" if step else "real")
