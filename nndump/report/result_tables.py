"""Results as plain tables, for spreadsheets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from nndump.analysis.results import Comparison, LayerLoss, LayerRef, Metrics
from nndump.analysis.timing.results import GroupTime, Spread, Timing
from nndump.core import NndumpError
from nndump.core.wording import ranges
from nndump.report.comparison_json import error_tensor
from nndump.report.comparison_words import short_name

_TIME_COLUMNS = ("median", "low", "high", "unit", "share")
_LAYER_COLUMNS = ("layer_type", "layer_name", "reference_guid", "candidate_guid")


@dataclass(frozen=True)
class Table:
    """Rows of text, numbers and None."""

    columns: tuple[str, ...]
    rows: tuple[tuple[object, ...], ...]

    @classmethod
    def of(cls, columns: Iterable[str], records: Iterable[Mapping[str, object]]) -> "Table":
        names = tuple(columns)
        return cls(names, tuple(tuple(record.get(name) for name in names) for record in records))


def result_table(result: Comparison | Timing, name: str | None = None) -> Table:
    """The table called `name`, or else the result's main one."""
    makers = _PROFILE_TABLES if isinstance(result, Timing) else _COMPARISON_TABLES
    if name is not None and name not in makers:
        raise NndumpError(f"this result has no table called {name}; its tables are {', '.join(makers)}.")
    return makers[name or next(iter(makers))](result)


def _tensors(comparison: Comparison) -> Table:
    columns = ("network", "request", "name", "verdict", *(field.name for field in fields(Metrics)), "rule", "note")
    records = (vars(tensor) | (asdict(tensor.metrics) if tensor.metrics else {}) for tensor in comparison.tensors)
    return Table.of(columns, records)


def _findings(comparison: Comparison) -> Table:
    columns = ("network", "requests", "cause", *_LAYER_COLUMNS, "evidence", "error_before", "error_after", "unit")
    records = (
        vars(finding)
        | _layer_cells(finding.layer)
        | {
            "requests": ranges(number for number in finding.requests if number is not None),
            "candidates": "; ".join(other.evidence for other in finding.candidates),
            "error_in": error_tensor(finding),
        }
        for finding in comparison.findings
    )
    return Table.of(
        (*columns, "inherited", "candidates", "operator", "located_by", "error_in", "error_after_all"), records
    )


def _layers(comparison: Comparison) -> Table:
    errors = ("local_error", "accumulated_error", "band", "signal", "step")
    records = (
        vars(layer)
        | _layer_cells(layer.layer)
        | {
            "network": network.candidate and network.candidate.id,
            "inherits_from": ", ".join(map(short_name, layer.inherits_from)),
        }
        for network in comparison.networks
        for layer in network.layers
    )
    return Table.of(
        ("network", "request", *_LAYER_COLUMNS, "slot", "verdict", *errors, "operator", "inherits_from"), records
    )


def _quantization_loss(comparison: Comparison) -> Table:
    records = (
        vars(row) | _layer_cells(row.layer) | {"network": network.candidate and network.candidate.id}
        for network in comparison.networks
        if network.quantization_loss
        for row in network.quantization_loss.layers
    )
    figures = [field.name for field in fields(LayerLoss) if field.name != "layer"]
    return Table.of(("network", *_LAYER_COLUMNS, "operator", *figures), records)


def _layer_cells(layer: LayerRef | None) -> dict[str, object]:
    if layer is None:
        return {}
    cells = (layer.type, layer.name, layer.reference_guid, layer.candidate_guid)
    return dict(zip(_LAYER_COLUMNS, cells, strict=True)) | {"operator": layer.operator}


def _layer_times(timing: Timing) -> Table:
    identity = ("index", "name", "label", "type", "backend", "role", "guid")
    work = ("warmup", "waiting", "shape", "macs", "ops", "macs_per_second", "macs_per_cycle")
    counters = dict.fromkeys(f"counter {counter.name}" for row in timing.layers for counter in row.counters)
    records = (
        vars(row) | _time_cells(row.time, timing) | {f"counter {each.name}": each.value for each in row.counters}
        for row in timing.layers
    )
    rare = ("weight_bytes", "activation_bytes", "limited_by")
    stated = [name for name in rare if any(getattr(row, name) is not None for row in timing.layers)]
    return Table.of((*identity, *_TIME_COLUMNS, *work, *stated, *counters), records)


def _group_times(timing: Timing, groups: Iterable[GroupTime]) -> Table:
    records = (vars(group) | _time_cells(group.time, timing) for group in groups)
    return Table.of(("name", "count", *_TIME_COLUMNS, "macs"), records)


def _time_cells(time: Spread | None, timing: Timing) -> dict[str, object]:
    return {"unit": timing.unit} | (vars(time) if time else {})


def _changes(timing: Timing) -> Table:
    if timing.against is None:
        raise NndumpError("the table of changes needs a baseline; pass --against OTHER.")
    records = (vars(change) | {"unit": timing.unit} for change in timing.against.layers)
    return Table.of(("label", "before", "after", "difference", "unit", "percent", "within_spread"), records)


def _counters(timing: Timing) -> Table:
    return Table.of(("name", "value", "unit"), map(vars, timing.counters))


_PROFILE_TABLES: dict[str, Callable[[Any], Table]] = {
    "layers": _layer_times,
    "types": lambda timing: _group_times(timing, timing.types),
    "backends": lambda timing: _group_times(timing, timing.backends),
    "kernels": lambda timing: _group_times(timing, timing.kernels),
    "counters": _counters,
    "changes": _changes,
}
_COMPARISON_TABLES: dict[str, Callable[[Any], Table]] = {
    "tensors": _tensors,
    "findings": _findings,
    "layers": _layers,
    "quantization": _quantization_loss,
}
