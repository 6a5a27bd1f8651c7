"""Counts more events than an Ethos-U has counters: each group gets an inference, and the counts are merged."""

import difflib
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from nndump.core.profile import Profile, Run
from nndump.core.wording import some
from nndump.devices.base import SetupError
from nndump.devices.ethosu.abi import Revision
from nndump.devices.ethosu.driver import Result
from nndump.devices.ethosu.vela import Compiled
from nndump.formats.profiles.ethosu_events import EVENTS, EVENTS_BEFORE_21_11, pmu_counter

DEFAULT_EVENTS = (
    "NPU_ACTIVE",
    "MAC_ACTIVE",
    "AXI0_RD_DATA_BEAT_RECEIVED",
    "AXI0_WR_DATA_BEAT_WRITTEN",
    "AXI1_RD_DATA_BEAT_RECEIVED",
    "AXI1_WR_DATA_BEAT_WRITTEN",
)
"""Enough to tell whether the MACs or the memory hold a model back."""

_LAST_ID = 255  # The firmware takes an event as a byte.
_EVENT_RANGE = 1 << 32
_STEADY = 1.1  # The ratio of cycles within which the inferences of one run are alike enough to merge without a word.


class Pmu:
    """`asked` are names or ids of events, or `all`. `has_capabilities` dates the driver: they came in June 2021."""

    def __init__(self, revision: Revision, npu: str | None, has_capabilities: bool, asked: Sequence[str]) -> None:
        self._revision, self._npu = revision, npu
        self._names = () if npu == "U85" else EVENTS if has_capabilities else EVENTS_BEFORE_21_11
        texts = asked or (DEFAULT_EVENTS if self._names else ())
        self._events = list(dict.fromkeys(event for text in texts for event in self._ids(text)))
        # A driver with eight slots still has only the NPU's counters, and gives 0 for the rest.
        slots = min(revision.events, 8 if npu == "U85" else 4)
        self.groups = [self._events[at : at + slots] for at in range(0, len(self._events), slots)] or [[]]

    def profile(
        self, model: Path, compiled: Compiled, macs: int | None, warmup: Result, rounds: Sequence[Sequence[Result]]
    ) -> Profile:
        """Each round has one result for each of `groups`."""
        runs = (Run(reported=warmup.cycles or None, warmup=True), *map(self._merged, rounds))
        details = {
            "npu": self._npu,
            "macs_per_cycle": macs,
            "driver": self._revision.name,
            "on_cpu": compiled.cpu_types,
        }
        notes = (*self._about_model(compiled), *self._about_names(), *_about_counts(rounds))
        warnings = tuple(f"{model}: {note}" for note in notes)
        return Profile("ethosu", "cycles", runs, details, warnings, model, cycles_of="NPU")

    def _ids(self, text: str) -> Sequence[int]:
        name = text.strip().upper().removeprefix("ETHOSU_PMU_")
        last = len(self._names) - 1 if self._names else _LAST_ID
        if name.isdecimal():
            if not 1 <= int(name) <= last:
                raise SetupError(f"--event {text}: is not an event; their ids go from 1 to {last}.")
            return [int(name)]
        if not self._names:
            raise SetupError(f"--event {text}: nndump has no names for Ethos-U85's events; give the id.")
        if name == "ALL":
            return range(1, last + 1)
        if name not in self._names[1:]:
            near = difflib.get_close_matches(name, self._names[1:]) or DEFAULT_EVENTS
            raise SetupError(f"--event {text}: is not an event; try {some(near)}, or all.")
        return [self._names.index(name)]

    def _merged(self, results: Sequence[Result]) -> Run:
        counters = tuple(
            pmu_counter(slot, event, result.counts[slot], self._names)
            for group, result in zip(self.groups, results, strict=True)
            for slot, event in enumerate(group)
        )
        cycles = [result.cycles for result in results]
        return Run((), counters, statistics.median_high(cycles) or None, details={"inference_cycles": cycles})

    def _about_model(self, compiled: Compiled) -> Iterator[str]:
        if not compiled.placement.fell_back:
            return
        if self._revision.nxp:
            yield f"{compiled.placement}. NXP's firmware counts cycles meanwhile; NPU_ACTIVE is the NPU's own time."
        else:
            yield f"{compiled.placement}, and that time is not counted."
        if compiled.regions > 1 and not self._revision.nxp:
            yield f"it runs on the NPU in {compiled.regions} parts, and Arm's firmware may report only the last."

    def _about_names(self) -> Iterator[str]:
        if not self._names:
            yield "Ethos-U85's events have no names here; give their ids with --event."
        elif self._names is EVENTS and self._revision.events == 4 and not self._revision.nxp:
            moved = (event for event in self._events if EVENTS[event] != EVENTS_BEFORE_21_11[event])
            if others := some(f"{EVENTS[event]} is really {EVENTS_BEFORE_21_11[event]}" for event in moved):
                yield f"if the firmware is older than 21.11, {others}."


def _about_counts(rounds: Sequence[Sequence[Result]]) -> Iterator[str]:
    cycles = [[result.cycles for result in results] for results in rounds]
    if not all(map(all, cycles)):
        yield "the cycle counter stayed at 0, so the firmware is probably built without the PMU."
    elif any(max(each) > _STEADY * min(each) for each in cycles):
        yield "the inferences of a run differ by over a tenth in cycles, so ratios between their counters are rough."
    if max(map(max, cycles)) >= _EVENT_RANGE:
        yield "an inference outlasts the 32 bits of an event counter, so the counts may have wrapped."
