"""Small graphs that show an operator at its most awkward, for tests of formats and of devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from nndump.core import DataType, FloatArray, Graph, Port, Tensor, TensorInfo
from nndump.ops.builder import GraphBuilder

# Sizes differ on every axis, so that a wrong layout shows, and most miss the width of a vector. But the last image is
# a photograph's, the one before it smaller than a window, and one shape a cube, as a backend may tell axes by size.
IMAGES = ((1, 7, 6, 5), (2, 7, 6, 5), (1, 6, 9, 16), (1, 7, 6, 1), (1, 12, 10, 19), (1, 2, 2, 8), (1, 8, 8, 3))
RANKS = ((1, 7, 6, 5), (2, 3, 6, 5), (3, 7, 5), (1, 6, 5), (6, 19), (19,), (2, 3, 4, 6, 5), (1, 8, 8, 8))
FLAG = (False, True)


class Case(NamedTuple):
    graph: Graph
    inputs: tuple[Tensor, ...]


class CaseBuilder(GraphBuilder):
    """Builds one case of the operator `kind`, in float32, and keeps seeded values for its inputs."""

    def __init__(self, kind: str, random: np.random.Generator) -> None:
        super().__init__(name="case")
        self.kind, self.random = kind, random
        self.gain = 1.0  # How large its inputs are, next to the usual.
        self.fed: list[Tensor] = []

    def drawn(self, shape: Sequence[int], low: float = -2.0, high: float = 2.0) -> Tensor:
        values = low + (high - low) * self.shares(shape or (1,))
        return Tensor(values.astype(np.float32), TensorInfo(None, scalar=not shape))

    def shares(self, shape: Sequence[int]) -> FloatArray:
        """From 0 to 1."""
        return self.random.uniform(0, 1, shape)

    def given(self, values: Tensor | npt.ArrayLike, *, constant: bool = False) -> Port:
        """An input with these values, or a constant."""
        tensor = values if isinstance(values, Tensor) else Tensor(values)
        if constant:
            return self.constant(tensor)
        self.fed.append(tensor)
        return self.input(tensor.info)

    def values(self, shape: Sequence[int], low: float = -2.0, high: float = 2.0, *, constant: bool = False) -> Port:
        return self.given(self.drawn(shape, low, high), constant=constant)

    def flags(self, shape: Sequence[int]) -> Port:
        return self.given(self.random.random(shape) < 0.5)

    def indices(self, shape: Sequence[int], count: int, *, constant: bool = False) -> Port:
        return self.given(self.random.integers(0, count, shape, np.int32), constant=constant)

    def whole(self, values: npt.ArrayLike) -> Port:
        return self.constant(values, DataType.SIGNED32)

    def own(self, *inputs: Port, gives: DataType | None = None, **params: Any) -> Port:
        """Add the operator itself. A negative `axis` counts from the last of its first input's."""
        if params.get("axis", 0) < 0:
            params["axis"] = range(len(self.shape(inputs[0])))[params["axis"]]
        if gives:
            params["output"] = TensorInfo(None, gives)
        return self.add(self.kind, *inputs, **params)


@dataclass(frozen=True)
class Cases:
    """A function that builds the operator, and the values that each of its arguments can take, the plainest first."""

    build: Callable[..., Port]
    choices: Mapping[str, Sequence[Any]]

    def case(self, kind: str, random: np.random.Generator, **chosen: Any) -> Case:
        """Choices that do not go together raise UnsupportedLayer, or one of the errors in IMPOSSIBLE."""
        net = CaseBuilder(kind, random)
        last = self.build(net, **{name: values[0] for name, values in self.choices.items()} | chosen)
        return Case(net.finish(*net.ports(last)), tuple(net.fed))

    def one_at_a_time(self) -> Iterator[dict[str, Any]]:
        yield {}
        yield from ({name: value} for name, values in self.choices.items() for value in values[1:])


def cases(build: Callable[..., Port], **choices: Sequence[Any]) -> Cases:
    return Cases(build, choices)


def alone(net: CaseBuilder, shape: Sequence[int], **params: Any) -> Port:
    """For an operator with one input, whose other choices are its parameters."""
    return net.own(net.values(shape), **params)
