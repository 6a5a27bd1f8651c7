"""Reading Arm NN's DOT against pydot, and how reading and joining grow with the layers.

python benchmarks/graphs.py [FILE.dot]
"""

import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydot

from nndump.capture.join import join
from nndump.core import DataType, Graph, Layer, Port, Tensor, TensorInfo
from nndump.formats.armnn import read_armnn, write_armnn
from nndump.formats.dot import labels, read_dot, scanning, write_dot

IMAGE = (TensorInfo((1, 8, 8, 8), DataType.FLOAT32),)
WINDOW = {"padding": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1), "layout": "NHWC"}
WEIGHTS = {"weights": Tensor(np.zeros((8, 1, 1, 8), np.float32))}


def residual_network(blocks: int) -> Graph:
    layers = [Layer(0, "Input", outputs=IMAGE)]
    for start in range(0, 3 * blocks, 3):
        layers += [
            Layer(start + 1, "Convolution2d", "", (Port(start),), IMAGE, WINDOW, WEIGHTS),
            Layer(start + 2, "Activation", "", (Port(start + 1),), IMAGE, {"function": "ReLu", "a": 0.0, "b": 0.0}),
            Layer(start + 3, "Addition", "", (Port(start), Port(start + 2)), IMAGE),
        ]
    return Graph([*layers, Layer(3 * blocks + 1, "Output", "", (Port(3 * blocks),))])


def best(work: Callable[[], object], repeat: int = 7) -> float:
    """Processor seconds, with the reader's caches as empty as they are for the first file."""

    def forget() -> None:
        labels._described.cache_clear()
        scanning.shape_info.cache_clear()

    return min(timeit.repeat(work, forget, time.process_time, number=1, repeat=repeat))


def stages(folder: Path, blocks: int) -> dict[str, float]:
    model, dot = folder / f"{blocks}.armnn", folder / f"{blocks}.dot"
    with model.open("wb") as model_file, dot.open("wb") as dot_file:
        write_armnn(model_file, residual_network(blocks))
        write_dot(dot_file, residual_network(blocks))
    pair = read_armnn(model), read_dot(dot)
    work = {"read_armnn": lambda: read_armnn(model), "read_dot": lambda: read_dot(dot), "join": lambda: join(*pair)}
    return {name: best(function) for name, function in work.items()}


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        small, large = stages(Path(name), 200), stages(Path(name), 2000)
        path = Path(sys.argv[1]) if sys.argv[1:] else Path(name) / "200.dot"
        ours, theirs = best(lambda: read_dot(path)), best(lambda: pydot.graph_from_dot_file(str(path)), 2)
    print(f"read_dot {1e3 * ours:.1f} ms, pydot {theirs:.2f} s: {theirs / ours:.0f}x (target 100x)")
    for stage, seconds in small.items():
        print(
            f"{stage}: {1e3 * seconds:.1f} ms for 602 layers, {large[stage] / seconds:.1f}x that for 6,002 (target 12x)"
        )


if __name__ == "__main__":
    main()
