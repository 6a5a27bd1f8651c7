"""JSON that any parser accepts."""

import json
import math
from collections.abc import Mapping
from enum import Enum
from os import PathLike

import numpy as np

SCHEMA = 1


def plain(value: object) -> object:
    """The value as lists, dicts and scalars, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, PathLike):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def dumps(document: Mapping[str, object]) -> str:
    """A command's result, under the schema number."""
    return json.dumps(plain({"schema": SCHEMA, **document}), indent=1, allow_nan=False)
