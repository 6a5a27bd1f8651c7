"""How close NNAPI's own tests require an output to be: the CTS, and the presets of the random-graph tests."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nndump.core import DataType, NndumpError

LEAST_FOR_STATISTICS = 10  # Bias and MSE are not checked on fewer elements.


@dataclass(frozen=True)
class Criterion:
    """Limits on stored values, so for a quantized type they are in steps."""

    atol: float
    rtol: float = 0.0
    bias: float = math.inf  # On the mean error. A float's error is first divided by max(1, |expected|).
    mse: float = math.inf  # On the mean of its square.
    wrong_share: float = 0.0  # The share of booleans that may be wrong.


class _Preset(NamedTuple):
    float32: Criterion
    float16: Criterion
    quantized: Criterion
    boolean: Criterion = Criterion(0, wrong_share=0.1)


_CTS_FLOAT32, _CTS_FLOAT16 = Criterion(1e-5, 5 * 2**-23), Criterion(5 * 2**-10, 5 * 2**-10)
_BFLOAT16 = Criterion(5 * 2**-7, 5 * 2**-7)  # NNAPI has no such type; this is the CTS's five units in the last place.
_WIDE_FLOAT16 = Criterion(1, 1, 5e-2, 1e-2)

PRESETS = {
    "cts": _Preset(_CTS_FLOAT32, _CTS_FLOAT16, Criterion(1), Criterion(0)),
    "cts-fp16": _Preset(_CTS_FLOAT16, _CTS_FLOAT16, Criterion(1), Criterion(0)),
    "cts-mobilenet": _Preset(_CTS_FLOAT32, _CTS_FLOAT16, Criterion(3), Criterion(0)),
    "strict": _Preset(Criterion(1e-6, 1e-6, 1e-7, 1e-10), Criterion(1e-3, 1e-3, 1e-4, 1e-8), Criterion(1, 0, 0.1, 0.1)),
    "medium": _Preset(Criterion(1e-5, 1e-5, 1e-6, 1e-8), Criterion(1e-2, 1e-2, 1e-3, 1e-5), Criterion(2, 0, 1.2, 1.2)),
    "relaxed": _Preset(Criterion(1e-3, 1e-3, 3e-5, 1e-6), Criterion(1, 1, 5e-3, 1e-3), Criterion(10, 0, 1.5, 1.5)),
    "conv": _Preset(Criterion(2e-2, 2e-2, 4e-4, 1e-5), _WIDE_FLOAT16, Criterion(10, 0, 1.5, 1.5)),
    "small-graph": _Preset(Criterion(1e-2, 1e-2, 4e-4, 1e-5), _WIDE_FLOAT16, Criterion(12, 0, 2, 2)),
    "large-graph": _Preset(Criterion(1e-1, 1e-1, 1e-2, 1e-4), Criterion(1, 1, 1e-1, 5e-2), Criterion(12, 0, 2, 2)),
}


def criterion(preset: str, dtype: DataType, *, relaxed: bool = False) -> Criterion:
    """The limits for an output of this type. `relaxed`: the model may compute float32 in float16."""
    if preset not in PRESETS:
        raise NndumpError(f"there is no tolerance called {preset}; use {', '.join(PRESETS)}.")
    row = PRESETS[preset]
    if dtype is DataType.BFLOAT16:
        return max(_BFLOAT16, row.float16, key=lambda limits: limits.atol)
    if dtype.is_float:
        return row.float16 if relaxed or dtype is DataType.FLOAT16 else row.float32
    if dtype is DataType.BOOLEAN:
        return row.boolean
    return (
        Criterion(1) if not dtype.is_quantized or (dtype.itemsize > 1 and preset.startswith("cts")) else row.quantized
    )
