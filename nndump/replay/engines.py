"""Runs whole requests through a model file: by replay, or by LiteRT once replay has met a layer that it lacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from nndump.core import FormatError, Layer, NndumpError, Port, Tensor
from nndump.formats.models import read_graph
from nndump.replay import litert
from nndump.replay.executor import Replay, input_ports, replay
from nndump.replay.layers import KERNELS

Timer = Callable[[Layer], AbstractContextManager[object]]
"""Gives a context to enter while a layer is computed."""


def untimed(layer: Layer) -> AbstractContextManager[object]:
    return nullcontext()


class Engine:
    def __init__(self, path: Path, *, layers: bool = False) -> None:
        if path.suffix.lower() not in (".armnn", ".tflite"):
            path.stat()
            raise FormatError(path, "is not a model with weights; give an .armnn or .tflite file.")
        self.path = path
        self.graph = read_graph(path)
        self.fallback: str | None = None  # Why LiteRT is in use.
        self._layers = layers
        self._litert: litert.LiteRt | None = None

    @property
    def name(self) -> str:
        return "litert" if self._litert else "replay"

    def run(self, inputs: Sequence[Tensor], timer: Timer = untimed) -> dict[Port, Tensor]:
        """The values that feed the outputs, and with `layers` all others. Only replay times its layers."""
        wanted = {layer.inputs[0] for layer in self.graph.outputs}
        values = None if self._litert else self._replay(inputs, wanted, timer)
        if values is None:
            assert self._litert is not None
            values = self._litert.run(inputs)
        if not wanted <= values.keys():
            raise NndumpError(f"{self.path}: an output is empty, or has a type that nndump cannot hold.")
        return values

    def _replay(self, inputs: Sequence[Tensor], wanted: set[Port], timer: Timer) -> dict[Port, Tensor] | None:
        def timed() -> Iterator[Layer]:
            for layer in self.graph:
                if layer.type in KERNELS:
                    with timer(layer):
                        yield layer

        lacking = (layer for layer in self.graph if layer.type not in (*KERNELS, "Input", "Output"))
        result = Replay(unsupported={layer.id: f"replay has no {layer.type} layer" for layer in lacking})
        if not self._blocking(result, wanted):
            given = input_ports(self.graph, {index: tensor.real for index, tensor in enumerate(inputs)})
            result = replay(timed(), given)
        if blocking := self._blocking(result, wanted):
            self._fall_back(f"{blocking.label} cannot be replayed: {result.unsupported[blocking.id]}")
            return None
        kept = result.values.keys() if self._layers else wanted & result.values.keys()
        return {port: Tensor.from_real(result.values[port], self.graph.info(port)) for port in kept}

    def _blocking(self, result: Replay, wanted: set[Port]) -> Layer | None:
        """The first unsupported layer that an output depends on."""
        needed = {port.layer for port in wanted}
        return next((self.graph[each] for each in result.unsupported if needed & self.graph.downstream(each)), None)

    def _fall_back(self, reason: str) -> None:
        if self.path.suffix.lower() != ".tflite":
            raise NndumpError(f"{self.path}: {reason}. If you have the .tflite model, run that.")
        if not litert.available():
            raise NndumpError(f"{self.path}: {reason}. LiteRT may run it: {litert.INSTALL_HINT}.")
        self._litert = litert.load(self.path, layers=self._layers)
        self.fallback = f"{self.path}: {reason}, so LiteRT's reference kernels ran the model."
