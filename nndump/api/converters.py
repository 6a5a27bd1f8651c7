"""The plug-in interface for exports, and how they are found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from nndump.core import NndumpError

GROUP = "nndump.converters"


@dataclass(frozen=True)
class Converter:
    """An export format. Register an instance under the entry-point group `nndump.converters`, by the format's name.

    `write(subject, path, force)` writes an instance of one of the `accepts` types, and returns the files written.
    """

    suffixes: tuple[str, ...]
    accepts: tuple[type, ...]
    write: Callable[[Any, Path, bool], Sequence[Path]]


def find_converter(subject: type, path: Path, name: str | None = None) -> Converter:
    """The converter called `name`, or else the first for `path`'s suffix, among those that accept `subject`."""
    entries = sorted(entry_points(group=GROUP), key=lambda entry: entry.name)
    usable = []
    # The one that was named loads first, so that it does not wait for the others' imports.
    for entry in sorted(entries, key=lambda entry: entry.name != (name or path.suffix[1:]).lower()):
        converter: Converter = entry.load()
        if issubclass(subject, converter.accepts):
            if entry.name == name.lower() if name else path.suffix.lower() in converter.suffixes:
                return converter
            usable.append(entry.name)
    wanted = f"cannot be written as {name}" if name else "the suffix names no format"
    raise NndumpError(f"{path}: {wanted}; the formats for this are {', '.join(sorted(usable))}.")
