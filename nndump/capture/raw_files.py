"""Files that say nothing of themselves, typed by a model: raw tensors, and Ethos-U's IFM and OFM files."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nndump.capture.dumps import bound_infos
from nndump.capture.problems import reported
from nndump.core import Graph, Network, Problem, Request, StoredTensor, Tensor
from nndump.core.wording import some
from nndump.formats.profiles.ethosu_tensors import split_feature_maps
from nndump.formats.tensor_files import stored_tensor, tensor_format

_ONE_TENSOR = re.compile(r"(input|output)[_ -]?([0-9]+)\.[a-z]+\Z", re.IGNORECASE)


def named_tensor(path: Path, model: Graph) -> StoredTensor | None:
    """A file such as `output1.raw`, with the type and shape of that output. A raw one must have its size too."""
    if match := _ONE_TENSOR.search(path.name):
        for info in bound_infos(model, match[1].capitalize())[int(match[2]) :][:1]:
            if tensor_format(path) != "raw" or info.nbytes == path.stat().st_size:
                return stored_tensor(path, info)
    return None


def feature_map_tensors(path: Path, model: Graph) -> list[StoredTensor]:
    parts = split_feature_maps(path, model)
    return [StoredTensor(name, part.info, partial(_read_part, path, model, name), path) for name, part in parts.items()]


def _read_part(path: Path, model: Graph, name: str) -> Tensor:
    return split_feature_maps(path, model)[name]


def runner_network(paths: Sequence[Path], model: Graph, model_path: Path) -> tuple[Network, list[StoredTensor]]:
    """A request for each OFM file, and the inputs that cannot be given to one."""
    problems: list[Problem] = []
    inputs: list[list[StoredTensor]] = []
    outputs: list[list[StoredTensor]] = []
    for path in paths:
        with reported(problems, path):
            tensors = feature_map_tensors(path, model)
            (inputs if tensors and tensors[0].name.startswith("Input") else outputs).append(tensors)
    # The runner numbers its outputs from 0, in the order of its -i options. Request 0 would be a warm-up.
    suffixes = [tensors[0].path.suffix[1:] for tensors in outputs if tensors and tensors[0].path]
    numbered = len(set(suffixes)) == len(outputs) and all(suffix.isdecimal() for suffix in suffixes)
    numbers = [int(suffix) + 1 for suffix in suffixes] if numbered else list(range(1, len(outputs) + 1))
    paired = len(inputs) == len(outputs) or (numbered and max(numbers, default=0) == len(inputs))
    by_number = len(inputs) != len(outputs)
    requests = [
        Request(
            number,
            dict(enumerate(inputs[number - 1 if by_number else position] if paired else ())),
            dict(enumerate(tensors)),
        )
        for position, (number, tensors) in enumerate(
            sorted(zip(numbers, outputs, strict=True), key=lambda pair: pair[0])
        )
    ]
    if inputs and outputs and (len(inputs) > 1 or not paired):
        names = some(tensors[0].path.name for tensors in inputs if tensors[0].path)
        how = "are taken to have run in that order" if paired else "cannot be paired with the output files"
        problems.append(Problem(f"{paths[0].parent}: the inputs ({names}) {how}.", blocking=False))
    used = {stored for request in requests for stored in request.inputs.values()}
    unused = [stored for tensors in inputs for stored in tensors if stored not in used]
    return Network(0, tuple(requests), model, model_path=model_path, problems=tuple(problems)), unused
