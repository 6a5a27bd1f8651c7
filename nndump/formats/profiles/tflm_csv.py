"""TFLite Micro's `LogCsv()` and `LogTicksPerTagCsv()`."""

import re
from dataclasses import replace

from nndump.core.profile import Profile, Run, Span
from nndump.formats.profiles.source import INTEGER, Format, Source, cut_short
from nndump.formats.profiles.tflm_log import event_span, events_profile, overflow_warnings

_COMMA = r'"? {0,3}, {0,3}"? ?'
_EVENTS_HEADER = re.compile(rf"Event{_COMMA}Tag{_COMMA}Ticks", re.IGNORECASE)
_TAGS_HEADER = re.compile(rf"Unique Tag{_COMMA}Total ticks", re.IGNORECASE)
# Tags are never quoted, and may hold commas.
_EVENT = re.compile(rf'(?:^|\s)"?\d{{1,9}}{_COMMA}([^"]{{1,100}}?){_COMMA}({INTEGER})"?,*$')
_TAG = re.compile(rf'"?(total number of ticks|[^\s"]{{1,100}}){_COMMA}({INTEGER})"?,*$')


def _read(source: Source) -> Profile:
    # Sums for each tag repeat the events, so they count only where those are not printed.
    if not _EVENTS_HEADER.search(source.text) and _TAGS_HEADER.search(source.text):
        return _read_sums(source)
    events, warnings = [], []
    inside = not _EVENTS_HEADER.search(source.text)
    for line in source.lines:
        if _EVENTS_HEADER.search(line.text) or _TAGS_HEADER.search(line.text):
            inside = bool(_EVENTS_HEADER.search(line.text))
        elif inside and not line.ended and re.match(r'\s*"?\d+"?(?:,|$)', line.text):
            warnings.append(cut_short(line))
        elif inside and line.ended and (row := _EVENT.search(line.text)):
            events.append(event_span(row[1], row[2]))
        elif inside and re.match(r'\s*"?\d+"?,', line.text):
            warnings.append(f"line {line.number} does not end in a whole number of ticks, so it is left out.")
    return events_profile(FORMAT.name, source, events, {}, warnings, cut=bool(warnings))


def _read_sums(source: Source) -> Profile:
    tables: list[Run] = []
    rows: list[Span] | None = None
    warnings = overflow_warnings(source)
    for line in source.lines:
        if _TAGS_HEADER.search(line.text):
            tables += [Run(tuple(rows), incomplete=True)] if rows else []
            rows = []
        elif rows is not None and not line.ended:
            warnings.append(cut_short(line))
        elif rows is not None and (row := _TAG.search(line.text)):
            span = event_span(row[1], row[2])
            if row[1] == "total number of ticks":
                tables.append(Run(tuple(rows), reported=span.value))
                rows = None
            else:
                rows.append(span)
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


def _recognises(source: Source) -> bool:
    return bool(_EVENTS_HEADER.search(source.text) or _TAGS_HEADER.search(source.text))


FORMAT = Format("tflm-csv", _recognises, _read)
