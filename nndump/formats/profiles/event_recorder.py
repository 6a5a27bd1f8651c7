"""Ethos-U's profiler through the CMSIS Event Recorder: the binary log, and `eventlist`'s text and JSON."""

import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nndump.core import FormatError
from nndump.core.profile import Counter, Profile, Run, Span
from nndump.formats.profiles.ethosu_events import pmu_counter
from nndump.formats.profiles.repeats import repeats_after
from nndump.formats.profiles.source import Format, Source, cut_short

_OPERATOR, _INITIALIZE, _CLOCK, _PMU_SAMPLE = 0xEF00, 0xFF00, 0xFF03, 0x0000
_HEADER = struct.Struct("<HHQI")  # type, length of what follows it, timestamp, id
_LENGTHS = {1: range(12, 2**15 + 12), 2: (20,), 3: (28,)}
_WORD = r"0x([0-9a-fA-F]{8})"
_PLAIN = re.compile(rf"0x([0-9A-Fa-f]{{4}})\b.{{1,40}}val1={_WORD}, val2={_WORD}")
# The stock description file takes the profiler's id for StartA(0), and its cycles for a line number.
_DESCRIBED = re.compile(rf"StartA\(0\).{{1,60}}File={_WORD}\((-?\d{{1,10}})\)")
_FREQUENCY = re.compile(r"Timestamp Frequency = (\d{1,10})")


class _Record(NamedTuple):
    id: int
    values: tuple[int, ...]


def _profile(name: str, source: Source, records: Iterable[_Record], warnings: list[str]) -> Profile:
    stretches: list[list[Span]] = [[]]
    sample: tuple[Counter, ...] = ()
    frequency = None
    for record in records:
        if record.id == _INITIALIZE:
            frequency = record.values[1]
        elif record.id == _CLOCK:
            frequency = record.values[0]
        elif record.id == _PMU_SAMPLE and len(record.values) == 12:
            events = enumerate(zip(record.values[4::2], record.values[5::2], strict=True))
            sample = tuple(pmu_counter(slot, event, value) for slot, (event, value) in events if event)
        elif record.id == _OPERATOR:
            handle, cycles = record.values[:2]
            if stretches[-1] and handle <= stretches[-1][-1].details["handle"]:
                stretches.append([])
            stretches[-1].append(Span(f"#{handle}", cycles, counters=sample, details={"handle": handle}))
            sample = ()
    runs = _runs([stretch for stretch in stretches if stretch], len(source.operators), warnings)
    return Profile(name, "cycles", tuple(runs), {"timestamp_hz": frequency}, tuple(warnings))


def _runs(stretches: list[list[Span]], operators: int, warnings: list[str]) -> Iterator[Run]:
    """A handle is a slot in the profiler's buffer. It is the operator's index only while the profiler is fresh."""
    longest = max((stretch[-1].details["handle"] + 1 for stretch in stretches), default=0)
    stopped = bool(warnings)
    spans = [span for stretch in stretches for span in stretch]
    if 0 < operators < longest and all(map(_is_unbroken, stretches)) and repeats_after(spans, operators):
        for start in range(0, len(spans), operators):
            layers = [replace(s, name=f"#{at}", operator=at) for at, s in enumerate(spans[start : start + operators])]
            yield Run(tuple(layers), incomplete=len(layers) < operators)
        return
    if any(repeats_after(stretches[0], period) for period in range(1, min(longest // 3, 200) + 1)):
        warnings.append("the times repeat, as if one profiler saw several inferences; pass --model to tell them apart.")
    for stretch in stretches:
        cut = len(stretches) == 1 and stopped
        layers = [replace(span, operator=span.details["handle"]) for span in stretch]
        yield Run(tuple(layers), incomplete=len(stretch) < longest or cut)


def _is_unbroken(stretch: list[Span]) -> bool:
    return bool(stretch[-1].details["handle"] == len(stretch) - 1)


def _is_binary(source: Source) -> bool:
    with source.path.open("rb") as file:
        head = file.read(_HEADER.size)
    return len(head) == _HEADER.size and _is_header(head, 0)


def _is_header(data: bytes, offset: int) -> bool:
    kind, length, _, _ = _HEADER.unpack_from(data, offset)
    return length in _LENGTHS.get(kind, ())


def _binary_records(source: Source, warnings: list[str]) -> Iterator[_Record]:
    data, offset = source.path.read_bytes(), 0
    while offset + _HEADER.size <= len(data):
        if not _is_header(data, offset):
            raise FormatError(
                source.path, "is no Event Recorder record; copy the log in binary mode.", f"byte {offset}"
            )
        kind, length, _, info = _HEADER.unpack_from(data, offset)
        if offset + 4 + length > len(data):
            break
        if kind != 1 or info & 0xFFFF == _PMU_SAMPLE:
            yield _Record(info & 0xFFFF, struct.unpack_from(f"<{(length - 12) // 4}I", data, offset + _HEADER.size))
        offset += 4 + length
    if offset < len(data):
        warnings.append(f"the file stops inside the record at byte {offset}, so that record is left out.")


def _listed(text: str) -> Iterator[_Record]:
    if plain := _PLAIN.search(text):
        yield _Record(int(plain[1], 16), (int(plain[2], 16), int(plain[3], 16)))
    elif described := _DESCRIBED.search(text):
        yield _Record(_OPERATOR, (int(described[1], 16), int(described[2]) % 2**32))
    elif frequency := _FREQUENCY.search(text):
        yield _Record(_CLOCK, (int(frequency[1]),))


def _read_binary(source: Source) -> Profile:
    warnings: list[str] = []
    return _profile(BINARY.name, source, _binary_records(source, warnings), warnings)


def _read_text(source: Source) -> Profile:
    lines, warnings = source.lines, []
    if lines and not lines[-1].ended and not (_PLAIN.search(lines[-1].text) or _DESCRIBED.search(lines[-1].text)):
        warnings = [cut_short(lines[-1])] if lines[-1].text.lstrip()[0].isdigit() else []
        lines = lines[:-1]
    records = []
    for line in lines:
        records += (found := list(_listed(line.text)))
        if not found and re.search(r"0xEF00\b|StartA\(0\) +File|val1=|val2=", line.text):
            source.leave_out(line)
    return _profile(TEXT.name, source, records, warnings)


def _read_json(source: Source) -> Profile:
    events = re.findall(r'"eventProperty"\s*:\s*"([^"]*)",\s*"value"\s*:\s*"([^"]*)"', source.text)
    records = [record for event in events for record in _listed(" ".join(event))]
    stated = len(re.findall(r'"eventProperty"\s*:\s*"(?:0xEF00|StartA\(0\))', source.text))
    lost = stated - sum(record.id == _OPERATOR for record in records)
    warnings = (
        [f"{lost:,} of its {stated:,} operator records are not understood, and are left out."] if lost > 0 else []
    )
    return _profile(JSON.name, source, records, warnings)


def _is_text(source: Source) -> bool:
    return bool(re.search(r"Detailed event list|0xEF00 +val1=|StartA\(0\) +File=", source.text))


BINARY = Format("eventrecorder-binary", _is_binary, _read_binary)
TEXT = Format("eventlist-text", _is_text, _read_text)
JSON = Format("eventlist-json", lambda source: '"eventProperty"' in source.text, _read_json)
