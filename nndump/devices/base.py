"""What every device is: something that runs a model file, and the ways in which that can fail."""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from nndump.backends import backend_named
from nndump.capture.feeding import fitting_shape
from nndump.core import Array, FormatError, Graph, NndumpError, Port, Progress, Tensor, TensorInfo
from nndump.core.placement import Placement
from nndump.core.profile import Profile
from nndump.core.wording import count
from nndump.formats.models import (
    Format,
    all_formats,
    format_named,
    format_of,
    has_weights,
    holds_runs,
    read_graph,
    sized_model,
)

DEFAULT_TIMEOUT = 60.0
TFLITE = ".tflite"
ONNX = ".onnx"
ARMNN = ".armnn"

_LOG_LINES = 60
_LOG_CHARACTERS = 8000


class SetupError(NndumpError):
    """The device cannot be reached or used as it is set up. This says nothing about the model or the kernels."""


class NotInstalled(SetupError):
    """A runtime's package is missing."""

    def __init__(self, device: str = "", runtime: str = "", install: str = "") -> None:
        super().__init__(f"{device}: needs {runtime}, which is not installed; {install}.")
        self.runtime, self.install = runtime, install


class UnheldType(NndumpError):
    """The model gives strings, say. That is a limit of nndump, and says nothing about the device."""


class UnfitOutputs(SetupError):
    """A runner gave other outputs than the model has. That is its own mistake, or the way of some one operator."""


class RunError(NndumpError):
    """The device works, and failed on this model. `log` is the end of what it printed, and may be empty."""

    def __init__(self, message: str = "", log: str = "") -> None:
        super().__init__(message)
        self.log = "\n".join(log[-_LOG_CHARACTERS:].strip().splitlines()[-_LOG_LINES:])


class Crash(RunError):
    """It died, or reported an error while it ran the model."""


class Hang(RunError):
    """It passed the time limit, and was stopped."""


class Refusal(RunError):
    """It declined the model before running it, as it may for an operator or a type that it lacks."""


@dataclass(frozen=True)
class Run:
    """One inference."""

    outputs: tuple[Tensor, ...]  # Stored values, with the model's types and in its order.
    placement: Placement = Placement()  # noqa: RUF009
    layers: Mapping[Port, Tensor] = field(default_factory=dict)  # By the ports of `read_graph`'s graph.
    notes: tuple[str, ...] = ()  # For the user.
    # By position, the outputs that came in another shape, with the one that the model declares. `infer` fills it in.
    misshapen: Mapping[int, tuple[int, ...]] = field(default_factory=dict)


class Device(Protocol):
    """It may also have `formats`, the suffixes of the models that it takes, and `resizes`; see `calling.py`."""

    name: str  # As `--device` has it.
    backend: str | None  # How it computes, as `--backend` has it, if that is known.
    timeout: float  # Seconds that one run may take. A caller may change it between runs.

    def run(self, model: Path, inputs: Sequence[Tensor]) -> Run:
        """One inference on stored inputs, in the model's order. Raises a RunError or a SetupError."""

    def close(self) -> None:
        """End its processes and remove its files."""


@runtime_checkable
class LayerDevice(Device, Protocol):
    """A device that may be able to show its layers' values without an edit to the model."""

    def run_layers(self, model: Path, inputs: Sequence[Tensor]) -> Run:
        """As `run`, with `layers` filled in."""


@runtime_checkable
class SequenceDevice(Device, Protocol):
    """A device that can keep a model loaded. One that only sometimes can says when in `sequences`."""

    def run_sequence(self, model: Path, requests: Sequence[Sequence[Tensor]]) -> Sequence[Run]:
        """The requests in order, on one freshly loaded model, so that each finds the state that the last one left."""


@runtime_checkable
class CountingDevice(Device, Protocol):
    """A device with performance counters."""

    def profile(
        self, model: Path, requests: Sequence[Sequence[Tensor]], events: Sequence[str], runs: int, progress: Progress
    ) -> Profile:
        """Count `events`, or a useful few if there are none, `runs` times. The requests are taken in turn."""


