"""The benchmarks measure what they say: their grades, their cases and their oracles. Not how well nndump scores."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import nndump
from benchmarks import backends, layer_errors
from benchmarks.diagnosis import trained
from benchmarks.diagnosis.__main__ import main
from benchmarks.diagnosis.cases import Case
from benchmarks.diagnosis.corruptions import CORRUPTIONS, Output, is_gross
from benchmarks.diagnosis.real_runs import RealRun
from benchmarks.diagnosis.scoring import EXPECTED, PASSING, Result, grade
from benchmarks.diagnosis.tables import report, shortfall, targets_met
from tests.paths import SAMPLES
from tests.tflite_builder import Builder
from tests.tflite_writer import Stored


def finding(guid, cause="weights", candidates=()):
    return {"layer": guid and {"candidate_guid": guid}, "cause": cause, "candidates": list(candidates)}


@pytest.mark.parametrize(
    ("findings", "wanted"),
    [
        ([finding(7)], "cause"),
        ([finding(7, "kernel")], "layer"),
        ([finding(7), finding(8)], "wrong"),
        ([finding(None, "unknown", [finding(8), finding(7)])], "candidate"),
        ([finding(None, "weights", [finding(8)])], "unlocated"),
    ],
)
def test_grades(findings, wanted):
    assert grade(findings, {"layers": [{"candidate_guid": 7}], "causes": ["weights", "kernel"]}) == wanted


def results(table, *grades):
    return [Result("case", "", "check", table, "row", each, "what nndump said", 0) for each in grades]


def test_targets():
    healthy = results("healthy", *["passed"] * 97, "incomplete", "incomplete", "error")
    assert targets_met(healthy + results("gross", "incomplete", "different") + results("fault", "passed"))
    for table, miss in (("healthy", "incomplete"), ("healthy", "different"), ("gross", "passed"), ("frozen", "wrong")):
        assert not targets_met(healthy + results(table, miss))
        assert report("check", healthy + results(table, miss)).count("MISSED") == 1


def test_a_frozen_fault_is_real_and_is_not_described(tmp_path):
    expected = Case(0, "frozen_logged", False, 3).write(tmp_path)
    (found,) = nndump.check(tmp_path / "candidate").findings
    assert expected["check"] == {"verdict": ["different"], "layers": [{"candidate_guid": found.layer.candidate_guid}]}
    assert ":" not in expected["about"]
    (miss,) = results("frozen", "unlocated")
    assert shortfall(miss) is None
    assert "what nndump said" in shortfall(miss, reveal=True)


def test_rounding_is_never_gross_and_corruptions_are():
    random = np.random.default_rng(0)
    stored, earlier = random.integers(-100, 100, (2, 1, 16, 8), np.int8)
    output = Output(Stored("scores", stored, scales=(1 / 128,)), stored, earlier, random)
    assert not is_gross(output, stored + random.integers(-15, 16, stored.shape, np.int8))
    corrupted = {name: corrupt(output) for name, corrupt in CORRUPTIONS.items()}
    harmless = {name for name, values in corrupted.items() if values is None or not is_gross(output, values)}
    assert harmless == {"bytes_swapped", "one_nan", "no_such_class", "small_fields_zero"}


def test_the_classifier_has_learned_its_task():
    model, random = trained.model_file("classifier", 0, "float32"), np.random.default_rng(1)
    right = 0
    for scene in (trained.scene(random, objects=1) for _ in range(60)):
        (scores,) = backends.run("builtin", model, [np.float32(2 * scene.picture[None] - 1)])
        right += scores.argmax() == scene.mask.max() - 1
    assert right > 2 * 60 / trained.CLASSES


def test_a_given_model_is_run_and_corrupted(tmp_path):
    net = Builder()
    model = net.save(tmp_path / "mine.tflite", net.conv(net.input(1, 8, 8, 3), 4), precision="int8")
    for corruption, group in (("", "healthy"), ("reversed", "gross")):
        (folder := tmp_path / group).mkdir()
        assert RealRun(0, model, "", "builtin", corruption).write(folder)["group"] == group
        x, y = (np.load(folder / "candidate" / name) for name in ("input0.npy", "output0.npy"))
        (right,) = backends.run("builtin", model.read_bytes(), [x])
        np.testing.assert_array_equal(y, right[..., ::-1] if corruption else right)


def test_kept_cases_are_used_again(tmp_path, capsys):
    arguments = ["--keep", str(tmp_path), "--only", "visible-small-0"]
    assert main([*arguments, "--no-score"]) == 0
    answer = tmp_path / "seed-0" / "visible-small-0" / EXPECTED
    expected = json.loads(answer.read_text())
    expected["check"]["layers"] = [{"candidate_guid": 999}]
    answer.write_text(json.dumps(expected))
    assert main(arguments) == 1
    assert "WRONG check visible-small-0" in capsys.readouterr().err


def test_a_folder_of_other_cases_is_scored(tmp_path, capsys):
    for name, sample in (("right", "int8"), ("accused", "stock_bad_kernel")):
        shutil.copytree(SAMPLES / sample, tmp_path / name / "candidate")
        (tmp_path / name / EXPECTED).write_text(json.dumps({"group": "healthy", "check": {"verdict": PASSING}}))
    assert main(["--cases", str(tmp_path)]) == 1
    assert "`different` | 1 of 2 (50%)" in " ".join(capsys.readouterr().out.split())


def test_a_worker_outlives_a_crash():
    with backends.Worker() as worker:
        with pytest.raises(backends.CrashError):
            worker.call(os._exit, 1)
        assert worker.call(Path, "again") == Path("again")


@pytest.mark.parametrize("name", layer_errors.TRIALS)
def test_each_exact_layer_agrees_with_the_reference_kernels(name):
    _, rms, _ = layer_errors.measure(name, "float32", "reference", 1)
    assert rms < 10


def test_rounding_alone_measures_as_it_should():
    assert layer_errors.measure("conv 1x1, 32 terms", "int8", "xnnpack", 1) == pytest.approx((0, 0.29, 0.5), abs=0.02)
