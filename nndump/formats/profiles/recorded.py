"""The JSON that nndump's own Profiler writes: one tree of spans for each run, in microseconds."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, BinaryIO

from nndump.core import FormatError, limits
from nndump.core.profile import Counter, Profile, Run, Span
from nndump.core.wording import count
from nndump.formats.profiles.source import Format, Source

NAME = "nndump"


def recorded_run(tree: Span, *, warmup: bool, incomplete: bool) -> Run:
    """Every span under `tree` is a layer that costs what its children leave, so that nesting counts nothing twice."""
    layers = tuple(layer for child in tree.children for layer in _flattened(child, ""))
    return Run(layers, tree.counters, tree.value, warmup=warmup, incomplete=incomplete, tree=tree)


def recorded_profile(runs: list[Run], max_events: int, dropped: int, keep: str) -> Profile:
    if not dropped:
        return Profile(NAME, "us", tuple(runs))
    overflow: dict[str, Any] = {"max_events": max_events, "count": dropped}
    loss = f"{dropped:,} more were lost; raise max_events"
    if keep == "last":
        overflow["keep"], loss = keep, f"kept the last, dropping {dropped:,}"
    warning = f"the buffer of {count(max_events, 'event')} was full, and {loss}."
    return Profile(NAME, "us", tuple(runs), {"overflow": overflow}, (warning,))


def _flattened(span: Span, prefix: str) -> Iterator[Span]:
    inner = sum(child.value or 0 for child in span.children)
    own = None if span.value is None else round(max(span.value - inner, 0), 3)
    yield replace(span, name=prefix + span.name, value=own, wall=span.value if span.children else None, children=())
    for child in span.children:
        yield from _flattened(child, f"{prefix}{span.name}/")


def write_recorded(file: BinaryIO, profile: Profile) -> None:
    runs = [
        {"warmup": run.warmup, "incomplete": run.incomplete, **_span_json(run.tree)} for run in profile.runs if run.tree
    ]
    document = {"nndump_profile": 1, "unit": profile.unit, **profile.details, "runs": runs}
    file.write(json.dumps(document, indent=1).encode() + b"\n")


def _span_json(span: Span) -> dict[str, Any]:
    optional = {
        "type": span.type,
        "backend": span.backend,
        "guid": span.guid,
        "counters": [{key: asdict(counter)[key] for key in ("name", "value", "unit")} for counter in span.counters],
        "spans": [_span_json(child) for child in span.children],
    }
    given = {key: value for key, value in optional.items() if value not in ("", None, [])}
    return {"name": span.name, "start": span.start, "duration": span.value, **given}


def _read(source: Source) -> Profile:
    try:
        document = json.loads(source.text)
        if document["nndump_profile"] != 1:
            raise source.error("was written by a later nndump; upgrade to read it.")
        runs = [
            recorded_run(_span(run, 0), warmup=bool(run["warmup"]), incomplete=bool(run["incomplete"]))
            for run in document["runs"]
        ]
        overflow = document.get("overflow", {"max_events": 0, "count": 0})
        most, dropped = int(_number(overflow["max_events"])), int(_number(overflow["count"]))
        return recorded_profile(runs, most, dropped, overflow.get("keep", "first"))
    except json.JSONDecodeError as error:
        raise FormatError(source.path, "is cut short or damaged; record it again.", f"line {error.lineno}") from error
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise source.error(f"is not as the Profiler wrote it ({type(error).__name__}: {error}).") from error


def _span(item: Any, depth: int) -> Span:
    if depth > limits.MAX_NESTING:
        raise ValueError(f"spans nest deeper than {limits.MAX_NESTING}")
    return Span(
        str(item["name"]),
        None if item["duration"] is None else _number(item["duration"]),
        type=str(item.get("type", "")),
        backend=str(item.get("backend", "")),
        guid=int(_number(item["guid"])) if "guid" in item else None,
        start=_number(item["start"]),
        children=tuple(_span(child, depth + 1) for child in item.get("spans", ())),
        counters=tuple(Counter(str(c["name"]), _number(c["value"]), str(c["unit"])) for c in item.get("counters", ())),
    )


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value) or abs(value) > 2**64:
        raise ValueError(f"{value!r:.40} is no measurement")
    return value


FORMAT = Format(NAME, lambda source: bool(re.match(r'\s*\{\s*"nndump_profile"', source.text)), _read)
