"""Vela's per-layer and summary CSVs. Every figure is its estimate for an assumed memory system."""

import glob
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nndump.core import FormatError
from nndump.core.profile import Counter, Profile, Run, Span
from nndump.core.wording import count, some
from nndump.formats.profiles.columns import Columns, Row, has_table, tables
from nndump.formats.profiles.source import Format, Source, cut_short

_LAYER_COLUMNS = ("nngoperator", "opcycles")
_SUMMARY_COLUMNS = ("acceleratorconfiguration", "cyclestotal")
_OPERATOR_COLUMNS = ("originaloperator", "tfliteoperator", "tosaoperator")
# These overlap, and an operation takes as long as the greatest.
_LIMITS = {
    "npu": "compute",
    "sramac": "SRAM",
    "dramac": "DRAM",
    "onflashac": "on-chip flash",
    "offflashac": "off-chip flash",
}
_MEMORIES = ("sram", "dram", "on_chip_flash", "off_chip_flash")
_SUMMARY_COUNTERS = {
    "cycles_npu": "cycles",
    **{f"cycles_{memory}_access": "cycles" for memory in _MEMORIES},
    **{f"{memory}_total_bytes": "bytes" for memory in _MEMORIES},
    **{f"{memory}_memory_used": "KiB" for memory in _MEMORIES},
}
_WHOLE = 99.9  # The percentage of the network that the rows must reach, allowing for rounded shares.


def _layer(columns: Columns, row: Row, cycles: float, subgraph: int) -> Span:
    cells = row.cells
    operator = next((cells[key] for key in _OPERATOR_COLUMNS if key in cells), "")
    macs = columns.count(row, "maccount")
    details: dict[str, Any] = {"op": operator, "npu_op": cells["nngoperator"], "macs": macs and int(macs)}
    details |= {"target": cells["target"]} if "target" in cells else {"npu_subgraph": subgraph}
    limits = {name: columns.number(row, key) or 0 for key, name in _LIMITS.items()}
    if cycles and any(limits.values()):
        details["limited_by"] = max(limits, key=limits.__getitem__)
    if macs and cycles:
        details["mac_use_percent"] = columns.number(row, "util%mac" if "util%mac" in cells else "util%")
    kind = cells["nngoperator"] if operator in ("", "N/A") else operator
    return Span(cells.get("name", kind), cycles, kind, cells.get("target", "NPU").upper(), details=details)


def _layers(source: Source, warnings: list[str]) -> tuple[list[Span], bool]:
    """The rows, and whether they are all there. The Python compiler repeats the header for each NPU subgraph."""
    layers: list[Span] = []
    shares: list[float | None] = []
    cut = False
    for subgraph, (columns, lines) in enumerate(tables(source, _LAYER_COLUMNS, "name")):
        # Two columns are called `Network%`: whichever is first, it adds up to 100.
        share = "network%cycles" if "network%cycles" in columns.keys else "network%"
        figure = columns.count if "target" in columns.keys else columns.number  # Only Regor's cycles are whole.
        for line in lines:
            row = columns.row(line)
            cycles = figure(row, "opcycles") if row else None
            if not line.ended and (row is None or row.may_be_cut("opcycles", "maccount")):
                warnings.append(cut_short(line))
                cut = True
            elif row and cycles is not None and row.cells["nngoperator"]:
                layers.append(_layer(columns, row, cycles, subgraph))
                shares.append(columns.number(row, share))
            elif columns.resembles_row(line):
                source.leave_out(line)
    covered = sum(share or 0 for share in shares)
    if lacking := None not in shares and 0 < covered < _WHOLE:
        warnings.append(f"the rows cover only {covered:.1f}% of the network; the rest of the table is missing.")
    return layers, not (cut or lacking)


def _summaries(source: Source, warnings: list[str]) -> list[Run]:
    runs = []
    for columns, lines in tables(source, _SUMMARY_COLUMNS):
        for line in lines:
            row = columns.row(line)
            if row and (total := columns.count(row, "cyclestotal")) is not None:
                if row.may_be_cut("cyclestotal") and not _time_agrees(columns, row, total):
                    warnings.append(cut_short(line))
                else:
                    runs.append(_summary(columns, row, total))
            elif columns.resembles_row(line):
                source.leave_out(line)
    return runs


def _time_agrees(columns: Columns, row: Row, cycles: float) -> bool:
    seconds, clock = columns.number(row, "inferencetime"), columns.number(row, "coreclock")
    return bool(seconds and clock and math.isclose(seconds * clock, cycles, abs_tol=0.5))


def _summary(columns: Columns, row: Row, cycles: float) -> Run:
    figures = {
        name: (columns.number if unit == "KiB" else columns.count)(row, name.replace("_", ""))
        for name, unit in _SUMMARY_COUNTERS.items()
    }
    macs = columns.count(row, "nnmacs")
    totals = {
        "macs": macs and int(macs),
        "clock_hz": columns.number(row, "coreclock"),
        "inference_time_s": columns.number(row, "inferencetime"),
    }
    names = ("accelerator_configuration", "system_config", "memory_mode")
    return Run(
        counters=tuple(Counter(name, value, _SUMMARY_COUNTERS[name]) for name, value in figures.items() if value),
        reported=cycles,
        totals=totals,
        details={name: row.cells.get(name.replace("_", "")) for name in names},
    )


def _summary_beside(source: Source, cycles: float) -> Run:
    """Vela leaves a summary for each system configuration that was ever tried. The total tells which is this one's."""
    model, named, _ = source.path.name.rpartition("_per-layer")
    for path in sorted(source.path.parent.glob(f"{glob.escape(model)}_summary*.csv")) if named else ():
        with suppress(OSError, FormatError):
            for run in _summaries(Source(path), []):
                if math.isclose(run.reported or 0, cycles, rel_tol=1e-6):
                    return run
    return Run()


def _read_layers(source: Source) -> Profile:
    warnings: list[str] = []
    layers, whole = _layers(source, warnings)
    if on_cpu := [layer.type for layer in layers if layer.backend == "CPU"]:
        warnings.append(
            f"Vela leaves {count(len(on_cpu), 'operator')} to the CPU and estimates no time for that: "
            f"{some(dict.fromkeys(on_cpu), 8)}."
        )
    summary = _summary_beside(source, sum(layer.value or 0 for layer in layers))
    runs = (replace(summary, layers=tuple(layers), incomplete=not whole),) if layers else ()
    return Profile(LAYERS.name, "cycles", runs, warnings=tuple(warnings), cycles_of="NPU", estimated=True)


def _read_summary(source: Source) -> Profile:
    warnings: list[str] = []
    runs = _summaries(source, warnings)
    if len(runs) > 1:
        warnings.append(f"it has {len(runs):,} rows, each of another compilation; only the last is used.")
    return Profile(SUMMARY.name, "cycles", tuple(runs[-1:]), warnings=tuple(warnings), cycles_of="NPU", estimated=True)


LAYERS = Format("vela-per-layer", lambda source: has_table(source, _LAYER_COLUMNS), _read_layers)
SUMMARY = Format("vela-summary", lambda source: has_table(source, _SUMMARY_COLUMNS), _read_summary)
