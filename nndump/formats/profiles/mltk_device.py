"""The metrics and statistics blocks that Silicon Labs' MLTK prints on the device."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nndump.core.profile import Counter, Profile, Run, Span
from nndump.formats.profiles.columns import scaled
from nndump.formats.profiles.source import Format, Source

_LOGGER = re.compile(r"(?:[DIWE] )?(?:\[[^\]]{1,40}\] )?")
_OPERATOR = re.compile(r"Op(\d{1,6})-(\S+)")
_AMOUNT = r"(\d{1,10}(?:\.\d{1,3})?)([kMG]?)"
_FIGURE = re.compile(rf"{_AMOUNT} (.+)")
_FIGURE_LIKE = re.compile(r"\S+ (?:ms|OPs|MACs|(?:CPU|Accelerator) cycles.*)|Op\d+-\S* +\d.*")
_COUNTER = re.compile(r"([^\s=]{1,60})=(-?\d{1,10})")
# In the order of printing.
_FIGURES = {
    "OPs": "ops",
    "MACs": "macs",
    "ms": "ms",
    "CPU cycles": "cpu_cycles",
    "CPU cycles (free running)": "cpu_cycles_free_running",
    "CPU cycles (excluded from child sum)": "cpu_cycles_excluded",
    "CPU cycles (sum of all child profilers)": "cpu_cycles_children",
    "Accelerator cycles (sum of all child profilers)": "accelerator_cycles_children",
    "Accelerator cycles": "accelerator_cycles",
    "OP/s": "",
    "MAC/s": "",
}


@dataclass
class _Entry:
    name: str
    depth: int
    figures: dict[str, float] = field(default_factory=dict)
    counters: list[Counter] = field(default_factory=list)
    rank: int = -1  # Of its last line, in the order of printing.


@dataclass
class _Block:
    entries: list[_Entry] = field(default_factory=list)
    closed: bool = False


def _amount(digits: str, suffix: str) -> float:
    return scaled(digits, 3 * " kMG".index(suffix or " "))


def _blocks(source: Source) -> list[_Block]:
    blocks = [_Block()]
    stranger = None  # A line that is either a profiler's name or the application's own output.
    for line in source.lines:
        text = _LOGGER.sub("", line.text, 1)
        words, entries = text.strip(), blocks[-1].entries
        figure, counter = _FIGURE.fullmatch(words), _COUNTER.fullmatch(words)
        if words.startswith("-" * 22):
            blocks[-1].closed, stranger = True, None
            blocks.append(_Block())
        elif not line.ended and not words.endswith((" ms", ")", "/s", "Ps", "Cs")):
            break
        elif counter or (figure and figure[3] in _FIGURES):
            rank = list(_FIGURES).index(figure[3]) if figure else len(_FIGURES)
            if stranger and (not entries or (rank <= entries[-1].rank and figure)):
                entries.append(stranger)
            stranger = None
            if entries and (rank > entries[-1].rank or counter):
                entries[-1].rank = rank
                if counter:
                    entries[-1].counters.append(Counter(counter[1], int(counter[2]) % 2**32))
                elif figure and _FIGURES[figure[3]]:
                    entries[-1].figures[_FIGURES[figure[3]]] = _amount(figure[1], figure[2])
        elif words == "Inference" or _OPERATOR.fullmatch(words):
            entries.append(_Entry(words, len(text) - len(words)))
            stranger = None
        elif blocks[-1].entries and _FIGURE_LIKE.fullmatch(words):
            source.leave_out(line)
        else:
            stranger = _Entry(words, len(text) - len(words))
    return [block for block in blocks if any(entry.rank >= 0 for entry in block.entries)]


def _span(entry: _Entry, metrics: dict[str, _Entry], key: str, children: list[Span]) -> Span:
    figures = entry.figures | (metrics[entry.name].figures if entry.name in metrics else {})
    operator = _OPERATOR.fullmatch(entry.name)
    return Span(
        entry.name,
        figures.get(key, 0.0),  # A zero has no line.
        type=operator[2] if operator else "",
        backend="accelerator" if "accelerator_cycles" in figures else "CPU",
        operator=int(operator[1]) if operator else None,
        children=tuple(children),
        counters=tuple(entry.counters),
        details={name: value for name, value in figures.items() if name != "ms"},
    )


def _run(block: _Block, metrics: dict[str, _Entry], key: str) -> Run:
    entries = [entry for entry in block.entries if entry.rank >= 0]
    if not block.closed and key not in entries[-1].figures:
        entries.pop()  # Its line may have been cut off, rather than left out as zero.
    root = next((entry for entry in entries if entry.name == "Inference"), _Entry("Inference", -1))
    inner = [entry for entry in entries if entry is not root]
    tops = [entry for entry in inner if _OPERATOR.fullmatch(entry.name)]
    tops = tops or [entry for entry in inner if entry.depth == inner[0].depth]
    nested: dict[str, list[Span]] = {top.name: [] for top in tops}
    others: list[dict[str, Any]] = []
    parent = None
    for entry in inner:
        if entry.name in nested:
            parent = entry
        elif parent and entry.depth > parent.depth:
            nested[parent.name].append(_span(entry, metrics, key, []))
        else:
            others.append({"name": entry.name, **entry.figures})
    # An operator with nothing to show is left out of either block.
    silent = [entry for name, entry in metrics.items() if name not in nested and _OPERATOR.fullmatch(name)]
    layers = [_span(top, metrics, key, nested.get(top.name, [])) for top in tops + (silent if block.closed else [])]
    totals = _span(root, metrics, key, []).details
    return Run(
        tuple(sorted(layers, key=lambda layer: layer.operator or 0)),
        tuple(root.counters),
        reported=root.figures.get(key, root.figures.get(f"{key}_children")),
        incomplete=not block.closed or root.depth < 0,
        totals=totals,
        details={"other_events": others} if others else {},
    )


def _warnings(source: Source, key: str) -> Iterator[str]:
    if key != "ms":
        yield f"MLTK measured no time, as in its simulator, so layers are timed in {key.replace('_', ' ')}."
    yield from dict.fromkeys(found.strip() for found in re.findall(r"Op\d+-\S+ not supported: .{1,200}", source.text))


def _read(source: Source) -> Profile:
    blocks = _blocks(source)
    seen = {name for block in blocks for entry in block.entries for name in entry.figures}
    key = next((name for name in ("ms", "accelerator_cycles", "cpu_cycles") if name in seen), "ms")
    metrics: dict[str, _Entry] = {}
    runs = []
    for block in blocks:
        if any("ops" in entry.figures or "macs" in entry.figures for entry in block.entries):
            metrics = {entry.name: entry for entry in block.entries}
        elif (run := _run(block, metrics, key)).layers or run.reported:
            runs.append(run)
    clock = re.search(rf"CPU clock: {_AMOUNT}Hz", source.text)
    details = {"cpu_clock_hz": _amount(clock[1], clock[2]) if clock else None}
    return Profile(FORMAT.name, "ms" if key == "ms" else "cycles", tuple(runs), details, tuple(_warnings(source, key)))


def _recognises(source: Source) -> bool:
    signs = r"Profiler Metrics:|cycles \((?:free running|sum of all child)|\bOp\d+-\w+\s+[^\n]{0,80}(?: ms| cycles)"
    return bool(re.search(signs, source.text))


FORMAT = Format("mltk-device", _recognises, _read)
