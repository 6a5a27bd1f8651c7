"""Running a model on the host."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

import numpy.typing as npt

from nndump.analysis.run_results import OutputSummary, RunResult
from nndump.api.run_inputs import Given, Source, as_tensor, gather, paths_in
from nndump.capture.names import log_name, parse_name
from nndump.capture.profiler import Profiler
from nndump.capture.recorder import Recorder
from nndump.capture.scan import scan
from nndump.core import Graph, NndumpError, NndumpWarning, Progress, Tensor, TensorInfo, no_progress
from nndump.core.wording import count
from nndump.devices.host import HostModel, Timer, untimed
from nndump.formats.files import refuse_overwrite, staged_directory
from nndump.replay.feeding import fit

_NETWORK = 0
_MOST_NOTES = 4


class Model:
    """An .armnn or .tflite model, loaded once to run many inputs.

    `inputs` and `outputs` give each tensor's `shape`, `dtype`, `quantization` and `nbytes`.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._engine = HostModel(Path(path))
        self.graph: Graph = self._engine.graph
        self.inputs: tuple[TensorInfo, ...] = self.graph.bound_infos("Input")
        self.outputs: tuple[TensorInfo, ...] = self.graph.bound_infos("Output")

    def run(self, *inputs: Tensor | npt.ArrayLike) -> list[Tensor]:
        """One request. Integers are stored values. Floats for a quantized input are quantized, with a warning."""
        if len(inputs) != len(self.inputs):
            raise NndumpError(f"{self._engine.path}: takes {count(len(self.inputs), 'input')}, not {len(inputs)}.")
        given = [Given(f"argument {position}", as_tensor(values)) for position, values in enumerate(inputs, 1)]
        notes: list[str] = []
        result = self._engine.run(_fitted(given, self.inputs, notes))
        for note in filter(None, (*notes, self._engine.fallback)):
            warnings.warn(note, NndumpWarning, stacklevel=2)
        return list(result.outputs)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model {self._engine.path.name}: {inputs} -> {outputs}>"


def load_model(path: str | PathLike[str]) -> Model:
    """Read an .armnn or .tflite model, ready to run."""
    return Model(path)


def run(
    model: str | PathLike[str],
    inputs: Source | Sequence[Source],
    output: str | PathLike[str],
    *,
    layers: bool = False,
    profile: bool = False,
    force: bool = False,
    progress: Progress = no_progress,
) -> RunResult:
    """Run a model and write what a driver would dump, as network 0 of the directory `output`.

    `inputs` are files or arrays in the order of the model's inputs, request after request, or one dump directory.
    """
    engine, directory = HostModel(Path(model)), Path(output)
    sources = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Sequence) else list(inputs)
    replaceable = partial(_replaceable, directory, [engine.path, *paths_in(sources)], force)
    replaceable()  # Refuse before the inputs are read.
    wanted = engine.graph.bound_infos("Input")
    notes: list[str] = []
    conversions: list[str] = []
    given = gather(sources, wanted, engine.path, notes)
    requests = {number: _fitted(request, wanted, conversions) for number, request in given.items()}
    with staged_directory(directory, replaceable) as staging:
        summaries = _record(engine, requests, staging, layers, profile, progress)
        files = tuple(directory / path.name for path in sorted(staging.iterdir()))
    notes += _abridged(conversions)
    if engine.fallback:
        notes.append(engine.fallback + (" The profile times whole requests, not layers." if profile else ""))
    outputs = engine.graph.bound_infos("Output")
    return RunResult(
        engine.path,
        directory,
        "litert" if engine.fallback else "replay",
        wanted,
        outputs,
        tuple(requests),
        summaries,
        files,
        tuple(notes),
    )


def _record(
    engine: HostModel,
    requests: Mapping[int, list[Tensor]],
    directory: Path,
    layers: bool,
    profile: bool,
    progress: Progress,
) -> tuple[OutputSummary, ...]:
    recorder, profiler = Recorder(directory), Profiler()
    recorder.rename(recorder.export(engine.path), _NETWORK)
    timer = _timer(profiler, directory) if profile else untimed
    summaries: list[OutputSummary] = []
    for done, (number, inputs) in enumerate(requests.items()):
        progress("Running", done, len(requests))
        with profiler.run(warmup=number == 0):
            result = engine.run(inputs, layers=layers, timer=timer)
        outputs = result.outputs
        recorder.dump(_NETWORK, inputs, outputs, request=number, layers=result.layers)
        summaries += (OutputSummary.of(number, f"Output{index}", tensor) for index, tensor in enumerate(outputs))
    if profile:
        profiler.save(directory / f"{_NETWORK}_profiling.json")
    return tuple(summaries)


def _abridged(conversions: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(conversions))
    if len(distinct) <= _MOST_NOTES + 1:
        return distinct
    return [*distinct[:_MOST_NOTES], f"{len(distinct) - _MOST_NOTES:,} more inputs were converted too."]


def _fitted(given: Sequence[Given], wanted: Sequence[TensorInfo], notes: list[str]) -> list[Tensor]:
    fits = [fit(each.tensor, wanted[index], each.source, f"Input{index}") for index, each in enumerate(given)]
    notes += (note for _, note in fits if note)
    return [tensor for tensor, _ in fits]


def _timer(profiler: Profiler, directory: Path) -> Timer:
    """Spans carry the guids of the DOT in `directory`, which is how `profile` and `graph` find their layers."""
    guids = {layer.id: layer.guid for network in scan(directory).networks for layer in network.graph or ()}
    return lambda layer: profiler.span(layer.name or layer.type, type=layer.type, guid=guids.get(layer.id))


def _replaceable(directory: Path, sources: Sequence[Path], force: bool) -> list[Path]:
    """The files of an earlier network 0. All must go, or its requests would pass for this run's."""
    if directory.exists() and not directory.is_dir():
        raise NndumpError(f"{directory}: is a file; name a directory.")
    names = {path: parse_name(path) for path in sorted(directory.glob("*"))}
    earlier = [path for path, name in names.items() if name and name.network == _NETWORK]
    earlier += [path for path in names if path.name == log_name(_NETWORK)]
    read = {source.resolve() for source in sources}
    if earlier and read & {path.resolve() for path in (directory, *earlier)}:
        raise NndumpError(
            f"{directory}: holds the model or the inputs, which would be replaced; name another directory."
        )
    for path in earlier:
        refuse_overwrite(path, force)
    return earlier
