"""What `conform` and `avoid` return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nndump.analysis.conform.conditions import Condition, either
from nndump.analysis.conform.facts import Subject, Unit
from nndump.analysis.conform.recipes import Recipe
from nndump.analysis.debugging.results import Reproducer
from nndump.analysis.results import Cause, Finding, Unjudged, Verdict
from nndump.analysis.verdict import of_cases
from nndump.core import Graph, NndumpError
from nndump.core.wording import count

_TYPE_ORDER = ("float32", "int8", "uint8", "int16", "uint16")


def type_order(dtype: str) -> tuple[int, str]:
    return (*_TYPE_ORDER, dtype).index(dtype), dtype


class Rewrite(NamedTuple):
    """A form in which the device was seen to get a failing case right."""

    name: str
    words: str


@dataclass(frozen=True)
class Bug:
    name: str  # Unique in its run, and that of its reproducer's folder.
    format: str
    conditions: tuple[Condition, ...]  # It shows where any of them is met.
    cause: Cause
    evidence: str  # A clause in lower case.
    cases: int = 0  # That meet a condition, and failed.
    exceptions: int = 0  # That meet one, and passed.
    counterparts: int = 0  # Of the same operators and types, that meet none and passed.
    rewrites: tuple[Rewrite, ...] = ()
    example: Recipe | None = field(default=None, repr=False)
    reproducer: Path | None = None
    files: Reproducer | None = field(default=None, repr=False, compare=False)
    new: bool | None = None  # Against an earlier run, if there is one.

    @property
    def units(self) -> list[Unit]:
        """Those of its first condition first."""
        own = self.example.type if self.example else ""
        ordered = (sorted(each.units, key=lambda unit: (unit.type != own, unit)) for each in self.conditions)
        return list(dict.fromkeys(unit for some in ordered for unit in some))

    @property
    def types(self) -> list[str]:
        return sorted({unit.dtype for unit in self.units}, key=type_order)

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(unit.title for unit in self.units))

    @property
    def condition(self) -> str:
        return "; or ".join(dict.fromkeys(map(str, self.conditions)))

    @property
    def title(self) -> str:
        return f"{either(self.operators, 'and')} in {either(self.types, 'and')}" if self.units else "Any model"

    def hits(self, subject: Subject) -> bool:
        return any(condition.is_met_by(subject) for condition in self.conditions)


@dataclass(frozen=True)
class Support:
    """How the cases of one operator in one type ended."""

    format: str
    unit: Unit
    passed: int = 0
    failed: int = 0
    declined: int = 0
    on_cpu: int = 0
    undecided: int = 0


@dataclass(frozen=True, repr=False)
class Conformance:
    """The result of `conform`."""

    device: str
    bugs: tuple[Bug, ...] = ()
    support: tuple[Support, ...] = ()
    runs: int = 0
    seed: int = 0
    unjudged: tuple[Unjudged, ...] = ()
    warnings: tuple[str, ...] = ()
    against: Path | None = None
    mended: tuple[Bug, ...] = ()  # Of the earlier run's bugs.
    untested: tuple[Bug, ...] = ()  # Those that no case of this run met on the device.
    output: Path | None = None
    stopped: BaseException | None = None  # What ended the runs early.
    write_error: NndumpError | None = None
    # What the files in `output` must not tell:
    device_options: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    emulator: str = ""

    def __repr__(self) -> str:
        return f"<conform: {self.verdict}; {count(len(self.bugs), 'bug')}, {count(self.cases, 'case')}>"

    @property
    def verdict(self) -> Verdict:
        """Against an earlier run, only a new bug counts."""
        return of_cases(self.unjudged, has_findings=any(bug.new is not False for bug in self.bugs))

    @property
    def cases(self) -> int:
        return sum(row.passed + row.failed + row.declined + row.on_cpu + row.undecided for row in self.support)


class Hit(NamedTuple):
    """An operator that meets a bug's condition."""

    finding: Finding
    bugs: tuple[Bug, ...]
    rewrite: Rewrite | None = None  # That takes its place in the workaround.


@dataclass(frozen=True, repr=False)
class Avoidance:
    """The result of `avoid`. It never says that a model is right."""

    model: Path
    bugs: Path
    device: str
    operators: int  # That were held against the conditions.
    hits: tuple[Hit, ...] = ()
    remaining: int = 0  # Operators that meet a condition: in the workaround if there is one, and else in the model.
    workaround: Path | None = None
    warnings: tuple[str, ...] = ()
    graphs: Mapping[str | None, Graph] = field(default_factory=dict, compare=False)  # Of the model, by signature.
    was_to_write: bool = False  # A workaround was asked for.

    def __repr__(self) -> str:
        return f"<avoid: {count(len(self.hits), 'finding')}, {self.remaining} remaining>"

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(hit.finding for hit in self.hits)

    @property
    def exit_code(self) -> int:
        return int(self.remaining > 0)
