"""Arm's ML Evaluation Kit: a block of counters for each inference, or for the mean of several, and no layers."""

import re
from dataclasses import dataclass, field
from typing import Any

from nndump.core.profile import Counter, Profile, Run
from nndump.core.wording import some
from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.source import Format, Source, cut_short

_NUMBER = r"\d{1,20}(?:\.\d{1,9})?"
_NAME = r"\b(?P<name>[NC]PU [A-Za-z]\w{0,60}|DURATION|Duration|Time)"
_UNIT = r"(?P<unit>cycles|beats|ms|milliseconds|microseconds)"
_STATISTICS = rf"(?P<total>{_NUMBER}) ?/ (?P<value>{_NUMBER}) / (?P<min>{_NUMBER}) / (?P<max>{_NUMBER})"
_FIRST_NAMES = {
    "Active NPU cycles": "NPU ACTIVE cycles",
    "Idle NPU cycles": "NPU IDLE cycles",
    "Active CPU cycles (approx)": "CPU ACTIVE cycles",
    "Active CPU cycles": "CPU ACTIVE cycles",
    "Time in ms": "Time ms",
}
_UNIT_LAST = re.compile(rf"{_NAME}: +(?P<value>{_NUMBER}) {_UNIT}$")  # From April 2022.
_UNIT_FIRST = re.compile(rf"{_NAME} {_UNIT}: +(?P<value>{_NUMBER})(?: \(approx\))?$")
_FULL = re.compile(rf"{_NAME} {_UNIT}: +{_STATISTICS}$")
_COUNTER_LIKE = re.compile(r"\b[NC]PU (?:ACTIVE|IDLE|TOTAL|AXI\d|ETHOSU_PMU)|\bDURATION\b")
_BLOCK = re.compile(r"Profile for (\S.{0,100}?) ?:$")
_SAMPLES = re.compile(r"(?:Number of samples|Samples): (\d{1,10})$")
_OVERFLOW = re.compile(r"(Counter o|O)verflow detected for (\S.{0,80}?)\.?$")
_TIME_UNITS = {"ms": "ms", "milliseconds": "ms", "microseconds": "us"}


@dataclass
class _Block:
    name: str
    invalid: list[str]  # Counters that overflowed, and were forced to 0.
    counters: dict[str, Counter] = field(default_factory=dict)
    samples: int | None = None

    def value(self, name: str) -> float | None:
        counter = self.counters.get(name)
        return counter.value if counter and name not in map(str.upper, self.invalid) else None


def _figure(text: str) -> float:
    return float(text) if "." in text else int(text)


def _counter(line: LogLine) -> Counter | None:
    text = line.text
    for first, later in _FIRST_NAMES.items():
        text = text.replace(f"{first}:", f"{later}:")
    # Where the number ends the line, only the line ending shows that it is whole.
    found = _UNIT_LAST.search(text) or _FULL.search(text) or (line.ended and _UNIT_FIRST.search(text))
    if not found:
        return None
    statistics: dict[str, float] = {
        key: _figure(found[key]) for key in ("total", "min", "max") if key in found.groupdict()
    }
    if not line.ended:
        statistics.pop("max", None)
    unit = "beats" if "_BEAT_" in found["name"] else found["unit"]  # They were once labelled as cycles.
    return Counter(found["name"], _figure(found["value"]), unit, statistics=statistics)


def _blocks(source: Source, warnings: list[str]) -> list[_Block]:
    blocks: list[_Block] = []
    invalid: list[str] = []  # The warning comes before its block.
    for line in source.lines:
        title, counter = _BLOCK.search(line.text), _counter(line)
        if counter and not blocks and not _COUNTER_LIKE.match(counter.name.upper()):
            continue
        # A paste may lack the title, and a counter that comes again starts the next block.
        if title or (counter and (not blocks or counter.name.upper() in blocks[-1].counters)):
            blocks.append(_Block(title[1] if title else blocks[-1].name if blocks else "Inference", invalid))
            invalid = []
        if counter:
            blocks[-1].counters[counter.name.upper()] = counter
        elif overflow := _OVERFLOW.search(line.text):
            invalid += [overflow[2]] if overflow[1] == "O" else []
            warnings.append(f"the counter {overflow[2]} overflowed, so its figure for that inference is not true.")
        elif (samples := _SAMPLES.search(line.text)) and blocks and line.ended:
            blocks[-1].samples = int(samples[1])
        elif _COUNTER_LIKE.search(line.text) and not line.ended:
            warnings.append(cut_short(line))
        elif _COUNTER_LIKE.search(line.text):
            source.leave_out(line)
    return [block for block in blocks if block.counters]


def _npu_total(block: _Block) -> float | None:
    if "NPU TOTAL" in block.counters:
        return block.value("NPU TOTAL")
    active, idle = block.value("NPU ACTIVE"), block.value("NPU IDLE")
    return None if active is None or idle is None else active + idle


def _totals(blocks: list[_Block]) -> tuple[list[float | None], str, str]:
    """Each block's total, its unit, and whose cycles it counts. Builds without an NPU have only the CPU's, or time."""
    counters = {name: counter for block in blocks for name, counter in block.counters.items()}
    if not any(name.startswith("NPU") and counter.value for name, counter in counters.items()):
        for name in ("CPU TOTAL", "CPU ACTIVE", "DURATION", "TIME"):
            if name in counters:
                unit = _TIME_UNITS.get(counters[name].unit, "cycles")
                return [block.value(name) for block in blocks], unit, "CPU" if unit == "cycles" else ""
    return [_npu_total(block) for block in blocks], "cycles", "NPU"


def _run(block: _Block, total: float | None) -> Run:
    details: dict[str, Any] = {"name": block.name}
    details |= {"samples": block.samples} if block.samples else {}
    details |= {"invalid": block.invalid} if block.invalid else {}
    return Run(
        counters=tuple(block.counters.values()),
        reported=total,
        incomplete=total is None,
        totals={"runs": block.samples} if block.samples else {},
        details=details,
    )


def _read(source: Source) -> Profile:
    warnings: list[str] = []
    blocks = _blocks(source, warnings)
    names = list(dict.fromkeys(block.name for block in blocks))
    # An application may also profile its own stages, whose figures must not be averaged with the network's.
    wanted = next((name for name in names if "inference" in name.lower()), names[0] if names else "")
    if others := [name for name in names if name != wanted]:
        warnings.append(f"only the profile for {wanted} is read, and not that for {some(others)}.")
    blocks = [block for block in blocks if block.name == wanted]
    totals, unit, cycles_of = _totals(blocks)
    runs = tuple(map(_run, blocks, totals))
    return Profile(FORMAT.name, unit, runs, warnings=tuple(dict.fromkeys(warnings)), cycles_of=cycles_of)


_SIGNS = re.compile(
    r"NPU (?:ACTIVE|TOTAL|total)(?: cycles)?: +\d|Active NPU cycles: +\d"
    r"|Profile for [^\n]{1,100}:\s(?s:.{0,400}?)(?:CPU (?:TOTAL|ACTIVE)|Duration|DURATION|NPU \w)"
)
FORMAT = Format("mlek", lambda source: bool(_SIGNS.search(source.text)), _read)
