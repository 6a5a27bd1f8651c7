"""The plan and the result of `capture`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Group

from nndump.core.wording import count
from nndump.devices.android.driver_service import Plan
from nndump.report.terminal import printable, text


def plan_script(plan: Plan) -> str:
    """As a shell would take it, so that a user can also follow it by hand."""
    lines: list[str] = []
    for step in plan.steps:
        lines += f"# {step.purpose}", printable(step.command) + (" &" if step is plan.launch else "")
    return "\n".join(lines)


def captured_text(directory: Path, files: Sequence[Path]) -> Group:
    return Group(
        text(f"Pulled {count(len(files), 'file')} to {directory}, and restored the phone.", "bold"),
        text(f"Next: {shlex.join(['nndump', 'check', str(directory)])}"),
    )


def captured_json(
    directory: Path, serial: str | None, plan: Plan, files: Sequence[Path] | None, warnings: Sequence[str]
) -> dict[str, object]:
    """`files` is None for a dry run."""
    return {
        "directory": directory,
        "serial": serial,
        "dry_run": files is None,
        "plan": [{"purpose": step.purpose, "command": step.command} for step in plan.steps],
        "files": [path.name for path in files or ()],
        "warnings": warnings,
    }
