"""The size of the page for a network with layer values, and how long Chromium takes to open it. Exits 1 on a miss.

    python benchmarks/page.py [--layers N] [--keep FILE]

Needs playwright, and chromium on PATH. The best of three openings counts.
"""

import argparse
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import nndump
from nndump import DataType, Graph, Layer, Port, Tensor, TensorInfo
from nndump.formats.armnn import write_armnn

MOST_BYTES = 5_000_000
MOST_SECONDS = 2.0
SHAPE = (1, 16, 16, 32)

_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def residual_network(count: int) -> Graph:
    generator, info = np.random.default_rng(0), (TensorInfo(SHAPE, DataType.FLOAT32),)
    convolution = {"padding": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1), "layout": "NHWC"}
    layers = [Layer(0, "Input", outputs=info, params={"binding": 0})]
    for at in range(0, count, 3):
        weights = {"weights": Tensor(generator.normal(0, 0.03, (SHAPE[3], 1, 1, SHAPE[3])).astype(np.float32))}
        name = f"model/block_{at // 3}"
        layers += [
            Layer(at + 1, "Convolution2d", f"{name}/Conv2D", (Port(at),), info, convolution, weights),
            Layer(
                at + 2, "Activation", f"{name}/Tanh", (Port(at + 1),), info, {"function": "TanH", "a": 1.0, "b": 1.0}
            ),
            Layer(at + 3, "Addition", f"{name}/Add", (Port(at), Port(at + 2)), info),
        ]
    return Graph([*layers, Layer(len(layers), "Output", inputs=(Port(len(layers) - 1),), params={"binding": 0})])


def capture(graph: Graph, directory: Path) -> Path:
    with (model := directory.with_suffix(".armnn")).open("wb") as file:
        write_armnn(file, graph)
    nndump.run(model, np.random.default_rng(1).normal(size=SHAPE).astype(np.float32), directory, layers=True)
    return directory


def seconds_to_open(page: Path) -> float:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        times = []
        for _ in range(3):
            tab = browser.new_page()
            tab.goto(page.as_uri())
            times.append(tab.evaluate(_PAINTED) / 1000)
            tab.close()
        return float(min(times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=600)
    parser.add_argument("--keep", type=Path, help="write the page here")
    arguments = parser.parse_args()
    graph = residual_network(arguments.layers)
    middle = graph[arguments.layers // 6 * 3 + 1]
    faulty = graph.replacing(replace(middle, weights={"weights": Tensor(middle.weights["weights"].data[::-1])}))
    with tempfile.TemporaryDirectory() as scratch:
        result = nndump.diff(capture(graph, Path(scratch, "reference")), capture(faulty, Path(scratch, "candidate")))
        page = (arguments.keep or Path(scratch, "page.html")).resolve()
        start = time.perf_counter()
        nndump.export(result, page, force=True)
        writing, size, opening = time.perf_counter() - start, page.stat().st_size, seconds_to_open(page)
    print(f"{len(result.networks[0].layers)} layers with values: {size / 1e6:.2f} MB, written in {writing:.1f} s")
    print(f"opened and painted in {opening:.2f} s")
    return int(size >= MOST_BYTES or opening >= MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
