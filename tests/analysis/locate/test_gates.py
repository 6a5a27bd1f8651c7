"""`diff` with a least SQNR, cosine or top-1 agreement."""

from xml.etree import ElementTree

import numpy as np
import pytest

import nndump

REQUESTS = 20


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Scores whose error grows with the request. In the last two, a near tie breaks the other way."""
    root, random = tmp_path_factory.mktemp("gates"), np.random.default_rng(0)
    expected = random.uniform(0, 0.5, (REQUESTS, 1, 10)).astype(np.float32)
    expected[..., :2] = 1.0, 0.99
    actual = expected + np.float32(1e-4) * np.arange(1, REQUESTS + 1, dtype=np.float32)[:, None, None]
    actual[-2:, :, 1] += 0.02
    for side, outputs in (("a", expected), ("b", actual)):
        for number, scores in enumerate(outputs, 1):
            (folder := root / side / f"request{number}").mkdir(parents=True)
            np.save(folder / "input0.npy", np.float32([number]))
            np.save(folder / "output0.npy", scores)
    errors = (actual.astype(float) - expected) ** 2
    return root / "a", root / "b", 10 * np.log10((expected**2).sum((1, 2)) / errors.sum((1, 2)))


def gated(runs, **gates):
    return nndump.diff(*runs[:2], atol=1, **gates)


def test_the_worst_request_decides(runs):
    sqnr = runs[2]
    assert gated(runs, min_sqnr=sqnr.min() - 0.01).verdict == "noise"
    result = gated(runs, min_sqnr=sqnr.min() + 0.01)
    (gate,), (finding,) = result.networks[0].gates, result.findings
    assert result.verdict == "different"
    assert list(gate.by_request.values()) == pytest.approx(sqnr, abs=0.01)
    assert finding.requests == (sqnr.argmin() + 1,)
    assert (gate.percentiles[0], gate.percentiles[100]) == pytest.approx((sqnr.min(), sqnr.max()), abs=0.01)


@pytest.mark.parametrize(
    ("gates", "verdict"),
    [
        ({"min_sqnr": 45}, "different"),
        ({"min_sqnr": 45, "outliers": 0.05}, "different"),
        ({"min_sqnr": 45, "outliers": 0.1}, "noise"),
        ({"min_cosine": 0.999}, "noise"),
        ({"min_cosine": 0.99999}, "different"),
        ({"min_top1": 0.9}, "noise"),
        ({"min_top1": 0.91}, "different"),
        ({"min_sqnr": 0, "gate_outputs": [3]}, "incomplete"),
    ],
)
def test_verdicts(runs, gates, verdict):
    assert gated(runs, **gates).verdict == verdict


@pytest.mark.parametrize(
    ("gates", "requests"),
    [({"min_sqnr": 45}, [19, 20]), ({"min_top1": 0.91}, [19, 20]), ({"min_sqnr": 45, "outliers": 0.1}, [])],
)
def test_an_output_differs_in_the_requests_that_miss_a_gate(runs, gates, requests):
    wrong = [tensor for tensor in gated(runs, **gates).tensors if tensor.verdict == "different"]
    assert [(tensor.name, tensor.request) for tensor in wrong] == [("Output0", number) for number in requests]


def test_a_gate_that_is_met_excuses_no_fault(runs):
    assert nndump.diff(*runs[:2], min_sqnr=0).verdict == "different"


def test_scores_that_all_tie_do_not_agree():
    assert nndump.diff(np.float32([[0, 1, 0]]), np.zeros((1, 3), np.float32), atol=9, min_top1=1).verdict == "different"


def test_nan_has_the_worst_figure():
    (gate,) = nndump.diff(np.float32([1, 2, 3]), np.float32([1, 2, np.nan]), min_cosine=0.5).networks[0].gates
    assert not gate.met


def test_top_1_of_what_holds_no_classes_is_not_judged():
    result = nndump.diff(np.float32([[1], [2]]), np.float32([[1], [2]]), min_top1=0.5)
    assert [entry.what for entry in result.unjudged] == ["--min-top1"]


@pytest.mark.parametrize("gates", [{"min_top1": 99}, {"min_sqnr": np.nan}, {"outliers": 0.1}, {"gate_outputs": [0]}])
def test_a_gate_that_means_nothing_is_refused(runs, gates):
    with pytest.raises(nndump.NndumpError, match="give"):
        gated(runs, **gates)


def test_every_report_has_the_gates(runs, cli, tmp_path):
    arguments = ("diff", *runs[:2], "--atol", "1", "--min-sqnr", "45", "--min-top1", "0.9")
    shown = cli(*arguments, "--junit", tmp_path / "r.xml", "--html", tmp_path / "r.html")
    assert shown.exit_code == 1
    assert "Gates, over 20 requests" in shown.stdout
    assert "Gates" in (tmp_path / "r.html").read_text()
    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "r.xml").iter("testcase")}
    assert "median" in cases["Output0 meets --min-sqnr"].find("failure").text
    assert cases["Output0 meets --min-top1"].find("failure") is None
    gates = cli(*arguments, "--json").json["gates"]
    assert [(gate["quality"], gate["met"], len(gate["requests"])) for gate in gates] == [
        ("sqnr", False, REQUESTS),
        ("top1", True, REQUESTS),
    ]
