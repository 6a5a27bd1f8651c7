"""Writes release_0_1_0.zip: files that the release stored, and what its commands printed about them.

Run it with the Python of an environment that has nndump 0.1.0 with the `litert` extra.
"""

import contextlib
import importlib
import itertools
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import nndump
from nndump.cli import main

ROOT = Path(__file__).resolve().parents[2]
QUESTIONS = """
    ls samples/int8
    ls samples/legacy
    check samples/bad_kernel
    diff samples/int8 samples/int8_bad_scales
    show samples/int8/layers.log
    show samples/int8/0_network.armnn
    profile samples/int8 --against samples/float
    profile samples/profiles/tflite_micro.log --model samples/profiles/tiny_int8.tflite
    rename samples/int8 --dry-run
    check run_tflite
    check run_armnn
    check run_lstm
    check run_streaming
    profile run_tflite
    check recorded_twice
    check recorded_graph
    check recorded_legacy
    check recorded_support_library
    diff run_tflite recorded_graph
    diff samples/int8 as_npy
    diff samples/int8 as_raw
    diff samples/int8 as_npz.npz
    diff samples/legacy legacy_as_npy
    show masked.npy
    show masked.npz
    show masked.dump
    diff samples/float/0_1.dump_Input0.dump masked.raw
    profile spans.json
    profile overflow.json
"""


def inputs_of(model):
    random = np.random.default_rng(0)
    return [random.uniform(0, 100 if info.quantization else 1, info.shape).astype(info.dtype.numpy) for info in model]


def store_runs(scratch):
    sys.path.append(str(ROOT))  # Only now, so that `nndump` stays the installed one.
    recurrent = importlib.import_module("tests.replay.recurrent_models")
    models = {
        "tflite": Path("samples/residual_int8.tflite"),
        "armnn": Path("samples/int8/0_network.armnn"),
        "lstm": recurrent.lstm(scratch / "lstm.tflite"),
        "streaming": recurrent.streaming(scratch / "streaming.tflite"),
    }
    for name, path in models.items():
        nndump.run(path, inputs_of(nndump.load_model(path).inputs), f"run_{name}", layers=True, profile=True)


def store_recordings():
    network = nndump.open("run_tflite").networks[0]
    (request,) = network.requests
    layers = {port: stored.load() for port, stored in request.layers.items()}

    def record(recorder, model, **more):
        recorder.dump(
            recorder.rename(recorder.export(model)), [request.inputs[0].load()], [request.outputs[0].load()], **more
        )

    twice = nndump.Recorder("recorded_twice")
    record(twice, network.model_path, layers=layers)
    record(twice, network.model_path, layers=layers)
    record(nndump.Recorder("recorded_graph"), nndump.load_graph(network.model_path), layers=layers)
    record(nndump.Recorder("recorded_legacy", legacy=True), network.model_path)
    record(nndump.Recorder("recorded_support_library", support_library=True), network.model_path)


def store_exports(scratch):
    nndump.convert("samples/int8", "as_npy", to="npy")
    nndump.convert("samples/int8", "as_raw", to="raw")
    nndump.convert("samples/int8", "as_npz.npz")
    nndump.convert("samples/legacy", "legacy_as_npy", to="npy")
    whole = Path("samples/float/0_1.dump_Input0.dump").read_bytes()
    (scratch / "cut.dump").write_bytes(whole[: len(whole) // 2])
    for suffix in ("npy", "npz", "raw", "dump"):
        nndump.convert(scratch / "cut.dump", f"masked.{suffix}")


def store_profiles():
    for name, most in (("spans", 100), ("overflow", 4)):
        profiler = nndump.Profiler(max_events=most, clock=itertools.count(0, 1000).__next__)
        for number in range(3):
            with profiler.run(warmup=number == 0), profiler.span("block"), profiler.span("sort", type="Sort"):
                profiler.count("elements", 10)
        profiler.save(f"{name}.json")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as scratch, contextlib.chdir(here):
        Path("samples").symlink_to(ROOT / "samples")
        store_runs(Path(scratch))
        store_recordings()
        store_exports(Path(scratch))
        store_profiles()
        lines = [line.strip() for line in QUESTIONS.strip().splitlines()]
        answers = {line: json.loads(CliRunner().invoke(main, [*line.split(), "--json"]).stdout) for line in lines}
        Path("answers.json").write_text(json.dumps(answers))
        Path("samples").unlink()
        with zipfile.ZipFile(Path(__file__).with_name("release_0_1_0.zip"), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path().rglob("*.*")):
                archive.write(path)
