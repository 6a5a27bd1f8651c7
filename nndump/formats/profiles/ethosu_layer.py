"""Ethos-U's LayerByLayerProfiler and ArmProfiler, and ExecuTorch, which borrows their lines."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from nndump.core.profile import Counter, Profile, Run, Span
from nndump.core.wording import count
from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.ethosu_events import named_counter
from nndump.formats.profiles.repeats import operator_span, split_runs, without_reprints
from nndump.formats.profiles.source import DECIMAL, INTEGER, Format, Source, cut_short

_WRAP = 2**32
_TAG = r"[^\s\]\ufffd]{1,100}"
_EACH = rf"(?: total)?(?: \((?P<each>{DECIMAL}) per inference\))?"
# `took` records have no line ending, so a line may hold many records and the start of another message.
_RECORD = re.compile(
    rf"(?:(?P<live>{_TAG}) : cycle_cnt : |(?P<stored>{_TAG}) took "
    rf"|(?P<total>Operator\(s\) total|Inference runtime): )(?P<value>{INTEGER}) (?:CPU )?cycles{_EACH}"
    r"|Profiling event overflow, max: (?P<capacity>\d{1,10}) events"
)
_PMU = re.compile(rf"( : )?ethosu_pmu_(?:cntr(\d)|cycle_cntr) : (\d{{1,20}}){_EACH}$")
_BEGUN = re.compile(r"(?:cycle_cnt :| took) -?\d+$")
_RECORD_LIKE = re.compile(
    r"cycle_cnt\b| took .{0,30}cycles|Operator\(s\) total|Inference runtime: \S*\d|ethosu_pmu_(?:cntr\d|cycle_cntr)"
)
_UNFINISHED = re.compile(r"cycle_cnt| took |total:|runtime:|ethosu_pmu_|^ \(")


@dataclass
class _Stretch:
    """The records between two lines that end or start an inference."""

    live: list[Span] = field(default_factory=list)
    stored: list[Span] = field(default_factory=list)
    counters: list[Counter] = field(default_factory=list)
    report: bool = False  # ArmProfiler's, which is of exactly one inference.
    operators_total: float | None = None
    runtime: float | None = None
    overflowed: bool = False
    cut: bool = False


@dataclass
class _Log:
    source: Source
    stretches: list[_Stretch] = field(default_factory=lambda: [_Stretch()])
    pending: list[Counter] = field(default_factory=list)  # An operator's PMU lines come before its cycles.
    capacities: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def take(self, line: LogLine) -> None:
        if "Profiler report, CPU cycles" in line.text:
            self.stretches.append(_Stretch(report=True))
        elif "Running inference job" in line.text or ("PMU report" in line.text and self.stretches[-1].counters):
            self.stretches.append(_Stretch())
        elif events := re.search(r"Ethos-U PMU Events: ?\[(.*)\]", line.text):
            names = dict(enumerate(re.findall(r"\w+", events[1])))
            counters = self.stretches[-1].counters
            counters[:] = [named_counter(c, names[c.slot]) if c.slot in names else c for c in counters]
        rest = line.text
        for record in _RECORD.finditer(line.text) if " cycles" in rest or " events" in rest else ():
            rest = line.text[record.end() :]
            # Without its bracket, ExecuTorch's figure for several inferences would pass as that of one.
            if line.ended or not rest.startswith(" ("):
                self._take_record(record)
        if not line.ended and _UNFINISHED.search(rest):
            self.stretches[-1].cut = "ethosu_pmu_" not in rest and "total:" not in rest and "runtime:" not in rest
            self.warnings.append(cut_short(line))
        elif pmu := _PMU.search(rest):
            value = float(pmu["each"]) if pmu["each"] else int(pmu[3])
            counter = (
                Counter(f"counter {pmu[2]}", value, slot=int(pmu[2])) if pmu[2] else Counter("CYCLE", value, "cycles")
            )
            (self.pending if pmu[1] else self.stretches[-1].counters).append(counter)
        elif _RECORD_LIKE.search(_RECORD.sub("", line.text)):
            self.source.leave_out(line)

    def _take_record(self, record: re.Match[str]) -> None:
        stretch = self.stretches[-1]
        if record["capacity"]:
            self.capacities.append(int(record["capacity"]))
            stretch.overflowed = True
        elif record["total"]:
            total = float(record["each"]) if record["each"] else int(record["value"])
            setattr(stretch, "runtime" if record["total"] == "Inference runtime" else "operators_total", total)
        else:
            closed = stretch.runtime is not None and bool(stretch.live or stretch.stored)
            if closed and (record["live"] or not stretch.live):
                self.stretches.append(stretch := _Stretch())
            span = replace(_operator(record), counters=tuple(self.pending))
            (stretch.live if record["live"] else stretch.stored).append(span)
            self.pending = []


def _operator(record: re.Match[str]) -> Span:
    tag, printed = record["live"] or record["stored"], int(record["value"])
    if printed in (_WRAP - 1, -1) or (record["stored"] and not printed):
        return operator_span(tag, None)
    if record["each"]:
        return replace(operator_span(tag, 0), value=float(record["each"]), details={"printed": printed})
    # Ticks are 32 bits wide but are subtracted as 64, so a wrap inside an operator prints nearly 2^64.
    if printed < 0 or printed >= 2**64 - _WRAP:
        return replace(operator_span(tag, printed % _WRAP), details={"printed": printed})
    return operator_span(tag, printed)


def _runs(stretch: _Stretch, operators: tuple[str, ...], warnings: list[str]) -> list[Run]:
    spans = stretch.live or stretch.stored
    stated = stretch.runtime if stretch.operators_total is None else stretch.operators_total
    whole = Run(tuple(spans), incomplete=stretch.cut or (stretch.report and stated is None))
    if not spans:
        runs = [whole] if stated is not None or stretch.counters else []
    elif stretch.report or (_adds_up(whole, stated) and not operators):
        runs = [whole]
    else:
        runs = split_runs(spans, operators, cut=stretch.cut)
        runs = runs if stretch.live else without_reprints(runs)
    if not runs:
        return []
    if stretch.overflowed and not stretch.live:
        runs[0] = replace(runs[0], incomplete=True)
        warnings.append("the event buffer overflowed, and Log() has only the events after that; raise max_events.")
    reported = stated if stretch.runtime is None else stretch.runtime
    if len(runs) > 1 and _adds_up(whole, stated):
        reported = None  # It covers them all.
    last = runs[-1]
    wrapped = reported is not None and (reported < 0 or (reported != last.sum and _adds_up(last, reported)))
    if stretch.report and stretch.operators_total is not None and not _adds_up(last, stated):
        warnings.append(f"operators add up to {last.sum or 0:,} cycles, but their total is printed as {stated:,}.")
    totals = {} if stretch.operators_total is None else {"operators": stretch.operators_total}
    runs[-1] = replace(last, reported=reported, wrapped=wrapped, totals=totals, counters=tuple(stretch.counters))
    return runs


def _adds_up(run: Run, total: float | None) -> bool:
    """The profiler adds in a signed 32-bit integer."""
    return total is not None and run.sum is not None and round(run.sum - total) % _WRAP == 0


def _read(source: Source) -> Profile:
    log = _Log(source)
    for line in source.lines:
        # An editor may have added a line ending to a capture that stops inside a record.
        stops = line is source.lines[-1] and _BEGUN.search(line.text)
        log.take(line._replace(ended=False) if stops else line)
    runs = [run for stretch in log.stretches for run in _runs(stretch, source.operators, log.warnings)]
    details: dict[str, Any] = {}
    if log.capacities:
        details["overflow"] = {"max_events": log.capacities[-1], "count": len(log.capacities)}
    if replayed := [span for stretch in log.stretches if stretch.live for span in stretch.stored]:
        details["replayed"] = [{"name": span.name, "value": span.value, "unit": "cycles"} for span in replayed]
    if wraps := sum(int(span.details.get("printed", 0)) >= 2**63 for run in runs for span in run.layers):
        log.warnings.append(f"the 32-bit tick counter wrapped during {count(wraps, 'operator')}; that is undone.")
    slots = [[counter.value for counter in run.counters if counter.slot is not None] for run in runs]
    if any(len(values) > 1 and values[0] and len(set(values)) == 1 for values in slots):
        log.warnings.append("all PMU counters are equal: some releases of the PMU monitor print counter 0 for each.")
    # Without those words the cycles may be the NPU's, as they were for `ethos-u` until January 2022.
    cycles_of = "CPU" if "CPU cycles" in source.text else ""
    return Profile(FORMAT.name, "cycles", tuple(runs), details, tuple(dict.fromkeys(log.warnings)), cycles_of=cycles_of)


_SIGNS = re.compile(
    r" : cycle_cnt : | took -?\d+ cycles|Inference runtime: -?\d+ (?:CPU )?cycles|ethosu_pmu_(?:cntr\d|cycle_cntr)"
)
FORMAT = Format("ethosu-layer", lambda source: bool(_SIGNS.search(source.text)), _read)
