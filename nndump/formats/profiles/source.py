"""What a profile reader is given, and what it is."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nndump.core import FormatError, Graph
from nndump.core.profile import Profile
from nndump.formats.files import read_text
from nndump.formats.log_lines import LogLine, log_lines

# Bounded, so that a corrupt run of digits is no number.
INTEGER = r"-?\d{1,20}"
DECIMAL = r"-?\d{1,20}(?:\.\d{1,30})?(?:[eE][-+]?\d{1,2})?"


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    model: Graph | None = None  # Tells where one inference ends, in logs that do not mark it.
    unread: dict[int, LogLine] = field(default_factory=dict)  # By line number.
    decimal_marks: dict[str, str] = field(default_factory=dict)  # By separator, as `Columns` finds them.

    @cached_property
    def text(self) -> str:
        return read_text(self.path).replace("\N{NO-BREAK SPACE}", " ")

    @cached_property
    def lines(self) -> list[LogLine]:
        return list(log_lines(self.text))

    @cached_property
    def squeezed(self) -> str:
        """The letters and digits alone, in lower case: enough to rule a table's titles out."""
        return re.sub(r"[^a-z0-9%]+", "", self.text.lower())

    @property
    def operators(self) -> tuple[str, ...]:
        """The TFLite names of the model's operators, in order."""
        found = {layer.operator for layer in self.model or () if layer.operator}
        return tuple(operator.name for operator in sorted(found))

    def leave_out(self, line: LogLine) -> None:
        """Count a line that looks like a record and is not understood. Every reader does, and one warning follows."""
        self.unread[line.number] = line

    def error(self, cause: str, line: LogLine | None = None) -> FormatError:
        return FormatError(self.path, cause, f"line {line.number}" if line else None)


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Source], bool]
    read: Callable[[Source], Profile]


def cut_short(line: LogLine) -> str:
    """The warning for a last record that has lost its end."""
    return f"the file stops inside line {line.number}, so that record is left out; if it is whole, end that line."
