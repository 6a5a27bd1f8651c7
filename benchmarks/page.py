"""The size of the page for a network with layer values, and how long Chromium takes to open it.

Needs playwright, and chromium on PATH.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import nndump
from benchmarks.measuring import argument_parser, best_seconds, row
from benchmarks.residual import SHAPE, residual_network
from nndump import Graph, Tensor
from nndump.formats.armnn import write_armnn

MOST_BYTES = 5_000_000
MOST_SECONDS = 2.0

_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def capture(graph: Graph, directory: Path) -> Path:
    with (model := directory.with_suffix(".armnn")).open("wb") as file:
        write_armnn(file, graph)
    nndump.run(model, np.random.default_rng(1).normal(size=SHAPE).astype(np.float32), directory, layers=True)
    return directory


def seconds_to_open(page: Path, repeat: int) -> float:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        times = []
        for _ in range(repeat):
            tab = browser.new_page()
            tab.goto(page.as_uri())
            times.append(tab.evaluate(_PAINTED) / 1000)
            tab.close()
        return float(min(times))


def main() -> int:
    parser = argument_parser("page", __doc__, repeat=3)
    parser.add_argument("--layers", type=int, default=600, help="in the network (600)")
    parser.add_argument("--keep", type=Path, help="write the page here")
    arguments = parser.parse_args()
    graph = residual_network(arguments.layers)
    middle = graph[arguments.layers // 6 * 3 + 1]
    faulty = graph.replacing(replace(middle, weights={"weights": Tensor(middle.weights["weights"].data[::-1])}))
    with tempfile.TemporaryDirectory() as scratch:
        result = nndump.diff(capture(graph, Path(scratch, "reference")), capture(faulty, Path(scratch, "candidate")))
        page = (arguments.keep or Path(scratch, "page.html")).resolve()
        (writing,) = best_seconds([lambda: nndump.export(result, page, force=True)], 1)
        size, opening = page.stat().st_size, seconds_to_open(page, arguments.repeat)
    work = f"the page of {len(result.networks[0].layers)} layers with values"
    met = row(work, f"{size / 1e6:.2f} MB, written in {writing:.1f} s", f"{MOST_BYTES / 1e6:g} MB", size < MOST_BYTES)
    met &= row("  opened and painted", f"{opening:.2f} s", f"{MOST_SECONDS:g} s", opening < MOST_SECONDS)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
