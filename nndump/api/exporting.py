"""Writing the result of `diff`, `check` or `profile` to a file."""

import os
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from nndump.api.converters import find_converter
from nndump.core import NndumpError
from nndump.formats.files import atomic_write, refuse_overwrite
from nndump.report.tables import Table, result_table


def export(
    result: Any,
    path: str | PathLike[str],
    *,
    to: str | None = None,
    table: str | None = None,
    values: bool = True,
    force: bool = False,
) -> list[Path]:
    """Write a result in the format `to`, or else the one that the suffix names, and return the files written.

    The formats are `html`, `csv`, `junit`, `model-explorer` and those of any other installed converter.
    `table` picks one of the result's tables, for `csv`. `values=False` leaves tensor values out of `html`.
    """
    path = Path(path)
    if table is not None:
        return list(find_converter(Table, path, to).write(result_table(result, table), path, force))
    if not _is_page(path, to):
        return list(find_converter(type(result), path, to).write(result, path, force))
    from nndump.report.html.page import render_page  # jinja2 is slow to import.

    with atomic_write(path, force=force) as file:
        file.write(render_page(result, values=values).encode())
    return [path]


def check_destinations(result_type: type, files: Iterable[tuple[str, Path]], force: bool) -> None:
    """Raise unless each (format, path) can be written once there is a result of this type."""
    taken = set()
    for name, path in files:
        refuse_overwrite(path, force)
        if os.path.realpath(path) in taken:
            raise NndumpError(f"{path}: is named for two exports; give each its own file.")
        taken.add(os.path.realpath(path))
        if not _is_page(path, name):
            find_converter(result_type, path, name)


def _is_page(path: Path, name: str | None) -> bool:
    return name.lower() == "html" if name else path.suffix.lower() in (".html", ".htm")
