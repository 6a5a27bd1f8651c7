"""When a bug shows: data that can be stored, held against any operator, and said in words."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nndump.analysis.conform.facts import OF_THE_REQUEST, Facts, Subject, Unit, Value

# Each takes a fact's value, or an array of numbers, and the test's.
RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "is": operator.eq,
    "is not": operator.ne,
    "over": operator.gt,
    "under": operator.lt,
    "one of": lambda value, some: value in some,
    "outside": lambda value, ends: (value < ends[0]) | (value > ends[1]),
    "remainder": lambda value, pair: value % pair[0] == pair[1],
    "no multiple of": lambda value, divisor: value % divisor != 0,
}
OF_ANY_VALUE = ("is", "is not", "one of")  # The others need a number.
SIDES = {"over": (1,), "under": (-1,), "outside": (-1, 1)}  # For each bound, the side on which it holds.


class Test(NamedTuple):
    """It fails for an operator that has no such fact."""

    fact: str
    relation: str
    value: Value | tuple[Value, ...]

    def holds(self, facts: Facts) -> bool:
        if self.fact not in facts:
            return self.fact in OF_THE_REQUEST  # Any model may be given such an input.
        if isinstance(facts[self.fact], str) and self.relation not in OF_ANY_VALUE:
            return False
        return bool(RELATIONS[self.relation](facts[self.fact], self.value))

    def __str__(self) -> str:
        fact, relation, value = self
        if isinstance(value, bool):
            return f"{'with' if value == (relation == 'is') else 'without'} {fact}"
        if not isinstance(value, tuple):
            return f"{fact} {'' if relation in ('is', 'is not', 'over', 'under') else 'is '}{relation} {_said(value)}"
        if relation == "outside":
            return f"{fact} under {_said(value[0])} or over {_said(value[1])}"
        if relation == "one of":
            return f"{fact} is {either(map(_said, value))}"
        return f"{fact} is {f'{value[1]} more than ' if value[1] else ''}a multiple of {value[0]}"


@dataclass(frozen=True)
class Condition:
    """An operator meets it if it is of one of the units, and every test holds. One with no units is of a file."""

    units: frozenset[Unit]
    tests: tuple[Test, ...] = ()

    def is_met_by(self, subject: Subject) -> bool:
        return subject.unit in self.units and all(test.holds(subject.facts) for test in self.tests)

    def __str__(self) -> str:
        return ", ".join(map(str, self.tests)) or "always"


def either(words: Iterable[str], joint: str = "or") -> str:
    *first, last = words
    return f"{', '.join(first)} {joint} {last}" if first else last


def _said(value: Value) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
