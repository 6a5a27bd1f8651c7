"""Times the search for a fault, and measures the memory that `check` needs. Times are CPU seconds on one thread.

Needs the litert extra, and Linux for peak memory.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import nndump
from benchmarks import backends, replay, scale
from benchmarks.diagnosis.devices import DEVICES
from benchmarks.diagnosis.faults import kernel_transposed
from benchmarks.diagnosis.model import Model
from benchmarks.diagnosis.recording import graph_of, record
from benchmarks.diagnosis.scoring import PASSING
from benchmarks.measuring import Work, argument_parser, best_seconds, row
from tests.tflite_builder import Builder, Node, mobilenet_v1

CHECK = """
import sys
from nndump.cli import main
main(["check", sys.argv[2], "--json"], standalone_mode=False)
"""


def _model(folder: Path, net: Builder, end: Node, precision: str) -> tuple[Model, nndump.Graph]:
    """With activations as layers of their own, as the driver has them."""
    model = Model.parse(net.save(folder / "model.tflite", end, precision=precision).read_bytes())
    return model, graph_of(model, folder / "model.tflite")


def _ratio(work: str, base: Work, measured: Work, repeat: int, target: float) -> bool:
    less, more = best_seconds([base, measured], repeat, time.process_time)
    return row(work, f"{more:.2f} s, {more / less:.1f}x {less:.2f} s", f"{target:g}x", more / less <= target)


def _against_healthy(work: str, folder: Path, repeat: int, target: float, guid: int | None = None) -> bool:
    """Speed counts only with the right answer: the healthy run passes, and the faulty one has this layer or none."""
    results = {}

    def check(side: str) -> None:
        results[side] = nndump.check(folder / side)

    check("healthy")  # The first call pays for imports, which would flatter the ratio.
    met = _ratio(work, partial(check, "healthy"), partial(check, "faulty"), repeat, target)
    verdicts = [str(results[side].verdict) for side in ("healthy", "faulty")]
    blamed = [finding.layer.candidate_guid for finding in results["faulty"].findings if finding.layer]
    wanted = [] if guid is None else [guid]
    is_right = verdicts[0] in PASSING and verdicts[1] == "different" and blamed == wanted
    return row("  verdicts, and layers blamed", f"{', '.join(verdicts)}, {blamed}", str(wanted), is_right) and met


def one_wrong_element(folder: Path, repeat: int) -> bool:
    net = Builder()
    x = net.conv(net.input(1, 8, 8, 3), 4, activation="RELU6")
    for _ in range(100):
        inner = net.depthwise(net.conv(x, 8, 1, activation="RELU6"), activation="RELU6")
        # Small branches keep the sum from growing, and from amplifying its own rounding.
        weights, bias = net.random.normal(0, 0.02, (4, 1, 1, 8)), net.random.normal(0, 0.02, 4)
        x = net.add(x, net.op("CONV_2D", inner, weights, bias, StrideH=1, StrideW=1))
    model, graph = _model(folder, net, x, "float32")
    requests = [(inputs, DEVICES["xnnpack"].run(model, inputs)) for inputs in (net.inputs(), net.inputs(seed=1))]
    record(folder / "healthy", graph, "CpuAcc", requests, logged=False)
    output = requests[0][1][x.name]
    output.flat[100] += np.abs(output).max()
    record(folder / "faulty", graph, "CpuAcc", requests, logged=False)
    return _against_healthy(f"One wrong element, {len(graph)} layers, against a healthy run", folder, repeat, 6)


def ten_times_the_layers(folder: Path, repeat: int) -> bool:
    diffs = []
    for layers in (60, 600):
        scale.write_chain(folder / str(layers), layers, 2, logged=False)
        diffs.append(partial(scale.diff_sides, folder / str(layers)))
    diffs[0]()
    return _ratio("Search of 600 layers, against 60", *diffs, repeat, 15)


def known_mistake(folder: Path, repeat: int) -> bool:
    net, end = mobilenet_v1()
    whole, _ = _model(folder, net, end, "uint8")
    # It ends at the logits: with random weights, no score reaches ten steps, and the fault would move them by one.
    model = Model(whole.inputs, whole.operators[:-1], whole.operators[-1].inputs)
    graph = graph_of(model, folder / "model.tflite")
    op, inputs = [op for op in model.operators if op.name == "DEPTHWISE_CONV_2D"][6], net.inputs("uint8")
    for side, ran in (("healthy", model), ("faulty", model.replacing(op, kernel_transposed(op, net.random)))):
        guids = record(folder / side, graph, "CpuRef", [(inputs, DEVICES["reference"].run(ran, inputs))], logged=False)
    work = "Known mistake in MobileNet, against a healthy run"
    return _against_healthy(work, folder, repeat, 8, guids[op.outputs[0].name])


def eight_bit_replay(folder: Path, repeat: int) -> bool:
    return replay.race_mobilenet(folder, ("uint8", "int8"), max(repeat, 5))


def segmentation_memory(folder: Path, repeat: int) -> bool:
    net = Builder()
    x = net.conv(net.input(1, 512, 512, 3), 16, stride=2, activation="RELU6")
    for channels, stride in ((24, 2), (32, 2), (64, 2), (96, 1), (160, 1)):
        x = net.conv(net.depthwise(x, stride=stride, activation="RELU6"), channels, 1, activation="RELU6")
    scores = net.op("RESIZE_BILINEAR", net.conv(x, 21, 1), [512, 512], AlignCorners=True)
    end = net.op("ARG_MAX", scores, 3, dtype=np.int32, OutputType=2)
    (model, graph), inputs = _model(folder, net, end, "uint8"), net.inputs("uint8")
    values, met = DEVICES["xnnpack"].run(model, inputs), True
    for work, wrong in (("healthy", 0), ("three wrong pixels", 3)):
        rows, columns = net.random.integers(512, size=(2, wrong))
        values[end.name][0, rows, columns] = values[scores.name][0, rows, columns].argmin(-1)
        record(folder / work / "candidate", graph, "CpuAcc", [(inputs, values)], logged=False)
        run = scale.in_process(CHECK, folder / work)
        met &= row(f"512x512x21 segmentation, {work}", f"{run.megabytes:.0f} MB", "400 MB", run.megabytes <= 400)
        verdict = json.loads(run.output)["verdict"]
        is_right = (verdict in PASSING) == (wrong == 0)
        met &= row("  verdict", f"{verdict} in {run.seconds:.1f} s", "no pass" if wrong else "a pass", is_right)
    return met


PARTS = {
    "element": one_wrong_element,
    "layers": ten_times_the_layers,
    "mistake": known_mistake,
    "replay": eight_bit_replay,
    "memory": segmentation_memory,
}


def main() -> int:
    parser = argument_parser("search", __doc__, repeat=1)
    parser.add_argument("--only", action="append", choices=PARTS)
    arguments, met = parser.parse_args(), True
    for name in arguments.only or PARTS:
        with tempfile.TemporaryDirectory() as folder, backends.Worker() as worker:
            met &= worker.call(PARTS[name], Path(folder), arguments.repeat)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
