"""What a profile reader is given, and what it is."""

from collections.abc import Callable
from dataclasses import dataclass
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

    @cached_property
    def text(self) -> str:
        return read_text(self.path).replace("\N{NO-BREAK SPACE}", " ")

    @cached_property
    def lines(self) -> list[LogLine]:
        return list(log_lines(self.text))

    @property
    def operators(self) -> tuple[str, ...]:
        """The TFLite names of the model's operators, in order."""
        found = {layer.operator for layer in self.model or () if layer.operator}
        return tuple(operator.name for operator in sorted(found))

    def error(self, cause: str, line: LogLine | None = None) -> FormatError:
        return FormatError(self.path, cause, f"line {line.number}" if line else None)


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Source], bool]
    read: Callable[[Source], Profile]


def cut_short(line: LogLine) -> str:
    """The warning for a last record that has lost its end."""
    return f"the file stops inside line {line.number}, so that record is left out."
