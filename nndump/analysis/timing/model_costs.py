"""What each layer of a model costs in arithmetic and memory, with nothing run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from nndump.analysis.timing.costs import total_cost
from nndump.analysis.timing.groups import sum_known
from nndump.analysis.timing.join import Join, Match
from nndump.analysis.timing.results import Timing
from nndump.analysis.timing.summary import analyse
from nndump.core import Graph, Layer, NndumpError, Port
from nndump.core.profile import Profile, Run, Span
from nndump.core.wording import count, some

_NO_WORK = ("Input", "Output", "Constant")


def model_costs(graph: Graph, path: Path) -> Timing:
    """A profile in MACs. A row is an operator of a .tflite model, with its fused activation, or else a layer."""
    groups: dict[object, list[Layer]] = {}
    for layer in graph:
        if layer.type not in _NO_WORK:
            groups.setdefault(layer.operator or layer.id, []).append(layer)
    if not groups:
        raise NndumpError(f"{path}: has no layer that computes anything.")
    steps = sorted(groups.values(), key=lambda layers: layers[0].operator.position if layers[0].operator else 0)
    spans = tuple(_span(graph, layers) for layers in steps)
    warnings = []
    if unknown := [span.type for span in spans if span.value is None]:
        advice = "; pass the model as it was before it was compiled" if "ethos-u" in unknown else ""
        kinds = some(dict.fromkeys(unknown))
        warnings.append(f"{path}: the MACs of {count(len(unknown), 'layer')} are not known ({kinds}){advice}.")
    weights, peak = _weight_bytes(graph, graph.layers), _peak_bytes(graph, steps)
    profile = Profile("model", "MACs", (Run(spans),), warnings=tuple(warnings), path=path)
    timing = analyse(profile, graph, join=Join([Match(tuple(layers)) for layers in steps], "index"))
    return replace(timing, incomplete=bool(unknown), weight_bytes=weights, peak_activation_bytes=peak)


def _span(graph: Graph, layers: Sequence[Layer]) -> Span:
    first, cost = layers[0], total_cost(graph, layers)
    kind = first.operator.name if first.operator else first.type
    details = {
        "op": kind,
        "macs": cost and cost.macs,
        "ops": cost and cost.ops,
        "weight_bytes": _weight_bytes(graph, layers),
        "activation_bytes": _bytes(graph, _results(graph, layers)),
    }
    name = next((layer.name for layer in reversed(layers) if layer.name), kind)
    position = first.operator.position if first.operator else None
    return Span(name, cost.macs if cost else None, kind, operator=position, details=details)


def _weight_bytes(graph: Graph, layers: Sequence[Layer]) -> int | None:
    """Weights, biases and constant inputs. A constant counts once, however many of the layers read it."""
    if graph.structure_only:
        return None
    read = {graph[port.layer] for layer in layers for port in layer.inputs}
    holders = {*layers, *(layer for layer in read if layer.type == "Constant")}
    return sum_known(tensor.info.nbytes for layer in holders for tensor in layer.weights.values()) or 0


def _results(graph: Graph, layers: Sequence[Layer]) -> list[Port]:
    """The outputs that are stored: not those that only the same operator's next layer reads."""
    inner = {port for layer in layers for port in layer.inputs}
    ports = (Port(layer.id, slot) for layer in layers for slot in range(len(layer.outputs)))
    return [port for port in ports if port not in inner]


def _bytes(graph: Graph, ports: Iterable[Port]) -> int | None:
    sizes = [graph.info(port).nbytes for port in ports]
    return None if None in sizes else sum_known(sizes) or 0


def _peak_bytes(graph: Graph, steps: Sequence[Sequence[Layer]]) -> int | None:
    """The most that tensors take at once, if each lives from its writer to its last reader and none is overwritten."""
    born = {Port(layer.id): 0 for layer in graph.inputs if layer.outputs}
    born |= {port: at for at, layers in enumerate(steps) for port in _results(graph, layers)}
    last = born | {port: at for at, layers in enumerate(steps) for layer in layers for port in layer.inputs}
    last |= {port: len(steps) - 1 for layer in graph.outputs for port in layer.inputs}
    changes = [0] * (len(steps) + 1)
    for port, start in born.items():
        if (size := graph.info(port).nbytes) is None:
            return None
        changes[start] += size
        changes[last[port] + 1] -= size
    return max(accumulate(changes))
