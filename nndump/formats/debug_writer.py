"""A layer's output as the line that Arm NN's Debug layer prints for it."""

import io
from typing import BinaryIO

import numpy as np

from nndump.core import Array, NndumpError, Tensor
from nndump.formats.numbers import write_numbers


def write_record(file: BinaryIO, guid: int, name: str, slot: int, tensor: Tensor) -> None:
    """Stored values, converted to float32 whatever their type. The name is not escaped."""
    if not tensor.complete:
        raise NndumpError("a layer log cannot mark missing elements, and this tensor has some.")
    with np.errstate(over="ignore"):
        values = np.atleast_1d(tensor.data).astype(np.float32)
    lowest, highest = _extremes(values.reshape(-1))
    head = f'{{ "layerGuid": {guid}, "layerName": "{name}", "outputSlot": {slot}, "shape": {list(values.shape)}, '
    file.write(f'{head}"min": {lowest:g}, "max": {highest:g}, "data": '.encode(errors="replace"))
    file.write(_nested(values) + b" }\n")


def _extremes(flat: Array) -> tuple[float, float]:
    """As std::min_element finds them: a NaN counts only if it comes first."""
    if not flat.size or np.isnan(flat[0]):
        return np.nan, np.nan
    return float(np.fmin.reduce(flat)), float(np.fmax.reduce(flat))


def _nested(values: Array) -> bytes:
    if not values.size:
        return b"[]"
    text = io.BytesIO()
    write_numbers(text, values, b" ", values.shape[-1])
    items = [b"[%b]" % row for row in text.getvalue().replace(b" \n", b"\n").replace(b" ", b", ").splitlines()]
    for size in reversed(values.shape[:-1]):
        items = [b"[%b]" % b", ".join(items[start : start + size]) for start in range(0, len(items), size)]
    return items[0]
