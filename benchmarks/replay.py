"""Times one MobileNet-v1 224 request, with random weights: replay against LiteRT's reference kernels.

Needs the litert extra.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import nndump
from benchmarks.backends import Worker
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
    ours, theirs = best_seconds([replay, invoke], repeat, time.process_time)
    return ours, theirs, difference


def race_mobilenet(folder: Path, precisions: tuple[str, ...], repeat: int) -> bool:
    net, output = mobilenet_v1()
    met = True
    for precision in precisions:
        path = net.save(folder / "model.tflite", output, precision=precision)
        ours, theirs, difference = race(path, net.inputs(precision)[0], repeat)
        figure = f"{ours * 1000:.0f} ms, {ours / theirs:.2f} of LiteRT's {theirs * 1000:.0f} ms"
        work = f"Replay of MobileNet, {precision}, outputs within {difference:.2g}"
        met &= row(work, figure, f"{TARGET:g}", ours / theirs < TARGET)
    return met


def main() -> int:
    repeat = argument_parser("replay", __doc__, repeat=7).parse_args().repeat
    # The worker has one thread, as the reference kernels have.
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        return 0 if worker.call(race_mobilenet, Path(folder), ("float32", "uint8", "int8"), repeat) else 1


if __name__ == "__main__":
    sys.exit(main())
