"""What a network keeps from one request to the next. Its `Variable` layers find it, and its `Assign` layers leave it.

A graph as it is read holds each variable's first value, so replaying it is a request that starts afresh.
"""

from collections.abc import Mapping
from dataclasses import replace

from nndump.core import FloatArray, Graph, Layer, Port, Tensor


def kept(graph: Graph) -> dict[Layer, Port]:
    """Each `Variable` layer whose variable a request changes, and where the value that it leaves is."""
    last = {layer.params["variable"]: Port(layer.id) for layer in graph if layer.type == "Assign"}
    variables = (layer for layer in graph if layer.type == "Variable")
    return {layer: last[layer.params["variable"]] for layer in variables if layer.params["variable"] in last}


def carried(graph: Graph, values: Mapping[Port, FloatArray]) -> Graph:
    """The graph for the request after the one that gave these `values`. A variable that they lack has no value."""
    layers = []
    for layer, port in kept(graph).items():
        weights = {}
        if port in values and graph.info(port).dtype is layer.outputs[0].dtype:
            # A variable holds bytes, which are read at the reader's scale.
            stored = Tensor.from_real(values[port], graph.info(port)).data
            weights["value"] = Tensor(stored, layer.outputs[0])
        layers.append(replace(layer, inputs=(), weights=weights))
    return graph.replacing(*layers)
