"""TFLite Micro's `LogCsv()` and `LogTicksPerTagCsv()`."""

import re
from dataclasses import replace

from nndump.core.profile import Profile, Run, Span
from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.columns import Columns, Row, column_key, has_table
from nndump.formats.profiles.source import Format, Source, cut_short
from nndump.formats.profiles.tflm_log import event_span, events_profile, overflow_warnings

_EVENT_COLUMNS = ("event", "tag", "ticks")
_TOTAL_TITLE = re.compile(r"(Total ticks)[a-z ]*", re.IGNORECASE)  # It goes on as a sentence.
_TOTAL = "total number of ticks"


def _sums_header(source: Source, line: LogLine) -> Columns | None:
    return Columns.of(source, _TOTAL_TITLE.sub("ticks", line.text), ("uniquetag", "ticks"), "uniquetag")


def _ticks(columns: Columns, row: Row | None) -> str | None:
    if row is None or row.may_be_cut("ticks"):
        return None
    value = columns.count(row, "ticks") or columns.signed(row, "ticks")
    return None if value is None or value != int(value) else str(int(value))


def _read(source: Source) -> Profile:
    headed = has_table(source, _EVENT_COLUMNS)
    # Sums for each tag repeat the events, so they count only where those are not printed.
    if not headed and _has_sums(source):
        return _read_sums(source)
    events, warnings = [], []
    columns = None if headed else Columns(source, _EVENT_COLUMNS, free="tag")
    for line in source.lines:
        if (header := Columns.of(source, line.text, _EVENT_COLUMNS, "tag")) or _sums_header(source, line):
            columns = header
        elif columns:
            row = columns.row(line)
            ticks = _ticks(columns, row)
            if row and ticks and row.cells["event"][-1:].isdigit():  # A logger's prefix may come first.
                events.append(event_span(row.cells["tag"], ticks))
            elif not line.ended and (columns.resembles_row(line) or line.text.strip(' ",').isdigit()):
                warnings.append(cut_short(line))
            elif columns.resembles_row(line):
                source.leave_out(line)
    return events_profile(FORMAT.name, source, events, {}, warnings, cut=bool(warnings))


def _read_sums(source: Source) -> Profile:
    tables: list[Run] = []
    rows: list[Span] = []
    columns = None
    warnings = overflow_warnings(source)
    for line in source.lines:
        if header := _sums_header(source, line):
            tables += [Run(tuple(rows), incomplete=True)] if rows else []
            columns, rows = header, []
        elif columns:
            row = columns.row(line)
            ticks = _ticks(columns, row)
            if row and ticks and column_key(row.cells["uniquetag"]).endswith(column_key(_TOTAL)):
                tables.append(Run(tuple(rows), reported=event_span(_TOTAL, ticks).value))
                columns, rows = None, []
            elif row and ticks:
                rows.append(event_span(row.cells["uniquetag"].rpartition(" ")[2], ticks))
            elif not line.ended:
                warnings.append(cut_short(line))
            elif row or columns.resembles_row(line):
                source.leave_out(line)
    tables += [Run(tuple(rows), incomplete=True)] if rows else []
    runs = [_own_share(table, before, warnings) for before, table in zip([Run(), *tables], tables, strict=False)]
    return Profile(FORMAT.name, "ticks", tuple(runs), {"per_tag": True}, tuple(dict.fromkeys(warnings)))


def _own_share(table: Run, before: Run, warnings: list[str]) -> Run:
    """Each call adds to the sums of the one before, but not to the total, which shows whether that happened."""
    if table.reported is None or _matches_total(table):
        return table
    earlier = {span.name: span.value or 0 for span in before.layers}
    layers = [replace(span, value=((span.value or 0) - earlier.get(span.name, 0)) % 2**32) for span in table.layers]
    if _matches_total(own := replace(table, layers=tuple(layers))):
        warnings.append("the sums for each tag grow from one table to the next, so the earlier table is subtracted.")
        return own
    warnings.append("the sums for each tag do not add up to the total: they include earlier runs, or lines are lost.")
    return replace(table, incomplete=True)


def _matches_total(table: Run) -> bool:
    return (sum(span.value or 0 for span in table.layers) - (table.reported or 0)) % 2**32 == 0


def _has_sums(source: Source) -> bool:
    return "uniquetag" in source.squeezed and any(_sums_header(source, line) for line in source.lines)


FORMAT = Format("tflm-csv", lambda source: has_table(source, _EVENT_COLUMNS) or _has_sums(source), _read)
