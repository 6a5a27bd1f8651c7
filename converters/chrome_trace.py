"""A profile in the Trace Event Format, which Perfetto and chrome://tracing open."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nndump.analysis.timing.results import LayerTime, Timing
from nndump.api.converters import Converter
from nndump.core.profile import PER_SECOND, Run, Span
from nndump.formats.files import atomic_write

Event = dict[str, Any]
_LAYERS, _GPU = 1, 2


class _Timeline:
    """Times are whole nanoseconds until they are written, since Perfetto drops a slice that outlasts its parent."""

    def __init__(self, timing: Timing) -> None:
        rate = PER_SECOND.get(timing.profile.unit) or timing.clock_hz
        self.timed = rate is not None
        self.events: list[Event] = []
        self._timing = timing
        self._scale = 1e9 / (rate or 1e6)
        self._origin = min(
            (run.tree.start for run in timing.profile.runs if run.tree and run.tree.start is not None), default=0
        )
        self._rows: Mapping[int, LayerTime] = {}
        self._end = self._gpu_free = 0

    def add_run(self, number: int, run: Run) -> None:
        joined = run.signature == tuple(row.name for row in self._timing.layers)
        self._rows = (
            {id(span): row for span, row in zip(run.layers, self._timing.layers, strict=True)} if joined else {}
        )
        # Without start times, layers are laid end to end.
        layers = tuple(span for span in run.layers if not span.encloses)
        root = run.tree or Span("", max(run.sum or 0, 0 if run.wrapped else run.reported or 0), children=layers)
        state = " (warm-up)" if run.warmup else " (incomplete)" if run.incomplete else ""
        details = {"status": run.details["status"]} if "status" in run.details else {}
        root = replace(root, name=f"inference {number}{state}", counters=run.counters, details=details)
        self._end = self._add(root, self._end, math.inf)

    def _ns(self, value: float | None) -> int:
        return round((value or 0) * self._scale)

    def _add(self, span: Span, earliest: int, latest: float) -> int:
        """Add a span and all in it, between these times. Returns its end."""
        start = earliest if span.start is None else max(earliest, self._ns(span.start - self._origin))
        start = int(min(start, latest))
        length = span.value if span.wall is None else span.wall
        limit = latest if length is None else min(start + self._ns(length), latest)
        row = self._rows.get(id(span))
        event = self._slice(
            row.label if row else span.name, _LAYERS, start, span.type or "event", _arguments(span, row)
        )
        for counter in span.counters:
            self.events.append(
                {"name": counter.name, "ph": "C", "pid": 1, "ts": start / 1000, "args": {counter.unit: counter.value}}
            )
        position = start
        if span.backend == "GpuAcc":
            self._add_gpu_kernels(span, start)
        for child in span.children + (() if span.backend == "GpuAcc" else span.kernels):
            position = self._add(child, position, limit)
        end = position if length is None else int(limit)
        event["dur"] = (end - start) / 1000
        return end

    def _add_gpu_kernels(self, span: Span, queued: int) -> None:
        """The profile has no start times for kernels. They run in order, and not before they are queued."""
        for kernel in (kernel for kernel in span.kernels if kernel.value):
            start = max(self._gpu_free, queued)
            row = self._rows.get(id(span))
            event = self._slice(kernel.name, _GPU, start, "kernel", {"layer": row.label if row else span.name})
            event["dur"] = self._ns(kernel.value) / 1000
            self._gpu_free = start + self._ns(kernel.value)

    def _slice(self, name: str, track: int, start: int, category: str, arguments: dict[str, Any]) -> Event:
        event = {
            "name": name,
            "cat": category,
            "ph": "X",
            "pid": 1,
            "tid": track,
            "ts": start / 1000,
            "args": arguments,
        }
        self.events.append(event)
        return event


def _arguments(span: Span, row: LayerTime | None) -> dict[str, Any]:
    known = {"backend": row.backend, "guid": row.guid, "shape": row.shape, "macs": row.macs} if row else {}
    found = {**span.details, **known, "waiting": span.waiting or None, "unfinished": span.value is None or None}
    return {name: value for name, value in found.items() if value not in (None, "")}


def _names(timing: Timing, timeline: _Timeline) -> Iterator[Event]:
    profile = timing.profile
    title = profile.path.name if profile.path else profile.format
    scale = "" if timeline.timed else f" (1 us stands for one of its {profile.unit})"
    yield {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": title + scale}}
    placed = any(run.tree and run.tree.start is not None for run in profile.runs)
    tracks = {_LAYERS: "Layers" if placed else "Layers (laid end to end)", _GPU: "GPU kernels (starts estimated)"}
    for track in sorted({event["tid"] for event in timeline.events if "tid" in event}):
        yield {"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": tracks[track]}}


def _write(timing: Timing, path: Path, force: bool) -> list[Path]:
    timeline = _Timeline(timing)
    for number, run in enumerate(timing.profile.runs):
        timeline.add_run(number, run)
    document = {"traceEvents": [*_names(timing, timeline), *timeline.events], "displayTimeUnit": "ms"}
    with atomic_write(path, force=force) as file:
        file.write(json.dumps(document, allow_nan=False).encode() + b"\n")
    return [path]


CONVERTER = Converter((".json", ".trace"), (Timing,), _write)
