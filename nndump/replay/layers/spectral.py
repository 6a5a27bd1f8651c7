"""Layers of audio front ends. A complex tensor is a float one whose last axis holds the real and imaginary parts."""

import numpy as np

from nndump.core import FloatArray, Layer
from nndump.replay.layers.base import Kernel, choose, expect


def real_fft(layer: Layer, x: FloatArray) -> FloatArray:
    """Over the last two axes, which are first cut or padded with zeros to `size`."""
    rows, columns = layer.params["size"]
    expect(layer, (*x.shape[:-2], rows, columns // 2 + 1, 2))
    spectrum = np.fft.rfft2(x, (rows, columns))
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def complex_part(layer: Layer, x: FloatArray) -> FloatArray:
    real, imaginary = np.moveaxis(x, -1, 0)
    parts = {"Real": lambda: real, "Imag": lambda: imaginary, "Abs": lambda: np.hypot(real, imaginary)}
    return np.asarray(choose(layer, "operation", parts)())


KERNELS: dict[str, Kernel] = {"Rfft2d": real_fft, "ComplexPart": complex_part}
