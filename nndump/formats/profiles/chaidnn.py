"""Xilinx CHaiDNN: what `getPerfInfo` prints of custom layers, and `layerwise_latency.csv`.

Each tells what the other cannot, so each reader looks for the other's file beside its own.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from nndump.core.profile import Profile, Run, Span
from nndump.formats.profiles.columns import Columns, has_table, tables
from nndump.formats.profiles.source import DECIMAL, Format, Source, cut_short

_VALUE = rf"({DECIMAL}|-?nan|-?inf)"
_REPORT = re.compile(r"Total\s+number\s+of\s+custom\s+layers", re.IGNORECASE)
_CUSTOM = re.compile(r"Custom\s+layer\s*-\s*(\d{1,9})\s*:\s*(.+)", re.IGNORECASE)
_PART = re.compile(rf"\b(unpack|custom|pack)\s+layer\s+latency\s*:\s*{_VALUE}\s*ms", re.IGNORECASE)
_TOTAL = re.compile(rf"Total\s+latency\s*:\s*{_VALUE}(?:\s*ms)?$", re.IGNORECASE)
_THROUGHPUT = re.compile(rf"Performance(?: with batching)?\s*:\s*{_VALUE}\s*Images/second", re.IGNORECASE)
_COLUMNS = ("layername", "latency")
_INSERTED = re.compile(r"(unpack|pack)_XCustom\d+|(format_converter)\d+")
_SIDES = ("unpack", "pack")


def _latency(text: str) -> float | None:
    """Off the board the clock is not set, and gives nan, inf or a negative number."""
    return float(text) if re.fullmatch(DECIMAL, text) and float(text) >= 0 else None


def _is_whole(number: str, ended: bool) -> bool:
    """%f prints six decimals."""
    return ended or bool(re.search(r"[.,]\d{6}$", number))


def _reports(source: Source, warnings: list[str]) -> list[dict[str, Any]]:
    """For each call of getPerfInfo: its `groups` of four lines, and its totals."""
    reports: list[dict[str, Any]] = [{"groups": []}]
    for line in source.lines:
        throughput = _THROUGHPUT.search(line.text)
        if (throughput and reports[-1] != {"groups": []}) or (_REPORT.search(line.text) and reports[-1]["groups"]):
            reports.append({"groups": []})
        report = reports[-1]
        if throughput:
            report["images_per_second"] = _latency(throughput[1])
        elif _REPORT.search(line.text) and (stated := re.search(r":\s*(\d{1,9})$", line.text)):
            report["count"] = int(stated[1])
        elif custom := _CUSTOM.search(line.text):
            report["groups"].append({"number": int(custom[1]), "name": custom[2]})
        elif (part := _PART.search(line.text)) and report["groups"]:
            report["groups"][-1][part[1].lower()] = _latency(part[2])
        elif (total := _TOTAL.search(line.text)) and _is_whole(total[1], line.ended):
            report["reported"] = _latency(total[1])
        elif not line.ended and "latency" in line.text.lower():
            warnings.append(cut_short(line))
        elif re.search(r"Failed to read handle|Invalid Queue size", line.text):
            warnings.append(f"line {line.number}: {line.text:.200}")
        elif re.search(r"(?:layer|total)\s+latency", line.text, re.IGNORECASE):
            source.leave_out(line)
    return reports


def _report_runs(report: dict[str, Any], queue: list[Span]) -> Iterator[Run]:
    slots: dict[int, list[Span]] = {}  # The groups repeat for each image slot.
    seen: dict[int, int] = {}
    before: dict[str, Any] = {}
    for group in (group for group in report["groups"] if "custom" in group):
        seen[group["number"]] = slot = seen.get(group["number"], -1) + 1
        # Pack and unpack are not reset, so a layer that has neither repeats the figures of the one before.
        stale = [side for side in _SIDES if group.get(side) and group[side] == before.get(side)]
        details = {"unpack": group.get("unpack"), "pack": group.get("pack"), "suspect_stale": stale}
        own = {side: 0 if side in stale else group.get(side) or 0 for side in _SIDES}
        if (settled := _breakup(queue, group["name"])) and settled["custom"] == group["custom"]:
            details["settled"] = own = {side: settled[side] or 0 for side in _SIDES}
        layers = slots.setdefault(slot, [])
        # One converter between two custom layers is charged to both.
        shared = own["unpack"] if layers and own["unpack"] == layers[-1].details["pack"] else 0
        conversion = round(own["unpack"] + own["pack"] - shared, 6)
        layers.append(Span(group["name"], group["custom"], "custom", "CPU", conversion=conversion, details=details))
        before = group
    totals = {key: report[key] for key in ("images_per_second",) if key in report}
    for layers in slots.values() or ([[]] if totals or report.get("reported") else []):
        partial = len(layers) < report.get("count", 0) or any("pack" not in group for group in report["groups"])
        yield Run(tuple(layers), reported=report.get("reported"), incomplete=partial, totals=totals)


def _read_perfinfo(source: Source) -> Profile:
    warnings: list[str] = []
    table = source.path.with_name("layerwise_latency.csv")
    queue = _queue(Source(table), []) if table.is_file() else []
    runs = tuple(run for report in _reports(source, warnings) for run in _report_runs(report, queue))
    doubted = [span for run in runs for span in run.layers if span.details["suspect_stale"]]
    if names := dict.fromkeys(span.name for span in doubted if "settled" not in span.details):
        warnings.append(
            f"pack or unpack times of {', '.join(names)} repeat the layer before exactly, and are left out as stale; "
            "put layerwise_latency.csv beside the log to settle it."
        )
    return Profile(PERFINFO.name, "ms", runs, warnings=tuple(warnings))


def _queue(source: Source, warnings: list[str]) -> list[Span]:
    layers = []
    # Names are not quoted, and may hold commas.
    found = list(tables(source, _COLUMNS, "layername")) or [(Columns(source, _COLUMNS, free="layername"), source.lines)]
    for columns, lines in found:
        for line in lines:
            row = columns.row(line)
            latency = columns.signed(row, "latency") if row else None
            if not line.ended and (row is None or not _is_whole(row.cells["latency"], not row.may_be_cut("latency"))):
                warnings.append(cut_short(line))
            elif row and (latency is not None or re.fullmatch(_VALUE, row.cells["latency"])):
                name = row.cells["layername"]
                inserted = _INSERTED.fullmatch(name)
                value = float(latency) if latency is not None and latency >= 0 else None
                layers.append(Span(name, value, inserted[1] or inserted[2] if inserted else ""))
            elif row or columns.resembles_row(line):
                source.leave_out(line)
    return layers


def _breakup(queue: list[Span], name: str) -> dict[str, Any] | None:
    """As getPerfInfo means to attribute them: any converter just before a custom layer, and any just after it."""
    padded = [Span("", 0.0), *queue, Span("", 0.0)]
    for before, layer, after in zip(padded, queue, padded[2:], strict=False):
        if layer.name == name:
            unpack, pack = (side.value if _INSERTED.fullmatch(side.name) else 0.0 for side in (before, after))
            return {"name": name, "unpack": unpack, "custom": layer.value, "pack": pack}
    return None


def _custom_names(source: Source, queue: list[Span]) -> set[str]:
    """The table does not say which layers are custom. Converters give most away, and a log of the same run all."""
    names = {layer.name for before, layer in pairwise(queue) if before.type == "unpack" and not layer.type}
    names |= {layer.name for layer, after in pairwise(queue) if after.type == "pack" and not layer.type}
    latencies = {(layer.name, layer.value) for layer in queue}
    for path in source.path.parent.iterdir():
        if path.suffix in (".log", ".txt") and path.is_file() and path.stat().st_size < 2**20:
            log = Source(path)
            groups = [group for report in _reports(log, []) for group in report["groups"]] if _is_perfinfo(log) else []
            names |= {group["name"] for group in groups if (group["name"], group.get("custom")) in latencies}
    return names


def _read_csv(source: Source) -> Profile:
    warnings: list[str] = []
    queue = _queue(source, warnings)
    custom = _custom_names(source, queue)
    layers = tuple(replace(layer, type="custom") if layer.name in custom else layer for layer in queue)
    breakup = [_breakup(queue, layer.name) for layer in queue if layer.name in custom]
    runs = (Run(layers, incomplete=bool(warnings), details={"custom_breakup": breakup}),) if layers else ()
    return Profile(CSV.name, "ms", runs, warnings=tuple(warnings))


def _is_perfinfo(source: Source) -> bool:
    return any(sign.search(source.text) for sign in (_REPORT, _PART, _THROUGHPUT))


PERFINFO = Format("chaidnn-perfinfo", _is_perfinfo, _read_perfinfo)
CSV = Format("chaidnn-csv", lambda source: has_table(source, _COLUMNS), _read_csv)
