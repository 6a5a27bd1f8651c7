"""Makes real captures with Arm NN 23.08, and scores nndump on them. WORK is the folder that setup.sh filled."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

import nndump
from benchmarks.armnn.cases import MODES, all_cases, write_case
from benchmarks.armnn.device import ArmnnFailed, Device, Options
from benchmarks.armnn.layer_errors import LAYERS, measure
from benchmarks.armnn.scoring import misses

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_work = click.argument("work", type=click.Path(exists=True, file_okay=False, path_type=Path))
_out = click.argument("out", type=click.Path(file_okay=False, path_type=Path))
_backend = click.option("--backend", type=click.Choice(["CpuAcc", "GpuAcc"]), default="CpuAcc", show_default=True)
_seed = click.option("--seed", default=1, show_default=True)
_only = click.option("--only", default="", metavar="REGEX", help="Make only those whose names hold this.")


@click.group(help=__doc__)
def main() -> None:
    pass


@contextmanager
def _device(work: Path, backend: str, cpu: str = "max") -> Iterator[Device]:
    try:
        with Device(work, backend, cpu) as device:
            yield device
    except (FileNotFoundError, ArmnnFailed) as error:
        raise click.ClickException(str(error)) from error
    except FileExistsError as error:
        raise click.ClickException(f"{error.filename}: is there already; name an empty folder.") from error


@main.command()
@_work
@_out
@_backend
@_seed
@_only
def cases(work: Path, out: Path, backend: str, seed: int, only: str) -> None:
    """Write healthy and faulty pairs of captures, each with its right answer."""
    chosen = [case for case in all_cases(backend) if re.search(only, case.name(backend))]
    for cpu, group in groupby(chosen, key=lambda case: case.cpu):
        with _device(work, backend, cpu) as device:
            for case in group:
                folder = out / case.name(backend)
                folder.mkdir(parents=True)
                try:
                    write_case(device, case, seed, folder)
                    print(folder.name, flush=True)
                except ArmnnFailed as error:
                    shutil.rmtree(folder)
                    print(f"{folder.name}: not run: {error}", flush=True)


@main.command()
@_work
@_out
@_backend
@_seed
@_only
@click.option("--mode", "modes", type=click.Choice(list(MODES)), multiple=True, default=["f32", "u8", "s8"])
def layers(work: Path, out: Path, backend: str, seed: int, only: str, modes: tuple[str, ...]) -> None:
    """Print each layer's own error: in steps if it is quantized, and else in units of the last place."""
    print("| Layer | Mode | Bias | Deviation | Largest |\n|---|---|---|---|---|")
    with _device(work, backend) as device:
        for mode, name in ((mode, name) for mode in modes for name in LAYERS if re.search(only, name)):
            folder = out / f"layer_{backend}_{name}_{mode}"
            try:
                errors = measure(device, name, mode, seed, folder)
                figures = f"{errors.mean():+.2f} | {errors.std():.2f} | {np.abs(errors).max():.2f}"
            except ArmnnFailed:
                folder.rmdir()
                figures = "not run | |"
            print(f"| {name} | {mode} | {figures} |", flush=True)


@main.command()
@_work
@_out
@click.argument("model", type=_FILE)
@click.argument("inputs", type=_FILE, nargs=-1, required=True)
@_backend
@click.option("--fp16", is_flag=True, help="Arm NN's float16 option.")
@click.option("--fast-math", is_flag=True)
@click.option("--log", is_flag=True, help="Print every layer's values, and take no profile.")
def model(
    work: Path, out: Path, model: Path, inputs: tuple[Path, ...], backend: str, fp16: bool, fast_math: bool, log: bool
) -> None:
    """Capture a .tflite or .armnn MODEL. INPUTS are .npy files of its own types, for one request after another."""
    options = Options(fp16, fast_math, profile=int(not log), log="stdout" if log else "")
    with _device(work, backend) as device:
        device.capture(out, model, [[np.load(path) for path in inputs]], options, [backend, "CpuRef"])


@main.command()
@_work
@click.argument("model", type=_FILE)
@click.argument("inputs", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("outputs", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_backend
def run(work: Path, model: Path, inputs: Path, outputs: Path, backend: str) -> None:
    """Be a device for nndump: --device 'exec:python -m benchmarks.armnn run WORK'."""
    graph = nndump.load_graph(model)
    request = [np.load(inputs / f"input{index}.npy") for index in range(len(graph.inputs))]
    with _device(work, backend) as device, TemporaryDirectory() as folder:
        stored = BytesIO(device.capture(Path(folder, "dumps"), model, [request], Options()).outputs)
    for index, info in enumerate(graph.bound_infos("Output")):
        values = np.frombuffer(stored.read(info.nbytes), info.dtype.numpy)
        np.save(outputs / f"output{index}.npy", values.reshape(info.shape))


@main.command()
@click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
def score(out: Path) -> None:
    """Run `check` and `diff` on the cases in OUT. Exits 1 if any answer is wrong."""
    right, total = Counter(), Counter()
    for answers in sorted(out.glob("*/expected.json")):
        group = json.loads(answers.read_text())["group"]
        for command, miss in misses(answers.parent):
            total[command, group] += 1
            right[command, group] += not miss
            if miss:
                print(f"{answers.parent.name}: {command}: {miss}", flush=True)
    for command, group in sorted(total):
        print(f"{command}, {group}: {right[command, group]} of {total[command, group]} right")
    raise SystemExit(0 if total and +right == total else 1)


if __name__ == "__main__":
    main()
