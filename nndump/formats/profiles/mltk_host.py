"""The report of Silicon Labs' `mltk profile` on the host, as text, JSON or CSV."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from nndump.core import FormatError
from nndump.core.profile import Profile, Run, Span
from nndump.formats.profiles.columns import Columns, Row, column_key, has_table, scaled, tables
from nndump.formats.profiles.source import DECIMAL, Format, Source, cut_short

_LAYER_COLUMNS = ("index", "opcode", "ops", "macs")
_SUMMARY_COLUMNS = ("nlayers", "ops", "macs")
# The text has labels where JSON and CSV have keys, and other labels in its summary than in its table.
_TITLES = {
    "index": ("index",),
    "n_layers": ("nlayers", "layercount"),
    "ops": ("ops", "operationcount"),
    "macs": ("macs", "multiplyaccumulatecount"),
    "accelerator_cycles": ("acceleratorcycles", "acccycles", "acceleratorcyclecount"),
    "cpu_cycles": ("cpucycles", "cpucyclecount"),
    "energy": ("energy", "energyj"),
    "time": ("time", "times"),
    "cpu_clock_rate": ("cpuclockrate", "clockratehz"),
    "runtime_memory_size": ("runtimememorysize", "ramruntimememorysizebytes"),
}
_FIGURES = {title: name for name, titles in _TITLES.items() for title in titles}
_POWERS = {"T": 12, "G": 9, "M": 6, "k": 3, "": 0, "m": -3, "u": -6, "n": -9, "p": -12}
_AMOUNT = re.compile(rf"(?!-)({DECIMAL}) ?([TGMkmunp]?)")
# The first of these that the report has is its measure. Columns whose total is zero are not written.
_MEASURES = {"time": "ms", "accelerator_cycles": "cycles", "cpu_cycles": "cycles", "ops": "ops"}

_Record = dict[str, Any]


def _amount(text: str) -> float | None:
    found = _AMOUNT.fullmatch(text.strip())
    return scaled(found[1], _POWERS[found[2]]) if found else None


def _record(cells: Mapping[str, Any]) -> _Record:
    """A layer or the summary, under the JSON's keys. A figure that cannot be read is None."""
    by_key = {column_key(title): cell for title, cell in cells.items()}
    record: _Record = {_FIGURES[key]: _amount(str(cell)) for key, cell in by_key.items() if key in _FIGURES}
    return record | {key: str(by_key.get(key) or "") for key in ("opcode", "outputshape", "errormsg")}


def _row_record(columns: Columns, row: Row) -> _Record:
    numbers = {
        key: columns.number(row, key) if _FIGURES[key] in ("time", "energy") else columns.count(row, key)
        for key in row.cells
        if key in _FIGURES
    }
    return _record(row.cells | {key: value for key, value in numbers.items() if value is not None})


def _is_layer(record: _Record) -> bool:
    return None not in record.values() and isinstance(record.get("index"), int) and bool(record["opcode"])


def _table_layers(source: Source, warnings: list[str]) -> list[_Record]:
    """Those of the last table, since a console may hold the reports of several models."""
    found = list(tables(source, _LAYER_COLUMNS))
    if len(found) > 1:
        warnings.append(f"it holds {len(found):,} reports; only the last is used.")
    layers = []
    for columns, lines in found[-1:]:
        for line in lines:
            row = columns.row(line)
            if not line.ended and not line.text.endswith(("-", "+")) and (row is None or row.may_be_cut(*_FIGURES)):
                warnings += [cut_short(line)] if columns.resembles_row(line) else []
            elif row and _is_layer(record := _row_record(columns, row)):
                layers.append(record)
            elif columns.resembles_row(line):
                source.leave_out(line)
    return layers


def _text_summary(source: Source) -> _Record:
    labelled: dict[str, str] = {}
    for line in source.lines:
        if "Profiling Summary" in line.text:
            labelled = {}
        elif line.ended and "|" not in line.text:
            label, _, value = line.text.rpartition(": ")
            labelled.setdefault(label, value)
    return {name: value for name, value in _record(labelled).items() if value is not None}


def _csv_summaries(source: Source) -> Iterator[_Record]:
    for columns, lines in tables(source, _SUMMARY_COLUMNS):
        for row in map(columns.row, filter(columns.resembles_row, lines[:2])):
            if row and not row.may_be_cut(*_FIGURES):
                yield _row_record(columns, row)


def _summary_beside(source: Source, layers: list[_Record]) -> _Record:
    """The CSV's summary is a document of its own. It is known by its counts."""
    beside = [path for path in sorted(source.path.parent.glob("*summary*.csv")) if path != source.path]
    for other in (source, *map(Source, beside)):
        with suppress(OSError, FormatError):
            for summary in _csv_summaries(other):
                if all(summary.get(key) == sum(layer.get(key, 0) for layer in layers) for key in ("ops", "macs")):
                    return summary
    return {}


