"""The result of `convert`, for the terminal and as JSON."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.text import Text

from nndump.core.wording import count
from nndump.report.terminal import printable, text


@dataclass(frozen=True)
class Conversion:
    written: tuple[Path, ...]
    errors: tuple[str, ...] = ()  # Why each tensor or network that was left out could not be converted.
    warnings: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()  # For the user's shell, to run what was written.


def conversion_json(result: Conversion) -> dict[str, object]:
    return asdict(result)


def conversion_text(result: Conversion) -> Text:
    if len(result.written) <= 2:
        what = " and ".join(map(str, result.written))
    else:
        what = f"{count(len(result.written), 'file')} to {os.path.commonpath(result.written)}"
    return text(f"Wrote {what}" + (f"; {len(result.errors):,} could not be converted." if result.errors else ""))


def commands_text(result: Conversion) -> str:
    """Plain lines, since a command that was folded to the terminal's width could not be pasted."""
    lines = [f"  {printable(command)}" for command in result.commands]
    return "\n".join(["", "With ExecuteNetwork 22.08 or later on the phone's PATH, run:", *lines])
