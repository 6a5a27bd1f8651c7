"""Runs `check` and `diff` on a case, and sets the results against its `expected.json`."""

import json
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from click.testing import CliRunner

from nndump.cli import main

_ARGUMENTS = {"check": ["candidate"], "diff": ["reference", "candidate"]}


def misses(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Each command that the case has an answer for, and how nndump falls short of it, if it does."""
    answers = json.loads((folder / "expected.json").read_text())
    for command, arguments in _ARGUMENTS.items():
        if expected := answers.get(command):
            with chdir(folder):
                result = CliRunner().invoke(main, [command, *expected.get("args", arguments), "--json"])
            yield command, _miss(expected, json.loads(result.stdout)) if result.stdout else result.stderr.strip()


def _miss(expected: dict, result: dict) -> str | None:
    if result["verdict"] not in expected["verdict"]:
        return f"the verdict is {result['verdict']}, not {' or '.join(expected['verdict'])}"
    blamed = [finding["layer"] for finding in result["findings"] if finding["layer"]]
    wanted = expected.get("layers", [])
    found = [layer for layer in wanted if any(layer.items() <= other.items() for other in blamed)]
    if not len(blamed) == len(found) == len(wanted):
        return f"it blames {blamed}, not {wanted}"
    causes = [finding["cause"] for finding in result["findings"]]
    if "causes" in expected and not set(causes) & set(expected["causes"]):
        return f"the cause is {', '.join(causes)}, not {' or '.join(expected['causes'])}"
    return None
