"""Times reading and writing against what one would otherwise use. Exits 1 if a target is missed.

    python benchmarks/speed.py [--values N] [--repeat N] [--dot FILE]

Needs polars. Contestants take turns, and the best time of each counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars
import pydot

import nndump
from nndump.core import Array, Graph, Layer, Port, TensorInfo
from nndump.formats.dot import read_dot, write_dot
from nndump.formats.numbers import codec_name

HEADER_LINES = 4
LAYERS = 604


@dataclass(frozen=True)
class Rival:
    name: str
    run: Callable[[], object]
    target: float | None = None  # How many times faster nndump should be. A floor, such as a plain read, has none.


def race(work: str, ours: Callable[[], object], rivals: list[Rival], repeat: int) -> bool:
    runs = [ours, *(rival.run for rival in rivals)]
    best, *theirs = np.min([[seconds(run) for run in runs] for _ in range(repeat)], axis=0)
    print(f"{work}: {best * 1000:.1f} ms")
    met = True
    for rival, taken in zip(rivals, theirs, strict=True):
        if rival.target is None:
            verdict = f"nndump takes {best / taken:.1f}x as long"
        else:
            verdict = f"{taken / best:.1f}x, target {rival.target}x{'' if taken / best >= rival.target else ': MISSED'}"
            met &= taken / best >= rival.target
        print(f"  {rival.name:<14}{taken * 1000:9.1f} ms  {verdict}")
    return met


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race_load(folder: Path, values: Array, numpy_target: float, repeat: int) -> bool:
    path = folder / f"{values.dtype}.dump"
    nndump.save(path, values)
    # polars reads rows, so it gets the same values with no header and the space as its line end.
    bare = path.with_suffix(".txt")
    bare.write_bytes(path.read_bytes().split(b"\n")[HEADER_LINES])
    schema = {"value": polars.Float32 if values.dtype == np.float32 else polars.UInt8}

    def with_nndump() -> Array:
        return nndump.load(path, dtype=values.dtype).data

    def with_numpy() -> Array:
        return np.fromstring(bare.read_bytes(), values.dtype, sep=" ")

    def with_polars() -> Array:
        table = polars.read_csv(bare, has_header=False, eol_char=" ", quote_char=None, schema=schema)
        return table.to_series().to_numpy()

    np.testing.assert_array_equal(with_nndump().ravel(), with_polars())
    rivals = [
        Rival("np.fromstring", with_numpy, numpy_target),
        Rival("polars", with_polars, 2),
        Rival("plain read", path.read_bytes),
    ]
    return race(
        f"load {values.size:,} {values.dtype} ({path.stat().st_size / 1e6:.0f} MB)", with_nndump, rivals, repeat
    )


def race_save(folder: Path, values: Array, repeat: int) -> bool:
    path = folder / "saved.dump"
    nndump.save(path, values)
    text = path.read_bytes()
    # One row is the dump's own layout, and savetxt's fastest: a value to a row takes several times as long.
    rivals = [
        Rival("np.savetxt", lambda: np.savetxt(folder / "saved.txt", values, fmt="%g"), 8),
        Rival("plain write", lambda: (folder / "saved.bin").write_bytes(text)),
    ]
    return race(f"save {values.size:,} float32", lambda: nndump.save(path, values, force=True), rivals, repeat)


def chain_of_layers(path: Path) -> Path:
    info = (TensorInfo((1, 12, 12, 8)),)
    convolution = {"padding": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1), "layout": "NHWC"}
    kinds: list[tuple[str, Mapping[str, object]]] = [
        ("Convolution2d", convolution),
        ("Activation", {"function": "ReLu", "a": 0.0, "b": 0.0}),
    ]
    layers = [Layer(0, "Input", outputs=info, guid=0, backend="CpuRef")]
    for index in range(1, LAYERS - 1):
        kind, params = kinds[index % 2]
        layers.append(Layer(index, kind, "", (Port(index - 1),), info, params, guid=index, backend="CpuRef"))
    layers.append(Layer(LAYERS - 1, "Output", inputs=(Port(LAYERS - 2),), guid=LAYERS - 1, backend="CpuRef"))
    with path.open("wb") as file:
        write_dot(file, Graph(layers, structure_only=True))
    return path


def race_dot(path: Path, repeat: int) -> bool:
    rivals = [Rival("pydot", lambda: pydot.graph_from_dot_file(str(path)), 100), Rival("plain read", path.read_bytes)]
    return race(f"read a DOT of {len(read_dot(path))} layers", lambda: read_dot(path), rivals, repeat)


def help_is_light() -> bool:
    start = time.perf_counter()
    command = [sys.executable, "-X", "importtime", "-m", "nndump", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    light = "numpy" not in imports
    print(f"nndump --help: {(time.perf_counter() - start) * 1000:.0f} ms, {'no numpy' if light else 'numpy: MISSED'}")
    return light


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--values", type=int, default=10_000_000)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--dot", type=Path, help="an Arm NN DOT to read, in place of a generated one")
    options = parser.parse_args()
    print(f"codec: {codec_name()}; {os.cpu_count()} cores")
    random = np.random.default_rng(0)
    floats = random.standard_normal((1, options.values), np.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        met = [
            race_load(folder, floats, 10, options.repeat),
            race_load(folder, random.integers(0, 256, floats.shape, np.uint8), 6, options.repeat),
            race_save(folder, floats, options.repeat),
            race_dot(options.dot or chain_of_layers(folder / "graph.dot"), options.repeat),
            help_is_light(),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
