"""Errors, findings and times as marks on a drawing."""

import math
from collections.abc import Iterator

from nndump.analysis.placing import bound_layers, drawn_layer, relative, tensor_error
from nndump.analysis.results import NetworkResult
from nndump.analysis.timing.results import Timing
from nndump.core import Graph, Layer
from nndump.report import colors
from nndump.report.drawing import Key, Mark, backend_keys
from nndump.report.profile.figures import duration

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
    for layer, ratio in _errors(graph, result):
        if layer and ratio is not None:
            worst[layer.id] = max(worst.get(layer.id, 0.0), ratio)
    marks |= {layer_id: _error_mark(ratio) for layer_id, ratio in worst.items()}
    scale = [Mark(color, text) for color, text in zip(colors.ERROR_SCALE, _DECADES, strict=True)]
    keys = [Key("RMS error", [_EXACT, *scale, *([_UNMEASURED] if len(worst) < len(graph) else [])])]
    return marks, keys


def with_findings(result: NetworkResult, marking: Marking) -> Marking:
    marks, keys = dict(marking[0]), list(marking[1])
    for finding in result.findings:
        outline, doubt = (colors.FAULT, "") if finding.layer else (colors.SUSPECT, "may be ")
        for suspect in (finding,) if finding.layer else finding.candidates:
            if layer := drawn_layer(result, suspect.layer):
                mark = marks.get(layer.id, Mark())
                note = f"{mark.note}\n{doubt}{suspect.cause}: {suspect.evidence}".strip()
                marks[layer.id] = Mark(mark.fill, note, colors.FAULT if mark.outline == colors.FAULT else outline)
        for source in dict.fromkeys(source for source, _ in finding.between):
            mark = marks.get(source.id, Mark())
            marks[source.id] = Mark(mark.fill, f"{mark.note}\n{finding.evidence}".strip(), colors.FAULT)
    outlines = {mark.outline for mark in marks.values()}
    entries = [Mark(None, "origin of an error", colors.FAULT), Mark(None, "possible origin", colors.SUSPECT)]
    if used := [entry for entry in entries if entry.outline in outlines]:
        keys.append(Key("Outline", used))
    return marks, keys


def time_marks(graph: Graph, timing: Timing) -> Marking:
    """The scale runs up to the slowest layer. Layers that run as one have one colour, and the last has the figure."""
    marks = {layer.id: Mark(colors.NEUTRAL) for layer in graph}
    drawn = [row for row in timing.layers if row.role != "debug" and (row.layer_ids or row.layer_id is not None)]
    timed = [(row, row.time.median) for row in drawn if row.time]
    slowest = max((time for _, time in timed), default=0.0)
    for row, time in timed:
        fill = colors.shade(colors.TIME_SCALE, time / slowest if slowest else 0.0)
        marks |= dict.fromkeys(row.layer_ids, Mark(fill))
        share = "" if row.share is None else f", {row.share:.1%}"
        marks[row.layer_ids[-1] if row.layer_id is None else row.layer_id] = Mark(
            fill, duration(time, timing.unit) + share
        )
    stops = [
        Mark(colors.shade(colors.TIME_SCALE, part), duration(part * slowest, timing.unit)) for part in (0.1, 0.5, 1)
    ]
    keys = [Key("Median time", [*stops, _UNMEASURED])]
    if timing.overhead:
        totals = [Mark(None, f"{group.name} {duration(group.time.median, timing.unit)}") for group in timing.overhead]
        keys.append(Key("Overhead", totals))
    return marks, keys


def _errors(graph: Graph, result: NetworkResult) -> Iterator[tuple[Layer | None, float | None]]:
    """The error, as a share of the signal, of each logged layer and each dumped tensor."""
    for row in result.layers:
        yield drawn_layer(result, row.layer), relative(row.accumulated_error, row)
    ends = bound_layers(graph)
    for tensor in result.tensors:
        yield ends.get(tensor.name), tensor_error(tensor)


def _error_mark(ratio: float) -> Mark:
    if not ratio:
        return Mark(_EXACT.fill)
    fill = colors.shade(colors.ERROR_SCALE, 1 + math.log10(ratio) / (len(_DECADES) - 1))
    if ratio >= 10:
        return Mark(fill, "error not finite" if math.isinf(ratio) else f"error {ratio:.2g} times the signal")
    return Mark(fill, "error under 0.01%" if ratio < 1e-4 else f"error {float(f'{100 * ratio:.2g}'):g}%")
