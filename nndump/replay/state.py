"""What a network keeps from one request to the next. Its `Variable` layers find it, and its `Assign` layers leave it.

A graph holds each variable's first value, so replaying it is a request that starts afresh. To go on from an earlier
request, leave the `Variable` layers out and give their values.
"""

from collections.abc import Mapping

from nndump.core import FloatArray, Graph, Layer, Port, Tensor


def kept(graph: Graph) -> dict[Port, Port]:
    """For each variable that a request changes: where the request finds it, and where it leaves it."""
    last = {layer.params["variable"]: Port(layer.id) for layer in graph if layer.type == "Assign"}
    variables = [layer for layer in graph if layer.type == "Variable" and not is_hidden(layer)]
    return {Port(layer.id): last[layer.params["variable"]] for layer in variables if layer.params["variable"] in last}


def has_state(graph: Graph) -> bool:
    return bool(kept(graph)) or any(map(is_hidden, graph))


def is_hidden(layer: Layer) -> bool:
    """State that an operator unknown to replay changes has no value in the graph."""
    return layer.type in ("Variable", "Constant") and not (layer.weights or layer.inputs)


def carried(graph: Graph, values: Mapping[Port, FloatArray]) -> dict[Port, FloatArray]:
    """The variables, as the request after the one that gave these `values` finds them. Those not known are left out."""
    found = {}
    for start, end in kept(graph).items():
        if end in values and graph.info(end).dtype is graph.info(start).dtype:
            # A variable holds bytes, which are read at the reader's scale.
            found[start] = Tensor(Tensor.from_real(values[end], graph.info(end)).data, graph.info(start)).real
    return found
