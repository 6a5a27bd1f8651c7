"""Runs a command on a case's folder, and grades its JSON against the folder's expected.json."""

import json
import time
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from nndump.cli import main

COMMANDS = ("check", "diff")
PASSING = ["same", "noise"]
EXPECTED = "expected.json"
_ARGUMENTS = {"check": ["candidate"], "diff": ["reference", "candidate"]}


@dataclass(frozen=True)
class Result:
    name: str
    about: str
    command: str
    table: str  # `healthy`, `gross`, `fault` or `frozen`.
    row: str
    grade: str
    """`passed` (it exits 0), `incomplete`, `error` (no verdict), or what `different` came with.

    That is `different` for a healthy run or a gross error. For a fault it is `cause` (the layer too), `layer`,
    `candidate`, `unlocated` or `wrong`.
    """
    said: str
    seconds: float  # Of CPU.


def table_of(expected: dict, command: str) -> str | None:
    """None for a case that has no answer for this command, or tests something else, such as missing files."""
    verdicts = set(expected.get(command, {}).get("verdict", ()))
    if verdicts & set(PASSING):
        return None if "different" in verdicts else "healthy"
    if "different" not in verdicts:
        return None
    if expected["group"] == "gross":
        return "gross"
    return "frozen" if expected.get("frozen") else "fault"


def score(folder: Path, command: str, *, run: bool = True) -> Result | None:
    """Without `run`, the result is that of a command that crashed."""
    expected = json.loads((folder / EXPECTED).read_bytes())
    if not (table := table_of(expected, command)):
        return None
    start, outcome, said = time.process_time(), "error", "the process crashed"
    if run:
        outcome, said = _run(folder, command, expected[command], table)
    row = expected.get("row", f"{folder.parent.name}/, {expected['group']}")
    return Result(
        folder.name, expected.get("about", ""), command, table, row, outcome, said, time.process_time() - start
    )


def _run(folder: Path, command: str, answer: dict, table: str) -> tuple[str, str]:
    with chdir(folder):
        done = CliRunner().invoke(main, [command, *answer.get("args", _ARGUMENTS[command]), "--json"])
    try:
        result = json.loads(done.stdout)
        verdict = result["verdict"]
    except (ValueError, KeyError):
        return "error", done.stderr.strip()[-200:] or repr(done.exception)
    details = [_describe(finding) for finding in result["findings"]] or result["warnings"][:1]
    said = "; ".join([verdict, *details])
    if done.exit_code == 0:
        return "passed", said
    if verdict == "different" and table in ("fault", "frozen"):
        return grade(result["findings"], answer), said
    return verdict, said


def grade(findings: list[dict], answer: dict) -> str:
    """How well the findings of a `different` verdict locate and explain a fault."""

    def is_faulty(finding: dict) -> bool:
        return any(layer.items() <= (finding["layer"] or {}).items() for layer in answer.get("layers", ()))

    blamed = [finding for finding in findings if finding["layer"]]
    if "layers" in answer and not all(map(is_faulty, blamed)):
        return "wrong"
    if any(map(is_faulty, blamed)):
        # `kernel` says where and not why, so it is never the right cause.
        causes = set(answer.get("causes", ())) - {"kernel"}
        return "cause" if all(finding["cause"] in causes for finding in blamed) else "layer"
    candidates = [other for finding in findings for other in finding["candidates"]]
    return "candidate" if any(map(is_faulty, candidates)) else "unlocated"


def _describe(finding: dict) -> str:
    layer, candidates = finding["layer"], finding["candidates"]
    where = f" at {layer['type']} #{layer['candidate_guid']}" if layer else ""
    others = f" ({len(candidates)} candidates)" if candidates else ""
    return f"{finding['cause']}{where}: {finding['evidence']}{others}"
