"""How `debug` does on bugs that real runtimes have, or that their users reported.

The cases are in ../shared/data. Reproducers and workarounds are run again by plain calls of each runtime, and held to
LiteRT's reference kernels, so nndump does not judge its own work.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nndump
from benchmarks.measuring import markdown
from nndump.analysis.debugging.values import scene
from nndump.core import DataType, Graph, Port, Quantization, Tensor, TensorInfo
from nndump.formats.models import read_graph
from nndump.formats.tflite.writer import write_tflite
from nndump.ops import GraphBuilder
from tests.devices.runners import swiftshader
from tests.paths import ROOT
from tests.tflite_builder import litert

SHARED = ROOT.parent / "shared"
_DATA, _RUNNERS = SHARED / "data", SHARED / "tools/runners"
_STEPS, _SHARE = 2, 1e-3  # Outputs that are further apart than this differ.
_STEPS_IN_NETWORK = 4
_SHARE_IF_DYNAMIC = 0.02  # A dynamic-range layer rounds its input to 8 bits, and its form in float does not.


@dataclass(frozen=True)
class Runtime:
    title: str
    package: str
    program: Sequence[object]  # It takes a model, a folder of inputs and one for the outputs.
    device: str | None = None  # By default, that program.


RUNTIMES = {
    "gpu": Runtime("LiteRT's GPU accelerator", "ai-edge-litert", [ROOT / "benchmarks/plain_gpu.py"], "litert:gpu"),
    "openvino": Runtime("OpenVINO", "openvino", [_RUNNERS / "run_openvino.py"], "openvino:CPU"),
    "opencv": Runtime("OpenCV", "opencv-python-headless", [_RUNNERS / "run_opencv.py"]),
    "tflm": Runtime("TFLite Micro", "tflite-micro", [_RUNNERS / "run_tflm.py"], "tflm"),
}
# Each case's folder, with the fault that the stand-in plays, or None for the real GPU, and the faulty operators.
_REPORTED = {
    "pad_rank3_no_workaround": ("pad_rank3", {2}),
    "gelu_nan_no_workaround": ("gelu_nan", {4}),
    "row_sum_error_cause": ("row_sum_error", {2}),
    "stride_3_bits_cause": ("stride_3_bits", {0}),
    "state_output_aliased_real_gpu": (None, {3}),
}


@dataclass(frozen=True)
class Case:
    name: str
    runtime: Runtime
    model: Path
    inputs: Sequence[Path]
    faulty: set[int] | None  # None for a model that is nothing but the bug.


@dataclass(frozen=True)
class Score:
    case: Case
    shows: bool  # The bug is there when the runtime is called plainly.
    located: bool
    wrong_layer: bool
    explained: bool
    reproducers: int
    reproduced: int
    worked_around: bool


def cases(scratch: Path) -> Iterator[Case]:
    for path in sorted(_DATA.glob("real_bugs/*/case.json")):
        known, folder = json.loads(path.read_text()), path.parent
        runtime, inputs = RUNTIMES[known["backend"]], sorted(folder.glob("input*.npy"))
        if (network := folder / "network.tflite").exists():
            yield Case(folder.name, runtime, network, _fitting(network, inputs), {known["operator"]} - {None})
        if (alone := folder / "one.tflite").exists():
            yield Case(f"{folder.name} alone", runtime, alone, _fitting(alone, inputs), None)
    for name, (fault, faulty) in _REPORTED.items():
        folder = _DATA / "on_request" / name
        played = Runtime("Reports, played by a stand-in", "", [folder.parent / "device.py", fault])
        inputs = sorted(folder.glob("*/input*.npy")) or sorted(folder.glob("*/run1/input*.npy"))
        yield Case(name, played if fault else RUNTIMES["gpu"], folder / "model.tflite", inputs, faulty)
    for name, graph in _in_transformers():
        (model := scratch / f"{name}.tflite").write_bytes(write_tflite(graph))
        yield Case(name, RUNTIMES["gpu"], model, [], {1})


def _in_transformers() -> Iterator[tuple[str, Graph]]:
    """Two bugs of the GPU accelerator that quantized transformers met, each as operator 1 of three."""
    random, grid = np.random.default_rng(0), Quantization.per_tensor(1 / 64, 3)

    def between(net: GraphBuilder, info: TensorInfo, middle: Callable[[Port], Port]) -> Graph:
        x = net.input(info)
        y = middle(net.add("Addition", x, x))
        return net.finish(net.add("Addition", y, y))

    net = GraphBuilder()
    rows = net.input(TensorInfo((6, 8), DataType.QASYMM_S8, grid))
    image = TensorInfo((1, 6, 8), DataType.QASYMM_S8, grid)
    yield "gpu_multiplication_of_ranks_2_and_3", between(net, image, lambda x: net.add("Multiplication", rows, x))
    net = GraphBuilder()
    scales = Quantization((1 / 512,) * 12, 0, 0)
    weights = {
        "weights": Tensor(random.integers(-127, 128, (12, 16), np.int8), TensorInfo(None, DataType.QSYMM_S8, scales))
    }
    dense = partial(net.add, "FullyConnected", weights=weights, input_quantization="Asymmetric")
    yield "gpu_dynamic_dense_of_rank_3", between(net, TensorInfo((1, 6, 16), DataType.FLOAT32), dense)


def _fitting(model: Path, inputs: Sequence[Path]) -> Sequence[Path]:
    """A folder's inputs are for one of its two models."""
    wanted = [(info.known_shape, info.dtype.numpy) for info in read_graph(model).bound_infos("Input")]
    return inputs if [(x.shape, x.dtype) for x in map(np.load, inputs)] == wanted else []


