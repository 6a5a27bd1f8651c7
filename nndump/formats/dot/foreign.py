"""DOT that Arm NN did not write, or that has been through another tool, parsed by pydot."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nndump.core import FormatError
from nndump.core.limits import MAX_LAYERS
from nndump.formats.dot.labels import Label, parse_label
from nndump.formats.dot.scanning import Edge, Statements, shape_info
from nndump.formats.files import how_it_starts

_DEEPEST = 4  # The time that pydot takes doubles with each level of subgraphs.
_DEFAULTS = ("node", "edge", "graph")
_QUOTED = r'"(?:[^"\\]|\\.)*"'


def parse_foreign(path: Path, text: str) -> Statements:
    graph = _parse(path, text)
    attributes: dict[str, dict[str, Any]] = {}
    links = []
    for part in _subgraphs(graph):
        for node in part.get_nodes():
            if node.get_name() not in _DEFAULTS:
                attributes.setdefault(_node_name(node.get_name()), {}).update(node.get_attributes())
        links += part.get_edges()
    ends = [
        (source, target, _unquoted(link.get("comment") or link.get("label") or "").strip("<> "))
        for link in sorted(links, key=lambda link: link.get_sequence())
        for source in _end_names(link.get_source())
        for target in _end_names(link.get_destination())
    ]
    names = list(dict.fromkeys([*attributes, *(name for end in ends for name in end[:2])]))
    numbered = all(re.fullmatch(r"0|[1-9][0-9]{0,19}", name) for name in names)
    ids = {name: int(name) if numbered else position for position, name in enumerate(names)}
    try:
        if len(names) > MAX_LAYERS:
            raise ValueError(f"the limit is {MAX_LAYERS:,} layers")
        nodes = {ids[name]: _label(name, attributes.get(name, {}), numbered) for name in names}
        return nodes, [Edge(ids[source], ids[target], shape_info(shape)) for source, target, shape in ends]
    except ValueError as error:
        raise FormatError(path, f"cannot be read: {error}.") from error


def _parse(path: Path, text: str) -> Any:
    import pydot

    depth = 0
    for brace in re.findall(r"[{}]", re.sub(f"{_QUOTED}?", "", text, flags=re.DOTALL)):
        depth += 1 if brace == "{" else -1
        if depth > _DEEPEST:
            raise FormatError(path, f"nests more than {_DEEPEST} levels deep; is it a graph of a network?")
    # pydot prints a syntax error instead of raising it.
    with contextlib.redirect_stdout(io.StringIO()) as complaint, warnings.catch_warnings(action="ignore"):
        try:
            graphs = pydot.graph_from_dot_data(text)
        except TypeError as error:  # An attribute that is called like one of pydot's own arguments.
            raise FormatError(path, f"has an attribute that pydot cannot read: {error}.") from error
    if graphs:
        return graphs[0]
    line = re.search(r"\(line:(\d+),", complaint.getvalue())
    cause = f"is not a graph in the DOT language. {how_it_starts(path)}"
    raise FormatError(path, cause, f"line {line[1]}" if line else None)


def _subgraphs(graph: Any) -> Iterator[Any]:
    yield graph
    for subgraph in graph.get_subgraphs():
        yield from _subgraphs(subgraph)


def _end_names(end: Any) -> list[str]:
    """An edge's end is a node, or a group of them: `a -> {b c}`."""
    return [_node_name(name) for name in ([end] if isinstance(end, str) else end["nodes"]) if name not in _DEFAULTS]


def _node_name(text: str) -> str:
    """Without its quotes, and without a `:port`."""
    quoted = re.match(_QUOTED, text)
    return _unquoted(quoted[0]) if quoted else text.partition(":")[0]


def _unquoted(text: str) -> str:
    return text[1:-1].replace('\\"', '"').replace("\\\n", "") if text.startswith('"') else text


def _label(name: str, attributes: dict[str, Any], numbered: bool) -> Label:
    # The DOT that `graph` exports has a label for the eye, and Arm NN's own in the comment.
    for key in ("comment", "label"):
        text = _unquoted(attributes.get(key) or "")
        if re.fullmatch(r"\{\w+(\|.*)?\}", text, re.DOTALL):
            return parse_label(text[1:-1].replace("\\\\", "\\"))
    if text.startswith("<"):
        text = re.sub(r"<[^<>]*>", "\n", text[1:-1])
    lines = [line.strip() for line in re.split(r"\\[nlr]|[\n|{}]", text.replace("\\N", name)) if line.strip()]
    return Label(lines[0] if lines else name, "" if numbered or not lines else name, None, {})
