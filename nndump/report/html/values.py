"""Tensor values for the panel, within a budget of bytes."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nndump.analysis.detail import ChannelErrors, Detail, Heatmap, Heatmaps, detail
from nndump.core import Array, FloatArray, NndumpError
from nndump.core.wording import count
from nndump.report.html.parts import Item, figure, for_script

# A cell costs 4 bytes of the page: one for each of three maps, in base64.
FULL_CELLS = 16_384
SHARED_CELLS = 260_000
MAX_FULL = 8
MAX_DETAILS = 640
SPARE_CELLS = 130_000
MAX_SPARE = 160


@dataclass(frozen=True)
class Wanted:
    """A view whose values may be shown."""

    view: Item
    read: Callable[[], tuple[FloatArray, FloatArray, Array | None]]  # Reference, candidate, and what either lacks.
    rank: int  # The lowest are kept longest, and 0 is drawn in full.
    channel_axis: int = -1
    step: float | None = None
    spare: bool = False  # A layer in another request than the one that the page opens on.


def add_details(wanted: Sequence[Wanted]) -> list[str]:
    """Give each view its `detail`, or a note on why it has none. Returns what could not be read."""
    by_rank = sorted(range(len(wanted)), key=lambda index: wanted[index].rank)
    ranked = [index for index in by_rank if not wanted[index].spare]
    cells = _shared_out(ranked[:MAX_DETAILS], SHARED_CELLS)
    cells |= _shared_out([index for index in by_rank if wanted[index].spare][:MAX_SPARE], SPARE_CELLS)
    cells |= {index: FULL_CELLS for index in ranked[:MAX_FULL] if wanted[index].rank == 0}
    problems = []
    for index, each in enumerate(wanted):
        if index not in cells:
            kept = "most layers' values for one request" if each.spare else f"the values of {MAX_DETAILS} tensors"
            each.view["notes"].append(f"Thinned for size: the page keeps {kept} only.")
            continue
        try:
            _add_detail(each, cells[index])
        except (NndumpError, OSError) as error:
            each.view["notes"].append(f"The values could not be read: {error}")
            problems.append(str(error))
    return problems


def _shared_out(indices: Sequence[int], budget: int) -> dict[int, int]:
    return dict.fromkeys(indices, min(FULL_CELLS, budget // max(1, len(indices))))


def _add_detail(wanted: Wanted, cells: int) -> None:
    reference, candidate, missing = wanted.read()
    notes = wanted.view["notes"]
    if reference.shape != candidate.shape:
        shapes = f"The shapes differ, {list(reference.shape)} and {list(candidate.shape)}"
        if reference.size != candidate.size:
            notes.append(f"{shapes}, so the elements cannot be paired.")
            return
        notes.append(f"{shapes}; the candidate is drawn in the reference's shape, in stored order.")
    if reference.size:
        axis = wanted.channel_axis if reference.ndim == 4 else -1
        candidate = candidate.reshape(reference.shape)
        found = detail(reference, candidate, cells=cells, missing=missing, channel_axis=axis, step=wanted.step)
        wanted.view["detail"] = _encoded(found)


def _encoded(found: Detail) -> Item:
    maps, channels = found.maps, found.channels
    left_out = [f"{found.not_finite:,} not finite"] * bool(found.not_finite)
    left_out += [f"{found.missing:,} missing"] * bool(found.missing)
    return {
        "shape": maps.error.levels.shape,
        "cells": maps.cells,
        "channels": maps.channels,
        "reference": _encoded_map(maps.reference),
        "candidate": _encoded_map(maps.candidate),
        "error": _encoded_map(maps.error),
        "caption": _map_caption(maps, channels),
        "bars": {
            "rms": [for_script(value) for value in channels.rms.tolist()],
            "group": channels.group,
            "channels": channels.channels,
            "worst": channels.worst,
            "caption": _channel_caption(channels),
        },
        "histogram": {
            "counts": found.histogram.counts,
            "limit": found.histogram.limit,
            "caption": "Log counts" + (f"; leaves out {' and '.join(left_out)}." if left_out else "."),
        },
        "worst": [
            [",".join(map(str, each.index)), figure(each.reference, 5), figure(each.candidate, 5), figure(each.error)]
            for each in found.worst
        ],
    }


def _encoded_map(heatmap: Heatmap) -> Item:
    levels = base64.b64encode(heatmap.levels.tobytes()).decode()
    return {"levels": levels, "low": heatmap.low, "high": heatmap.high}


def _map_caption(maps: Heatmaps, channels: ChannelErrors) -> str:
    sentences = [f"A tile for each channel (axis {channels.axis})." if maps.channels else "Elements run row by row."]
    if (maps.reference.low, maps.reference.high) != (maps.candidate.low, maps.candidate.high):
        sentences.append("The two sides have different scales.")
    thinning = []
    if 0 < len(maps.channels) < channels.channels:
        thinning.append(f"the worst {len(maps.channels)} of {count(channels.channels, 'channel')}")
    if maps.planes > 1:
        thinning.append(f"the worst of {maps.planes:,} planes along the leading axes")
    if maps.block != (1, 1):
        thinning.append(f"the worst element of each {maps.block[0]}x{maps.block[1]} block")
    return " ".join(sentences) + (f" Thinned for size: {', '.join(thinning)}." if thinning else "")


def _channel_caption(channels: ChannelErrors) -> str:
    largest = figure(float(np.fmax.reduce(channels.rms)))
    thinned = f" Thinned for size: the worst of each {channels.group}." if channels.group > 1 else ""
    return f"RMS; channel {channels.worst} is worst, at {largest}.{thinned}"
