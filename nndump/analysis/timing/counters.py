"""Counters over several runs, and the figures that follow from an Ethos-U's."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from nndump.core.profile import Counter

_BYTES_PER_BEAT = {"U55": 8, "U65": 16}
_BURSTS = {"RD_DATA_BEAT_RECEIVED": "RD_TRANS_ACCEPTED", "WR_DATA_BEAT_WRITTEN": "WR_TRANS_ACCEPTED"}


def median_counters(runs: Iterable[Iterable[Counter]]) -> tuple[Counter, ...]:
    values: dict[Counter, list[float]] = defaultdict(list)
    for counters in runs:
        for counter in counters:
            values[replace(counter, value=0, statistics={})].append(counter.value)
    return tuple(replace(counter, value=statistics.median(seen)) for counter, seen in values.items())


def pmu_figures(
    counters: Iterable[Counter],
    cycles: float | None,
    hardware: Mapping[str, Any],
    clock: float | None,
    macs: int | None,
) -> dict[str, float]:
    """Only what the counters that were enabled allow. `cycles` and `clock` are the NPU's."""
    # The evaluation kit writes `NPU ACTIVE` and `NPU AXI0_RD_DATA_BEAT_RECEIVED`.
    counts = {each.name.replace("NPU ACTIVE", "NPU_ACTIVE").removeprefix("NPU "): each.value for each in counters}
    cycles = cycles or counts.get("CYCLE")
    active = counts.get("NPU_ACTIVE")
    figures: dict[str, float] = {}
    if active and cycles and active <= cycles:
        figures |= {"idle_cycles": cycles - active, "active_share": active / cycles}
    if active:
        if "MAC_ACTIVE" in counts:
            figures["mac_busy_share"] = counts["MAC_ACTIVE"] / active
        if macs and hardware.get("macs_per_cycle"):
            figures["mac_efficiency"] = macs / (active * hardware["macs_per_cycle"])
        # Stalls overlap, so each stands alone.
        figures |= {f"{name.lower()}_share": value / active for name, value in counts.items() if "STALLED" in name}
    beats = {name: value for name, value in counts.items() if name[5:] in _BURSTS}
    for name, value in beats.items():
        if accepted := counts.get(name[:5] + _BURSTS[name[5:]]):
            figures[f"{name[:7].lower()}_burst_beats"] = value / accepted
    if beats and hardware.get("npu") in _BYTES_PER_BEAT:
        figures["bytes_moved"] = sum(beats.values()) * _BYTES_PER_BEAT[hardware["npu"]]
        if cycles and clock:
            figures["bytes_per_second"] = figures["bytes_moved"] * clock / cycles
    return figures
