"""Results, captures, graphs and tensors in a notebook: what the terminal would say, and a picture."""

import base64
import io
from collections.abc import Iterator
from functools import singledispatch
from html import escape

from rich.console import Console, Group, RenderableType

from nndump.analysis.placing import drawn_layer
from nndump.analysis.results import Comparison, NetworkResult
from nndump.analysis.statistics import describe
from nndump.analysis.timing.results import Timing
from nndump.core import Capture, Graph, NndumpError, StoredTensor, Tensor
from nndump.core.wording import count
from nndump.report.comparison import comparison_text
from nndump.report.drawing import drawn_layers, render
from nndump.report.graph_marks import Marking, backend_marks, error_marks, time_marks, with_findings
from nndump.report.html.views import tensor_values
from nndump.report.listing import listing_text
from nndump.report.model import model_summary
from nndump.report.picture import Picture, picture_text
from nndump.report.profile.text import profile_text
from nndump.report.tensor_png import channels_png
from nndump.report.terminal import text

_COLUMNS = 110
_MOST_WARNINGS = 8
_MOST_LAYERS = 150  # A cell must come back in about a second.
_TIMEOUT = 10.0
_NEAR = 2
_TOP_LAYERS = 10
_IMAGES = {".svg": "image/svg+xml", ".png": "image/png"}
# Its own colours, since the terminal's are chosen for neither a light theme nor a dark one.
_CARD = "background:#fff;color:#1f2933;padding:8px 12px;border:1px solid #d9dee3;border-radius:4px"
_TEXT = "margin:0;background:none;color:inherit;font-size:12px;line-height:1.35;white-space:pre;overflow-x:auto"


def notebook_html(shown: object) -> str:
    return f'<div style="{_CARD}">{"".join(_parts(shown))}</div>'


@singledispatch
def _parts(shown: object) -> Iterator[str]:
    yield _text(text(repr(shown)))


@_parts.register
def _comparison(comparison: Comparison) -> Iterator[str]:
    notes = [text(f"warning: {warning}", "yellow") for warning in comparison.warnings[:_MOST_WARNINGS]]
    if hidden := len(comparison.warnings) - len(notes):
        notes.append(text(f"{count(hidden, 'more warning')} in .warnings", "dim"))
    yield _text(Group(comparison_text(comparison), *notes))
    if worst := max(comparison.networks, key=lambda result: result.verdict.severity, default=None):
        yield from _where(worst)


@_parts.register
def _network_result(result: NetworkResult) -> Iterator[str]:
    yield from _comparison(Comparison("diff" if result.reference else "check", None, None, (result,)))


def _where(result: NetworkResult) -> Iterator[str]:
    """The layers around the first finding, or the costliest to quantize. Bare tensors show their difference."""
    if graph := result.graph:
        suspects = [each.layer for finding in result.findings for each in (finding, *finding.candidates)]
        if result.quantization_loss and (costliest := result.quantization_loss.costliest):
            suspects.append(costliest.layer)
        layers = [layer for suspect in suspects if (layer := drawn_layer(result, suspect))] or graph.outputs
        yield _drawing(graph, with_findings(result, error_marks(graph, result)), layers[0].id if layers else None)
    elif differing := [row for row in result.tensors if row.metrics and row.metrics.max_abs_error]:
        row = max(differing, key=lambda row: row.verdict.severity)
        if row.reference and row.candidate:
            yield _difference(row.name, row.reference, row.candidate)


def _difference(name: str, reference: StoredTensor, candidate: StoredTensor) -> str:
    try:
        expected, actual, _ = tensor_values(reference, candidate)
    except (NndumpError, OSError) as error:  # The files may have gone since they were compared.
        return _text(text(error, "dim"))
    if expected.size != actual.size:
        return ""
    return _channels(f"{name}: candidate - reference", Tensor(actual.reshape(expected.shape) - expected))


@_parts.register
def _graph(graph: Graph) -> Iterator[str]:
    yield _text(model_summary(graph))
    if len(drawn_layers(graph)) <= _MOST_LAYERS:
        yield _drawing(graph, backend_marks(graph))
    else:
        yield _text(text("These are its first layers; nndump.graph() draws any part, or all.", "dim"))
        yield _drawing(graph, backend_marks(graph), (graph.inputs or graph.layers)[0].id, radius=4 * _NEAR)


@_parts.register
def _timing(timing: Timing) -> Iterator[str]:
    yield _text(profile_text(timing, _TOP_LAYERS))
    times = {row.layer_id: row.time.median for row in timing.layers if row.time and row.layer_id is not None}
    drawn = [layer.id for layer in drawn_layers(timing.graph) if layer.id in times] if timing.graph else []
    if timing.graph and drawn:
        yield _drawing(timing.graph, time_marks(timing.graph, timing), max(drawn, key=times.__getitem__))


@_parts.register
def _capture(capture: Capture) -> Iterator[str]:
    yield _text(listing_text(capture))


@_parts.register
def _tensor(tensor: Tensor) -> Iterator[str]:
    yield _channels("Tensor", tensor) if tensor.data.size else _text(text(repr(tensor)))


@_parts.register
def _picture(picture: Picture) -> Iterator[str]:
    yield _text(picture_text(picture))
    if (kind := _IMAGES.get(picture.output.suffix.lower())) and picture.output.is_file():
        yield _image(picture.output.read_bytes(), kind, "The network")


def _text(renderable: RenderableType) -> str:
    console = Console(file=io.StringIO(), width=_COLUMNS, record=True, force_jupyter=False)
    console.print(renderable, crop=False)  # A command is one line, however long.
    return console.export_html(inline_styles=True, code_format=f'<pre style="{_TEXT}">{{code}}</pre>')


def _drawing(graph: Graph, marking: Marking, around: int | None = None, radius: int = _NEAR) -> str:
    marks, legend = marking
    try:
        svg = render(graph, "svg", marks, around, radius=radius, legend=legend, timeout=_TIMEOUT)
    except NndumpError as error:
        return _text(text(error, "dim"))
    return _image(svg, _IMAGES[".svg"], "The network")


def _channels(title: str, tensor: Tensor) -> str:
    return _image(channels_png(title, tensor, describe(tensor)), _IMAGES[".png"], title)


def _image(data: bytes, kind: str, title: str) -> str:
    """As an image and not inline, so that the ids of two drawings cannot clash."""
    zoom = 0.65 if kind == _IMAGES[".svg"] else 1  # So that a layer and its neighbours fit without scrolling.
    source = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    image = f'<img src="{source}" alt="{escape(title)}" style="max-width:100%;zoom:{zoom}">'
    return f'<div style="max-height:640px;overflow:auto;margin-top:8px">{image}</div>'
