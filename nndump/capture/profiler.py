"""Times Python code, in a form that `profile` reads."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ContextDecorator, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol

from nndump.core import NndumpError, limits
from nndump.core.profile import Counter, Profile, Run, Span
from nndump.formats.files import atomic_write
from nndump.formats.profiles.recorded import recorded_profile, recorded_run, write_recorded


class Accelerator(Protocol):
    """A device with counters of its own."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def counters(self) -> Mapping[str, float]:
        """What it counted between the last `start` and `stop`."""


@dataclass(eq=False)
class _Event:
    span: Span  # Its name and identity; the times are below, in nanoseconds.
    start: int | None = None
    end: int | None = None
    children: deque["_Event"] = field(default_factory=deque)
    counters: dict[tuple[str, str], float] = field(default_factory=dict)
    warmup: bool = False  # This and the next are for the root of a run.
    incomplete: bool = False


class _Block(ContextDecorator):
    """A run or a span. It looks at the switch as it is entered, so a function can be decorated while that is off."""

    def __init__(self, profiler: "Profiler", record: Callable[..., AbstractContextManager[None]], *given: Any) -> None:
        self._profiler, self._record, self._given = profiler, record, given

    def _recreate_cm(self) -> "_Block":
        return _Block(self._profiler, self._record, *self._given)

    def __enter__(self) -> None:
        self._recording = self._record(*self._given) if self._profiler.enabled else None
        if self._recording:
            self._recording.__enter__()
        else:
            self._profiler._enter_unrecorded()

    def __exit__(self, *error: Any) -> None:
        if self._recording:
            self._recording.__exit__(*error)
        else:
            self._profiler._unrecorded -= 1


