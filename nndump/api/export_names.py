"""File names for the tensors of a capture."""

import re
from collections.abc import Iterator

from nndump.capture.archive import on_disk
from nndump.capture.names import dump_name, parse_name
from nndump.core import Capture, Network, Request, StoredTensor
from nndump.formats.masks import MASK_KEY

LAYER_FOLDER = "layers/"
_LONGEST_NAME = 160  # In bytes, which leaves room for suffixes under the usual limit of 255.


def named_tensors(capture: Capture) -> dict[str, StoredTensor]:
    """Every tensor under a name that is safe as a path, and unique even where letter case is ignored."""
    named: dict[str, StoredTensor] = {}
    taken: set[str] = set()
    repeats: dict[str, int] = {}
    for folder, wanted, stored in _wanted_names(capture):
        name = base = folder + safe_name(wanted)
        while name.casefold() in taken:
            repeats[base] = repeats.get(base, 1) + 1
            name = f"{base}-{repeats[base]}"
        taken.add(name.casefold())
        named[name] = stored
    return named


def safe_name(name: str) -> str:
    """One visible file name, whatever a file called its tensor."""
    plain = re.sub(r"[^\w.+-]+", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore").strip("._-")
    return plain + "_" if plain.lower().endswith(MASK_KEY) else plain or "unnamed"


def request_prefix(network: Network, request: Request) -> str:
    return f"{network.id}" if request.number is None else f"{network.id}_{request.number}"


def _wanted_names(capture: Capture) -> Iterator[tuple[str, str, StoredTensor]]:
    for network in capture.networks:
        for request in network.requests:
            for role, tensors in (("Input", request.inputs), ("Output", request.outputs)):
                for index, stored in tensors.items():
                    dumped = dump_name(network.id, request.number, role, index).removesuffix(".dump")
                    yield "", _own_name(stored, capture) or dumped, stored
            for port, stored in request.layers.items():
                if own := _own_name(stored, capture):
                    if stored.path not in {output.path for output in request.outputs.values()}:
                        yield "", own, stored
                    continue
                kind = network.graph[port.layer].type if network.graph else ""
                yield LAYER_FOLDER, f"{request_prefix(network, request)}.{_layer_name(stored, kind)}", stored
    for stored in capture.loose:
        if stored.iteration is None:
            yield "", stored.name, stored
        else:
            yield LAYER_FOLDER if capture.networks else "", f"run{stored.iteration}.{_layer_name(stored)}", stored


def _own_name(stored: StoredTensor, capture: Capture) -> str | None:
    """A file that the user named keeps that name, with its sub-folder before it."""
    if not stored.whole_file or not stored.path or parse_name(stored.path):
        return None
    return stored.path.relative_to(on_disk(capture.path)).with_suffix("").as_posix()


def _layer_name(stored: StoredTensor, kind: str = "") -> str:
    guid = "" if stored.guid is None else f"{stored.guid}"
    return "_".join(filter(None, (f"layer{guid}", f"slot{stored.slot}" if stored.slot else "", stored.name or kind)))
