"""What quantization costs, in words and as a table of layers, for the terminal and the page alike."""

import math
from collections.abc import Iterator

from rich.console import RenderableType

from nndump.analysis.results import LayerLoss, OutputLoss, QuantizationLoss
from nndump.core.wording import count
from nndump.report.comparison_words import cell_name
from nndump.report.terminal import filled_table, text

COLUMNS = ("layer", ">SQNR", "mostly", ">clipped", ">range", ">so far", ">output")
LEGEND = (
    "In dB: 'SQNR' counts the error that the layer itself adds, 'so far' what it inherits too, and 'output' is what "
    "the output keeps if this layer alone is quantized. 'Range' is the share of the quantized range that is used."
)
_MOST_LAYERS = 10
_FEW_LAYERS = 3
_LONGEST_NAME = 47


def loss_summary(loss: QuantizationLoss) -> str:
    """Of the output that loses most."""
    if not loss.outputs:
        return "Replay does not reach the outputs of both models."
    worst = min(loss.outputs, key=lambda output: output.sqnr_db)
    if worst.sqnr_db == math.inf:
        return "The outputs lose nothing."
    words = f"{worst.name} has an SQNR of {worst.sqnr_db:.1f} dB. By source, the worst first: {_shares(worst)}."
    if row := loss.costliest:
        scope = "" if all(row.output_sqnr_db is not None for row in loss.layers) else " of the layers that were tried"
        words += f" {cell_name(row.layer, row.slot, _LONGEST_NAME)} costs it most{scope}."
    return words


def _shares(output: OutputLoss) -> str:
    lossy = sorted((decibels, source) for source, decibels in output.by_source.items() if decibels < math.inf)
    return ", ".join(f"{source} {decibels:.1f}" for decibels, source in lossy)


def loss_scope(loss: QuantizationLoss) -> str:
    return f"by replay of both models on {count(len(loss.requests), 'request')}, the worst layer first"


def loss_cells(row: LayerLoss) -> list[str]:
    """All but the layer's name."""
    decibels = (_decibels(row.accumulated_sqnr_db), _decibels(row.output_sqnr_db))
    return [_decibels(row.sqnr_db), row.mostly, _percent(row.clipped), _percent(row.range_used), *decibels]


def _decibels(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.1f}"


def _percent(share: float | None) -> str:
    if share is None:
        return ""
    return f"{100 * share:.2g}%" if 0 < share < 0.1 else f"{share:.0%}"


def loss_text(loss: QuantizationLoss, *, verbose: bool, brief: bool = False) -> Iterator[RenderableType]:
    """`brief`: a fault is the news, and this should not push it off the screen."""
    most = _FEW_LAYERS if brief else _MOST_LAYERS
    yield text(f"Quantization loss, {loss_scope(loss)}", "bold")
    yield text(loss_summary(loss))
    rows = [row for rank, row in enumerate(loss.layers) if verbose or rank < most or row is loss.costliest]
    cells = [[cell_name(row.layer, row.slot, _LONGEST_NAME), *loss_cells(row)] for row in rows]
    yield filled_table(COLUMNS, cells)
    if hidden := len(loss.layers) - len(rows):
        yield text(f"{count(hidden, 'more layer')}; --verbose lists all.", "dim")
    yield text(LEGEND, "dim")