class Profiler:
    """Records nested spans and counters. Use one for each thread.

    It keeps at most `max_events` runs and spans: the first, or with `keep="last"` the latest. The rest are counted in
    `dropped`, and the profile says so. While `enabled` is false it records nothing, reads no clock and leaves the
    accelerator alone. `clock` returns nanoseconds.
    """

    def __init__(
        self,
        *,
        max_events: int = 100_000,
        accelerator: Accelerator | None = None,
        clock: Callable[[], int] = time.perf_counter_ns,
        enabled: bool = True,
        keep: Literal["first", "last"] = "first",
    ) -> None:
        if max_events < 1:
            raise NndumpError(f"max_events is {max_events}; it must be at least 1.")
        if keep not in ("first", "last"):
            raise NndumpError(f"keep is {keep!r}; it must be 'first' or 'last'.")
        self.enabled = enabled
        self.dropped = 0
        self._keep = keep
        self._unrecorded = 0  # Open blocks that began while it was off.
        self._max_events = max_events
        self._accelerator = accelerator
        self._accelerating = False
        self._clock = clock
        self._origin = clock()
        self._kept = 0
        self._runs: deque[_Event] = deque()
        self._open: list[_Event] = []
        self._loose: _Event | None = None  # The run of spans that were opened outside `run`.
        self._first_name: str | None = None  # Of that run's first span, which may have been dropped.

    def run(self, *, warmup: bool = False) -> _Block:
        """One inference. Without it, a new run starts whenever the first span's name comes round again."""
        return _Block(self, self._record_run, warmup)

    def span(
        self, name: str, *, type: str = "", backend: str = "", guid: int | None = None, accelerated: bool = True
    ) -> _Block:
        """Time a block. `guid` is the layer's node in the network's DOT.

        The accelerator, if there is one, is started and stopped around the outermost span that is `accelerated`,
        and that span gets its counters.
        """
        return _Block(self, self._record_span, name, type, backend, guid, accelerated)

    def count(self, name: str, value: float = 1, *, unit: str = "events") -> None:
        """Add to a counter of the innermost open span, or else of the run."""
        if self.enabled:
            _add(self._open[-1] if self._open else self._loose_run(None), name, value, unit)

    def result(self) -> Profile:
        """What has been recorded so far. `nndump.profile` takes the Profiler itself, too."""
        runs = [self._finished(root) for root in self._runs]
        return recorded_profile(runs, self._max_events, self.dropped, self._keep)

    def save(self, path: str | PathLike[str], *, force: bool = False) -> None:
        """Write a file for `nndump profile`."""
        with atomic_write(Path(path), force=force) as file:
            write_recorded(file, self.result())

    @contextmanager
    def _record_run(self, warmup: bool) -> Iterator[None]:
        if self._open:
            raise NndumpError("a run cannot start inside a span or another run.")
        self._loose = None
        with self._timed(self._new_run(warmup)):
            yield

    @contextmanager
    def _record_span(self, name: str, kind: str, backend: str, guid: int | None, accelerated: bool) -> Iterator[None]:
        if len(self._open) >= limits.MAX_NESTING:
            raise NndumpError(f"span {name} is nested deeper than {limits.MAX_NESTING}.")
        event = _Event(Span(str(name), None, kind, backend, None if guid is None else int(guid)))
        parent = self._open[-1] if self._open else self._loose_run(event.span.name)
        if self._has_room(self._root()):
            parent.children.append(event)
        else:
            self._root().incomplete = True
        with self._accelerated(event) if accelerated else nullcontext(), self._timed(event):
            yield

    def _enter_unrecorded(self) -> None:
        self._unrecorded += 1
        if self._open:
            self._root().incomplete = True
        else:
            self._loose = None  # What follows the gap is no part of the run before it.

    def _has_room(self, current: _Event | None) -> bool:
        if self._kept == self._max_events and self._keep == "last":
            self._drop_oldest(current)
        if self._kept == self._max_events:
            self.dropped += 1
            return False
        self._kept += 1
        return True

    def _drop_oldest(self, current: _Event | None) -> None:
        """A whole run if there is an earlier one, since half a run is of no use. Else a span that has ended."""
        if self._runs and self._runs[0] is not current:
            events = self._runs
        else:
            holders = (event.children for event in (current, *self._open) if event)
            events = next((children for children in holders if children and children[0] not in self._open), deque())
            self._root().incomplete = True
        if events:
            lost = _size(events.popleft())
            self._kept -= lost
            self.dropped += lost

    def _new_run(self, warmup: bool) -> _Event:
        root = _Event(Span("inference", None), warmup=warmup)
        if self._has_room(None):
            self._runs.append(root)
        return root

    def _loose_run(self, name: str | None) -> _Event:
        if self._loose is None or (name is not None and name == self._first_name):
            self._loose, self._first_name = self._new_run(False), None
            self._loose.incomplete = self._unrecorded > 0  # It was switched on in the middle of a run.
        if self._first_name is None:
            self._first_name = name
        return self._loose

    def _root(self) -> _Event:
        return self._loose or self._open[0]

    @contextmanager
    def _timed(self, event: _Event) -> Iterator[None]:
        self._open.append(event)
        event.start = self._clock()
        try:
            yield
            event.end = self._clock()  # A block that raised did not finish, and has no duration.
        finally:
            self._open.pop()

    @contextmanager
    def _accelerated(self, event: _Event) -> Iterator[None]:
        if self._accelerator is None or self._accelerating:
            yield
            return
        self._accelerator.start()
        self._accelerating = True
        try:
            yield
        finally:
            self._accelerating = False
            self._accelerator.stop()
        for name, value in self._accelerator.counters().items():
            _add(event, name, value, "events")

    def _finished(self, root: _Event) -> Run:
        if root.start is None and root.children:
            root = replace(root, start=root.children[0].start, end=root.children[-1].end)
        tree = self._span(root)
        return recorded_run(tree, warmup=root.warmup, incomplete=root.incomplete or not _all_ended(root))

    def _span(self, event: _Event) -> Span:
        start = self._origin if event.start is None else event.start
        return replace(
            event.span,
            start=(start - self._origin) / 1000,
            value=None if event.end is None else (event.end - start) / 1000,
            children=tuple(self._span(child) for child in event.children),
            counters=tuple(Counter(name, value, unit) for (name, unit), value in event.counters.items()),
        )


def _size(event: _Event) -> int:
    return 1 + sum(map(_size, event.children))


def _all_ended(event: _Event) -> bool:
    return event.end is not None and all(_all_ended(child) for child in event.children)


def _add(event: _Event, name: str, value: float, unit: str) -> None:
    if not math.isfinite(value):
        raise NndumpError(f"counter {name} cannot count {value}.")
    # numpy's scalars are no JSON, and a cycle count may have more digits than a float.
    number = int(value) if value == int(value) else float(value)
    event.counters[name, unit] = event.counters.get((name, unit), 0) + number
