"""A result's networks for Model Explorer: NAME.json, and beside it NAME.<figure>.json for each overlay."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from nndump.analysis.placing import bound_layers, drawn_layer, relative, tensor_error, timed_layer
from nndump.analysis.results import Comparison, NetworkResult
from nndump.analysis.timing.results import Timing
from nndump.api.converters import Converter
from nndump.api.exporting import network_timings
from nndump.core import Graph, Layer, NndumpError
from nndump.formats.files import atomic_write, refuse_overwrite
from nndump.report import colors
from nndump.report.drawing import drawn_layers

Json = Mapping[str, object]
Figure = tuple[str, Layer | None, float | None]  # The overlay, the layer, and a share of the signal or of the time.

_TITLES = {"error": "RMS error (% of signal)", "local-error": "local RMS error (% of signal)", "time": "time (%)"}
_ERROR_LIMITS = (0.01, 0.1, 1, 10)
_NOT_FINITE = 1e9  # JSON has no infinity, and the viewer colours only numbers.


def write(result: Comparison | Timing, path: Path, force: bool) -> list[Path]:
    graphs = []
    overlays: dict[str, dict[str, Json]] = defaultdict(dict)
    for name, graph, notes, figures in _networks(result):
        graphs.append({"id": name, "nodes": [_node(layer, notes.get(layer.id)) for layer in drawn_layers(graph)]})
        for overlay, values in _worst(figures).items():
            overlays[overlay][name] = _overlay(overlay, values)
    if not graphs:
        raise NndumpError(f"{path}: there is no network to export; it takes an .armnn, a .dot or a .tflite.")
    documents: dict[Path, Json] = {path: {"label": path.stem, "graphs": graphs}}
    documents |= {path.with_suffix(f".{overlay}.json"): document for overlay, document in overlays.items()}
    for destination in documents:
        refuse_overwrite(destination, force)
    for destination, document in documents.items():
        with atomic_write(destination, force=force) as file:
            file.write(json.dumps(document, allow_nan=False).encode())
    return list(documents)


def _networks(result: Comparison | Timing) -> Iterator[tuple[str, Graph, dict[int, str], list[Figure]]]:
    if isinstance(result, Timing):
        if result.graph:
            yield "network", result.graph, {}, _times(result, result.graph)
        return
    timings, _ = network_timings(result)
    for index, network in enumerate(result.networks):
        side = network.candidate or network.reference
        if side and network.graph:
            notes = {
                at.id: f"{each.cause}: {each.evidence}"
                for each in network.findings
                if (at := drawn_layer(network, each.layer))
            }
            times = _times(timings[index], network.graph) if index in timings else []
            name = f"network {side.id}" if network.candidate else f"reference network {side.id}"
            yield name, network.graph, notes, [*_errors(network, network.graph), *times]


def _errors(network: NetworkResult, graph: Graph) -> Iterator[Figure]:
    for row in network.layers:
        layer = drawn_layer(network, row.layer)
        yield "error", layer, relative(row.accumulated_error, row)
        yield "local-error", layer, relative(row.local_error, row)
    bound = bound_layers(graph)
    yield from (("error", bound.get(tensor.name), tensor_error(tensor)) for tensor in network.tensors)


def _times(timing: Timing, graph: Graph) -> list[Figure]:
    return [("time", timed_layer(timing, row, graph), row.share) for row in timing.layers]


def _worst(figures: list[Figure]) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for overlay, layer, share in figures:
        if layer and share is not None:
            found[overlay][layer.id] = max(found[overlay].get(layer.id, 0), min(100 * share, _NOT_FINITE))
    return found


def _overlay(name: str, values: Mapping[int, float]) -> Json:
    results = {str(layer_id): {"value": float(f"{value:.4g}")} for layer_id, value in values.items()}
    if name == "time":
        gradient = [{"stop": 0, "bgColor": colors.TIME_SCALE[0]}, {"stop": 1, "bgColor": colors.TIME_SCALE[-2]}]
        return {"name": _TITLES[name], "results": results, "gradient": gradient}
    thresholds = [
        {"value": limit, "bgColor": fill, "textColor": colors.inks(fill)[0]}
        for limit, fill in zip((*_ERROR_LIMITS, _NOT_FINITE), colors.ERROR_SCALE, strict=True)
    ]
    return {"name": _TITLES[name], "results": results, "thresholds": thresholds}


def _node(layer: Layer, finding: str | None) -> Json:
    weights = {name: tensor.info for name, tensor in layer.weights.items()}
    facts = {"finding": finding, "name": layer.name, "guid": layer.guid, "backend": layer.backend}
    facts["operator"] = layer.operator.position if layer.operator else None
    node = {
        "id": str(layer.id),
        "label": layer.type,
        "namespace": "",
        "attrs": _attributes({**facts, **layer.params, **weights}),
        "incomingEdges": [
            {"sourceNodeId": str(port.layer), "sourceNodeOutputId": str(port.slot), "targetNodeInputId": str(slot)}
            for slot, port in enumerate(layer.inputs)
        ],
        "outputsMetadata": [
            {
                "id": str(slot),
                "attrs": _attributes(
                    {"tensor_shape": f"{info.dtype or ''}{info.shape_text}", "quantization": info.quantization}
                ),
            }
            for slot, info in enumerate(layer.outputs)
        ],
    }
    return {**node, "style": {"borderColor": colors.FAULT}} if finding else node


def _attributes(facts: Json) -> list[Json]:
    return [{"key": key, "value": str(value)} for key, value in facts.items() if value not in (None, "")]


CONVERTER = Converter((".json",), (Comparison, Timing), write)
