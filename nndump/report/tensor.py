"""One tensor, or the records of a log, for `show`."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from nndump.analysis.statistics import Bin, Statistics
from nndump.core import StoredTensor, Tensor, TensorInfo
from nndump.core.wording import bracketed, count
from nndump.report.terminal import labelled, table, text

_BAR_WIDTH = 40
_FIRST_VALUES = 64
_PRINTED_VALUES = 10


def info_json(info: TensorInfo) -> dict[str, object]:
    quantization = info.quantization and {
        "scales": info.quantization.scales,
        "zero_point": info.quantization.zero_point,
        "axis": info.quantization.axis,
    }
    return {"shape": info.shape, "dtype": info.dtype, "quantization": quantization}


def stored_json(stored: StoredTensor) -> dict[str, object]:
    record = {"guid": stored.guid, "slot": stored.slot, "iteration": stored.iteration}
    document = {"name": stored.name, "file": stored.path.name if stored.path else None, **info_json(stored.info)}
    return document if stored.iteration is None else document | record


def title(stored: StoredTensor) -> str:
    """How a heading names the tensor."""
    file = stored.path.name if stored.path else ""
    if stored.iteration is None:
        return file if stored.path and stored.name in (stored.path.stem, file) else f"{file}: {stored.name}"
    parts = ["layer", f"#{stored.guid}" if stored.guid is not None else "", f'"{stored.name}"' if stored.name else ""]
    return f"{file}: {' '.join(filter(None, parts))}, slot {stored.slot}, iteration {stored.iteration}"


def tensor_json(stored: StoredTensor, tensor: Tensor, statistics: Statistics) -> dict[str, object]:
    first = tensor.data.flat[:_FIRST_VALUES].astype(np.float64 if tensor.dtype.is_float else np.int64).tolist()
    lost = tensor.missing.flat[:_FIRST_VALUES]
    return {
        **stored_json(stored),
        **info_json(tensor.info),
        "inferred": tensor.inferred,
        "elements": statistics.elements,
        "missing": statistics.missing,
        "statistics": {
            "min": statistics.lowest,
            "max": statistics.highest,
            "mean": statistics.mean,
            "std": statistics.deviation,
            "zeros": statistics.zeros,
            "nan": statistics.nan,
            "inf": statistics.infinite,
        },
        "histogram": [{"low": bin.low, "high": bin.high, "count": bin.count} for bin in statistics.histogram],
        "first_values": [None if gone else value for value, gone in zip(first, lost, strict=True)],
    }


def tensor_text(stored: StoredTensor, tensor: Tensor, statistics: Statistics) -> Group:
    facts = labelled(_facts(tensor, statistics))
    parts: list[RenderableType] = [text(title(stored), "bold"), Padding.indent(facts, 2)]
    if len(statistics.histogram) > 1:
        most = max(bin.count for bin in statistics.histogram)
        rows = (
            (f"{bin.low:.5g}", f"{bin.high:.5g}", f"{bin.count:,}", _bar(bin, most)) for bin in statistics.histogram
        )
        parts += [text(""), Padding.indent(table((">from", ">to", ">count", ""), rows), 2)]
    return Group(*parts)


def tensors_text(heading: str, shown: Sequence[tuple[StoredTensor, Statistics | None]], total: int) -> Group:
    """A row for each tensor, so that the first with a NaN or an odd range stands out."""
    records = any(stored.iteration is not None for stored, _ in shown)
    columns = (*((">iteration", ">guid", ">slot") if records else ()), "name", "tensor", ">min", ">max", ">mean", "")
    rows = (
        (
            *((stored.iteration, stored.guid, stored.slot) if records else ()),
            stored.name,
            TensorInfo(stored.info.shape, stored.info.dtype),
            *_summary(statistics),
        )
        for stored, statistics in shown
    )
    rest = f"... and {total - len(shown):,} more. " if total > len(shown) else ""
    return Group(
        text(f"{heading}: {count(total, 'record' if records else 'tensor')}", "bold"),
        Padding.indent(table(columns, rows), 2),
        text(f"{rest}Pick one with --layer {'GUID or --layer ' if records else ''}NAME.", "dim"),
    )


def _summary(statistics: Statistics | None) -> tuple[object, ...]:
    if statistics is None:
        return None, None, None, text("unreadable", "red")
    numbers = (statistics.lowest, statistics.highest, statistics.mean)
    return *(None if number is None else f"{number:.5g}" for number in numbers), text(_damage(statistics), "red")


def _damage(statistics: Statistics) -> str:
    kinds = ((statistics.missing, "missing"), (statistics.nan, "NaN"), (statistics.infinite, "infinite"))
    return ", ".join(f"{number:,} {kind}" for number, kind in kinds if number)


def _facts(tensor: Tensor, statistics: Statistics) -> Iterator[tuple[str, object]]:
    yield "type", f"{tensor.dtype} (inferred)" if tensor.inferred else tensor.dtype
    yield "shape", f"{tensor.info.shape_text}, {count(statistics.elements, 'element')}"
    if tensor.info.quantization:
        yield "quantization", f"{tensor.info.quantization}; the figures below are dequantized"
    if damage := _damage(statistics):
        first = f"; the first is at {bracketed(statistics.first_damage)}"
        yield "bad elements", text(damage + first, "red")
    if statistics.lowest is not None:
        yield "min", f"{statistics.lowest:.6g} at {bracketed(statistics.lowest_at)}"
        yield "max", f"{statistics.highest:.6g} at {bracketed(statistics.highest_at)}"
        yield "mean", f"{statistics.mean:.6g}, standard deviation {statistics.deviation:.6g}"
        yield "zeros", f"{statistics.zeros:,}"
    if statistics.saturated:
        low, high = tensor.dtype.limits
        yield "at the limits", f"{statistics.saturated[0]:,} at {low}, {statistics.saturated[1]:,} at {high}"
    pairs = zip(tensor.data.flat[:_PRINTED_VALUES], tensor.missing.flat[:_PRINTED_VALUES], strict=True)
    values = [
        "?" if gone else f"{float(value):g}" if tensor.dtype.is_float else f"{int(value)}" for value, gone in pairs
    ]
    yield "stored values", " ".join(values) + (" ..." if statistics.elements > len(values) else "")


def _bar(bin: Bin, most: int) -> Text:
    return text("#" * -(-bin.count * _BAR_WIDTH // most), "cyan")
