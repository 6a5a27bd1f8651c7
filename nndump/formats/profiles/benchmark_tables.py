"""The three tables of `benchmark_model`'s report, as text or CSV, and the layers in their rows."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from nndump.core.profile import Span
from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.columns import Columns
from nndump.formats.profiles.source import DECIMAL, Source

TEXT_HEADER = re.compile(r"\[node type\]", re.IGNORECASE)
CSV_COLUMNS = ("nodetype", "avgms", "timescalled")
_ROW_LIKE = re.compile(r"\d%.*\d%|\d\.\d{3}\s+\d+\.\d{3}\s")
LITERT_NAME = re.compile(r"\[(Builtin|Delegate)\]:\d")


class _Node(NamedTuple):
    """A row. In the table by type it stands for `nodes` of them."""

    op: str
    average: float
    percent: float
    calls: int
    name: str = ""
    first: float | None = None
    nodes: int | None = None


@dataclass
class Table:
    kind: str  # order, top or types.
    layout: re.Pattern[str] | Columns
    nodes: list[_Node] = field(default_factory=list)
    closed: bool = False

    @property
    def percent(self) -> float:
        return sum(node.percent for node in self.nodes)

    def take(self, line: LogLine) -> bool:
        """Add the line if it is a whole row."""
        node = _node(self.layout, line)
        if node is None or not _is_whole(node, line):
            return False
        self.nodes.append(node)
        return True

    def resembles_row(self, line: LogLine) -> bool:
        return (
            self.layout.resembles_row(line) if isinstance(self.layout, Columns) else bool(_ROW_LIKE.search(line.text))
        )

    def layers(self) -> list[Span]:
        return [_layer(node) for node in self.nodes]


def _text_layout(header: str) -> re.Pattern[str]:
    """Types and names hold spaces, so a row is anchored on its numbers. Older builds add `start`."""
    shares = [r"(?P<percent>\S+?)%", r"\S+?%", DECIMAL, r"(?P<calls>\d{1,9})"]
    if "[count]" in header:
        fields = [r"(?P<nodes>\d{1,9})", f"(?P<average>{DECIMAL})", *shares]
    else:
        times = [f"(?P<first>{DECIMAL})", f"(?P<average>{DECIMAL})"]
        fields = [*[DECIMAL] * ("[start]" in header), *times, *shares, "(?P<name>.+)"]
    return re.compile(r"\s+".join([r"(?P<op>\S.{0,200}?)", *fields]) + "$")


def table_under(source: Source, text: str, title: str) -> Table | None:
    """The table that `text` is the header of."""
    layout: re.Pattern[str] | Columns | None
    if TEXT_HEADER.match(text.strip()):
        layout, by_type = _text_layout(text), "[count]" in text
    elif layout := Columns.of(source, text, CSV_COLUMNS, "name"):
        by_type = "count" in layout.keys
    else:
        return None
    return Table("types" if by_type else "top" if "Top by" in title else "order", layout)


def _node(layout: re.Pattern[str] | Columns, line: LogLine) -> _Node | None:
    if isinstance(layout, Columns):
        return _csv_node(layout, line)
    if not (row := layout.match(line.text.strip()[:5000])):
        return None
    cells = row.groupdict()
    percent = float(row["percent"]) if re.fullmatch(DECIMAL, row["percent"]) else 0  # It is nan if nothing took time.
    node = _Node(row["op"], float(row["average"]), percent, int(row["calls"]))
    if "nodes" in cells:
        return node._replace(nodes=int(row["nodes"]))
    return node._replace(name=row["name"], first=float(row["first"]))


def _csv_node(columns: Columns, line: LogLine) -> _Node | None:
    if not (row := columns.row(line)) or row.may_be_cut("avgms", "nodetype"):
        return None
    average, calls, nodes = (columns.number(row, key) for key in ("avgms", "timescalled", "count"))
    if average is None or calls is None or calls != int(calls):
        return None
    percent = columns.number(row, "%" if nodes is None else "avg%") or 0
    node = _Node(row.cells["nodetype"], average, percent, int(calls), row.cells.get("name", ""))
    return node._replace(first=columns.number(row, "first"), nodes=None if nodes is None else int(nodes))


def _is_whole(node: _Node, line: LogLine) -> bool:
    """A paste has no last line ending. A name that was cut lacks its bracket or index, and a sum needs no name."""
    return line.ended or node.nodes is not None or bool(re.search(r"\]$|:\d+$", node.name))


def _backend(op: str, name: str) -> str:
    if op in ("TfLiteNnapiDelegate", "DELEGATE"):
        return "NNAPI"
    if delegate := re.fullmatch(r"(?:TfLite)?(\w+?)Delegate(?:V\d)?", op):
        return delegate[1]
    return "delegate" if name.startswith(("Delegate/", "[Delegate]:")) else "CPU"


def _layer(node: _Node) -> Span:
    if node.nodes is not None:
        # A delegate's own operators are not marked in this table, and do not have TFLite's names.
        backend = _backend(node.op, "") if re.fullmatch(r"\w+", node.op) else ""
        return Span(node.op, float(node.average), node.op, backend, details={"op": node.op, "count": node.nodes})
    name = node.name.replace("\t", ",")  # The CSV writer turns a name's commas into tabs.
    indexed = re.fullmatch(r"\[.*\]:(\d{1,9})", name)
    details = {"op": node.op, "first": node.first, **({"times_called": node.calls} if node.calls != 1 else {})}
    # The average is for one call. LiteRT counts the calls of all runs, and benchmark_model those of one.
    calls = 1 if LITERT_NAME.match(name) else max(node.calls, 1)
    value = round(float(node.average) * calls, 9)
    return Span(
        name, value, node.op, _backend(node.op, name), operator=int(indexed[1]) if indexed else None, details=details
    )
