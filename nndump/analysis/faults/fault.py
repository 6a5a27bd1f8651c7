"""A way in which a backend may get one layer wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from nndump.analysis.evidence import Cause, FaultId
from nndump.core import FloatArray, Layer
from nndump.replay.executor import Kernel, correct


class Odds(IntEnum):
    """When the search tries a fault."""

    COMMON = 0
    RARE = 1  # Only when no common one surely fits.
    REMOTE = 2  # Only then, and only on a layer that is known to be the wrong one.


@dataclass(frozen=True, eq=False)
class Fault:
    kind: str  # The same for every layer that can go wrong in this way.
    cause: Cause
    evidence: str
    layer: Layer  # What runs in place of the layer with the same id.
    kernel: Kernel = correct  # How it runs, for faults that no parameter or weight can express.
    values: tuple[object, ...] = ()  # What tells it from another of its kind in the same layer.
    odds: Odds = Odds.COMMON
    nudge: Callable[[int], "Fault | None"] | None = None  # For fitting a number: the same fault, this much further.
    half: bool = False  # It shows that the layer ran in float16, so that much rounding comes with it.

    @property
    def id(self) -> FaultId:
        return FaultId(self.kind, self.values)


def with_params(layer: Layer, **params: object) -> Layer:
    return replace(layer, params={**layer.params, **params})


def on_inputs(change: Callable[[list[FloatArray]], list[FloatArray]]) -> Kernel:
    return lambda layer, inputs: correct(layer, change(inputs))


def on_outputs(change: Callable[[FloatArray], FloatArray]) -> Kernel:
    return lambda layer, inputs: tuple(change(values) for values in correct(layer, inputs))


def kernel_with(faults: Sequence[Fault]) -> Kernel:
    """The kernel of a backend that makes these faults and no others."""
    wrong = {fault.layer.id: fault.kernel for fault in faults}

    def kernel(layer: Layer, inputs: list[FloatArray]) -> tuple[FloatArray, ...]:
        return wrong.get(layer.id, correct)(layer, inputs)

    return kernel