class Options:
    """The `--device-option`s of one device. It takes those that it knows, and passes on or refuses the rest."""

    def __init__(self, device: str, given: Mapping[str, str], *, any_backend: bool = False) -> None:
        """With `any_backend`, the option chooses a backend, which may be a vendor's that replay does not know."""
        self.device = device
        self._rest = dict(given)
        self._known: list[str] = []
        self.backend = self.take("backend") if any_backend else self._known_backend()
        self.timeout = self.number("timeout", DEFAULT_TIMEOUT)

    def take(self, key: str) -> str | None:
        self._known.append(key)
        return self._rest.pop(key, None)

    def number(self, key: str, default: float) -> float:
        text = self.take(key)
        try:
            value = default if text is None else float(text)
        except ValueError:
            value = math.nan
        if not 0 < value < 1e6:
            raise SetupError(f"{self.device}: {key}={text} is not valid; give a positive number, under a million.")
        return value

    def choice(self, key: str, *choices: str) -> str:
        """One of `choices`, of which the first is the default."""
        text = self.take(key) or choices[0]
        if text.lower() not in choices:
            raise SetupError(f"{self.device}: {key}={text} is not valid; give {' or '.join(choices)}.")
        return text.lower()

    def flag(self, key: str) -> bool:
        return self.choice(key, "false", "true") == "true"

    def _known_backend(self) -> str | None:
        try:
            return backend_named(self.take("backend"))
        except NndumpError as error:
            raise SetupError(f"{self.device}: {error}") from error

    def rest(self) -> dict[str, str]:
        return dict(self._rest)

    def refuse_rest(self) -> None:
        for key in self._rest:
            raise SetupError(f"{self.device}: has no option {key}; it takes {', '.join(sorted(self._known))}.")


def no_layer_values(device: str) -> SetupError:
    return SetupError(f"{device}: keeps no layer's values; `nndump debug` gets them, from edited copies of the model.")


def no_sequences(device: str) -> SetupError:
    way_out = "an exec: program says that it can with --device-option sequences=true"
    return SetupError(f"{device}: cannot run several requests on one loaded model; {way_out}.")


def read_model(path: Path) -> Graph:
    """A model with weights. Runs in a row share one reading, until the file changes."""
    if not has_weights(path):
        path.stat()
        suffixes = ", ".join(sorted(form.suffix for form in all_formats() if form.edit))
        raise FormatError(path, f"is not a model with weights; give one of {suffixes}.")
    status = path.stat()
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    # A file that changes twice in one tick of its file system's clock keeps its times. Some tick every two seconds.
    is_settled = time.time_ns() - changed > (10**8 if changed % 10**9 else 3 * 10**9)
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _read_model(path, _settled_digest(path, version) if is_settled else _digest(path))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").digest()


@lru_cache(maxsize=4)
def _settled_digest(path: Path, version: tuple[int, ...]) -> bytes:
    return _digest(path)


@lru_cache(maxsize=2)  # A model, and its copy at the sizes of the inputs.
def _read_model(path: Path, digest: bytes) -> Graph:
    return read_graph(path)


def formats_of(device: Device) -> list[Format]:
    """Those that it takes, its favourite first. One that does not say may be given any."""
    if (suffixes := getattr(device, "formats", None)) is None:
        return sorted((form for form in all_formats() if form.edit), key=lambda form: form.suffix != TFLITE)
    return list(filter(None, map(format_named, suffixes)))


def read_model_for(device: Device, path: Path) -> Graph:
    graph, suffixes = read_model(path), getattr(device, "formats", None)
    if suffixes is not None and format_of(path).suffix not in suffixes:
        way_out = f"`nndump run --help` lists the devices, and exec: takes {format_of(path).suffix} too"
        if holds_runs(path):
            way_out = f"write it as one with `nndump convert {path} model{suffixes[0]}`, and give this file as --input"
        raise SetupError(f"{path}: {device.name} runs only {' and '.join(suffixes)} models; {way_out}.")
    return graph


