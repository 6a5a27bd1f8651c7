"""`debug`: a model on a device, with the faults located, reduced and worked around."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from nndump.analysis.debugging.cutting import run_allowance
from nndump.analysis.debugging.experiments import Judge, Lab, Purpose
from nndump.analysis.debugging.results import Diagnosis, Reproducer, Runs
from nndump.analysis.debugging.session import Requests, Session
from nndump.analysis.debugging.values import scene
from nndump.analysis.evidence import Finding
from nndump.analysis.locate import source_model
from nndump.api.run_inputs import Source, as_sources, paths_in
from nndump.api.running import read_requests
from nndump.api.sources import open_source
from nndump.capture.archive import on_disk
from nndump.core import NndumpError, Progress, Tensor, no_progress
from nndump.core.wording import numbered
from nndump.devices import Device, litert, open_device
from nndump.formats.editing import Editor, open_editor
from nndump.formats.files import atomic_write, staged_directory
from nndump.formats.npy_array import write_npy
from nndump.replay.exact import backend_named
from nndump.report.debugging import reproducer_readme

_WRITTEN = re.compile(r"operator_\d+|workaround\.(tflite|armnn)")


def debug(
    model: str | PathLike[str],
    device: str | Device,
    inputs: Source | Sequence[Source] = (),
    output: str | PathLike[str] | None = None,
    *,
    device_options: Mapping[str, object] | None = None,
    backend: str | None = None,
    synthetic: bool = False,
    repeat: int = 0,
    budget: int | None = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> Diagnosis:
    """Run a .tflite or .armnn model and pieces of it on a device, and name each layer that the device gets wrong.

    `inputs` are as for `run`; without any, seeded random ones are used. With `output`, that directory gets a small
    reproducer of each fault, and the model rewritten to avoid them. With `synthetic`, a reproducer is written only if
    it has none of the model's weights or inputs. `repeat` adds runs, to catch a fault that comes and goes.
    """
    path, directory = Path(model), Path(output) if output else None
    if synthetic and not directory:
        raise NndumpError("--synthetic applies to the reproducers; pass -o DIR too.")
    editor = open_editor(on_disk(path))
    if any(layer.type == "ethos-u" for layer in editor.graph):
        # Its command streams hold the addresses of a memory plan that no edited copy keeps.
        raise NndumpError(f"{path}: is compiled by Vela, so it cannot be cut; give the model as it was before.")
    sources = as_sources(inputs)
    notes: list[str] = []
    requests = _requests(editor, sources, notes)
    with ExitStack() as stack:
        staging = None
        if directory:
            replaceable = partial(_replaceable, directory, [path, *paths_in(sources)], force)
            staging = stack.enter_context(staged_directory(directory, replaceable))
        opened = stack.enter_context(open_device(device, device_options))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nndump-")))
        kernels = stack.enter_context(closing(litert.LiteRt())) if litert.available() else None
        as_source = partial(_as_source, scratch / f"reference{editor.suffix}", kernels)
        judge = Judge(backend_named(backend) or opened.backend, budget, as_source)
        session = Session(Lab(opened, judge, scratch, progress), editor, requests, notes=notes)
        session.lab.begin(Purpose.LOCATE, "Locating", run_allowance(editor))
        session.locate(repeat)
        findings = session.explain()
        result = Diagnosis("debug", None, path, device=opened.name, placement=str(session.placement), output=directory)
        if directory and staging and findings:
            findings, reproducers = _reproduce(session, findings, directory, staging, synthetic)
            result = replace(result, reproducers=reproducers)
            if workaround := session.work_around():
                name = f"workaround{editor.suffix}"
                _write(staging / name, workaround.model)
                result = replace(result, workaround=directory / name, rewrites=workaround.rewrites)
        network = session.conclude(findings)
    return replace(result, networks=(network,), notes=(*notes, *session.lab.notes), runs=Runs(**session.lab.runs))


def _as_source(path: Path, kernels: litert.LiteRt | None, model: bytes) -> source_model.Source:
    path.write_bytes(model)
    return open_source(path, kernels)


def _requests(editor: Editor, sources: Sequence[Source], notes: list[str]) -> Requests:
    if sources or not editor.graph.inputs:
        return read_requests(editor.path, editor.graph, sources, notes)
    random = np.random.default_rng(0)
    try:
        return {1: [scene(info, random) for info in editor.graph.bound_infos("Input")]}
    except NndumpError as error:
        raise NndumpError(f"{editor.path}: {error}") from error


def _replaceable(directory: Path, sources: Sequence[Path], force: bool) -> list[Path]:
    """What an earlier `debug` wrote. A reproducer of a fault that is gone must not stay beside the new ones."""
    earlier = sorted(path for path in directory.iterdir() if _WRITTEN.fullmatch(path.name))
    for path in earlier:
        if any(source.resolve().is_relative_to(path.resolve()) for source in sources):
            raise NndumpError(f"{path}: holds one of the inputs, so it cannot be replaced; name another directory.")
    if earlier and not force:
        raise NndumpError(f"{earlier[0]}: already exists; pass --force to replace what debug wrote there.")
    return earlier


def _reproduce(
    session: Session, findings: Sequence[Finding], directory: Path, staging: Path, synthetic: bool
) -> tuple[list[Finding], dict[Path, Reproducer]]:
    """Write a reproducer of each fault, and give the findings with their folders."""
    completed, reproducers, suffix = [], {}, session.editor.suffix
    for fault, finding in zip(session.faults, findings, strict=True):
        reproducer, folder = session.reduce(fault, finding), None
        lacking = f"there is no reproducer of {numbered('operator', fault.positions)}"
        if not reproducer:
            session.notes.append(f"{lacking}: the fault was seen only in the whole model.")
        elif synthetic and not reproducer.synthetic:
            session.notes.append(f"{lacking}: no synthetic one fails; without --synthetic, it has some of your values.")
        else:
            folder = directory / f"operator_{fault.key}"
            reproducers[folder] = reproducer
            _write_reproducer(staging / folder.name, reproducer, session.lab.device.name, suffix)
        completed.append(replace(finding, reproducer=folder))
    return completed, reproducers


def _write_reproducer(folder: Path, reproducer: Reproducer, device: str, suffix: str) -> None:
    _write(folder / "README.md", reproducer_readme(reproducer, device, suffix).encode())
    _write(folder / f"model{suffix}", reproducer.model)
    tensors: dict[str, Sequence[Tensor]] = {
        "input": reproducer.inputs,
        "output": reproducer.actual,
        "expected/output": reproducer.expected,
    }
    for stem, some in tensors.items():
        for index, tensor in enumerate(some):
            with atomic_write(folder / f"{stem}{index}.npy") as file:
                write_npy(file, tensor.data)


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
