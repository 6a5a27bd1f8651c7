"""The IFM and OFM files of Ethos-U's inference_runner: all of a model's inputs, or outputs, back to back."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nndump.core import FormatError, Graph, Tensor, TensorInfo

_SIDE = re.compile(r"(?<![a-z])([io])fm(?![a-z])", re.IGNORECASE)


def is_feature_map_file(path: Path) -> bool:
    """Whether the name is one that the runner's files have: `x.ifm.bin`, `ofm.bin`, or `<base>.<inference>`."""
    if re.fullmatch(r"\.\d{1,6}", path.suffix):
        return True
    return bool(_SIDE.search(path.name)) and path.suffix.lower() in ("", ".bin", ".raw", ".dat", ".ifm", ".ofm")


def split_feature_maps(path: Path, model: Graph) -> dict[str, Tensor]:
    """The file's tensors as `Input0`, `Input1`, ... or `Output0`, ... The name says which, or else the size does."""
    sides = {side: model.bound_infos(side) for side in ("Input", "Output")}
    if named := _SIDE.findall(path.name):
        del sides["Output" if named[-1].lower() == "i" else "Input"]
    size = path.stat().st_size
    if not size:
        raise FormatError(path, "is empty; inference_runner leaves an empty file when the inference fails.")
    if any(info.nbytes is None for infos in sides.values() for info in infos):
        raise FormatError(path, "cannot be split, since the model leaves a type or shape open; pass the .tflite file.")
    sizes = {side: sum(info.nbytes or 0 for info in infos) for side, infos in sides.items()}
    fitting = [side for side in sides if sizes[side] == size]
    if not fitting:
        wanted = " and ".join(f"its {side.lower()}s take {sizes[side]:,}" for side in sides)
        raise FormatError(path, f"has {size:,} bytes, but {wanted}; pass the model that the runner was given.")
    if len(fitting) > 1 and not path.suffix[1:].isdigit():
        raise FormatError(path, "could hold the model's inputs or its outputs; put ifm or ofm in its name.")
    side = fitting[-1]
    return {f"{side}{index}": tensor for index, tensor in enumerate(split_bytes(path.read_bytes(), sides[side]))}


def split_bytes(data: bytes, infos: Sequence[TensorInfo]) -> list[Tensor]:
    """Tensors of these types and shapes, all known, whose sizes add up to that of `data`."""
    tensors, offset = [], 0
    for info in infos:
        assert info.dtype is not None
        values = np.frombuffer(data, info.dtype.numpy, info.size or 0, offset)
        tensors.append(Tensor(values.reshape(info.known_shape or ()).copy(), info))
        offset += values.nbytes
    return tensors
