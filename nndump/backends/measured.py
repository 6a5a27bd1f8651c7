"""A device's own measured errors, as a file. With it, any NPU is a `Backend` without a release of nndump."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nndump.backends.record import BACKENDS, COARSEST, Backend, Deviation, register_unlisted
from nndump.core import DataType, FloatArray, FormatError, Layer, NndumpError
from nndump.ops import Holds, UnsupportedLayer, compute, holds, kind_of, traits
from nndump.ops.rounding import narrowed

SCHEMA = 1
_FORMAT = "nndump-device-errors"
_EIGHT, _SIXTEEN, _HALF = "8-bit", "16-bit", "float16"
# Anything coarser is a fault, and a file that allowed it would hide one.
_CEILINGS = {_EIGHT: COARSEST, _SIXTEEN: Deviation(256.0, 128.0), _HALF: Deviation(16.0, 16.0)}
_FEWEST = 16  # Values that are not saturated. With fewer, a mean is mostly chance.
_TAIL = 6.0  # Where errors have long tails, the spread is this share of the largest.
_AS_FLOAT32 = 256 * DataType.FLOAT32.epsilon  # Float32's worst is a tenth of this, and float16's usual eight times it.


class Measurements:
    """Gathers the worst error of each kind of layer, from runs of one layer at a time."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.tables: dict[str, dict[str, Deviation]] = {precision: {} for precision in _CEILINGS}
        self.keeps_float32: bool | None = None  # None until a float32 layer has been seen.

    @np.errstate(all="ignore")  # As for the logarithm of a zero.
    def add(self, layer: Layer, inputs: Sequence[FloatArray], actual: FloatArray) -> bool:
        """From a layer's real inputs and the device's real first output. False if that is more than rounding."""
        info = layer.outputs[0]
        if traits(layer).discontinuous or holds(layer) not in (Holds.VALUES, Holds.PROBABILITIES) or not info.dtype:
            return True  # A near tie may move it any distance, so it has no typical error.
        try:
            exact = compute(layer, list(inputs))[0]
        except UnsupportedLayer:
            return True
        if exact.size != actual.size or not np.isfinite(actual[np.isfinite(exact).reshape(actual.shape)]).all():
            return False
        actual = actual.reshape(exact.shape)
        if info.step:
            precision = _EIGHT if info.dtype.numpy.itemsize == 1 else _SIXTEEN
            held = np.clip(exact, *info.real_range)
            errors = (actual - held) / info.step
            return self._keep(precision, layer, errors[(held == exact) | (np.abs(errors) > 0.5)])
        if info.dtype is DataType.FLOAT32 and np.abs(_relative(actual, exact)).max(initial=0.0) < _AS_FLOAT32:
            self.keeps_float32 = self.keeps_float32 is not False
            return True
        if info.dtype not in (DataType.FLOAT32, DataType.FLOAT16):
            return True
        in_half, given = narrowed(replace(layer, half=True), inputs)
        kept = self._keep(_HALF, layer, _relative(actual, compute(in_half, list(given))[0]) / DataType.FLOAT16.epsilon)
        if kept and info.dtype is DataType.FLOAT32:
            self.keeps_float32 = False
        return kept

    def _keep(self, precision: str, layer: Layer, errors: FloatArray) -> bool:
        errors = errors[np.isfinite(errors)]
        if not errors.size:
            return True
        found, table = _deviation(errors), self.tables[precision]
        if not _is_within(found, _CEILINGS[precision]):
            return False
        if errors.size >= _FEWEST:
            table[kind_of(layer)] = Deviation(*map(max, found, table.get(kind_of(layer), found)))
        return True

    def as_json(self) -> str:
        tables = {
            precision: {kind: {"spread": _up(one.spread), "bias": _up(one.bias)} for kind, one in sorted(rows.items())}
            for precision, rows in self.tables.items()
        }
        head = {"format": _FORMAT, "schema": SCHEMA, "device": self.device, "keeps_float32": self.keeps_float32}
        return json.dumps(head | {"errors": tables}, indent=2) + "\n"

    def register(self) -> str:
        """The name under which it is now a backend. It replaces any earlier measurement of its kind of device."""
        kind = self.device.partition(":")[0]  # The rest may be a path, and captures record the name.
        name, tables = f"{kind}, as measured", self.tables
        may_narrow = not self.keeps_float32
        backend = Backend(name, "", None, (), tables[_EIGHT], may_narrow, False, None)
        register_unlisted(replace(backend, sixteen_bits=tables[_SIXTEEN], in_float16=tables[_HALF], has_gaps=True))
        return name


