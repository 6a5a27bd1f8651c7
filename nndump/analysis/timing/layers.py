"""Each layer of a profile over its runs, with what the graph adds."""

import statistics

from nndump.analysis.timing.costs import total_cost
from nndump.analysis.timing.counters import median_counters
from nndump.analysis.timing.join import Join, Match
from nndump.analysis.timing.results import LayerTime
from nndump.analysis.timing.units import Units
from nndump.core import Graph
from nndump.core.profile import Run, Span

_ROLES = {
    **dict.fromkeys(("MemCopy", "MemImport", "MemSync"), "copy"),
    **dict.fromkeys(("ConvertFp16ToFp32", "ConvertFp32ToFp16", "ConvertBf16ToFp32", "ConvertFp32ToBf16"), "conversion"),
    **dict.fromkeys(("Quantize", "Dequantize", "Cast", "Permute", "Transpose"), "conversion"),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "CAST", "TRANSPOSE"), "conversion"),
    **dict.fromkeys(("pack", "unpack", "format_converter"), "conversion"),
    "Debug": "debug",
}


def _role(span: Span, kind: str) -> str:
    if span.encloses:
        return "enclosing"
    # With no kernel timers, the wait is the only record of the GPU's work.
    return "wait" if span.waiting and span.value == span.wall else _ROLES.get(kind, "compute")


def layer_times(
    runs: list[Run], warmup: Run | None, join: Join | None, graph: Graph | None, units: Units
) -> tuple[LayerTime, ...]:
    columns = list(zip(*(run.layers for run in runs), strict=True))
    times = [units.spread(span.value for span in column) for column in columns]
    whole = sum(time.median for time, column in zip(times, columns, strict=True) if time and not column[0].encloses)
    rows = []
    for index, (column, time) in enumerate(zip(columns, times, strict=True)):
        span, (layers, node) = column[0], join.matches[index] if join else Match()
        named = node or (layers[0] if layers else None)
        # Vela splits an operator into rows, each with its own MACs.
        cost = total_cost(graph, layers) if graph and layers and "npu_op" not in span.details else None
        macs, ops = cost or (span.details.get("macs"), span.details.get("ops"))
        last = layers[-1] if layers and layers[-1].outputs else node
        kind = _type(span, Match(layers, node))
        cold = warmup.layers[index].value if warmup else None
        rows.append(
            LayerTime(
                index,
                span.name,
                _label(span, Match(layers, node)),
                kind,
                (node and node.backend) or span.backend,
                _role(span, kind),
                time,
                time.median / whole if time and whole and not span.encloses else None,
                warmup=None if cold is None else units.convert(cold),
                waiting=statistics.median(each.waiting for each in column),
                layer_id=layers[-1].id if layers else None,
                layer_ids=tuple(layer.id for layer in layers),
                guid=named.guid if named else None,
                shape=last.outputs[0].shape if last and last.outputs else _stated_shape(span),
                macs=macs,
                ops=ops,
                counters=median_counters(each.counters for each in column),
                weight_bytes=span.details.get("weight_bytes"),
                activation_bytes=span.details.get("activation_bytes"),
                limited_by=span.details.get("limited_by"),
                **units.rates(macs, time),
            )
        )
    return tuple(rows)


def _stated_shape(span: Span) -> tuple[int, ...] | None:
    return tuple(span.details["shape"]) if "shape" in span.details else None


def _type(span: Span, match: Match) -> str:
    """The DOT's name for the type where there is one, since each backend spells its workloads in its own way."""
    if match.node and match.node.type not in ("Input", "Output"):
        return match.node.type
    operator = match.layers[0].operator if match.layers else None
    return operator.name if operator and span.type in ("", "custom") else span.type


def _label(span: Span, match: Match) -> str:
    if match.node:
        return f"copy of {match.node.label}" if match.node.type in ("Input", "Output") else match.node.label
    # A list of outputs or a buffer's slot does not say what the operator is.
    if span.name[:1] in "[#":
        return f"{_type(span, match)} {span.name}".lstrip()
    # Nor does a tensor's name, which is all that a model and Vela give.
    kind = span.details.get("npu_op", span.details.get("op", span.name))
    kind = span.type if kind == "Passthrough" else kind
    return span.name if span.name == kind or span.backend == "delegate" else f"{kind} {span.name}"
