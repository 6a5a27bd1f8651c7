"""`check`: one dump directory against a reference computed on the host."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from nndump.analysis import pipeline
from nndump.analysis.locate.search import Budget
from nndump.analysis.locate.source_model import Source
from nndump.analysis.results import Comparison
from nndump.capture.archive import on_disk
from nndump.capture.scan import is_capture, scan
from nndump.core import Array, NndumpError, Port, Progress, Tensor, no_progress
from nndump.devices import litert
from nndump.formats.models import read_graph


def check(
    directory: str | PathLike[str],
    *,
    model: str | PathLike[str] | None = None,
    layers: str | PathLike[str] | None = None,
    budget: int | None = None,
    progress: Progress = no_progress,
) -> Comparison:
    """Replay each request of a dump directory, and say whether its outputs follow, where they stop, and why.

    `model` is the .tflite that the application ran, `layers` holds layer values that are kept elsewhere, and `budget`
    is the most mistakes to try in a search.
    """
    path, model_path = Path(directory), on_disk(Path(model)) if model else None
    if path.is_file() and not is_capture(path):
        raise NndumpError(f"{path}: is a file; check takes a dump directory, a folder of tensors or an archive.")
    capture = scan(path, Path(layers) if layers else None, model_path)
    return pipeline.check(capture, open_source(model_path) if model_path else None, Budget(budget, progress))


def open_source(path: Path, kernels: litert.LiteRt | None = None) -> Source:
    """`kernels` are LiteRT's reference ones, for a caller that opens many models."""
    graph = read_graph(path)
    if graph.structure_only:
        raise NndumpError(f"{path}: has no weights; --model takes a .tflite or an .armnn file.")
    if path.suffix.lower() != ".tflite" or not litert.available():
        return Source(path, graph)
    device = kernels or litert.LiteRt(timeout=litert.REFERENCE_TIMEOUT)  # Its process starts on use, and ends with it.

    def runtime(inputs: Sequence[Array]) -> dict[Port, Tensor]:
        outputs = device.run(path, [Tensor(values) for values in inputs]).outputs
        return {layer.inputs[0]: tensor for layer, tensor in zip(graph.outputs, outputs, strict=True)}

    return Source(path, graph, runtime)
