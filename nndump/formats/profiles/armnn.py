"""Arm NN's `_profiling.json`, from any release, alone or inside console text."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nndump.core.profile import Profile, Run, Span
from nndump.core.wording import count
from nndump.formats.profiles.armnn_json import Event, plain_text, sections
from nndump.formats.profiles.armnn_workloads import is_workload, type_and_backend
from nndump.formats.profiles.source import Format, Source

_WALL = "Wall clock time"
_KERNEL = re.compile(r"\w*KernelTimer/\d+: ?")
_HOUSEKEEPING = ("Execute", "layer_measurements", "PrepareInputs", "PrepareOutputs", "Working Memory Allocation")
_DETAILS = re.compile(r'"GUID"\s*:\s*"(\d{1,20})",\s*(?:"Input \d+"[^}]*\},\s*)*"Output 0"[^}\[]*\[([\d,]{1,90})\]')


def _recognises(source: Source) -> bool:
    return "inference_measurements" in source.text or bool(re.search(r'"ArmNN"\s*:\s*\{', source.text))


def _read(source: Source) -> Profile:
    text = plain_text(source)
    found = sections(source, text)
    inferences = [event for event in found if event.name == "inference_measurements"]
    if not inferences:
        raise source.error("holds no inference_measurements: it is cut short, or only layer details were printed.")
    # Older ExecuteNetworks print all inferences so far after each one.
    root = ([event for event in inferences if event.closed] or inferences)[-1]
    iterations = len(_wall(root))
    if not iterations and not root.closed:
        raise source.error("ends before its first measurement; the driver was probably killed while writing it.")
    shapes = {int(guid): [int(size) for size in shape.split(",") if size] for guid, shape in _DETAILS.findall(text)}
    runs = tuple(_run(root, index, iterations, shapes) for index in range(iterations))
    details = _details(text, found[: found.index(root)], root, runs)
    return Profile(FORMAT.name, "us", runs, details, tuple(_warnings(inferences, root, runs)))


def _measurement(event: Event, name: str) -> list[float | None]:
    return next((member.values or [] for member in event.members if member.name == name), [])


def _wall(event: Event) -> list[float | None]:
    # Before 19.08 an event holds its wall clock time itself.
    return event.values or _measurement(event, _WALL)


def _at(values: list[float | None] | None, index: int) -> float | None:
    return values[index] if values and index < len(values) else None


def _children(event: Event) -> list[Event]:
    return [member for member in event.members if not member.name.startswith(_WALL) and not _KERNEL.match(member.name)]


def _is_layer(event: Event) -> bool:
    if is_workload(event.name) or event.guid is not None:
        return True
    return event.name not in _HOUSEKEEPING and not any(is_workload(child.name) for child in _children(event))


def _workloads(event: Event) -> Iterator[Event]:
    for child in _children(event):
        if not _is_layer(child):
            yield from _workloads(child)
        elif child.closed and _wall(child):
            yield child


def _kernels(event: Event) -> Iterator[Event]:
    yield from (member for member in event.members if _KERNEL.match(member.name))
    for child in _children(event):
        yield from _kernels(child)


def _plain_span(event: Event, index: int, layers: dict[int, Span]) -> Span:
    children = (layers.get(id(child)) or _plain_span(child, index, layers) for child in _children(event))
    start = _at(_measurement(event, f"{_WALL} (Start)"), index)
    return Span(event.name, _at(_wall(event), index), start=start, children=tuple(children))


def _run(root: Event, index: int, iterations: int, shapes: dict[int, list[int]]) -> Run:
    layers: dict[int, Span] = {}
    queue: list[Span] = []  # GPU workloads that nothing has waited for yet.
    for event in _workloads(root):
        layer = _workload(event, index, shapes)
        if layer.type in ("MemCopy", "MemSync") and queue:
            layer, queue = _after_gpu(layer, queue), []
        elif layer.backend in ("GpuAcc", "GpuFsa"):
            queue.append(layer)
        layers[id(event)] = layer
    tree = replace(_plain_span(root, index, layers), name="inference")
    return Run(
        tuple(layers.values()),
        reported=tree.value,
        warmup=index == 0 and iterations > 1,
        incomplete=not root.closed or any(layer.value is None for layer in layers.values()),
        tree=tree,
    )


def _workload(event: Event, index: int, shapes: dict[int, list[int]]) -> Span:
    span = _plain_span(event, index, {})
    kind, backend = type_and_backend(event.name)
    timers = list(_kernels(event))
    kernels = tuple(Span(_KERNEL.sub("", timer.name, 1), _at(timer.values, index)) for timer in timers)
    kernel_time = round(sum(kernel.value or 0 for kernel in kernels), 6)
    # The wall clock of a GPU workload covers only putting its kernels in the queue.
    on_gpu = any(timer.name.startswith("OpenCl") for timer in timers)
    details = {
        "key": event.key,
        "wall_us": span.value,
        **({"kernel_us": kernel_time} if kernels else {}),
        **({"shape": shapes[event.guid]} if event.guid in shapes and event.guid is not None else {}),
    }
    return replace(
        span,
        value=kernel_time if on_gpu and kernel_time else span.value,
        wall=span.value,
        type=kind,
        backend=backend or ("GpuAcc" if on_gpu else ""),
        guid=event.guid,
        kernels=kernels,
        details=details,
    )


def _after_gpu(copy: Span, queue: list[Span]) -> Span:
    """A copy that follows GPU work first waits for it. Where kernel timers counted that work, it is not the copy's."""
    if copy.value is None:
        return copy
    timed = sum(kernel.value or 0 for layer in queue for kernel in layer.kernels)
    waits = [child.value for child in copy.children if child.name == "Synchronize buffers" and child.value is not None]
    waiting = min(copy.value, sum(waits) if waits else timed or copy.value)
    return replace(copy, waiting=waiting, value=round(copy.value - waiting, 6) if timed else copy.value)


