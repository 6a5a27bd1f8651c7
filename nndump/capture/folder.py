"""A folder of tensor files, such as `input0.npy` and `output0.bin`, as the requests of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nndump.capture.folder_sizes import Sizes
from nndump.capture.listing import REQUEST_PARTS, Listing, are_numbered, folder_number, list_directory
from nndump.capture.names import DRIVER_PREFIX, REQUEST, is_exported_layer, parse_role
from nndump.capture.problems import reported
from nndump.capture.tensor_names import TensorNames
from nndump.core import Capture, Graph, Network, Problem, Request, StoredTensor, TensorInfo
from nndump.core.wording import numbered, ranges, some
from nndump.formats.masks import is_mask
from nndump.formats.tensor_files import stored_tensors

Files = dict[int, list[StoredTensor]]
"""The tensors of each request, by its number."""


def read_folder(listing: Listing, names: TensorNames, info: TensorInfo | None) -> Capture:
    """The folder as network 0, whose graph is the model, or as one network for each size at which the model ran.

    Without an input nothing can be run, so all stays loose.
    """
    problems: list[Problem] = []
    files, loose = _by_request(listing, names, info, problems)
    sizes = Sizes(names)
    placings = {number: sizes.place(tensors) for number, tensors in files.items()}
    problems += (problem for placing in placings.values() for problem in placing.problems)
    if not any(placing.inputs for placing in placings.values()):
        for number, placing in placings.items():
            tensors = [*placing.outputs.values(), *placing.layers.values(), *placing.unplaced]
            loose += _in_request(number, tensors) if len(placings) > 1 else tensors
        return Capture(listing.path, (), tuple(loose), tuple(problems))

    loose += (stored for placing in placings.values() for stored in placing.unplaced)
    found = [(placing.graph, request) for number, placing in placings.items() for request in placing.requests(number)]
    by_graph: dict[Graph, list[Request]] = {}
    for position, (graph, request) in enumerate(found, 1):
        renumbered = replace(request, number=position) if len(found) > len(placings) else request
        by_graph.setdefault(graph, []).append(replace(renumbered, sole=len(found) == 1 and not _is_numbered(request)))
    networks: list[Network] = []
    for graph, requests in by_graph.items():
        problems += (*_gaps(listing.path, requests, graph), *sizes.remarks(listing.path, graph, requests))
        if _in_other_types(requests, graph):
            # Such a run is of a twin of the model. Whoever compares it decides which twin, and how to replay that.
            loose += (stored for each in placings.values() if each.graph is graph for stored in each.layers.values())
            network = Network(len(networks), tuple(replace(request, layers={}) for request in requests))
        else:
            network = Network(len(networks), tuple(requests), graph, model_path=names.path)
        networks.append(replace(network, problems=tuple(problems)))
        problems = []
    return Capture(listing.path, tuple(networks), tuple(loose))


def _is_numbered(request: Request) -> bool:
    names = [stored.path.stem for stored in request.inputs.values() if stored.path]
    return any(REQUEST.search(name) or DRIVER_PREFIX.match(name) for name in names)


def loose_tensors(listing: Listing, info: TensorInfo | None) -> Capture:
    """The folder's tensors where there is no model. Those of a numbered sub-folder have its number in their names."""
    problems: list[Problem] = []
    loose = _read(listing, info, problems)
    folders = _request_folders(listing)
    if loose or not are_numbered(folders):
        problems += _ignored(listing.path, folders)
    else:
        for number, folder in _numbered(folders).items():
            loose += _in_request(number, _read(folder, info, problems))
    return Capture(listing.path, (), tuple(loose), tuple(problems))


