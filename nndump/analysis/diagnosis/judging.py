"""Inspects a network at the precision that its files allow for."""

from collections.abc import Sequence
from dataclasses import replace

from nndump.analysis.diagnosis.effort import Effort
from nndump.analysis.diagnosis.findings import is_explained
from nndump.analysis.diagnosis.inspection import Baseline, Inspection, inspect
from nndump.analysis.diagnosis.trial import Leeway
from nndump.core import DataType, Network, Request


def has_model(network: Network) -> bool:
    """Whether its graph has types and weights, so that it can be replayed."""
    return bool(network.graph and not network.graph.structure_only)


def judge(
    network: Network,
    requests: Sequence[Request],
    effort: Effort,
    *,
    unquantized: bool = False,
    baseline: Baseline | None = None,
) -> Inspection:
    graph = network.graph
    assert graph is not None
    strict = inspect(graph, requests, effort, leeway=Leeway(unquantized=unquantized), baseline=baseline)
    in_float32 = any(info.dtype is DataType.FLOAT32 for layer in graph if layer.weights for info in layer.outputs)
    opaque = not network.optimized or any(layer.type == "PreCompiled" for layer in network.optimized)
    if all(map(is_explained, strict.findings)) or not in_float32 or not opaque:
        return strict
    relaxed = inspect(graph, requests, effort, leeway=Leeway(half=True, unquantized=unquantized), baseline=baseline)
    if sum(not is_explained(f) for f in relaxed.findings) >= sum(not is_explained(f) for f in strict.findings):
        return strict
    note = "the float32 network errs as float16 does; no DOT shows its precision, so relaxed float16 was allowed for."
    return replace(relaxed, warnings=(*relaxed.warnings, note))
