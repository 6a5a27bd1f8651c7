"""Any table of a result as CSV."""

import csv
import io
from pathlib import Path

from nndump.analysis.results import Comparison
from nndump.analysis.timing.results import Timing
from nndump.api.converters import Converter
from nndump.core.wording import bracketed
from nndump.formats.files import atomic_write
from nndump.report.result_tables import Table, result_table
from nndump.report.terminal import printable


def write(subject: Table | Comparison | Timing, path: Path, force: bool) -> list[Path]:
    table = subject if isinstance(subject, Table) else result_table(subject)
    text = io.StringIO()
    csv.writer(text).writerows([map(_cell, row) for row in (table.columns, *table.rows)])
    with atomic_write(path, force=force) as file:
        file.write(text.getvalue().encode())
    return [path]


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return bracketed(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet would run such text as a formula. The apostrophe makes it text again.
    guard = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
    return guard + printable(value)


CONVERTER = Converter((".csv",), (Table, Comparison, Timing), write)
