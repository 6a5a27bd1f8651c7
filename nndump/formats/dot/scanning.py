"""DOT text as nodes and edges. Arm NN's is scanned by line: it can be invalid DOT, and pydot takes seconds."""

import re
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nndump.core import FormatError, TensorInfo
from nndump.core.limits import MAX_ELEMENTS, MAX_LAYERS, MAX_RANK
from nndump.formats.dot.labels import Label, parse_label
from nndump.formats.log_lines import log_lines

_OPENING = ("digraph Optimized {", 'node [shape="record"];')
_NODE = re.compile(r'(\d{1,20}) \[label="\{(.*)', re.DOTALL)
_EDGE = re.compile(r"(\d{1,20}) -> (\d{1,20})(?: \[label=< (\[[^\]]*\]) >\])?;")
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]")
_NODE_END = '}"];'


class Edge(NamedTuple):
    source: int
    target: int
    info: TensorInfo


Statements = tuple[dict[int, Label], list[Edge]]


def scan_armnn(path: Path, text: str) -> Statements | None:
    """None if Arm NN did not write this text."""
    # Looking for log prefixes would double the time, and the driver's own file has none.
    numbered = (
        enumerate(text.split("\n"), 1) if text.startswith(_OPENING[0]) else (line[:2] for line in log_lines(text))
    )
    texts = [(number, stripped) for number, line in numbered if (stripped := line.strip())]
    openings = (index for index, pair in enumerate(pairwise(line for _, line in texts)) if pair == _OPENING)
    if (start := next(openings, None)) is None:
        return None
    nodes: dict[int, Label] = {}
    edges: list[Edge] = []
    lines = iter(texts[start + len(_OPENING) :])
    for number, line in lines:
        try:
            if edge := _EDGE.fullmatch(line):
                edges.append(Edge(int(edge[1]), int(edge[2]), shape_info(edge[3] or "")))
            elif node := _NODE.match(line):
                parts = [node[2]]
                while not parts[-1].endswith(_NODE_END):  # A name may hold a line break.
                    parts.append(next(lines)[1])
                if int(node[1]) in nodes:
                    raise ValueError(f"node {node[1]} is there twice")
                if len(nodes) == MAX_LAYERS:
                    raise ValueError(f"the limit is {MAX_LAYERS:,} layers")
                nodes[int(node[1])] = parse_label("\n".join(parts).removesuffix(_NODE_END))
            elif line == "}":
                return nodes, edges
            elif not line.startswith(("edge [", "//", "#")):
                if texts[-1][1] == "}" and not _BINARY.search(line):
                    return None  # Whole, but edited by hand or by another tool.
                if number < texts[-1][0]:
                    raise ValueError("it is neither a node nor an edge")
        except StopIteration:
            break
        except ValueError as error:
            raise FormatError(path, f"cannot be read: {error}.", f"line {number}") from error
    raise FormatError(path, "ends before the graph does; the file was cut short.", f"line {texts[-1][0]}")


@lru_cache(maxsize=1024)
def shape_info(text: str) -> TensorInfo:
    """From `[1,?,4]`. Other text, such as `[Dimensionality Not Specified]`, is an unknown rank."""
    if not re.fullmatch(r"\[(\d+|\?)(, ?(\d+|\?))*\]", text):
        return TensorInfo(None)
    info = TensorInfo(tuple(None if "?" in size else int(size) or None for size in text[1:-1].split(",")))
    if len(info.shape or ()) > MAX_RANK or (info.size or 0) > MAX_ELEMENTS:
        raise ValueError(f"a shape is past the limits of {MAX_RANK} axes and {MAX_ELEMENTS:,} elements")
    return info