def resizes(device: Device) -> bool:
    """Whether it takes inputs of other sizes than a model stores, as an application's runtime does."""
    return bool(getattr(device, "resizes", False))


def at_sizes_of(model: Path, inputs: Sequence[Tensor]) -> Path:
    """The model, or a copy that stores the sizes of these inputs where it leaves them to run time."""
    return sized_model(model, read_model(model), [tensor.shape for tensor in inputs], stacks=False)


class Fed(NamedTuple):
    """One request, checked against its model."""

    model: Path  # The file to run.
    sized: Path  # The same, or for a device that resizes, a copy from which to read the shapes.
    graph: Graph  # Of that.
    arrays: list[Array]

    def in_own_rank(self) -> list[Array]:
        """With scalars as runtimes have them, and not as vectors of one value."""
        pairs = zip(self.arrays, self.graph.bound_infos("Input"), strict=True)
        return [array.reshape(()) if info.scalar else array for array, info in pairs]


def fed(device: Device, model: Path, inputs: Sequence[Tensor]) -> Fed:
    graph = read_model_for(device, model)  # First, since a runtime's errors do not say where a file is broken.
    shapes = [tensor.shape for tensor in inputs]
    sized = sized_model(model, graph, shapes, stacks=False) if resizes(device) else model
    graph = graph if sized == model else read_model(sized)
    return Fed(model, sized, graph, stored_inputs(model, graph, inputs))


def fed_in_order(device: Device, model: Path, requests: Sequence[Sequence[Tensor]]) -> list[Fed]:
    """All at the sizes of the first, since a runtime that resizes a model starts it afresh."""
    first = fed(device, model, requests[0])
    return [first._replace(arrays=stored_inputs(model, first.graph, inputs)) for inputs in requests]


def stored_inputs(model: Path, graph: Graph, inputs: Sequence[Tensor]) -> list[Array]:
    """The inputs' arrays, checked: some runners overrun a buffer, or make up values, when given the wrong amount."""
    wanted = graph.bound_infos("Input")
    if len(inputs) != len(wanted):
        raise NndumpError(f"{model}: takes {count(len(wanted), 'input')}, not {len(inputs)}.")
    for index, (tensor, info) in enumerate(zip(inputs, wanted, strict=True)):
        same_type = info.dtype is not None and tensor.data.dtype == info.dtype.numpy
        if not same_type or info.size not in (None, tensor.data.size):
            raise NndumpError(f"{model}: Input{index} is {info}, not {tensor.info}.")
    arrays = (np.ascontiguousarray(tensor.data) for tensor in inputs)
    return [array.reshape(info.known_shape or array.shape) for array, info in zip(arrays, wanted, strict=True)]


def output_tensor(model: Path, values: Array, info: TensorInfo) -> Tensor:
    """In the declared shape if it is only flat or lacks axes of size 1, and else in the one that it came in."""
    if info.dtype is None:
        raise UnheldType(f"{model}: an output has a type that nndump cannot hold.")
    return Tensor(np.atleast_1d(values).reshape(fitting_shape(values.shape, info) or values.shape or 1), info)


def output_sizes(device: str, model: Path, graph: Graph) -> list[int]:
    """In bytes, for a runner that gives raw outputs with nothing to describe them."""
    sizes = []
    for index, info in enumerate(graph.bound_infos("Output")):
        if not info.nbytes:
            raise Refusal(f"{model}: does not state the type and shape of Output{index}, which {device} needs.")
        sizes.append(info.nbytes)
    return sizes


def raw_output(content: bytes | memoryview, info: TensorInfo) -> Tensor:
    assert info.dtype is not None
    return Tensor(np.frombuffer(content, info.dtype.numpy).reshape(info.known_shape).copy(), info)
