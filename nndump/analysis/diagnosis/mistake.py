"""A way in which a backend may get one layer wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nndump.analysis.results import Cause
from nndump.core import FloatArray, Layer
from nndump.replay.executor import Kernel, correct

WINDOWED = {"Convolution2d", "DepthwiseConvolution2d", "TransposeConvolution2d", "Pooling2d"}


@dataclass(frozen=True, eq=False)
class Mistake:
    cause: Cause
    evidence: str
    layer: Layer  # What runs in place of the layer with the same id.
    kernel: Kernel = correct  # How it runs, for mistakes that no parameter or weight can express.
    rare: bool = False  # Tried only when no common mistake surely fits.
    nudge: Callable[[int], "Mistake | None"] | None = None  # For fitting a number: the same mistake, this much further.
    half: bool = False  # It shows that the layer ran in float16, so that much rounding comes with it.
    variant: str = ""  # Tells apart mistakes whose evidence differs only in its numbers, or not at all.


def with_params(layer: Layer, **params: object) -> Layer:
    return replace(layer, params={**layer.params, **params})


def on_inputs(change: Callable[[list[FloatArray]], list[FloatArray]]) -> Kernel:
    return lambda layer, inputs: correct(layer, change(inputs))


def on_outputs(change: Callable[[FloatArray], FloatArray]) -> Kernel:
    return lambda layer, inputs: tuple(change(values) for values in correct(layer, inputs))


def kernel_with(mistakes: Sequence[Mistake]) -> Kernel:
    """The kernel of a backend that makes these mistakes and no others."""
    wrong = {mistake.layer.id: mistake.kernel for mistake in mistakes}

    def kernel(layer: Layer, inputs: list[FloatArray]) -> tuple[FloatArray, ...]:
        return wrong.get(layer.id, correct)(layer, inputs)

    return kernel
