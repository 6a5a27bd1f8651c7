"""What a profiler measured, the same whatever printed it. Values keep their source's unit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""The units of time. The others, `cycles` and `ticks`, become time only with a clock."""

WORK = ("MACs", "ops")
"""The units of a profile that counts arithmetic, and has timed nothing."""


@dataclass(frozen=True)
class Counter:
    """A count of events. It is never added to a duration, nor to another counter."""

    name: str
    value: float
    unit: str = "events"
    slot: int | None = None  # This and the next are for a PMU's counters.
    event: int | None = None
    statistics: Mapping[str, float] = field(default_factory=dict, compare=False)  # Where `value` is a mean.


@dataclass(frozen=True)
class Span:
    """A layer, or anything else that took time, in one inference."""

    name: str
    value: float | None  # Its own cost. None if it never finished, or was not measured.
    type: str = ""  # In the source's spelling.
    backend: str = ""
    guid: int | None = None  # As the source claims it, which may be no layer's.
    operator: int | None = None  # Its index in the .tflite model, where the source says.
    start: float | None = None
    wall: float | None = None  # From start to end, where that is not `value`.
    waiting: float = 0  # The part of `wall` that was spent waiting for the GPU.
    conversion: float = 0  # Spent around it on converting its data, in no layer of the profile.
    encloses: bool = False  # `value` includes other layers of the run, so no sum may count it.
    kernels: tuple["Span", ...] = ()  # This and the next are parts of it, and are never added to it.
    children: tuple["Span", ...] = ()
    counters: tuple[Counter, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # What only this source has, by its name in the JSON.


@dataclass(frozen=True)
class Run:
    """One inference, or one report where the source averages."""

    layers: tuple[Span, ...] = ()  # In the order in which they ran.
    counters: tuple[Counter, ...] = ()
    reported: float | None = None  # The total as the source printed it. It may rightly differ from `sum`.
    wrapped: bool = False  # `reported` overflowed, and is no duration.
    warmup: bool = False
    incomplete: bool = False
    tree: Span | None = None  # The whole inference with all that is nested in it, where the source has start times.
    totals: Mapping[str, Any] = field(default_factory=dict)  # Further figures for the whole run.
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sum(self) -> float | None:
        """The layers' costs added up; None if there are none."""
        values = [layer.value for layer in self.layers if layer.value is not None and not layer.encloses]
        return round(sum(values), 9) if values else None

    @property
    def signature(self) -> tuple[str, ...]:
        """Equal for runs of the same network."""
        return tuple(layer.name for layer in self.layers)


@dataclass(frozen=True)
class Profile:
    format: str
    unit: str  # Of every span and total.
    runs: tuple[Run, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    path: Path | None = None
    cycles_of: str = ""  # CPU, NPU or accelerator: whose clock the cycles are of, where the source says.
    estimated: bool = False  # By a compiler or a simulator, and not measured.
