"""A graph's layers as things to select, and its drawing."""

import re
from collections.abc import Iterable

from markupsafe import Markup

from nndump.core import Graph, Layer, NndumpError, TensorInfo
from nndump.core.wording import count, unfused
from nndump.report.drawing import RADIUS, drawn_layers, render
from nndump.report.html.parts import Facts, Item, filled
from nndump.report.terminal import printable

LAYOUT_SECONDS = 20.0
MAX_DRAWN = 2000

# Graphviz's comments are bulky, and its titles would be tooltips that only repeat node numbers.
_NEEDLESS = re.compile(r"<!--.*?-->|<title>.*?</title>", re.DOTALL)


def layer_key(layer_id: int) -> str:
    return f"layer-{layer_id}"


def layer_items(graph: Graph | None) -> dict[str, Item]:
    """By key, in running order. Of weights there are only types and shapes."""
    return {layer_key(layer.id): _item(graph, layer) for layer in drawn_layers(graph)} if graph else {}


def _item(graph: Graph, layer: Layer) -> Item:
    tensors = [*_numbered("input", map(graph.info, layer.inputs)), *_numbered("output", layer.outputs)]
    tensors += [(name, weights.info) for name, weights in layer.weights.items()]
    groups: list[tuple[str, Facts]] = [
        ("Parameters", parameters(layer)),
        ("Tensors", [(name, f"{info.dtype or ''} {info.shape_text}") for name, info in tensors]),
        ("Quantization", filled(*((name, info.quantization) for name, info in tensors))),
    ]
    item = {
        "key": layer_key(layer.id),
        "title": printable(layer.label),
        "backend": layer.backend,
        "inputs": [layer_key(port.layer) for port in layer.inputs],
        "groups": [group for group in groups if group[1]],
    }
    fused = {"note": "The optimizer merged this layer into a later one, so the device never stored its output."}
    return item | fused if layer.fused else item


def parameters(layer: Layer) -> Facts:
    return filled(
        ("full name", layer.name if unfused(layer.name) != layer.name else None),
        ("backend", layer.backend),
        ("runs in", "float16" if layer.half else None),
        *((name.replace("_", " "), _parameter(value)) for name, value in layer.params.items()),
    )


def _numbered(name: str, infos: Iterable[TensorInfo]) -> list[tuple[str, TensorInfo]]:
    listed = list(infos)
    return [(f"{name} {slot}" if len(listed) > 1 else name, info) for slot, info in enumerate(listed)]


def _parameter(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(f"({_parameter(part)})" if isinstance(part, tuple) else _parameter(part) for part in value)
    return f"{value:g}" if isinstance(value, float) else printable(value)


def drawing(graph: Graph | None, focus: str) -> tuple[str, str]:
    """SVG to put in the page, and a note on what it leaves out. With no SVG, the page lists the layers."""
    if graph is None:
        return "", ""
    around, note = None, ""
    if len(drawn_layers(graph)) > MAX_DRAWN:
        around = next((layer.id for layer in graph if layer_key(layer.id) == focus), graph.layers[0].id)
        note = f"Thinned for size: only the neighbours of one layer are drawn. Search finds all {len(graph):,}."
    try:
        svg = render(graph, "svg", around=around, radius=4 * RADIUS, legend=(), timeout=LAYOUT_SECONDS).decode()
    except NndumpError as error:
        return "", f"The {count(len(graph), 'layer')} are listed, not drawn: {str(error).partition(';')[0]}."
    # Graphviz has escaped all text in it.
    return Markup(_NEEDLESS.sub("", svg[svg.index("<svg") :])), note
