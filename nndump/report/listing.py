"""What a capture holds, for `ls`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from nndump.core import Capture, Network, Problem, Request, StoredTensor
from nndump.core.wording import count, ranges, some, spans
from nndump.report.tensor import stored_json
from nndump.report.terminal import labelled, table, text

_MOST_ROWS = 30
_MOST_SPANS = 12
_ADDRESS = 2**20  # An id above this is the address that the earliest drivers use instead.


def listing_text(capture: Capture) -> Group:
    problems = _problems(capture)
    parts: list[RenderableType] = [text(f"{capture.path}: {_totals(capture, problems)}", "bold")]
    for network in capture.networks:
        parts += [text(""), _heading(network), Padding.indent(labelled(_network_rows(network)), 2)]
    if capture.loose:
        title = "Of no request" if capture.networks else "Tensors"
        parts += [text(""), text(title, "bold"), Padding.indent(_tensor_table(capture.loose[:_MOST_ROWS]), 2)]
        parts += _rest(len(capture.loose))
    if problems:
        parts += [text(""), text("Problems", "bold"), Padding.indent(_problem_table(problems, capture.path), 2)]
        parts += _rest(len(problems))
    return Group(*parts)


def listing_json(capture: Capture) -> dict[str, object]:
    return {
        "directory": capture.path,
        "networks": [_network_json(network) for network in capture.networks],
        "tensors": [stored_json(stored) for stored in capture.loose],
        "problems": [
            {"message": problem.message, "path": problem.path, "blocking": problem.blocking}
            for problem in _problems(capture)
        ],
    }


def _tensor_table(tensors: Sequence[StoredTensor]) -> Table:
    """One row a tensor, with a guid, slot and iteration where any has them."""
    if all(stored.iteration is None for stored in tensors):
        return table(("name", "tensor", "file"), ((s.name, s.info, _name(s.path)) for s in tensors))
    rows = ((s.guid, s.slot, s.iteration, s.name, s.info, _name(s.path)) for s in tensors)
    return table((">guid", ">slot", ">iteration", "name", "tensor", "file"), rows)


def _problems(capture: Capture) -> list[Problem]:
    problems = [*(problem for network in capture.networks for problem in network.problems), *capture.problems]
    return sorted(problems, key=lambda problem: not problem.blocking)


def _totals(capture: Capture, problems: Sequence[Problem]) -> str:
    requests = sum(not request.warmup for network in capture.networks for request in network.requests)
    totals = [count(len(capture.networks), "network"), count(requests, "request")] if capture.networks else []
    if capture.loose:
        totals.append(count(len(capture.loose), "other tensor" if capture.networks else "tensor"))
    errors = sum(problem.blocking for problem in problems)
    found = [count(number, noun) for number, noun in ((errors, "error"), (len(problems) - errors, "note")) if number]
    return ", ".join(totals + (found or ["no problems"]))


def _heading(network: Network) -> Text:
    heading = text(f"Network {network.id:#x}" if network.id > _ADDRESS else f"Network {network.id}", "bold")
    heading += text(f" ({network.driver})" if network.driver else "", "bold")
    if not network.graph:
        return Text.assemble(heading, text("  no usable graph"))
    layers = [layer for layer in network.graph if layer.type != "Debug"]
    facts = [count(len(layers), "layer")]
    if backends := sorted({layer.backend for layer in layers if layer.backend} - {"Unknown"}):
        facts[0] += f" on {', '.join(backends)}"
    if any(layer.half or layer.type == "ConvertFp32ToFp16" for layer in layers):
        facts.append("in float16")
    if network.graph.structure_only:
        facts.append("no types or weights")
    return Text.assemble(heading, text(f"  {', '.join(facts)}"))


def _network_rows(network: Network) -> Iterator[tuple[str, object]]:
    if files := [path.name for path in (network.model_path, network.dot_path, network.profile_path) if path]:
        yield "files", ", ".join(files)
    yield "requests", _numbers(request for request in network.requests if not request.warmup)
    if any(request.warmup for request in network.requests):
        yield "warm-up", "request 0"
    for side in ([request.inputs for request in network.requests], [request.outputs for request in network.requests]):
        tensors = {index: stored for held in reversed(side) for index, stored in held.items()}
        yield from ((stored.name, stored.info) for _, stored in sorted(tensors.items()))
    if logged := [request for request in network.requests if request.layers]:
        sizes = ranges(len(request.layers) for request in logged)
        sources = some(sorted({_name(stored.path) or "" for request in logged for stored in request.layers.values()}))
        which = _numbers(logged) if logged[0].number is None else f"request{'s' * (len(logged) > 1)} {_numbers(logged)}"
        yield "layer values", f"{sizes} tensors in {which}, from {sources}"


def _numbers(requests: Iterable[Request]) -> str:
    numbers = [request.number for request in requests]
    listed = spans(number for number in numbers if number is not None)
    if len(listed) > _MOST_SPANS:
        listed = [*listed[: _MOST_SPANS - 1], f"... {listed[-1]} ({len(numbers):,} in all)"]
    if None in numbers:
        listed.append("the support library's last")
    return ", ".join(listed) or "none"


def _problem_table(problems: Sequence[Problem], directory: Path) -> Table:
    rows = (
        (
            text("error", "red") if problem.blocking else text("note", "yellow"),
            problem.message.removeprefix(f"{directory}{os.sep}").removeprefix(f"{directory}: "),
        )
        for problem in problems[:_MOST_ROWS]
    )
    return labelled(rows)


def _rest(total: int) -> list[Text]:
    return [text(f"  ... and {total - _MOST_ROWS:,} more; --json lists them all.", "dim")] if total > _MOST_ROWS else []


def _network_json(network: Network) -> dict[str, object]:
    return {
        "id": network.id,
        "driver": network.driver,
        "model": _name(network.model_path),
        "dot": _name(network.dot_path),
        "profile": _name(network.profile_path),
        "layer_count": sum(layer.type != "Debug" for layer in network.graph) if network.graph else None,
        "warmup": next((_request_json(request) for request in network.requests if request.warmup), None),
        "requests": [_request_json(request) for request in network.requests if not request.warmup],
    }


def _request_json(request: Request) -> dict[str, object]:
    return {
        "number": request.number,
        "inputs": [stored_json(stored) for stored in request.inputs.values()],
        "outputs": [stored_json(stored) for stored in request.outputs.values()],
        "layer_values": len(request.layers),
    }


def _name(path: Path | None) -> str | None:
    return path.name if path else None
