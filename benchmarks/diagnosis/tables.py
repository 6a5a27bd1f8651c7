"""The results as Markdown tables, under the rates that matter most."""

from collections import defaultdict
from typing import NamedTuple

from benchmarks.diagnosis.cases import KINDS
from benchmarks.diagnosis.scoring import Result
from benchmarks.measuring import markdown

_LOCATED = ("cause", "layer")
_UNSETTLED = ("incomplete", "error")
_FAULT_COLUMNS = {
    "right layer": _LOCATED,
    "among candidates": ("candidate",),
    "no layer named": ("unlocated",),
    "wrong layer": ("wrong",),
    "incomplete or error": _UNSETTLED,
    "exits 0": ("passed",),
}


class Table(NamedTuple):
    title: str
    columns: dict[str, tuple[str, ...]]  # The grades that each counts.
    right: tuple[str, ...]


_TABLES = {
    "gross": Table(
        "Gross error",
        {"different": ("different",), "incomplete": ("incomplete",), "error": ("error",), "exits 0": ("passed",)},
        ("different", "incomplete"),
    ),
    "healthy": Table(
        "Healthy run", {"different": ("different",), "incomplete": ("incomplete",), "error": ("error",)}, ("passed",)
    ),
    "fault": Table("Fault", {"right layer and cause": ("cause",), **_FAULT_COLUMNS}, ("cause",)),
    "frozen": Table("Frozen fault", _FAULT_COLUMNS, _LOCATED),
}


class Rate(NamedTuple):
    label: str
    tables: tuple[str, ...]
    grades: tuple[str, ...]
    limit: float | None = None  # The largest share that meets the target.
    row: str | None = None

    def among(self, results: list[Result]) -> tuple[int, int]:
        cases = [result for result in results if result.table in self.tables and self.row in (None, result.row)]
        return sum(result.grade in self.grades for result in cases), len(cases)

    def is_met(self, results: list[Result]) -> bool:
        number, total = self.among(results)
        return self.limit is None or number <= self.limit * total


_RATES = (
    Rate("Gross errors that exit 0", ("gross",), ("passed",), 0),
    Rate("Healthy runs that are `different`", ("healthy",), ("different",), 0),
    Rate("Healthy runs that are `incomplete`, or an error", ("healthy",), _UNSETTLED, 0.03),
    Rate("Wrong layers", ("fault", "frozen"), ("wrong",), 0),
    Rate("Stock driver: right layer", ("fault",), _LOCATED, row=KINDS["stock"]),
    Rate("Stock driver: right layer and cause", ("fault",), ("cause",), row=KINDS["stock"]),
    Rate("Frozen faults, stock driver: right layer", ("frozen",), _LOCATED, row=KINDS["frozen_stock"]),
    Rate("Frozen faults, with layer values: right layer", ("frozen",), _LOCATED, row=KINDS["frozen_logged"]),
)


def targets_met(results: list[Result]) -> bool:
    return all(rate.is_met(results) for rate in _RATES)


def report(command: str, results: list[Result]) -> str:
    headline = []
    for rate in _RATES:
        number, total = rate.among(results)
        target = "" if rate.limit is None else f"at most {rate.limit:.0%}" if rate.limit else "none"
        if total:
            outcome = "" if rate.is_met(results) else ": MISSED"
            headline.append([rate.label, f"{number} of {total} ({number / total:.0%})", target + outcome])
    tables = [_table(table, [each for each in results if each.table == name]) for name, table in _TABLES.items()]
    return "\n\n".join([markdown([f"`{command}`", "rate", "target"], headline), *filter(None, tables)])


def _table(table: Table, results: list[Result]) -> str:
    groups = defaultdict(list)
    for result in results:
        groups[result.row].append(result)
    rows = []
    for label, group in [*sorted(groups.items()), ("all", results)]:
        counts = [str(sum(result.grade in grades for result in group)) for grades in table.columns.values()]
        seconds = [result.seconds for result in group]
        rows.append([label, str(len(group)), *counts, f"{sum(seconds):.0f} s", f"{max(seconds, default=0):.1f} s"])
    return markdown([table.title, "cases", *table.columns, "CPU", "slowest"], rows) if results else ""


def shortfall(result: Result, *, reveal: bool = False) -> str | None:
    """A line for a result that is not wholly right. One on a frozen fault would tell what the fault is."""
    if result.grade in _TABLES[result.table].right or (result.table == "frozen" and not reveal):
        return None
    return f"{result.grade.upper()} {result.command} {result.name} ({result.about}): {result.said}"
