"""Reading text, and writing files so that nothing is lost."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nndump.core import NndumpError


def read_text(path: Path) -> str:
    """The file's text, with any BOM gone and every line ending as LF. CR CR LF leaves a blank line."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def how_it_starts(path: Path) -> str:
    """Ends an error about text, which may look right in an editor and still not be what a reader takes."""
    with path.open("rb") as file:
        start = repr(file.readline(32)).removeprefix("b")
    return f"It starts with {start}; text must be UTF-8, not UTF-16."


def refuse_overwrite(path: Path, force: bool) -> None:
    """Call before long work, so that it is not spent on a file that may not be written."""
    if path.is_dir():
        raise NndumpError(f"{path}: is a directory; name a file.")
    if os.path.lexists(path) and not force:
        raise NndumpError(f"{path}: already exists; pass --force to overwrite it.")


@contextmanager
def atomic_write(path: Path, *, force: bool = False) -> Iterator[BinaryIO]:
    """A file that appears at `path` only once it is whole."""
    refuse_overwrite(path, force)
    partial = path.with_name(f".nndump-{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
            refuse_overwrite(path, force)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise NndumpError(f"{path}: cannot be written: {error.strerror or error}.") from error
