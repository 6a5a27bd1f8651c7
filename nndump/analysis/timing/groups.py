"""Layers added up by type, backend and role, and kernels by name."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from nndump.analysis.timing.results import GroupTime, LayerTime, Spread
from nndump.analysis.timing.units import Units
from nndump.core.profile import Run

_OVERHEAD = {"copy": "copies", "conversion": "conversions", "debug": "Debug layers"}


def _group(
    name: str, number: int, values: Iterable[float], whole: float, units: Units, macs: int | None = None
) -> Iterator[GroupTime]:
    if time := units.spread(values):
        yield GroupTime(name, number, time, time.median / whole if whole else None, macs)


def group_times(
    rows: Sequence[LayerTime], runs: list[Run], units: Units, names: Sequence[str]
) -> tuple[GroupTime, ...]:
    members: dict[str, list[LayerTime]] = defaultdict(list)
    for row, name in zip(rows, names, strict=True):
        if row.time and row.role != "enclosing":
            members[name or "unknown"].append(row)
    sums = {
        name: units.spread(sum(run.layers[row.index].value or 0 for row in group) for run in runs)
        for name, group in members.items()
    }
    whole = sum(time.median for time in sums.values() if time)
    groups = [
        GroupTime(
            name,
            _nodes(group, runs[0]),
            time,
            time.median / whole if whole else None,
            sum_known(row.macs for row in group),
        )
        for name, group in members.items()
        if (time := sums[name])
    ]
    return _slowest_first(groups) if any(names) else ()


def _nodes(rows: Sequence[LayerTime], run: Run) -> int:
    """A row of a table by type says how many it stands for."""
    return sum(run.layers[row.index].details.get("count", 1) for row in rows)


def sum_known(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _slowest_first(groups: Iterable[GroupTime]) -> tuple[GroupTime, ...]:
    return tuple(sorted(groups, key=lambda group: -group.time.median))


def kernel_times(rows: Sequence[LayerTime], runs: list[Run], units: Units) -> tuple[GroupTime, ...]:
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    launches: Counter[str] = Counter()
    for position, run in enumerate(runs):
        for kernel in (kernel for span in run.layers for kernel in span.kernels if kernel.value):
            name = kernel.name.split(" GWS[")[0].split(" LWS[")[0]
            sums[name][position] += kernel.value or 0
            launches[name] += position == 0
    whole = sum(row.time.median for row in rows if row.time)
    return _slowest_first(group for name in sums for group in _group(name, launches[name], sums[name], whole, units))


def overhead_times(
    rows: Sequence[LayerTime], runs: list[Run], units: Units, reported: Spread | None
) -> tuple[GroupTime, ...]:
    groups = group_times(rows, runs, units, [_OVERHEAD.get(row.role, "compute") for row in rows])
    around = [sum(span.conversion for span in run.layers) for run in runs]
    if any(around):
        # These lie outside the layers, so their share is of the whole inference.
        whole = reported.median if reported else sum(group.time.median for group in groups) + statistics.median(around)
        converted = sum(bool(span.conversion) for span in runs[0].layers)
        return tuple(_group("conversions", converted, around, whole, units))
    return tuple(group for group in groups if group.name != "compute")