def _in_request(number: int, tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    return [replace(stored, name=f"request{number}_{stored.name}") for stored in tensors]


def _by_request(
    listing: Listing, names: TensorNames, info: TensorInfo | None, problems: list[Problem]
) -> tuple[Files, list[StoredTensor]]:
    """Each request's tensors, and those of no request."""
    own = _read(listing, info, problems)
    folders = _request_folders(listing)
    if not own:
        numbers = _numbered(folders)
        if not are_numbered(folders):
            order = some(folder.path.name for folder in folders)
            problems.append(Problem(f"{listing.path}: requests count from 1 in the order {order}.", blocking=False))
        return {number: _read(folder, info, problems) for number, folder in numbers.items()}, []
    # Beside the folder's own request, a sub-folder is another thing, such as the expected outputs or a second pull.
    problems += _ignored(listing.path, folders)
    return _split_by_name(own, names)


def _request_folders(listing: Listing) -> list[Listing]:
    below = (folder for folder in listing.below() if folder.path.name.lower() not in REQUEST_PARTS)
    return [folder for folder in below if not folder.from_driver and any(True for _ in _tensor_files(folder))]


def _ignored(path: Path, folders: Sequence[Listing]) -> list[Problem]:
    if not folders:
        return []
    names = some(f"{folder.path.name}/" for folder in folders)
    return [Problem(f"{path}: has tensor files of its own, so those in {names} were not used.", path, blocking=False)]


def _numbered(folders: Sequence[Listing]) -> dict[int, Listing]:
    """By the numbers in their names, or else in order. Scripts count from 0, which to a driver is the warm-up."""
    if not are_numbered(folders):
        return dict(enumerate(folders, 1))
    numbers = [folder_number(folder.path) or 0 for folder in folders]
    shift = 1 if 0 in numbers else 0
    return dict(sorted((number + shift, folder) for number, folder in zip(numbers, folders, strict=True)))


def folder_files(listing: Listing) -> list[Path]:
    """All the tensor files that the folder's capture may be read from."""
    return [path for folder in (listing, *_request_folders(listing)) for path in _tensor_files(folder)]


def _tensor_files(listing: Listing) -> Iterator[Path]:
    paths = list(listing.tensors)
    for folder in listing.folders:
        if folder.name.lower() in REQUEST_PARTS:
            paths += (path for path in list_directory(folder).tensors if not is_exported_layer(path))
    return (path for path in paths if not is_mask(path))


def _read(listing: Listing, info: TensorInfo | None, problems: list[Problem]) -> list[StoredTensor]:
    tensors: list[StoredTensor] = []
    for path in _tensor_files(listing):
        with reported(problems, path):
            tensors += (_after_its_folder(stored, listing) for stored in stored_tensors(path, info))
    return tensors


def _after_its_folder(stored: StoredTensor, listing: Listing) -> StoredTensor:
    """`outputs/0.npy` is output 0, and not tensor 0."""
    if stored.path and stored.path.parent != listing.path and stored.name.isdecimal():
        return replace(stored, name=stored.path.parent.name.lower().removesuffix("s") + stored.name)
    return stored


def _split_by_name(tensors: Sequence[StoredTensor], names: TensorNames) -> tuple[Files, list[StoredTensor]]:
    """Requests that share a folder: `request2_input0.npy`, or `0_2.dump_Input0.npy` as `convert` writes it."""
    files: dict[int | None, list[StoredTensor]] = {}
    networks: set[int] = set()
    for stored in tensors:
        number, name = None, stored.name
        if prefix := DRIVER_PREFIX.match(name):
            networks.add(int(prefix["network"]))
            number, name = int(prefix["request"] or 1), name[prefix.end() :]
        elif (match := REQUEST.search(name)) and not names.named(name):
            number, name = int(match[1]), (name[: match.start()] + name[match.end() :]).strip("-_./ ")
        files.setdefault(number, []).append(replace(stored, name=name))
    if len(networks) > 1:
        return {}, list(tensors)  # One model cannot be all of them.
    if set(files) == {None}:
        return _counted(tensors, names) or {1: list(tensors)}, []
    shift = 1 if 0 in files and not networks else 0
    numbers = sorted(number for number in files if number is not None)
    return {number + shift: files[number] for number in numbers}, files.get(None, [])


def _counted(tensors: Sequence[StoredTensor], names: TensorNames) -> Files:
    """With one input and one output, the numbers in `input3.npy` and `output3.npy` can only count requests."""
    roles = [parse_role(stored.name) for stored in tensors]
    numbers = {role.index for role in roles if role}
    if (len(names.graph.inputs), len(names.graph.outputs)) != (1, 1) or not all(roles) or None in numbers:
        return {}
    if len(numbers) == len(tensors):
        return {}  # As in `input_1` and `output_0`, which are one request.
    files: Files = {}
    for stored, role in zip(tensors, roles, strict=True):
        if role and role.index is not None:
            files.setdefault(role.index + (0 in numbers), []).append(replace(stored, name=f"{role.role}0"))
    return dict(sorted(files.items()))


def _gaps(path: Path, requests: Sequence[Request], graph: Graph) -> Iterator[Problem]:
    """One problem for each kind of gap, however many requests have it."""
    lacking: dict[str, list[int]] = {}
    for request in requests:
        for role, held, declared in (
            ("input", request.inputs, graph.inputs),
            ("output", request.outputs, graph.outputs),
        ):
            if (absent := set(range(len(declared))) - set(held)) and request.number:
                what = f"no file holds {role} {ranges(absent)}; name it {role}{min(absent)}.npy, or after its tensor"
                lacking.setdefault(what, []).append(request.number)
    for what, numbers in lacking.items():
        where = f"{path}, {numbered('request', numbers)}" if len(requests) > 1 else path
        yield Problem(f"{where}: {what}.")


def _in_other_types(requests: Sequence[Request], graph: Graph) -> bool:
    """Whether the inputs are floats for a quantized model, integers for a float one, or bytes of the other sign."""
    declared = graph.bound_infos("Input")
    for request in requests:
        for index, stored in request.inputs.items():
            own, wanted = stored.info.dtype, declared[index].dtype
            if not own or not wanted:
                continue
            if own.is_float != wanted.is_float or (own.itemsize == 1 and own.numpy != wanted.numpy):
                return True
    return False