def _value(record: _Record, measure: str) -> float | None:
    value = record.get(measure)
    return round(value * 1000, 9) if value is not None and measure == "time" else value


def _span(layer: _Record, measure: str) -> Span:
    figures = {name: layer[name] for name in _TITLES if name in layer and name != "time"}
    if re.fullmatch(r"\d{1,9}(?:x\d{1,9}){0,7}", shape := layer["outputshape"]):
        figures["shape"] = [int(size) for size in shape.split("x")]
    return Span(
        layer["opcode"],
        _value(layer, measure),
        type="custom" if layer["opcode"].lower() == "custom" else layer["opcode"].upper(),
        backend="accelerator" if layer.get("accelerator_cycles") else "CPU",
        operator=layer["index"],
        details=figures,
    )


def _profile(name: str, source: Source, summary: _Record, layers: list[_Record], warnings: list[str]) -> Profile:
    stated = layers[0] if layers else summary
    measure = next((key for key in _MEASURES if stated.get(key) is not None), None)
    if measure is None or (measure == "ops" and not layers):  # A summary that is cut short has lost its times.
        return Profile(name, "ops")
    spans = tuple(_span(layer, measure) for layer in sorted(layers, key=lambda layer: layer["index"]))
    expected = summary.get("n_layers") or (max(layer["index"] for layer in layers) + 1 if layers else 0)
    if lacking := bool(layers) and len(layers) < expected:
        warnings.append(f"the table has only {len(layers):,} of the model's {expected:,} layers.")
    cut = any(warning.startswith("the file stops") for warning in warnings)
    if measure == "accelerator_cycles":
        warnings.append("the report has no times, so layers are shown in accelerator cycles, without the CPU's work.")
    warnings += (
        f"{layer['opcode']} (layer {layer['index']}) is not supported by the accelerator: {layer['errormsg']:.200}"
        for layer in layers
        if layer["errormsg"] not in ("", "None")
    )
    totals = {key: summary[key] for key in _TITLES if summary.get(key) is not None and key != "time"}
    return Profile(
        name,
        _MEASURES[measure],
        (Run(spans, reported=_value(summary, measure), incomplete=lacking or cut, totals=totals),),
        {"cpu_clock_hz": summary.get("cpu_clock_rate") or None},
        tuple(warnings),
        cycles_of={"accelerator_cycles": "accelerator", "cpu_cycles": "CPU"}.get(measure, ""),
        # Only the file's name or the console says so, and a report without times can only be the simulator's.
        estimated=measure != "ops" and (measure != "time" or _is_simulated(source)),
    )


def _is_simulated(source: Source) -> bool:
    return "-simulated" in source.path.name or "model in simulator" in source.text


def _read_text(source: Source) -> Profile:
    warnings: list[str] = []
    return _profile(TEXT.name, source, _text_summary(source), _table_layers(source, warnings), warnings)


def _read_csv(source: Source) -> Profile:
    warnings: list[str] = []
    layers = _table_layers(source, warnings)
    summary = _summary_beside(source, layers) if layers else next(_csv_summaries(source), {})
    return _profile(CSV.name, source, summary, layers, warnings)


def _read_json(source: Source) -> Profile:
    try:
        text = "\n".join(line.text for line in source.lines)
        document, _ = json.JSONDecoder().raw_decode(text, text.index("{"))  # A paste may have text around it.
        summary, records = _record(document["summary"]), [_record(layer) for layer in document["layers"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise source.error(f"is cut short or damaged, and no whole MLTK report: {error!s:.100}.") from error
    layers = [record for record in records if _is_layer(record)]
    lost = len(records) - len(layers)
    warnings = [f"{lost:,} of its {len(records):,} layers are not understood, and are left out."] if lost else []
    return _profile(JSON.name, source, {"n_layers": len(records)} | summary, layers, warnings)


def _is_text(source: Source) -> bool:
    summary = "Profiling Summary" in source.text and "Operation Count" in source.text
    return summary or bool(re.search(r"\|\s*OpCode\s*\|", source.text))


TEXT = Format("mltk-report-text", _is_text, _read_text)
JSON = Format("mltk-report-json", lambda source: '"n_unsupported_layers":' in source.text, _read_json)
CSV = Format(
    "mltk-report-csv",
    lambda source: has_table(source, _LAYER_COLUMNS) or has_table(source, _SUMMARY_COLUMNS),
    _read_csv,
)
