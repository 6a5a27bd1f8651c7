"""Turns a profile's values into the unit that is shown, and into rates."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from nndump.analysis.timing.results import Spread
from nndump.core.profile import PER_SECOND


@dataclass(frozen=True)
class Units:
    source: str
    clock: float | None

    @property
    def shown(self) -> str:
        return "ms" if self.clock and self.source in ("cycles", "ticks") else self.source

    def convert(self, value: float) -> float:
        return value * 1000 / self.clock if self.clock and self.shown != self.source else value

    def spread(self, values: Iterable[float | None]) -> Spread | None:
        seen = [round(self.convert(value), 12) for value in values if value is not None]
        return Spread(statistics.median(seen), min(seen), max(seen)) if seen else None

    def rates(self, macs: int | None, time: Spread | None) -> dict[str, float]:
        if not macs or not time or not time.median:
            return {}
        if self.shown not in PER_SECOND:
            return {"macs_per_cycle": macs / time.median} if self.source == "cycles" else {}
        per_second = macs / time.median * PER_SECOND[self.shown]
        per_cycle = {"macs_per_cycle": per_second / self.clock} if self.clock and self.source != "ticks" else {}
        return {"macs_per_second": per_second, **per_cycle}
