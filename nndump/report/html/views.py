"""What was measured at a layer or a tensor, for the panel."""

import math

from nndump.analysis.placing import in_steps, relative
from nndump.analysis.results import LayerResult, TensorResult
from nndump.core import Array, FloatArray, StoredTensor
from nndump.core.wording import count
from nndump.report.html.parts import Item, figure, filled, percent


def request_label(number: int | None) -> str:
    return "" if number is None else f"Request {number}"


def layer_view(layer: LayerResult, several_outputs: bool) -> Item:
    def error(value: float | None) -> str:
        steps = in_steps(value, layer.step)
        amount = figure(value) if steps is None else _steps(steps)
        if value is not None and not math.isfinite(value):
            return "not finite"
        return f"{amount} ({percent(relative(value, layer))})" if value else figure(value)

    slot = f"output {layer.slot}" if several_outputs else ""
    return {
        "label": ", ".join(filter(None, [request_label(layer.request), slot])),
        "verdict": layer.verdict,
        "figures": filled(
            ("Local error, RMS", error(layer.local_error)),
            ("Noise band", error(layer.band)),
            ("Accumulated error, RMS", error(layer.accumulated_error)),
        ),
        "notes": [],
    }


def tensor_view(tensor: TensorResult) -> Item:
    return {
        "label": request_label(tensor.request),
        "verdict": tensor.verdict,
        "figures": filled(*tensor_figures(tensor).items()),
        "notes": [f"Note: {tensor.note.rstrip('.')}."] if tensor.note else [],
    }


def tensor_figures(tensor: TensorResult) -> dict[str, str]:
    """Empty where nothing was compared."""
    metrics = tensor.metrics
    if metrics is None:
        return {}
    steps = f" ({_steps(metrics.max_error_steps)})" if metrics.max_error_steps else ""
    not_finite = (metrics.reference_nan + metrics.reference_inf, metrics.candidate_nan + metrics.candidate_inf)
    return {
        "Largest error": figure(metrics.max_abs_error) + steps,
        "Mismatches": f"{metrics.mismatches:,} of {metrics.compared:,}",
        "SQNR": f"{figure(metrics.sqnr_db)} dB" if metrics.sqnr_db is not None and metrics.max_abs_error else "",
        "Cosine": figure(metrics.cosine, 6),
        "Top k": "{} of {} agree".format(*metrics.top_k) if metrics.top_k else "",
        "Not finite": "{:,} reference, {:,} candidate".format(*not_finite) if any(not_finite) else "",
        "Missing": count(metrics.missing, "element") if metrics.missing else "",
    }


def _steps(steps: float) -> str:
    return "1 step" if figure(steps) == "1" else f"{figure(steps)} steps"


def tensor_values(reference: StoredTensor, candidate: StoredTensor) -> tuple[FloatArray, FloatArray, Array | None]:
    expected, actual = reference.load(), candidate.load()
    paired = expected.data.size == actual.data.size
    return expected.real, actual.real, expected.missing.reshape(-1) | actual.missing.reshape(-1) if paired else None