def _details(text: str, earlier: list[Event], root: Event, runs: tuple[Run, ...]) -> dict[str, Any]:
    setup = {event.name: _at(_wall(event), 0) for event in earlier}
    version = re.search(r"ArmNN v(\d[\d.]*\d)", text)
    steady = [run for run in runs if not run.warmup]
    totals = [run.reported for run in steady if run.reported is not None]
    timers = list(_kernels(root))
    once = [timer for timer in timers if len(runs) > 1 and _at(timer.values, 0) and not any((timer.values or [])[1:])]
    return {
        "armnn_version": version and version[1],
        "input_was_generated": "input tensors will be filled with 0s" in text,
        "optimize_us": setup.get("optimize_measurements"),
        "load_us": setup.get("loaded_network_measurements"),
        "inference_key": root.key,
        "iterations": len(runs),
        "inference_us": [run.reported for run in runs],
        "steady_state_mean_us": statistics.fmean(totals) if totals else None,
        "kernel_count": len(timers),
        "undecodable_kernel_names": sum("\ufffd" in timer.name for timer in timers),
        "first_run_only_kernels": list(dict.fromkeys(_KERNEL.sub("", t.name, 1).split(" GWS[")[0] for t in once)),
    }


def _warnings(inferences: list[Event], root: Event, runs: tuple[Run, ...]) -> Iterator[str]:
    if not runs:
        yield "no inference ran while the model was loaded, so there is nothing to time."
        return
    if not root.closed:
        yield f"the profile is cut short after {count(len(runs[0].layers), 'workload')}; the rest are left out."
    elif root is not inferences[-1]:
        yield "the last profile in the file is cut short, so the one before it is used."
    whole = _wall(root)
    if others := sum(event.closed and _wall(event) != whole[: len(_wall(event))] for event in inferences):
        yield f"the file also holds {count(others, 'earlier profile')} of other inferences; only the last is used."
    if uneven := sum(len(_wall(event)) != len(runs) for event in _workloads(root)):
        yield (
            f"the values of {count(uneven, 'workload')} do not number one for each inference. "
            "Arm NN matches inferences by position, so times may be attributed to the wrong workload."
        )
    gpu = [layer for layer in runs[-1].layers if layer.backend == "GpuAcc"]
    if gpu and not any(kernel.value for layer in gpu for kernel in layer.kernels):
        yield (
            "the GPU's kernel timers are zero or absent, so its workloads show wall clock time, which covers only "
            "queueing; their real cost is in the wait that follows. Enable GPU profiling in the runtime's options."
        )


FORMAT = Format("armnn", _recognises, _read)
