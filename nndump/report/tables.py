"""Results as plain tables, for spreadsheets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from nndump.analysis.results import Comparison, LayerRef, Metrics
from nndump.core import NndumpError
from nndump.core.wording import ranges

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


def result_table(result: Any, name: str | None = None) -> Table:
    """The table called `name`, or else the result's main one."""
    makers = _COMPARISON_TABLES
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
        }
        for finding in comparison.findings
    )
    return Table.of((*columns, "inherited", "candidates"), records)


def _layers(comparison: Comparison) -> Table:
    errors = ("local_error", "accumulated_error", "band", "signal", "step")
    records = (
        vars(layer) | _layer_cells(layer.layer) | {"network": network.candidate and network.candidate.id}
        for network in comparison.networks
        for layer in network.layers
    )
    return Table.of(("network", "request", *_LAYER_COLUMNS, "slot", "verdict", *errors), records)


def _layer_cells(layer: LayerRef | None) -> dict[str, object]:
    if layer is None:
        return {}
    return dict(zip(_LAYER_COLUMNS, (layer.type, layer.name, layer.reference_guid, layer.candidate_guid), strict=True))


_COMPARISON_TABLES: dict[str, Callable[[Any], Table]] = {"tensors": _tensors, "findings": _findings, "layers": _layers}
