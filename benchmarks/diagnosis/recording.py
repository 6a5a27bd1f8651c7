"""Writes one side of a case as the directory that a driver would leave."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.diagnosis.devices import Values
from benchmarks.diagnosis.model import Model
from nndump import DataType, Graph, Layer, Port, Recorder, Tensor, TensorInfo, load_graph
from nndump.formats.dot import read_dot, write_dot

Request = tuple[list[np.ndarray], Values]


def graph_of(model: Model, path: Path) -> Graph:
    path.write_bytes(model.to_bytes())
    return load_graph(path)


def in_float16(graph: Graph) -> Graph:
    """The graph as an application that uses float16 tensors declares it."""

    def narrow(info: TensorInfo) -> TensorInfo:
        return replace(info, dtype=DataType.FLOAT16) if info.dtype is DataType.FLOAT32 else info

    def narrowed(layer: Layer) -> Layer:
        weights = {name: Tensor.from_real(tensor.real, narrow(tensor.info)) for name, tensor in layer.weights.items()}
        return replace(layer, outputs=tuple(map(narrow, layer.outputs)), weights=weights)

    return Graph(map(narrowed, graph))


def record(folder: Path, graph: Graph, backend: str, requests: list[Request], *, logged: bool) -> dict[str, int]:
    """Gives the guid of each operator by the name of its output. The files have no such names."""
    ports = {layer.name: Port(layer.id) for layer in graph if layer.inputs and layer.outputs}
    folder.mkdir(parents=True)
    recorder = Recorder(folder)
    network = recorder.rename(recorder.export(Graph(_as_driver_names(layer, backend) for layer in graph)))
    for inputs, values in requests:
        outputs = [values[layer.name] for layer in graph.outputs]
        layers = {port: values[name] for name, port in ports.items()} if logged else None
        recorder.dump(network, inputs, outputs, layers=layers)
    guids = {layer_id: guid for guid, layer_id in enumerate(sorted(layer.id for layer in graph))}
    return {layer.name: guids[layer.id] for layer in reversed(graph.layers) if layer.name in ports}


def _as_driver_names(layer: Layer, backend: str) -> Layer:
    name = f"{layer.type}_{layer.params['binding']}" if "binding" in layer.params else ""
    return replace(layer, name=name, backend=backend)


def relax(folder: Path) -> None:
    """Add the conversion layers by which a DOT shows that a float32 network ran in float16."""
    path = folder / "0_networkgraph.dot"
    graph = read_dot(path)
    guids = count(max(layer.id for layer in graph) + 1)

    def conversion(kind: str, source: Port) -> Layer:
        guid, backend = next(guids), graph[source.layer].backend
        return Layer(guid, kind, inputs=(source,), outputs=(graph.info(source),), guid=guid, backend=backend)

    added = [conversion("ConvertFp32ToFp16", Port(layer.id)) for layer in graph.inputs]
    narrowed = {layer.inputs[0]: Port(layer.id) for layer in added}
    layers = []
    for layer in graph:
        if layer.type == "Output":
            added.append(conversion("ConvertFp16ToFp32", layer.inputs[0]))
            layers.append(replace(layer, inputs=(Port(added[-1].id),)))
        else:
            layers.append(replace(layer, inputs=tuple(narrowed.get(port, port) for port in layer.inputs)))
    with path.open("wb") as file:
        write_dot(file, Graph(layers + added, structure_only=True))
