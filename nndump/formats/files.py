"""Reading text, and writing files so that nothing is lost."""

import codecs
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nndump.core import FormatError, NndumpError


def read_text(path: Path) -> str:
    """The file's text, with any BOM gone and every line ending as LF. CR CR LF leaves a blank line."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def refuse_altered_text(path: Path) -> None:
    """Name the two ways in which a file that looks right in an editor cannot be read."""
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FormatError(
            path, "is UTF-16, as `>` writes in Windows PowerShell 5; use `adb pull`, or save it as UTF-8."
        )
    if re.search(rb'#\xc2\xa0Number|\{\xc2\xa0"layer', head):
        raise FormatError(path, "has no-break spaces, as text copied from a web page does; make them plain spaces.")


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
