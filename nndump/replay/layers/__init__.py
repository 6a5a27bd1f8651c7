"""Each layer's exact result in real units. A new layer is a function in its family's `KERNELS` and a row in `OPS`."""

from collections.abc import Sequence

import numpy as np

from nndump.core import FloatArray, Layer
from nndump.replay.layers import (
    blocks,
    detection,
    elementwise,
    indexing,
    linear,
    movement,
    normalization,
    pooling,
    recurrent,
    resize,
    spectral,
)
from nndump.replay.layers.base import Borrowed, Kernel, UnsupportedLayer, expect, require

__all__ = ["KERNELS", "Borrowed", "UnsupportedLayer", "compute"]

KERNELS: dict[str, Kernel] = {
    name: kernel
    for family in (
        blocks,
        detection,
        elementwise,
        indexing,
        linear,
        movement,
        normalization,
        pooling,
        recurrent,
        resize,
        spectral,
    )
    for name, kernel in family.KERNELS.items()
}


def compute(layer: Layer, inputs: Sequence[FloatArray]) -> tuple[FloatArray, ...]:
    """Each output's unrounded values. They may be views of the inputs or weights, so do not write to them."""
    kernel = layer.kernel if isinstance(layer, Borrowed) else KERNELS.get(layer.type)
    if kernel is None:
        raise UnsupportedLayer(f"replay has no {layer.type} layer")
    require(all(info.dtype for info in layer.outputs), "the file gives no types or weights")
    try:
        result = kernel(layer, *inputs)
    except KeyError as error:
        raise UnsupportedLayer(f"the file does not give its {error.args[0]}") from error
    except (ValueError, IndexError, TypeError, ArithmeticError) as error:
        # numpy checks axes, ranks and sizes already, so kernels do not repeat that.
        raise UnsupportedLayer(f"its parameters do not fit its inputs ({error})") from error
    outputs = result if isinstance(result, tuple) else (result,)
    require(len(outputs) == len(layer.outputs), "it declares the wrong number of outputs")
    return tuple(_checked(layer, slot, values) for slot, values in enumerate(outputs))


def _checked(layer: Layer, slot: int, values: FloatArray) -> FloatArray:
    values = np.asarray(values, np.float64)
    if not values.ndim:
        values = values.reshape(1)  # As Arm NN shapes a scalar.
    expect(layer, values.shape, slot)
    if quantization := layer.outputs[slot].quantization:
        axis = quantization.axis
        wanted = (1,) if axis is None else values.shape[axis:][:1]
        require(wanted == (len(quantization.scales),), "its output's scales do not fit its shape")
    return values
