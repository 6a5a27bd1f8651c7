"""Times one MobileNet-v1 224 request: replay against LiteRT's reference kernels. Exits 1 if float32 misses its target.

    python benchmarks/replay.py [--repeat N]

Needs the litert extra. The model has random weights. The two take turns, and the best time of each counts.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As the reference kernels have. It is read when numpy loads.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np

import nndump
from tests.tflite_builder import interpreter, mobilenet_v1

TARGET = 1 / 5


def race(path: Path, x: np.ndarray, repeat: int) -> tuple[float, float, float]:
    """Seconds for replay and for LiteRT, and the largest difference between their stored outputs."""
    replay, reference = partial(nndump.load_model(path).run, x), interpreter(path)

    def invoke() -> np.ndarray:
        reference.set_tensor(reference.get_input_details()[0]["index"], x)
        reference.invoke()
        return reference.get_tensor(reference.get_output_details()[0]["index"])

    difference = np.abs(replay()[0].data.astype(float) - invoke()).max()
    ours, theirs = np.min([[timeit(run, number=1) for run in (replay, invoke)] for _ in range(repeat)], axis=0)
    return ours, theirs, difference


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=7)
    repeat = parser.parse_args().repeat
    net, output = mobilenet_v1()
    ratios = {}
    print(f"{'type':<8}{'replay':>10}{'LiteRT':>10}{'ratio':>7}  largest difference")
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("float32", "uint8", "int8"):
            path = net.save(Path(folder, "model.tflite"), output, precision=precision)
            ours, theirs, difference = race(path, net.inputs(precision)[0], repeat)
            ratios[precision] = ours / theirs
            print(f"{precision:<8}{ours * 1000:7.0f} ms{theirs * 1000:7.0f} ms{ours / theirs:7.2f}  {difference:.2g}")
    for precision, ratio in ratios.items():
        print(f"{precision}: target under {TARGET:.2f}: {'met' if ratio < TARGET else 'MISSED'}")
    return int(ratios["float32"] >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
