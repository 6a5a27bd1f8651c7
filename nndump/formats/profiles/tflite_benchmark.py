"""TFLite's `benchmark_model --enable_op_profiling`, as text, under logcat or as CSV."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from nndump.core.profile import Profile, Run, Span
from nndump.core.wording import count
from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.source import DECIMAL, Format, Source, cut_short

_HEADER = re.compile(r"\[node type\]|node type\s*,")
_ANY_CSV_HEADER = re.compile(r"node type.{1,30}first.{1,9}avg_ms|avg_ms.{1,9}first.{1,30}node type")
_CSV_HEADER = re.compile(r"nodetype,(?:start,)?first,avg_ms,%,cdf%,memKB,timescalled,name,*$")
_GRAPH = re.compile(r"(Primary graph|Subgraph \(index: (\d{1,9})).*profile:")
_TIMINGS = re.compile(rf"Timings \(microseconds\): count=(\d{{1,9}}) (?:.*avg=({DECIMAL}) |curr=({DECIMAL}))")
_WALL = re.compile(rf"[Ii]nference timings in us: .*(?:Inference \(avg\)|no stats): ({DECIMAL})")
_VERDICT = re.compile(r"will (?:be (completely|partially)|(not) be) executed by the delegate")
_INITIALIZATION = ("ModifyGraphWithDelegate", "AllocateTensors")


@dataclass
class _Table:
    """A `Run Order` table, which is the only one of layers, with the lines that close its report."""

    row: re.Pattern[str]
    subgraph: int = 0
    layers: list[Span] = field(default_factory=list)
    totals: dict[str, Any] = field(default_factory=dict)
    reported: float | None = None
    observed: int | None = None
    closed: bool = False


def _row_pattern(header: str) -> re.Pattern[str]:
    """Types and names hold commas and spaces, so a row is anchored on its numbers. Older builds add `start`."""
    gap = r"\s*,\s*" if "[node type]" not in header else r"\s+"
    start = f"{DECIMAL}{gap}" if "start" in header else ""
    numbers = gap.join(
        [f"(?P<first>{DECIMAL})", f"(?P<avg>{DECIMAL})", r"\S+?%", r"\S+?%", DECIMAL, r"(?P<calls>\d{1,9})"]
    )
    return re.compile(rf"(?P<op>\S.{{0,200}}?){gap}{start}{numbers}{gap}(?P<name>.+)")


def _backend(op: str, name: str) -> str:
    if op in ("TfLiteNnapiDelegate", "DELEGATE"):
        return "NNAPI"
    if delegate := re.fullmatch(r"(?:TfLite)?(\w+?)Delegate(?:V\d)?", op):
        return delegate[1]
    return "delegate" if name.startswith("Delegate/") else "CPU"


def _layer(row: re.Match[str]) -> Span:
    # The CSV writer turns a name's commas into tabs.
    op, name, calls = row["op"], row["name"].replace("\t", ",").rstrip(","), int(row["calls"])
    node = re.fullmatch(r"\[(.*)\](?::(\d{1,9}))?", name)
    details = {"op": op, "first": float(row["first"]), **({"times_called": calls} if calls != 1 else {})}
    index = int(node[2]) if node and node[2] else None
    # The average is for one call.
    value = round(float(row["avg"]) * max(calls, 1), 9)
    return Span(name, value, op, _backend(op, name), operator=index, details=details)


def _tables(lines: list[LogLine], warnings: list[str]) -> list[_Table]:
    tables: list[_Table] = []
    table = None
    wanted, title, subgraph = True, "", 0
    wall: dict[str, float] = {}
    for line in lines:
        text = line.text.strip().removeprefix("INFO:").strip()
        if "Profiling Info for " in text:
            wanted, subgraph, table = "Initialization" not in text, 0, None
        elif graph := _GRAPH.search(text):
            wanted, subgraph = wanted or title == "internal", int(graph[2] or 0)
        elif text.startswith("Delegate internal"):
            wanted, title, table = False, "internal", None  # Its rows are counted in their delegate's node.
        elif "=====" in text:
            title = title if title == "internal" and not wanted else text
            if table:
                table.closed = True
        elif _HEADER.match(text) and wanted and ("Run Order" in title or not title):
            tables.append(table := _Table(_row_pattern(text), subgraph, totals=dict(wall)))
        elif not line.ended and not text.endswith("observed"):
            warnings += [cut_short(line)] if table and not table.closed else []
        elif found := _WALL.search(text):
            wall = {"wall_avg": round(float(found[1]) / 1000, 9)}
        elif table and not table.closed and (row := table.row.match(text[:5000])):
            table.layers.append(_layer(row))
        elif table and (timings := _TIMINGS.search(text)):
            table.totals["runs"], table.reported = int(timings[1]), round(float(timings[2] or timings[3]) / 1000, 9)
        elif table and (observed := re.match(r"(\d{1,9}) nodes observed", text)):
            table.observed, table.closed = int(observed[1]), True
    return [table for table in tables if any(layer.type not in _INITIALIZATION for layer in table.layers)]


def _runs(tables: list[_Table], warnings: list[str]) -> Iterator[Run]:
    for position, table in enumerate(tables):
        if table.subgraph:
            continue
        if lost := max((table.observed or 0) - len(table.layers), 0):
            warnings.append(
                f"the table lacks {count(lost, 'node')} of {table.observed}; logcat may have dropped lines."
            )
        # A control-flow node includes its subgraphs, and a delegate's node its own operators.
        inner = takewhile(lambda later: later.subgraph, tables[position + 1 :])
        subgraphs = {t.subgraph: [{"name": s.name, "value": s.value, "op": s.type} for s in t.layers] for t in inner}
        layers = tuple(layer for layer in table.layers if layer.type != "DelegateOpInvoke")
        yield Run(
            layers,
            reported=table.reported,
            incomplete=bool(lost) or not table.closed,
            totals=table.totals,
            details={"subgraphs": subgraphs} if subgraphs else {},
        )


def _delegation(source: Source, runs: tuple[Run, ...]) -> dict[str, Any] | None:
    layers = runs[-1].layers if runs else ()
    verdict = _VERDICT.search(source.text)
    partitions = [layer.name for layer in layers if layer.backend not in ("CPU", "delegate")]
    if not verdict and all(layer.backend == "CPU" for layer in layers):
        return None
    accelerators = re.search(r"NNAPI accelerators available: \[(.*)\]", source.text)
    return {
        "executed": verdict and (verdict[1] or verdict[2]),
        "accelerators": re.findall(r"[^,\s]+", accelerators[1]) if accelerators else [],
        "partitions": partitions,
        "cpu_fallback": [layer.name for layer in layers if layer.backend == "CPU"],
    }


def _read(source: Source) -> Profile:
    if re.search(r"\[(?:Builtin|Delegate)\]:\d", source.text):
        raise source.error("is LiteRT's compiled-model summary, which is not supported; use benchmark_model's output.")
    # A name may hold any separator, so a row cannot be split into other columns than the known ones.
    for line in source.lines:
        if line.ended and _ANY_CSV_HEADER.search(line.text) and not _CSV_HEADER.search(line.text.replace(" ", "")):
            raise source.error(
                "its columns, separator or quotes were changed; use it as benchmark_model wrote it.", line
            )
    warnings: list[str] = []
    runs = tuple(_runs(_tables(source.lines, warnings), warnings))
    if not runs and not _HEADER.search(source.text):
        walls = [_WALL.search(line.text) for line in source.lines if line.ended]
        runs = tuple(Run(reported=round(float(wall[1]) / 1000, 9)) for wall in walls if wall)
        warnings.append("there is no table of operators; pass --enable_op_profiling=true, and capture all the output.")
    name = CSV.name if _is_csv(source) else TEXT.name
    return Profile(name, "ms", runs, {"delegation": _delegation(source, runs)}, tuple(warnings))


def _is_csv(source: Source) -> bool:
    return "[node type]" not in source.text and bool(_ANY_CSV_HEADER.search(source.text))


TEXT = Format(
    "tflite-benchmark-text", lambda source: "[node type]" in source.text or bool(_WALL.search(source.text)), _read
)
CSV = Format("tflite-benchmark-csv", _is_csv, _read)