def plainly(runtime: Runtime, model: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """None if it fails."""
    with TemporaryDirectory() as given, TemporaryDirectory() as taken:
        for index, values in enumerate(inputs):
            np.save(f"{given}/input{index}.npy", values)
        command = [sys.executable, "-B", *map(str, runtime.program), model, given, taken]
        if subprocess.run(command, capture_output=True, check=False, timeout=120).returncode:
            return None
        return [np.load(path) for path in sorted(Path(taken).glob("output*.npy"))]


def _agree(
    actual: Sequence[np.ndarray] | None, expected: Sequence[np.ndarray], steps: int = _STEPS, share: float = _SHARE
) -> bool:
    def is_near(one: np.ndarray, other: np.ndarray) -> bool:
        most = (
            share * np.abs(other).max()
            if other.dtype.kind == "f"
            else {1: steps, 2: 256 * steps}.get(other.itemsize, 0)
        )
        most *= other.dtype != bool
        same_shape = one.squeeze().shape == other.squeeze().shape
        return same_shape and bool(np.abs(one.ravel().astype(float) - other.ravel()).max() <= most)

    return actual is not None and all(map(is_near, actual, expected))


def fails_again(runtime: Runtime, folder: Path) -> bool:
    model, inputs = folder / "model.tflite", [np.load(path) for path in sorted(folder.glob("input*.npy"))]
    return not _agree(plainly(runtime, model, inputs), litert(model, inputs))


def score(case: Case, output: Path) -> Score:
    runtime, random = case.runtime, np.random.default_rng(0)
    seeded = (scene(info, random).data for info in read_graph(case.model).bound_infos("Input"))
    inputs = [np.load(path) for path in case.inputs] or list(seeded)
    device = runtime.device or "exec:" + shlex.join([sys.executable, "-B", *map(str, runtime.program)])
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        result = nndump.debug(case.model, device, inputs, output)
    named = {finding.layer.operator for finding in result.findings if finding.layer}
    folders = {finding.reproducer for finding in result.findings} - {None}
    expected = litert(case.model, inputs)
    share = (
        _SHARE_IF_DYNAMIC if any("input_quantization" in layer.params for layer in read_graph(case.model)) else _SHARE
    )
    is_whole = result.workaround and not result.mending.remaining
    found = Score(
        case,
        shows=not _agree(plainly(runtime, case.model, inputs), expected),
        located=bool(result.findings) if case.faulty is None else bool(named) and case.faulty <= named,
        wrong_layer=case.faulty is not None and bool(named - case.faulty),
        explained=bool(result.findings) and all(each.cause not in ("kernel", "unknown") for each in result.findings),
        reproducers=len(folders),
        reproduced=sum(fails_again(runtime, folder) for folder in folders),
        worked_around=bool(is_whole)
        and _agree(plainly(runtime, result.workaround, inputs), expected, _STEPS_IN_NETWORK, share),
    )
    marks = [name for name, value in vars(found).items() if value is True]
    print(
        f"{case.name}: {result.verdict}, {', '.join(marks)}, {found.reproduced} of {len(folders)} reproduced,", end=" "
    )
    print(*vars(result.runs).values(), sep="+", end=f" runs, {dict(result.mending.forms)}\n")
    for words in (*(f"{each.operators} {each.cause}: {each.evidence}" for each in result.findings), *result.warnings):
        print(f"    {words}", flush=True)
    return found


def _row(title: str, scores: Sequence[Score]) -> list[str]:
    figures = [
        len(scores),
        *(sum(vars(each)[name] for each in scores) for name in ("located", "wrong_layer", "explained")),
    ]
    again = f"{sum(each.reproduced for each in scores)} of {sum(each.reproducers for each in scores)}"
    return [title, *map(str, figures), again, str(sum(each.worked_around for each in scores))]


def titled(runtime: Runtime) -> str:
    return f"{runtime.title} {version(runtime.package)}" if runtime.package else runtime.title


def report(scores: Sequence[Score]) -> Iterator[str]:
    heads = ["Bugs", "Located", "Wrong layer", "Cause named", "Reproducers that fail again", "Worked around"]
    for title, is_alone in (("In a network", False), ("Alone", True)):
        some = [each for each in scores if (each.case.faulty is None) == is_alone and (each.shows or each.located)]
        titles = dict.fromkeys(titled(each.case.runtime) for each in some)
        rows = [_row(own, [each for each in some if titled(each.case.runtime) == own]) for own in titles]
        yield markdown([title, *heads], [*rows, _row("All", some)])
    if absent := [each.case.name for each in scores if not each.shows and not each.located]:
        yield f"No fault shows, and none is reported, in: {', '.join(absent)}."


def _can_run(runtime: Runtime) -> bool:
    try:
        titled(runtime)
    except PackageNotFoundError:
        return False
    return runtime.device != "litert:gpu" or bool(swiftshader())


def main(given: list[str] | None = None) -> int:
    epilog = "Exits 1 unless every bug in a network is located, every reproducer fails, and 4 in 5 get a workaround."
    parser = argparse.ArgumentParser("python -m benchmarks.real_bugs", description=__doc__, epilog=epilog)
    parser.add_argument("only", nargs="*", help="only the cases whose names have one of these texts")
    arguments = parser.parse_args(given)
    if not _DATA.is_dir():
        print(f"Skipped: it needs {_DATA}.")
        return 0
    os.environ.update(swiftshader())
    with TemporaryDirectory() as folder:
        asked = (
            case for case in cases(Path(folder)) if any(text in f"{case.name}." for text in arguments.only or [""])
        )
        scores = [score(case, Path(folder, case.name)) for case in asked if _can_run(case.runtime)]
    print("", *report(scores), sep="\n\n")
    bugs = [each for each in scores if each.shows or each.located]
    missed = [each for each in bugs if each.case.faulty and not each.located]
    is_unsound = any(each.wrong_layer or each.reproduced < each.reproducers for each in scores)
    return int(bool(missed) or is_unsound or sum(each.worked_around for each in bugs) < 0.8 * len(bugs))


if __name__ == "__main__":
    sys.exit(main())
