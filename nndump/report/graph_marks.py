"""Errors, findings and times as marks on a drawing."""

import math
from collections.abc import Iterator
from dataclasses import replace

from nndump.analysis.results import Finding, LayerRef, LayerResult, NetworkResult, Verdict
from nndump.analysis.timing_results import Timing
from nndump.core import Graph
from nndump.report import colors
from nndump.report.drawing import Key, Mark, backend_keys
from nndump.report.profile_figures import duration

Marking = tuple[dict[int, Mark], list[Key]]

_DECADES = ("0.01%", "0.1%", "1%", "10%", "100%")  # The stops of the error scale.
_UNMEASURED = Mark(colors.NEUTRAL, "not measured")
_EXACT = Mark("#ffffff", "none")


def backend_marks(graph: Graph) -> Marking:
    return {}, backend_keys(graph)


def error_marks(graph: Graph, result: NetworkResult) -> Marking:
    """Fill shows the error that has built up by each layer. An outline shows where it comes from."""
    marks = {layer.id: Mark(colors.NEUTRAL) for layer in graph}
    worst: dict[int, float] = {}
    for layer_id, ratio in _errors(graph, result):
        worst[layer_id] = max(worst.get(layer_id, 0.0), math.inf if math.isnan(ratio) else ratio)
    marks |= {layer_id: _error_mark(ratio) for layer_id, ratio in worst.items()}
    scale = [Mark(color, text) for color, text in zip(colors.ERROR_SCALE, _DECADES, strict=True)]
    keys = [Key("RMS error", [_EXACT, *scale, *([_UNMEASURED] if len(worst) < len(graph) else [])])]
    return marks, keys


def with_findings(result: NetworkResult, marking: Marking) -> Marking:
    marks, keys = dict(marking[0]), list(marking[1])
    for finding in result.findings:
        suspects = (
            [(finding, colors.FAULT, "")]
            if finding.layer
            else [(one, colors.FOCUS, "may be ") for one in finding.candidates]
        )
        for suspect, outline, doubt in suspects:
            if (layer_id := _layer_id(suspect.layer)) is not None:
                mark = marks.get(layer_id, Mark())
                marks[layer_id] = replace(
                    mark, note=f"{mark.note}\n{doubt}{_wording(suspect)}".strip(), outline=outline
                )
    outlines = {mark.outline for mark in marks.values()}
    entries = [Mark(None, "origin of an error", colors.FAULT), Mark(None, "possible origin", colors.FOCUS)]
    if used := [entry for entry in entries if entry.outline in outlines]:
        keys.append(Key("Outline", used))
    return marks, keys


def time_marks(graph: Graph, timing: Timing) -> Marking:
    """The scale runs up to the slowest layer. Layers that run as one have one colour, and the last has the figure."""
    marks = {layer.id: Mark(colors.NEUTRAL) for layer in graph}
    timed = [
        (row, row.time.median) for row in timing.layers if row.time and (row.layer_ids or row.layer_id is not None)
    ]
    slowest = max((time for _, time in timed), default=0.0)
    for row, time in timed:
        fill = colors.shade(colors.TIME_SCALE, time / slowest if slowest else 0.0)
        marks |= dict.fromkeys(row.layer_ids, Mark(fill))
        share = "" if row.share is None else f", {row.share:.1%}"
        marks[row.layer_ids[-1] if row.layer_id is None else row.layer_id] = Mark(
            fill, duration(time, timing.unit) + share
        )
    stops = [Mark(colors.shade(colors.TIME_SCALE, part), duration(part * slowest, timing.unit)) for part in (0, 0.5, 1)]
    keys = [Key("Median time", [*stops, _UNMEASURED])]
    if timing.overhead:
        totals = [Mark(None, f"{group.name} {duration(group.time.median, timing.unit)}") for group in timing.overhead]
        keys.append(Key("Overhead", totals))
    return marks, keys


def _errors(graph: Graph, result: NetworkResult) -> Iterator[tuple[int, float]]:
    """(layer id, error over signal) for each logged layer and each dumped tensor."""
    for row in result.layers:
        if (layer_id := _layer_id(row.layer)) is not None and (ratio := _ratio(row)) is not None:
            yield layer_id, ratio
    ends = {f"Input{index}": layer for index, layer in enumerate(graph.inputs)}
    ends |= {f"Output{index}": layer for index, layer in enumerate(graph.outputs)}
    for tensor in result.tensors:
        if tensor.name in ends and (metrics := tensor.metrics):
            finite = (metrics.reference_nan, metrics.reference_inf) == (metrics.candidate_nan, metrics.candidate_inf)
            if not finite:
                yield ends[tensor.name].id, math.inf
            elif tensor.verdict is Verdict.SAME or not metrics.rms_error:
                yield ends[tensor.name].id, 0.0
            elif metrics.sqnr_db is not None:
                yield ends[tensor.name].id, 10 ** min(-metrics.sqnr_db / 20, 300)


def _ratio(row: LayerResult) -> float | None:
    if not row.accumulated_error:
        return row.accumulated_error
    return row.accumulated_error / row.signal if row.signal else math.inf


def _error_mark(ratio: float) -> Mark:
    if not ratio:
        return Mark(_EXACT.fill)
    fill = colors.shade(colors.ERROR_SCALE, 1 + math.log10(ratio) / (len(_DECADES) - 1))
    if ratio >= 10:
        return Mark(fill, "error not finite" if math.isinf(ratio) else f"error {ratio:.2g} times the signal")
    return Mark(fill, "error under 0.01%" if ratio < 1e-4 else f"error {float(f'{100 * ratio:.2g}'):g}%")


def _layer_id(ref: LayerRef | None) -> int | None:
    """None for a layer that only the reference has."""
    return ref.candidate.id if ref and ref.candidate else None


def _wording(finding: Finding) -> str:
    return f"{finding.cause}: {finding.evidence}"