def _relative(actual: FloatArray, exact: FloatArray) -> FloatArray:
    """Errors near zero are absolute, so the tensor's own size is part of the unit."""
    finite = np.nan_to_num(exact, posinf=0.0, neginf=0.0)
    with np.errstate(invalid="ignore"):
        return np.asarray((actual - exact) / (np.sqrt(finite**2 + np.mean(finite**2)) + np.finfo(float).tiny))


def _deviation(errors: FloatArray) -> Deviation:
    """Without the final rounding, which alone gives a variance of 1/12 and a largest error of a half."""
    mean, deviation = float(errors.mean()), float(errors.std())
    beyond_rounding = math.sqrt(max(deviation**2 - 1 / 12, 0.0))
    of_tail = (float(np.abs(errors - mean).max()) - 0.5) / _TAIL
    by_chance = 2 * deviation / math.sqrt(errors.size)
    return Deviation(max(beyond_rounding, of_tail), max(abs(mean) - by_chance, 0.0))


def _is_within(deviation: Deviation, ceiling: Deviation) -> bool:
    return 0 <= deviation.spread <= ceiling.spread and 0 <= deviation.bias <= ceiling.bias


def _up(value: float) -> float:
    return math.ceil(value * 100) / 100


def read_measurements(path: Path) -> Measurements:
    way_out = "write it with `nndump conform -o DIR`"
    try:
        listed = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(path, f"is not JSON ({error}); {way_out}.") from error
    if not isinstance(listed, dict) or listed.get("format") != _FORMAT:
        raise FormatError(path, f"does not hold a device's errors; give the errors.json, or {way_out}.")
    if (schema := listed.get("schema")) != SCHEMA:
        remedy = "upgrade it" if type(schema) is int and schema > SCHEMA else way_out
        raise FormatError(path, f"has schema {schema!r}, and this nndump reads {SCHEMA}; {remedy}.")
    try:
        return _measurements(listed)
    except ValueError as error:
        raise FormatError(path, f"{error}; {way_out}.") from error


def _measurements(listed: Mapping[str, Any]) -> Measurements:
    _require_keys(listed, "it", {"format", "schema", "device", "keeps_float32", "errors"})
    if not (isinstance(listed["device"], str) and listed["device"].isprintable()):
        raise ValueError("its device is not one line of text")
    if not isinstance(listed["keeps_float32"], bool | None):
        raise ValueError("its keeps_float32 is not true, false or null")
    found = Measurements(listed["device"])
    found.keeps_float32 = listed["keeps_float32"]
    _require_keys(listed["errors"], "its errors", set(_CEILINGS))
    for precision, rows in listed["errors"].items():
        if not isinstance(rows, dict):
            raise ValueError(f"its {precision} errors are not an object")
        found.tables[precision] = {kind: _row(row, precision, kind) for kind, row in rows.items()}
    return found


def _row(row: Any, precision: str, kind: str) -> Deviation:
    what, ceiling = f"its {precision} {kind}", _CEILINGS[precision]
    _require_keys(row, what, {"spread", "bias"})
    if not all(type(value) in (int, float) for value in row.values()) or not _is_within(Deviation(**row), ceiling):
        limits = f"a spread from 0 to {ceiling.spread:g} and a bias from 0 to {ceiling.bias:g}"
        raise ValueError(f"{what} must have {limits}, since more is no rounding")
    return Deviation(**row)


def _require_keys(listed: Any, what: str, keys: set[str]) -> None:
    if not isinstance(listed, dict) or listed.keys() != keys:
        raise ValueError(f"{what} must have just the fields {', '.join(sorted(keys))}")


def backend_named(name: str | None) -> str | None:
    """The name for `backend_of`, from a user's word in any letter case, or from the path of a device's errors."""
    if name is None:
        return None
    if known := next((each for each in BACKENDS if each.lower() == name.lower()), None):
        return known
    if name.lower().endswith(".json"):
        return read_measurements(Path(name)).register()
    raise NndumpError(f"{name!r} is no backend; choose from {', '.join(BACKENDS)}, or give conform's errors.json.")
