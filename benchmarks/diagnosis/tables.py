"""The results as Markdown tables."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from benchmarks.diagnosis.scoring import Result

_KINDS = {"visible": "visible in the .armnn", "logged": "silent, with layer values", "stock": "silent, stock driver"}
_FAULT_COLUMNS = {
    "right layer": ("cause", "layer"),
    "right cause": ("cause",),
    "among candidates": ("candidate",),
    "no layer named": ("unlocated",),
    "wrong layer": ("wrong",),
    "missed": ("missed", "error"),
}
_HEALTHY_COLUMNS = {"false alarms": ("alarm",), "incomplete or error": ("incomplete", "error")}


def report(results: list[Result]) -> str:
    faulty = [result for result in results if result.answer.fault]
    healthy = [result for result in results if not result.answer.fault]
    tables = [
        _table("Fault", faulty, _fault_rows, _FAULT_COLUMNS),
        _table("Healthy run", healthy, _healthy_rows, _HEALTHY_COLUMNS),
    ]
    redrawn = sum({result.case: result.answer.redrawn for result in faulty}.values())
    return "\n\n".join([*filter(None, tables), f"Faults redrawn because they changed no output: {redrawn}"])


def _size(result: Result) -> str:
    return "MobileNet-sized" if result.case.large else "small"


def _fault_rows(result: Result) -> list[tuple[int, str]]:
    kind, unlisted = result.case.kind, result.case.kind == "stock" and not result.answer.listed
    label = _KINDS[kind] + (", unlisted mistake" if unlisted else "")
    return [(list(_KINDS).index(kind), label), (3 + result.case.large, f"all {_size(result)}"), (5, "all")]


def _healthy_rows(result: Result) -> list[tuple[int, str]]:
    return [(0, result.answer.setup.precision), (1 + result.case.large, f"all {_size(result)}"), (3, "all")]


def _table(
    title: str,
    results: list[Result],
    rows: Callable[[Result], list[tuple[int, str]]],
    columns: dict[str, tuple[str, ...]],
) -> str:
    groups = defaultdict(list)
    for result in results:
        for place, label in rows(result):
            groups[result.command != "diff", place, label, result.command].append(result)
    lines = [[title, "command", "cases", *columns, "slowest"], ["---"] * (len(columns) + 4)]
    for (*_, label, command), group in sorted(groups.items()):
        grades = Counter(result.grade for result in group)
        counts = [sum(grades[grade] for grade in counted) for counted in columns.values()]
        cells = [f"{number} ({number / len(group):.0%})" if number else "0" for number in counts]
        lines.append([label, command, str(len(group)), *cells, f"{max(result.seconds for result in group):.1f} s"])
    return _aligned(lines) if groups else ""


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def shortfalls(results: Iterable[Result]) -> list[str]:
    """One line for each result that is not wholly right."""
    lines = []
    for result in results:
        if result.grade not in ("cause", "passed"):
            answer, setup = result.answer, result.answer.setup
            fault = f", {answer.fault} in {answer.operator} #{answer.candidate_guid}" if answer.fault else ""
            where = f"{setup.family}, {setup.precision} on {setup.device} against {setup.reference_precision}{fault}"
            lines.append(f"{result.grade.upper()} {result.command} {result.case.name} ({where}): {result.said}")
    return lines
