"""A bug as JSON, and back. A bugs.json comes from someone else, so every field is checked, and none is run."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nndump.analysis.conform.conditions import OF_ANY_VALUE, RELATIONS, Condition, Test
from nndump.analysis.conform.facts import Unit, is_fact
from nndump.analysis.conform.quantizing import TYPES
from nndump.analysis.conform.recipes import Recipe, choices_of
from nndump.analysis.conform.results import Bug, Rewrite
from nndump.analysis.results import Cause
from nndump.core import FormatError
from nndump.formats.files import read_text
from nndump.ops import OPS

NAME = "bugs.json"
KIND, VERSION = "nndump-bugs", 1

_FORM = re.compile(r"\w+(\+\w+){0,3}", re.ASCII)
_LARGEST_CHOICE = 2**16
_KINDS = {str: "text", list: "a list", dict: "an object", int: "a whole number", bool: "true or false"}


class BugFile(NamedTuple):
    device: str
    bugs: tuple[Bug, ...]
    complete: bool  # Its run was not cut short.
    tested: frozenset[tuple[str, Unit]]  # With the format, each unit of which some case was tried.


def bug_json(bug: Bug) -> dict[str, object]:
    example = bug.example
    return {
        "name": bug.name,
        "format": bug.format,
        "layer": {"type": bug.units[0].type} if bug.units else None,
        "operators": bug.operators,
        "types": bug.types,
        "condition": bug.condition,
        "cause": bug.cause,
        "evidence": bug.evidence,
        "cases": bug.cases,
        "exceptions": bug.exceptions,
        "counterparts": bug.counterparts,
        "reproducer": bug.reproducer,
        "rewrite": bug.rewrites[0].words if bug.rewrites else None,
        "rewrites": [each._asdict() for each in bug.rewrites],
        "new": bug.new,
        "conditions": [
            {"units": [unit._asdict() for unit in sorted(each.units)], "tests": [test._asdict() for test in each.tests]}
            for each in bug.conditions
        ],
        "example": example and {**vars(example), "changed": dict(example.changed)},
    }


def read_bugs(path: Path) -> BugFile:
    """`path` may be the folder that has the file."""
    path = path / NAME if path.is_dir() else path
    way_out = "give the bugs.json that `nndump conform -o DIR` wrote"
    try:
        listed = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FormatError(path, f"is not JSON ({error}); {way_out}.") from error
    if not isinstance(listed, dict) or listed.get("kind") != KIND:
        raise FormatError(path, f"is not a list of bugs; {way_out}.")
    if type(version := listed.get("schema")) is not int or version != VERSION:
        remedy = "upgrade it" if type(version) is int and version > VERSION else way_out
        raise FormatError(path, f"has schema {version!r}, and this nndump reads {VERSION}; {remedy}.")
    where = None
    try:
        device, complete = _field(listed, "device", str), _field(listed, "complete", bool)
        tested = frozenset((_field(row, "format", str), _unit(row)) for row in _field(listed, "support", list))
        bugs = []
        for index, each in enumerate(_field(listed, "bugs", list)):
            where = f"bug {index + 1}"
            bugs.append(_bug(each))
    except ValueError as error:
        raise FormatError(path, f"{error}.", where) from error
    return BugFile(device, tuple(bugs), complete, tested)


def _field(listed: object, name: str, kind: type) -> Any:
    if not isinstance(listed, dict) or type(listed.get(name)) is not kind:
        raise ValueError(f'"{name}" is missing, or is not {_KINDS[kind]}')
    return listed[name]


def _bug(listed: Any) -> Bug:
    conditions = tuple(map(_condition, _field(listed, "conditions", list)))
    if not conditions:
        raise ValueError("it has no condition")
    if (cause := _field(listed, "cause", str)) not in set(Cause):
        raise ValueError(f"{cause!r} is no cause")
    rewrites = tuple(
        Rewrite(*(_field(each, key, str) for key in Rewrite._fields)) for each in _field(listed, "rewrites", list)
    )
    for name, _ in rewrites:
        if not _FORM.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a rewrite")
    name, form, evidence = (_field(listed, key, str) for key in ("name", "format", "evidence"))
    counts = (_field(listed, key, int) for key in ("cases", "exceptions", "counterparts"))
    bug = Bug(name, form, conditions, Cause(cause), evidence, *counts)
    return replace(bug, rewrites=rewrites, example=_example(listed.get("example")))


def _unit(listed: Any) -> Unit:
    return Unit(*(_field(listed, key, str) for key in Unit._fields))


def _condition(listed: Any) -> Condition:
    units = frozenset(map(_unit, _field(listed, "units", list)))
    tests = tuple(map(_test, _field(listed, "tests", list)))
    if not units and [test[1:] for test in tests] != [("is", True)]:
        raise ValueError("a condition names no operator")
    for unit in units:
        if unit.type not in OPS:
            raise ValueError(f"this nndump has no operator {unit.type!r}; upgrade it")
    return Condition(units, tests)


def _test(listed: Any) -> Test:
    fact, relation, value = _field(listed, "fact", str), _field(listed, "relation", str), listed.get("value")
    if relation not in RELATIONS:
        raise ValueError(f"{relation!r} is no relation; there are {', '.join(RELATIONS)}")
    if not is_fact(fact):
        raise ValueError(f"{fact!r} is not the name of a fact")
    values = value if isinstance(value, list) else [value]
    valid = [_is_number(each) or (relation in OF_ANY_VALUE and isinstance(each, bool | str)) for each in values]
    length = {"outside": 2, "remainder": 2, "one of": len(values) or 1}.get(relation)
    fits = all(valid) and (len(value) if isinstance(value, list) else None) == length
    if not fits or (relation in ("remainder", "no multiple of") and values[0] < 1):
        raise ValueError(f"{json.dumps(value)[:40]} is no value for {fact!r} and {relation!r}")
    return Test(fact, relation, tuple(values) if length else values[0])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63


def _example(listed: Any) -> Recipe | None:
    """None if this release cannot build it, as when an operator's choices have changed."""
    if listed is None:
        return None
    kind, dtype, seed = _field(listed, "type", str), _field(listed, "dtype", str), _field(listed, "seed", int)
    changed: Mapping[str, Any] = _field(listed, "changed", dict)
    if kind not in OPS or not OPS[kind].cases or dtype not in TYPES or not changed.keys() <= choices_of(kind).keys():
        return None
    try:
        chosen = {name: _choice(value, choices_of(kind)[name]) for name, value in changed.items()}
    except (LookupError, RecursionError):
        return None
    return Recipe(kind, dtype, seed=abs(seed)).but(**chosen)


def _choice(value: Any, listed: Any) -> Any:
    """A listed value, or one like it with other numbers of a modest size."""
    if isinstance(value, list):
        inner = [each for one in listed if isinstance(one, tuple) for each in one]
        return tuple(_choice(each, inner) for each in value)
    if type(value) in (int, float) and abs(value) <= _LARGEST_CHOICE and type(value) in map(type, listed):
        return value
    return {str(getattr(each, "value", each)): each for each in listed}[str(value)]
