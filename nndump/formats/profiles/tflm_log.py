"""TFLite Micro's `MicroProfiler::Log()`, in ticks, and NXP's port of it, in microseconds."""

import collections
import re
from dataclasses import replace

from nndump.core.profile import Profile, Run, Span
from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.repeats import operator_span, split_runs, without_reprints
from nndump.formats.profiles.source import DECIMAL, INTEGER, Format, Source, cut_short

_TAG = r"([^\s\ufffd]{1,100})"
_EVENT = re.compile(rf"{_TAG} took ({INTEGER}) ticks(?: \(({INTEGER}) ms\)(\.?)|\.?$)")
_TIMED_EVENT = re.compile(rf"{_TAG} took (\d{{1,20}}) ?us\b")
_BEGUN = re.compile(r" took(?: -?\d*(?: [tu]|$)|$)")
_OPERATOR = re.compile(r"[A-Z][A-Z0-9_]*|ethos-u|TFLite_\w+|Signal[A-Z]\w+|Neutron[A-Z]\w+")
_RECORD_LIKE = re.compile(rf"(?:^|\s)(?:{_OPERATOR.pattern}) took\b|took.{{0,30}}ticks|\d ticks \(")
_APPLICATION = re.compile(
    r"(?i:init|setup|alloc|invoke|inferenc|instanti|iteration|benchmark|interpreter|model|total|prepare|(?<![a-z])load)"
    r"|(?:^|(?<=[a-z_]))Run(?![a-z])|^run|(?i:^(?:pre|post)_?process)|::|\("
)
_LOOP = re.compile(r"\bloop \d{1,9}:$")
_LOOP_TOTAL = re.compile(rf"\brun ms: ({DECIMAL}) index")
_WRAPPER_SLACK = 1.1  # An event around a whole inference takes at most this much more than the operators in it.


def event_span(tag: str, printed: str) -> Span:
    """Some builds print the 32-bit ticks as signed. An event that never ended has all bits set."""
    ticks = int(printed) % 2**32 if printed.startswith("-") else int(printed)
    return operator_span(tag, None if ticks == 2**32 - 1 else ticks)


def overflow_warnings(source: Source) -> list[str]:
    full = re.search(r"total number of events exceeded the maximum of (\d{1,9})\.", source.text)
    return [f"the profiler filled its {full[1]} events and aborted; call ClearEvents() after each run."] if full else []


def _operator_names(events: list[Span], known: set[str]) -> set[str]:
    """The names that are surely of operators, and without a model those of custom operators too.

    A custom operator may be called anything. It is told from an event of the application by its words, by running in
    every inference, and by not taking just as long as all the operators together.
    """
    counts = collections.Counter(event.name for event in events)
    sure = {name for name in counts if name in known or _OPERATOR.fullmatch(name)}
    if known & sure:
        return sure
    ticks: dict[str, float] = collections.defaultdict(float)
    for event in events:
        ticks[event.name] += event.value or 0
    rarest = min((counts[name] for name in sure), default=0)
    custom = {name for name in counts.keys() - sure if not _APPLICATION.search(name) and counts[name] >= rarest}
    whole = sum(ticks[name] for name in sure | custom)
    around = {
        name for name in custom if 0 < whole - ticks[name] <= ticks[name] <= _WRAPPER_SLACK * (whole - ticks[name])
    }
    return sure | (custom - around)


def events_profile(
    name: str,
    source: Source,
    events: list[Span],
    wrappers: dict[int, Span],
    warnings: list[str],
    cut: bool,
    unit: str = "ticks",
) -> Profile:
    """Runs from events in print order. `wrappers` time whole runs, and are keyed by the event that follows them."""
    operators = _operator_names(events, set(source.operators))
    places = [at for at, event in enumerate(events) if event.name in operators] or list(range(len(events)))
    # An application's events look like operators. Those that lie between the operators of one run are custom ones.
    runs, others, done, end = [], [], 0, 0
    for run in split_runs([events[at] for at in places], source.operators, cut=cut):
        first, last = places[done], places[done + len(run.layers) - 1]
        others += events[end:first]
        reported = _wrapper_of(run, wrappers, range(end, first + 1))
        runs.append(replace(run, layers=tuple(events[first : last + 1]), reported=reported))
        done, end = done + len(run.layers), last + 1
    if len(runs) == 1 and runs[0].reported is None:
        runs[0] = replace(runs[0], reported=_wrapper_of(runs[0], wrappers, range(end, len(events) + 1)))
    others += [*events[end:], *wrappers.values()]
    listed = [
        {"name": tag, "value": value, "unit": unit} for tag, value in dict.fromkeys((e.name, e.value) for e in others)
    ]
    warnings += overflow_warnings(source)
    return Profile(name, unit, tuple(without_reprints(runs)), {"other_events": listed}, tuple(warnings))


