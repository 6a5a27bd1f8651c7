"""Checks the arrays given to a Recorder against the network, before anything is written."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from nndump.capture.dumps import shapes_agree
from nndump.capture.tensor_names import TensorNames
from nndump.core import Graph, NndumpError, Port, Tensor, TensorInfo
from nndump.core.wording import count

Values = Tensor | npt.ArrayLike
LayerValues = Mapping[Port, Values] | Mapping[str, Values] | Mapping[int, Values] | Mapping[Port | str | int, Values]


def bound_tensors(graph: Graph | None, role: str, given: Sequence[Values]) -> list[Tensor]:
    if not isinstance(given, Sequence):
        raise NndumpError(f"the {role.lower()}s must be a list of arrays, even if there is only one.")
    infos = graph.bound_infos(role) if graph else (TensorInfo(None),) * len(given)
    if len(given) != len(infos) and (given or role == "Input"):
        raise NndumpError(f"the network has {count(len(infos), role.lower())}, not {len(given)}.")
    return [_as_tensor(values, infos[index], f"{role}{index}") for index, values in enumerate(given)]


def layer_tensors(names: TensorNames | None, inputs: list[Tensor], given: LayerValues) -> dict[Port, Tensor]:
    """In running order, inputs first: they are what ties a logged inference to its request."""
    if names is None:
        raise NndumpError("layer values need a graph; export the model and rename it first.")
    graph = names.graph
    tensors = {Port(layer.id): tensor for layer, tensor in zip(graph.inputs, inputs, strict=True)}
    ports = {Port(layer.id, slot): layer for layer in graph for slot in range(len(layer.outputs))}
    values: dict[Port, Values] = {}
    for key, value in given.items():
        if (port := _port(names, key)) is None:
            continue  # Whoever saves every tensor of an interpreter saves its weights too.
        if port not in ports:
            raise NndumpError(f"{port} is no output of a layer in the network.")
        if port in values:
            raise NndumpError(f"{key!r} is the second key for the output of {ports[port].label}; give it once.")
        values[port] = value
    for port, layer in ports.items():
        if port in values and port not in tensors:
            tensors[port] = _as_tensor(values[port], graph.info(port), layer.label)
    return tensors


def _port(names: TensorNames, key: tuple[int, int] | str | int) -> Port | None:
    if isinstance(key, tuple):
        return Port(*key)
    ports = {tensor.port for tensor in names.find(key if isinstance(key, str) else int(key))}
    if not ports:
        way_out = "" if isinstance(key, str) else "; indices need a model that was exported as a .tflite file"
        raise NndumpError(f"the model has no tensor {key!r} that a layer reads or writes{way_out}.")
    if len(ports) > 1:
        raise NndumpError(f"{len(ports)} of the model's tensors are called {key!r}; use the tensor's index as the key.")
    return ports.pop()


def _as_tensor(values: Values, info: TensorInfo, name: str) -> Tensor:
    """The values in the declared type. Floats are rounded to a float type, but never to an integer one."""
    data = np.asarray(values)
    if not shapes_agree(TensorInfo(data.shape), info):
        raise NndumpError(f"{name} has shape {TensorInfo(data.shape).shape_text}, but should have {info.shape_text}.")
    if isinstance(values, Tensor) and not values.complete:
        raise NndumpError(f"{name} has missing elements, which a dump cannot mark.")
    if info.dtype is None:
        return values if isinstance(values, Tensor) else Tensor(data)
    with np.errstate(all="ignore"):
        stored = data.astype(info.dtype.numpy, copy=False)
    if not info.dtype.is_float and not np.array_equal(stored, data):
        raise NndumpError(f"{name} holds values that {info.dtype} cannot; quantize them with Tensor.from_real.")
    return Tensor(stored, info)
