"""`check`: one network against a replay of itself, and against the model that it was converted from."""

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from nndump.analysis.diagnosis import delegating
from nndump.analysis.diagnosis.effects import Effects, weigh_changes
from nndump.analysis.diagnosis.effort import Effort
from nndump.analysis.diagnosis.findings import besides, reaches
from nndump.analysis.diagnosis.inspection import Inspection, remeasured
from nndump.analysis.diagnosis.judging import has_model, judge
from nndump.analysis.diagnosis.lending import borrow
from nndump.analysis.diagnosis.observing import Observation
from nndump.analysis.diagnosis.rows import RULE, settled
from nndump.analysis.networks import align
from nndump.analysis.results import Cause, Finding, NetworkResult, Verdict
from nndump.core import Graph, Network, NndumpError
from nndump.core.wording import count

_RELATED = 0.4  # The least similarity at which a network counts as part of a model.


@dataclass(frozen=True)
class Source:
    """The model that the application gave to NNAPI."""

    path: Path
    graph: Graph
    runtime: delegating.Runtime | None = None


def check_network(network: Network, source: Source | None, effort: Effort) -> NetworkResult:
    warnings = [problem.message for problem in network.problems]
    lacks_data = any(problem.blocking for problem in network.problems)
    own_model = has_model(network)
    if not own_model and source:
        network = borrow(source.graph, network) or network
    if not has_model(network):
        cause = f"no one part of {source.path} fits its dumps" if source else "name its .tflite with --model"
        warnings.append(f"network {network.id} has no usable .armnn, so there is nothing to replay; {cause}.")
        return NetworkResult(None, network, Verdict.INCOMPLETE, RULE, warnings=tuple(warnings), lacks_data=True)

    seen = judge(network, network.requests, effort)
    if source:
        seen = _against_source(network, source, seen, effort, compare=own_model)
    warnings += [*seen.warnings, *_repeated_inputs(network)]
    rows = tuple(replace(row, network=network.id) for row in seen.outputs)
    findings = tuple(replace(finding, network=network.id) for finding in seen.findings)
    lacks_data |= seen.lacks_data or seen.unsupported
    verdicts = [row.verdict for row in rows] + [Verdict.INCOMPLETE] * lacks_data + [Verdict.DIFFERENT] * len(findings)
    rule = ", and ".join(dict.fromkeys(row.rule for row in rows)) or RULE
    verdict = Verdict.worst(verdicts)
    return NetworkResult(None, network, verdict, rule, rows, findings, seen.layers, tuple(warnings), (), lacks_data)


def _against_source(network: Network, source: Source, seen: Inspection, effort: Effort, *, compare: bool) -> Inspection:
    graph = network.graph
    assert graph is not None
    alignment = align(source.graph, graph, partition=True)
    if alignment.similarity < _RELATED:
        note = f"network {network.id} is no part of {source.path}, so they were not compared."
        return replace(seen, warnings=(*seen.warnings, note), lacks_data=True)
    requests = [(None, request) for request in network.requests]
    effects = weigh_changes(source.graph, graph, alignment, requests) if compare else Effects()
    seen = remeasured(seen, effects, network.requests, effort)
    rows = [
        settled(row, spoiled=any(reaches(change, graph, row) for change in effects.findings)) for row in seen.outputs
    ]
    findings = besides(effects.findings, seen.findings)
    seen = replace(seen, outputs=tuple(rows), findings=tuple(findings), warnings=(*seen.warnings, *effects.warnings))
    if not seen.unsupported or not source.runtime:
        return seen

    by_request = zip(network.requests, groupby(rows, key=lambda row: row.request), strict=True)
    try:
        rows = [
            row
            for request, (_, own) in by_request
            for row in delegating.delegate(
                Observation(graph, request), source.graph, alignment, source.runtime, list(own)
            )
        ]
    except NndumpError as error:
        return replace(seen, warnings=(*seen.warnings, str(error)))
    wrong = tuple(dict.fromkeys(row.request for row in rows if row.verdict is Verdict.DIFFERENT))
    if wrong and not findings:
        findings.append(Finding(Cause.UNKNOWN, f"the output is not what {delegating.RULE} compute", requests=wrong))
    return replace(
        seen, outputs=tuple(rows), findings=tuple(findings), unsupported=not all(row.metrics for row in rows)
    )


def _repeated_inputs(network: Network) -> list[str]:
    """Nothing computed is wrong then, but the application may be sending one frame again and again."""
    requests = [request for request in network.requests if not request.warmup and request.inputs]
    if len(requests) < 2 or not network.graph:
        return []
    first = Observation(network.graph, requests[0]).inputs
    for request in requests[1:]:
        inputs = Observation(network.graph, request).inputs
        if not first or inputs.keys() != first.keys():
            return []
        if not all(np.array_equal(inputs[port].values, first[port].values) for port in first):
            return []
    return [f"all {count(len(requests), 'request')} of network {network.id} have the same input."]