def _wrapper_of(run: Run, wrappers: dict[int, Span], places: range) -> float | None:
    """Take the wrapper at these places that times this run alone, as `RunNIterations(1)` does."""
    for place in places:
        wrapper = wrappers.get(place)
        if wrapper and not re.search(r"\((?!1\))\d+\)", wrapper.name) and (wrapper.value or 0) >= (run.sum or 0):
            return wrappers.pop(place).value
    return None


def _unread(source: Source, line: LogLine, warnings: list[str]) -> None:
    if line is source.lines[-1] and _BEGUN.search(line.text):
        warnings.append(cut_short(line))
    elif _RECORD_LIKE.search(line.text):
        source.leave_out(line)


def _read_ticks(source: Source) -> Profile:
    events: list[Span] = []
    wrappers: dict[int, Span] = {}
    warnings: list[str] = []
    no_rate = False
    # Where operators end in a full stop, what lacks one is a benchmark's own line. Early releases print none.
    stops = " ms)." in source.text
    for line in source.lines:
        if "took" not in line.text and "ticks" not in line.text:
            continue
        records = list(_EVENT.finditer(line.text))
        if len(records) < max(line.text.count(" took "), 1):
            _unread(source, line, warnings)
        for tag, ticks, milliseconds, stop in (record.groups() for record in records):
            if stop or _OPERATOR.fullmatch(tag) or not (stops or _APPLICATION.search(tag)):
                events.append(event_span(tag, ticks))
                no_rate |= int(ticks) > 0 and int(milliseconds or 0) == 1000 * int(ticks)
            elif line.ended or tag.endswith(")"):
                wrappers[len(events)] = event_span(tag, ticks)
            else:  # The full stop may have been cut off.
                events.append(event_span(tag, ticks))
    cut = bool(warnings)
    if no_rate:
        warnings.append("this port's ticks_per_second() is 0, so the ms in the log mean nothing; pass --clock.")
    if not events:
        runs = tuple(Run(reported=wrapper.value) for wrapper in wrappers.values())
        return Profile(FORMAT.name, "ticks", runs, warnings=tuple(warnings))
    return events_profile(FORMAT.name, source, events, wrappers, warnings, cut)


def _read_microseconds(source: Source) -> Profile:
    """NXP's model runner opens each inference with `loop N:`, and closes it with its total."""
    loops: list[list[Span]] = [[]]
    totals: dict[int, float] = {}
    warnings: list[str] = []
    for line in source.lines:
        if records := _TIMED_EVENT.findall(line.text):
            loops[-1] += (operator_span(tag, int(time)) for tag, time in records)
        elif _LOOP.search(line.text):
            loops.append([])
        elif total := _LOOP_TOTAL.search(line.text):
            totals[len(loops) - 1] = round(float(total[1]) * 1000, 6)
        if "took" in line.text and len(records) < line.text.count("took"):
            _unread(source, line, warnings)
    if len(loops) == 1:
        return events_profile(FORMAT.name, source, loops[0], {}, warnings, bool(warnings), "us")
    longest = max(map(len, loops))
    runs = [
        Run(
            tuple(layers),
            reported=totals.get(at),
            incomplete=len(layers) < longest or (bool(warnings) and layers is loops[-1]),
        )
        for at, layers in enumerate(loops)
        if layers
    ]
    if any(run.reported and 900 < (run.sum or 0) / run.reported < 1100 for run in runs):
        warnings.append("the layers add up to 1,000 times `run ms`, so their `us` are read as nanoseconds.")
        runs = [
            replace(run, layers=tuple(replace(span, value=(span.value or 0) / 1000) for span in run.layers))
            for run in runs
        ]
    return Profile(FORMAT.name, "us", tuple(runs), warnings=tuple(warnings))


def _in_ticks(source: Source) -> bool:
    return bool(re.search(r" took -?\d+ ticks", source.text))


def _recognises(source: Source) -> bool:
    # Any program may say that something took so many microseconds, so the name must be an operator's.
    return _in_ticks(source) or any(
        _OPERATOR.fullmatch(tag) for tag in re.findall(r"(?<!\S)(\S{1,100}) took \d+ ?us\b", source.text)
    )


FORMAT = Format(
    "tflm-log", _recognises, lambda source: _read_ticks(source) if _in_ticks(source) else _read_microseconds(source)
)
