"""Times one MobileNet-v1 224 request, with random weights: replay against LiteRT's reference kernels.

Needs the litert extra.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As the reference kernels have. It is read when numpy loads.

import numpy as np

import nndump
from benchmarks.measuring import argument_parser, best_seconds, row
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
    ours, theirs = best_seconds([replay, invoke], repeat)
    return ours, theirs, difference


def main() -> int:
    repeat = argument_parser("replay", __doc__, repeat=7).parse_args().repeat
    net, output = mobilenet_v1()
    met = {}
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("float32", "uint8", "int8"):
            path = net.save(Path(folder, "model.tflite"), output, precision=precision)
            ours, theirs, difference = race(path, net.inputs(precision)[0], repeat)
            figure = f"{ours * 1000:.0f} ms, {ours / theirs:.2f} of LiteRT's {theirs * 1000:.0f} ms"
            work = f"{precision}, outputs within {difference:.2g}"
            met[precision] = row(work, figure, f"{TARGET:g}", ours / theirs < TARGET)
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
