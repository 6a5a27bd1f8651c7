"""Runs nndump on a case, and grades what it says."""

import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import nndump
from benchmarks.diagnosis.cases import Answer, Case, write_case
from nndump.analysis.results import Comparison, Finding, LayerRef

COMMANDS = ("diff", "check")


@dataclass(frozen=True)
class Result:
    case: Case
    answer: Answer
    command: str
    grade: str
    """For a fault: `cause` (the layer too), `layer`, `candidate`, `unlocated`, `wrong` or `missed`.

    For a healthy run: `passed`, `incomplete` or `alarm`. For either: `error`.
    """
    said: str
    seconds: float


def run_case(case: Case, keep: Path | None = None, commands: tuple[str, ...] = COMMANDS) -> list[Result]:
    with TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)) / case.name
        answer = write_case(case, folder)
        return [_run(command, case, answer, folder) for command in commands]


def _run(command: str, case: Case, answer: Answer, folder: Path) -> Result:
    # Without the source model, nothing says that a fault in the .armnn is one. Other cases get it every other time.
    model = folder / "model.tflite" if case.kind == "visible" or (case.kind == "healthy" and case.number % 2) else None
    start = time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore"):
            if command == "diff":
                result = nndump.diff(folder / "reference", folder / "candidate")
            else:
                result = nndump.check(folder / "candidate", model=model)
    except Exception as error:  # A crash is a result, and must not hide the others.
        return Result(case, answer, command, "error", repr(error), time.perf_counter() - start)
    said = "; ".join([result.verdict, *map(_describe, result.findings)])
    return Result(case, answer, command, grade(result, answer, command), said, time.perf_counter() - start)


def grade(result: Comparison, answer: Answer, command: str) -> str:
    if answer.fault is None:
        return {"different": "alarm", "incomplete": "incomplete"}.get(result.verdict, "passed")
    if result.verdict != "different":
        return "missed"
    blamed = [finding for finding in result.findings if finding.layer]
    if any(not _is_faulty(finding.layer, answer, command) for finding in blamed):
        return "wrong"
    if blamed:
        # `kernel` is the most that can be said of a mistake that the search does not know.
        causes = answer.causes if answer.listed else (*answer.causes, "kernel")
        return "cause" if all(finding.cause in causes for finding in blamed) else "layer"
    candidates = [other for finding in result.findings for other in finding.candidates]
    return "candidate" if any(_is_faulty(other.layer, answer, command) for other in candidates) else "unlocated"


def _is_faulty(layer: LayerRef | None, answer: Answer, command: str) -> bool:
    if layer is None or answer.candidate_guid is not None:
        return layer is not None and layer.candidate_guid == answer.candidate_guid
    if layer.candidate is not None or layer.reference is None:
        return False
    # A source model has no guids, so a layer that is missing from the candidate is known by its name there.
    return layer.reference_guid == answer.reference_guid if command == "diff" else layer.name == answer.tensor


def _describe(finding: Finding) -> str:
    where = f" at {finding.layer.type} #{finding.layer.candidate_guid}" if finding.layer else ""
    others = f" ({len(finding.candidates)} candidates)" if finding.candidates else ""
    return f"{finding.cause}{where}: {finding.evidence}{others}"
