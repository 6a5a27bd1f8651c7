"""The NPU's own part of a profile, which is all that Vela estimates and all that a PMU counts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from nndump.analysis.timing.join import Join, Match
from nndump.analysis.timing.results import LayerTime, Spread, Timing
from nndump.core import Graph, Layer, NndumpError
from nndump.core.profile import PER_SECOND, Span


def join_tensor_names(spans: Sequence[Span], graph: Graph) -> Join | None:
    """Vela names a row after the tensor that it writes. Of an operator's rows, the first stands for it."""
    operators: dict[int, list[Layer]] = {}
    for layer in graph:
        if layer.operator:
            operators.setdefault(layer.operator.position, []).append(layer)
    by_name = {layer.name: position for position, layers in operators.items() for layer in layers}
    matches = [Match(tuple(operators.pop(by_name.get(span.name, -1), ()))) for span in spans]
    return Join(matches, "name") if any(match.layers for match in matches) else None


def like_with_like(timing: Timing, baseline: Timing) -> tuple[Timing, Timing, tuple[str, ...]]:
    """Both sides cut down to the NPU's part where one of them knows no more, and what the user must know of that."""
    sides = (timing, baseline)
    counts_npu = [side.profile.cycles_of == "NPU" for side in sides]
    if all(counts_npu):
        return timing, baseline, ()
    if not any(counts_npu):
        if all(side.leads_with_npu for side in sides):
            return _by_counter(timing), _by_counter(baseline), ()
        return timing, baseline, ()
    npu_only, other = sides if counts_npu[0] else sides[::-1]
    notes: tuple[str, ...] = ()
    if other.npu:
        other = _by_counter(other)
    elif npu_only.profile.estimated and any(map(_on_npu, other.layers)):
        if other.profile.unit not in PER_SECOND:
            notes = (
                f"{other.profile.path}: times its ethos-u operators with the CPU's clock, driver included; "
                "beside Vela's estimate, that holds only if both clocks have the same rate.",
            )
        npu_only, other = _by_region(npu_only), _by_region(other)
        if len(npu_only.layers) != len(other.layers):
            npu_only, other = replace(npu_only, layers=()), replace(other, layers=())
    elif other.profile.unit == "cycles":
        raise NndumpError(
            f"{npu_only.profile.path} counts the NPU's cycles and {other.profile.path} does not; "
            "compare like with like."
        )
    return (npu_only, other, notes) if counts_npu[0] else (other, npu_only, notes)


def _on_npu(layer: LayerTime) -> bool:
    return layer.backend == "NPU" or "ethos" in layer.backend.lower()


def _by_counter(timing: Timing) -> Timing:
    return replace(timing, total=timing.npu, reported=timing.npu, layers=())


def _by_region(timing: Timing) -> Timing:
    """One layer for each `ethos-u` operator, or for Vela's rows that become one."""
    if not timing.layers:
        return timing
    if timing.profile.estimated:
        # The Python compiler numbers its subgraphs, and Regor lists the CPU's operators between them.
        spans = timing.profile.runs[0].layers
        groups = groupby(timing.layers, lambda row: (_on_npu(row), spans[row.index].details.get("npu_subgraph")))
        regions = [list(rows) for (on_npu, _), rows in groups if on_npu]
    else:
        regions = [[row] for row in timing.layers if _on_npu(row)]
    layers = tuple(
        LayerTime(at, "ethos-u", "NPU region", "ethos-u", "NPU", "compute", _added(rows), None)
        for at, rows in enumerate(regions)
    )
    total = _added(layers)
    return replace(timing, total=total, reported=total, layers=layers)


def _added(rows: Sequence[LayerTime]) -> Spread:
    times = [row.time for row in rows if row.time]
    return Spread(sum(t.median for t in times), sum(t.low for t in times), sum(t.high for t in times))
