"""Files that say nothing of themselves, typed by a model: raw tensors, and Ethos-U's IFM and OFM files."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nndump.capture.folder_request import Placing
from nndump.capture.names import parse_role
from nndump.capture.problems import reported
from nndump.capture.tensor_names import TensorNames
from nndump.core import Graph, Network, Problem, Request, StoredTensor, Tensor
from nndump.core.wording import some
from nndump.formats.profiles.ethosu_tensors import is_feature_map_file, split_feature_maps
from nndump.formats.tensor_files import stored_tensor, stored_tensors, tensor_format

_ONE_TENSOR = re.compile(r"(input|output)[_ -]?([0-9]+)\.[a-z]+\Z", re.IGNORECASE)


def named_tensor(path: Path, model: Graph) -> StoredTensor | None:
    """A file such as `output1.raw`, with the type and shape of that output. A raw one must have its size too."""
    if match := _ONE_TENSOR.search(path.name):
        for info in model.bound_infos(match[1].capitalize())[int(match[2]) :][:1]:
            if tensor_format(path) != "raw" or info.nbytes == path.stat().st_size:
                return stored_tensor(path, info)
    return None


def layer_value(path: Path, names: TensorNames) -> StoredTensor | None:
    """A file that is named after one of the model's tensors and fits it, with that tensor's type and shape."""
    if tensor_format(path) == "npz" or not names.find(path.stem):
        return None
    placing = Placing(names, stored_tensors(path))
    return next(iter([*placing.layers.values(), *placing.inputs.values(), *placing.outputs.values()]), None)


def feature_map_tensors(path: Path, model: Graph) -> list[StoredTensor]:
    parts = split_feature_maps(path, model)
    return [StoredTensor(name, part.info, partial(_read_part, path, model, name), path) for name, part in parts.items()]


def _read_part(path: Path, model: Graph, name: str) -> Tensor:
    return split_feature_maps(path, model)[name]


def is_runner_folder(paths: Sequence[Path], names: TensorNames) -> bool:
    """Whether these are an Ethos-U runner's files, each with all the inputs or all the outputs of one request."""
    if not paths or not all(path.is_file() and tensor_format(path) == "raw" for path in paths):
        return False
    if any(_ONE_TENSOR.search(path.name) for path in paths):
        return False
    return any(map(is_feature_map_file, paths)) or not any(parse_role(p.stem) or names.find(p.stem) for p in paths)


def runner_network(paths: Sequence[Path], model: Graph, model_path: Path) -> tuple[Network, list[StoredTensor]]:
    """A request for each OFM file, and the inputs that cannot be given to one."""
    problems: list[Problem] = []
    inputs: dict[Path, list[StoredTensor]] = {}
    outputs: dict[Path, list[StoredTensor]] = {}
    for path in paths:
        with reported(problems, path):
            tensors = feature_map_tensors(path, model)
            (inputs if tensors and tensors[0].name.startswith("Input") else outputs)[path] = tensors
    # The runner numbers its files from 0, in the order of its -i options, and a failed inference may leave none.
    numbers = [int(path.suffix[1:]) for path in outputs if path.suffix[1:].isdecimal()]
    if len(set(numbers)) == len(outputs):
        paired = len(inputs) > max(numbers, default=0)
    else:
        numbers, paired = list(range(len(outputs))), len(inputs) == len(outputs)
    unused = dict(enumerate(inputs.values()))
    requests = tuple(
        Request(number + 1, dict(enumerate(unused.pop(number) if paired else ())), dict(enumerate(outputs[path])))
        for number, path in sorted(zip(numbers, outputs, strict=True))
    )
    if inputs and outputs and (len(inputs) > 1 or not paired):
        how = "are taken to have run in that order" if paired else "cannot be paired with the output files"
        names = some(path.name for path in inputs)
        problems.append(Problem(f"{paths[0].parent}: the inputs ({names}) {how}.", blocking=False))
    if paired and unused:
        names = some(path.name for number, path in enumerate(inputs) if number in unused)
        problems.append(Problem(f"{paths[0].parent}: no output file is there for {names}."))
    network = Network(0, requests, model, model_path=model_path, problems=tuple(problems))
    return network, [stored for tensors in unused.values() for stored in tensors]
