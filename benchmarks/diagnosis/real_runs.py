"""Trained networks on LiteRT's real backends: healthy runs, and runs whose output was then grossly corrupted."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np

from benchmarks import backends
from benchmarks.diagnosis import trained
from benchmarks.diagnosis.corruptions import CORRUPTIONS, Output, is_gross
from benchmarks.diagnosis.devices import DEVICES
from benchmarks.diagnosis.model import Model, bindings
from benchmarks.diagnosis.scoring import PASSING
from nndump import Recorder
from tests.tflite_writer import Stored, unpack

_CORRUPTIONS_OF_A_GIVEN_MODEL = 4

Arrays = list[np.ndarray]


class RealRun(NamedTuple):
    seed: int
    network: str | Path  # One of trained.FAMILIES, or a user's .tflite.
    precision: str  # Empty for a user's model.
    backend: str
    corruption: str = ""

    @property
    def is_given(self) -> bool:
        return isinstance(self.network, Path)

    @property
    def name(self) -> str:
        if self.is_given:
            parts = ["given_gross" if self.corruption else "given", self.network.stem]
        else:
            parts = ["gross" if self.corruption else "trained", self.network, self.precision]
        return "-".join([*parts, self.corruption or self.backend])

    def write(self, folder: Path) -> dict:
        """Writes candidate/ and its model, and gives what expected.json should hold."""
        random = np.random.default_rng([self.seed, crc32(self.name.encode())])
        content = self._model_file()
        sources, results = bindings(content)
        feeds = [[self._draw_input(tensor, random) for tensor in sources] for _ in range(2)]
        requests = [(inputs, _run(self.backend, content, inputs)) for inputs in feeds]
        if self.corruption:
            requests = [(feeds[0], self._corrupted(results, requests[0][1], requests[1][1], random))]
        (folder / "model.tflite").write_bytes(content)
        answer = {"verdict": ["different", "incomplete"] if self.corruption else PASSING}
        # Every other run is a folder of arrays. A user's model always is, and has one request since it may keep state.
        if self.is_given or random.random() < 0.5:
            _write_arrays(folder / "candidate", *requests[0])
            answers = {"check": answer | {"args": ["candidate", "--model", "model.tflite"]}}
        else:
            _record(folder / "candidate", requests)
            _record(folder / "reference", [(inputs, _run("reference", content, inputs)) for inputs, _ in requests])
            answers = {"check": answer, "diff": answer}
        group = "gross" if self.corruption else "healthy"
        return {"about": f"on {self.backend}", "group": group, "row": self._row()} | answers

    def _row(self) -> str:
        if self.corruption:
            return "given models" if self.is_given else self.network
        return f"{'given models' if self.is_given else 'trained'}, {self.backend}"

    def _model_file(self) -> bytes:
        if not self.is_given:
            return trained.model_file(self.network, self.seed, self.precision)
        content = self.network.read_bytes()
        if self.backend == "gpu" and _has_strided_quantized_pointwise(content):
            raise backends.UnsupportedError("gpu: it ignores the stride of a quantized 1x1 convolution")
        return content

    def _draw_input(self, tensor: Stored, random: np.random.Generator) -> np.ndarray:
        shape, dtype = tensor.data.shape, tensor.data.dtype
        if not self.is_given:
            picture = trained.scene(random, objects=trained.FAMILIES[self.network].objects).picture
            return backends.stored_as(tensor, 2 * picture[None] - 1)
        if len(shape) == 4 and shape[3] <= 3:
            shares = np.broadcast_to(trained.scene(random, *shape[1:3]).picture[..., : shape[3]], shape)
        else:
            shares = np.clip(random.normal(0.5, 0.15, shape), 0, 1)
        if dtype.kind == "f":
            return (2 * shares - 1).astype(dtype)
        if dtype.itemsize > 2 or dtype.kind == "b":
            return tensor.data  # Sizes or indices, for which only zero is safe.
        limits = np.iinfo(dtype)
        return np.round(limits.min + shares * (limits.max - limits.min)).astype(dtype)

    def _corrupted(self, tensors: list[Stored], right: Arrays, earlier: Arrays, random: np.random.Generator) -> Arrays:
        for index in random.permutation(len(tensors)):
            output = Output(tensors[index], right[index], earlier[index], random)
            if not (output.stored.ndim and output.stored.size):
                continue
            with np.errstate(all="ignore"):
                corrupted = CORRUPTIONS[self.corruption](output)
                if corrupted is not None and is_gross(output, corrupted):
                    return [*right[:index], corrupted, *right[index + 1 :]]
        raise backends.UnsupportedError("this corruption makes no output grossly wrong")


def _run(backend: str, content: bytes, inputs: Arrays) -> Arrays:
    if backend != "half":
        return backends.run(backend, content, inputs)
    model = Model.parse(content)
    values = DEVICES["half"].run(model, inputs)
    return [values[tensor.name] for tensor in model.outputs]


def _has_strided_quantized_pointwise(content: bytes) -> bool:
    graph = unpack(content).subgraphs[0]
    for op in graph.operators:
        if type(op.builtinOptions).__name__ == "Conv2DOptionsT" and op.builtinOptions.strideH > 1:
            x, weights = (graph.tensors[index] for index in op.inputs[:2])
            if x.quantization and x.quantization.scale is not None and tuple(weights.shape[1:3]) == (1, 1):
                return True
    return False


def _write_arrays(folder: Path, inputs: Arrays, outputs: Arrays) -> None:
    folder.mkdir()
    for role, arrays in (("input", inputs), ("output", outputs)):
        for index, array in enumerate(arrays):
            np.save(folder / f"{role}{index}.npy", array)


def _record(folder: Path, requests: list[tuple[Arrays, Arrays]]) -> None:
    recorder = Recorder(folder)
    network = recorder.rename(recorder.export(folder.parent / "model.tflite"))
    for inputs, outputs in requests:
        recorder.dump(network, inputs, outputs)


def trained_runs(seed: int, found: list[str]) -> Iterator[RealRun]:
    """Each network and precision on each backend, and each corruption of each network in one drawn setting."""
    random = np.random.default_rng(seed)
    for name, family in trained.FAMILIES.items():
        for precision in family.precisions:
            # Only LiteRT's own kernels have int16. The float16 simulation has no detection post-processing.
            runners = ["reference", "builtin"] if precision == "int16" else found
            simulated = ["half"] if precision == "float32" and name != "ssd" else []
            yield from (RealRun(seed, name, precision, backend) for backend in [*runners, *simulated])
        for corruption in CORRUPTIONS:
            precision, backend = (str(random.choice(list(each))) for each in (family.precisions, backends.KERNELS))
            yield RealRun(seed, name, precision, backend, corruption)


def given_runs(seed: int, found: list[str], model: Path) -> Iterator[RealRun]:
    random = np.random.default_rng([seed, crc32(model.name.encode())])
    yield from (RealRun(seed, model, "", backend) for backend in found)
    for corruption in random.choice(list(CORRUPTIONS), _CORRUPTIONS_OF_A_GIVEN_MODEL, replace=False):
        yield RealRun(seed, model, "", "xnnpack", str(corruption))
