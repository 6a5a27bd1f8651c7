"""TFLite Micro's `MicroProfiler::Log()`."""

import re
from dataclasses import replace

from nndump.core.profile import Profile, Run, Span
from nndump.formats.profiles.repeats import operator_span, split_runs, without_reprints
from nndump.formats.profiles.source import INTEGER, Format, Source, cut_short

_EVENT = re.compile(rf"([^\s\ufffd]{{1,100}}) took ({INTEGER}) ticks \(({INTEGER}) ms\)(\.?)")
_BEGUN = re.compile(r" took(?: -?\d*(?: t|$)|$)")
_OPERATOR = re.compile(r"[A-Z][A-Z0-9_]*|ethos-u|TFLite_\w+|Signal[A-Z]\w+")


def event_span(tag: str, printed: str) -> Span:
    """Some builds print the 32-bit ticks as signed. An event that never ended has all bits set."""
    ticks = int(printed) % 2**32 if printed.startswith("-") else int(printed)
    return operator_span(tag, None if ticks == 2**32 - 1 else ticks)


def overflow_warnings(source: Source) -> list[str]:
    full = re.search(r"total number of events exceeded the maximum of (\d{1,9})\.", source.text)
    return [f"the profiler filled its {full[1]} events and aborted; call ClearEvents() after each run."] if full else []


def events_profile(
    name: str, source: Source, events: list[Span], wrappers: dict[int, Span], warnings: list[str], cut: bool
) -> Profile:
    """Runs from events in print order. `wrappers` time whole runs, and are keyed by the event that follows them."""
    known = set(source.operators)
    places = [at for at, event in enumerate(events) if event.name in known or _OPERATOR.fullmatch(event.name)]
    places = places or list(range(len(events)))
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
        {"name": tag, "value": value, "unit": "ticks"}
        for tag, value in dict.fromkeys((e.name, e.value) for e in others)
    ]
    warnings += overflow_warnings(source)
    return Profile(name, "ticks", tuple(without_reprints(runs)), {"other_events": listed}, tuple(warnings))


def _wrapper_of(run: Run, wrappers: dict[int, Span], places: range) -> float | None:
    """Take the wrapper at these places that times this run alone, as `RunNIterations(1)` does."""
    for place in places:
        wrapper = wrappers.get(place)
        if wrapper and not re.search(r"\((?!1\))\d+\)", wrapper.name) and (wrapper.value or 0) >= (run.sum or 0):
            return wrappers.pop(place).value
    return None


def _read(source: Source) -> Profile:
    events: list[Span] = []
    wrappers: dict[int, Span] = {}
    warnings, no_rate = [], False
    for line in source.lines:
        if " took" not in line.text:
            continue
        if not (found := _EVENT.search(line.text)):
            warnings += [cut_short(line)] if line is source.lines[-1] and _BEGUN.search(line.text) else []
        elif found[4] or _OPERATOR.fullmatch(found[1]):
            events.append(event_span(found[1], found[2]))
            no_rate |= int(found[2]) > 0 and int(found[3]) == 1000 * int(found[2])
        elif line.ended or found[1].endswith(")"):  # Otherwise the full stop may have been cut off.
            wrappers[len(events)] = event_span(found[1], found[2])
    cut = bool(warnings)
    if no_rate:
        warnings.append("this port's ticks_per_second() is 0, so the ms in the log mean nothing; pass --clock.")
    if not events:
        runs = tuple(Run(reported=wrapper.value) for wrapper in wrappers.values())
        return Profile(FORMAT.name, "ticks", runs, warnings=tuple(warnings))
    return events_profile(FORMAT.name, source, events, wrappers, warnings, cut)


FORMAT = Format("tflm-log", lambda source: bool(re.search(r" took -?\d+ ticks", source.text)), _read)
