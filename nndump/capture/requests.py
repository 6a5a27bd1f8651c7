"""Builds a network's Requests from its dumps, and finds what they lack."""

from collections.abc import Sequence
from functools import partial

from nndump.capture.dumps import (
    ROLES,
    Dump,
    RequestDumps,
    contradiction,
    latest,
    output_positions,
    shapes_agree,
)
from nndump.capture.problems import START_AFRESH
from nndump.core import Graph, Problem, Request, StoredTensor, TensorInfo
from nndump.core.wording import numbered, ranges, some
from nndump.formats.dump import read_dump
from nndump.formats.executenetwork import read_output


def build_requests(
    network: int, dumps: Sequence[RequestDumps], graph: Graph | None, hint: TensorInfo | None, problems: list[Problem]
) -> tuple[tuple[Request, ...], list[StoredTensor]]:
    """The requests, and the dumps that cannot be given a place in any."""
    if not dumps:
        return (), []
    infos = {role: graph.bound_infos(role) if graph else () for role in ROLES}
    first = latest(dumps)
    requests, orphans, leftovers = [], [], []
    for request in dumps:
        problems += request.problems
        if contradiction(graph, request) if graph else not _alike(request, first):
            leftovers.append(request.number)
            orphans += [_stored(dump.path.stem, dump, None, hint) for role in ROLES for dump in request.in_order(role)]
            continue
        files = dict(request.files)
        if request.number is None and graph:
            files["Output"], unplaced = _renumber(request, infos["Output"], problems)
            orphans += [_stored(dump.path.stem, dump, None, hint) for dump in unplaced]
        inputs, outputs = (
            {
                index: _stored(f"{role}{index}", dump, infos[role][index] if graph else None, hint)
                for index, dump in sorted(files[role].items())
            }
            for role in ROLES
        )
        requests.append(Request(request.number, inputs, outputs))
    if leftovers:
        cause = f"the dumps of {_naming(leftovers)} are of another model than those of {_naming([first.number])}"
        problems.append(Problem(f"network {network}: {cause}, so a restarted driver reused the id. {START_AFRESH}"))
    problems += _legacy_losses(network, dumps)
    problems += _gaps(network, requests, {role: len(infos[role]) for role in ROLES})
    return tuple(requests), orphans


def _stored(name: str, dump: Dump, declared: TensorInfo | None, hint: TensorInfo | None) -> StoredTensor:
    typed = declared if declared and declared.dtype else hint
    if dump.rerun:
        # These state no shape, so the network must.
        info = declared or hint or dump.info
        return StoredTensor(name, info, partial(read_output, dump.path, info), dump.path, whole_file=True)
    if typed is None:
        return StoredTensor(name, dump.info, partial(read_dump, dump.path), dump.path, whole_file=True)
    info = TensorInfo(dump.info.shape, typed.dtype, typed.quantization, typed.scalar)
    return StoredTensor(name, info, partial(read_dump, dump.path, info), dump.path, whole_file=True)


def _alike(request: RequestDumps, other: RequestDumps) -> bool:
    return all(
        shapes_agree(dump.info, other.files[role][index].info)
        for role in ROLES
        for index, dump in request.files[role].items()
        if index in other.files[role]
    )


def _renumber(
    request: RequestDumps, outputs: Sequence[TensorInfo], problems: list[Problem]
) -> tuple[dict[int, Dump], list[Dump]]:
    """The support library's output files by their true position, and those whose position is unknown."""
    files = request.files["Output"]
    if all(index < len(outputs) and not dump.contradicts(outputs[index]) for index, dump in files.items()) and (
        max(files, default=-1) == len(outputs) - 1
    ):
        return files, []
    positions = output_positions(request, outputs)
    placed, unplaced = {}, []
    for index, dump in sorted(files.items()):
        options = positions.get(index, [])
        if len(options) == 1:
            placed[options[0]] = dump
            continue
        unplaced.append(dump)
        if options:
            cause = f"can be any of outputs {ranges(options)}, as the support library skips imported outputs"
            problems.append(Problem(f"{dump.path}: {cause} and renumbers the rest; it is not used.", dump.path))
        else:
            problems.append(Problem(f"{dump.path}: may be left from an earlier run. {START_AFRESH}", dump.path))
    return placed, unplaced


def _legacy_losses(network: int, dumps: Sequence[RequestDumps]) -> list[Problem]:
    lossy = {
        dump.path: f"{role}{index}"
        for request in dumps
        for role in ROLES
        for index, dump in request.files[role].items()
        if dump.lossy
    }
    cause = "lack values, as drivers before 21.05 write only the start of a batched or 5-D tensor"
    message = f"network {network}: the dumps of {some(sorted(set(lossy.values())))} {cause}."
    return [Problem(message, other_paths=tuple(lossy))] if lossy else []


def _gaps(network: int, requests: Sequence[Request], declared: dict[str, int]) -> list[Problem]:
    """One problem for each kind of gap, however many requests have it."""
    problems = []
    for role in ROLES:
        held = [request.inputs if role == "Input" else request.outputs for request in requests]
        seen = {index for tensors in held for index in tensors}
        expected = seen | set(range(declared[role]))
        lacking: dict[tuple[str, bool], list[int | None]] = {}
        for request, tensors in zip(requests, held, strict=True):
            # With no model and no input at all, the user has copied just the outputs.
            blocking = not request.warmup and (role == "Output" or bool(expected))
            if not tensors and (expected or not declared["Output"]):
                lacking.setdefault((f"no {role.lower()} was dumped", blocking), []).append(request.number)
            elif absent := expected - set(tensors):
                lacking.setdefault((f"no dump of {role.lower()} {ranges(absent)}", blocking), []).append(request.number)
        for (what, blocking), numbers in lacking.items():
            message = f"network {network}, {_naming(numbers)}: {what}{_likely_cause(role, numbers)}."
            problems.append(Problem(message, blocking=blocking))
    return problems


def _likely_cause(role: str, numbers: list[int | None]) -> str:
    if role == "Input":
        return ""
    if numbers == [None]:
        return "; the request failed, or the backend imported the output, which the support library then skips"
    return "; the request failed, or the directory was copied before it ended"


def _naming(numbers: Sequence[int | None]) -> str:
    known = [number for number in numbers if number is not None]
    if not known:
        return "the support library's last request"
    return "the warm-up" if known == [0] else numbered("request", known)
