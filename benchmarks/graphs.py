"""Times reading Arm NN's DOT against pydot, and how reading and joining grow with the layers."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pydot

from benchmarks.measuring import argument_parser, best_seconds, row
from benchmarks.residual import residual_network
from nndump import Graph
from nndump.capture.join import join
from nndump.formats.armnn import read_armnn, write_armnn
from nndump.formats.dot import labels, read_dot, scanning, write_dot


def read_first_dot(path: Path) -> Graph:
    """With the reader's caches as empty as they are for the first file."""
    labels._described.cache_clear()
    scanning.shape_info.cache_clear()
    return read_dot(path)


def write_files(folder: Path, layers: int) -> tuple[Path, Path]:
    graph, model, dot = residual_network(layers), folder / f"{layers}.armnn", folder / f"{layers}.dot"
    with model.open("wb") as model_file, dot.open("wb") as dot_file:
        write_armnn(model_file, graph)
        write_dot(dot_file, graph)
    return model, dot


def against_pydot(path: Path, repeat: int) -> bool:
    ours, plain = best_seconds([partial(read_first_dot, path), path.read_bytes], repeat)
    with warnings.catch_warnings(action="ignore"):
        (theirs,) = best_seconds([partial(pydot.graph_from_dot_file, str(path))], min(repeat, 2))
    row(f"read a DOT of {len(read_dot(path))} layers", f"{ours * 1000:.1f} ms")
    met = row("  pydot", f"{theirs * 1000:.1f} ms, {theirs / ours:.0f}x", "100x", theirs / ours >= 100)
    row("  plain read", f"{plain * 1000:.2f} ms; nndump takes {ours / plain:.0f}x as long")
    return met


def tenfold(folder: Path, layers: int, repeat: int) -> bool:
    files = [write_files(folder, count) for count in (layers, 10 * layers)]
    stages = {
        "reading the .armnn": [partial(read_armnn, model) for model, _ in files],
        "reading the DOT": [partial(read_first_dot, dot) for _, dot in files],
        "joining them": [partial(join, read_armnn(model), read_dot(dot)) for model, dot in files],
    }
    met = True
    for stage, sizes in stages.items():
        small, large = best_seconds(sizes, repeat)
        figure = f"{small * 1000:.1f} ms to {large * 1000:.1f} ms, {large / small:.1f}x"
        met &= row(f"{layers} to {10 * layers} layers, {stage}", figure, "12x", large / small <= 12)
    return met


def main() -> int:
    parser = argument_parser("graphs", __doc__, repeat=7)
    parser.add_argument("--layers", type=int, default=600, help="in the smaller network (600)")
    parser.add_argument("--dot", type=Path, help="an Arm NN DOT to read, in place of a generated one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        met = against_pydot(arguments.dot or write_files(folder, arguments.layers)[1], arguments.repeat)
        met &= tenfold(folder, arguments.layers, arguments.repeat)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
