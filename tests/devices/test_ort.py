"""`.onnx` models in ONNX Runtime, on Qualcomm's HTP emulator and in OpenVINO."""

import platform
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import nndump
from nndump.core import Port, Tensor
from nndump.devices import Crash, Refusal, RunError, SetupError, Where, infer, open_device
from nndump.formats.models import read_graph
from nndump.ops import OPS
from tests.capture.test_folders import save as save_arrays
from tests.onnx_builder import save

X = np.random.default_rng(0).uniform(-2, 2, (3, 2, 2)).astype(np.float32)
_DET = "(float[3, 2, 2] x) => (float[3] y) <float[3] b> { a = Tanh(x) \n b = Det(a) \n y = Sigmoid(b) }"


def determinants(x):
    return 1 / (1 + np.exp(-np.linalg.det(np.tanh(x))))


@pytest.mark.parametrize("name", ["ort:cpu", "openvino:CPU"])
def test_inputs_and_outputs_keep_their_order_at_any_size(name, tmp_path):
    text = "(float[N, 2, 2] z, float[1] unused, float a) => (float[N, 2, 2] y, float[N, 2, 2] b) "
    model = save(tmp_path / "m.onnx", text + "{ y = Sub(z, a) \n b = Neg(z) }")
    with open_device(name) as device:
        for x in (X, X[:2]):
            run = infer(device, model, [Tensor(x), Tensor(np.float32([7])), Tensor(np.float32([0.5]))])
            assert run.placement.where is Where.DEVICE
            np.testing.assert_allclose(run.outputs, [x - 0.5, -x], atol=1e-6)


def test_a_declined_model_is_told_from_a_failed_run(tmp_path):
    lacking = save(tmp_path / "a.onnx", "(int16[2] x) => (int16[2] y) { y = Relu(x) }")
    text = "(int64[1] i) => (float[1] y) { y = Gather(table, i) }"
    beyond = save(tmp_path / "b.onnx", text, table=np.ones(4, np.float32))
    with open_device("ort:cpu") as device:
        with pytest.raises(Refusal, match=r"ONNX Runtime cannot run it: .*Relu"):
            infer(device, lacking, [Tensor(np.ones(2, np.int16))])
        with pytest.raises(Crash, match="out of data bounds"):
            infer(device, beyond, [Tensor(np.int64([9]))])
    with open_device("ort:nosuch") as device, pytest.raises(SetupError, match="has no provider nosuch, only cpu"):
        infer(device, beyond, [Tensor(np.int64([1]))])


def test_onnx_runtime_lends_an_operator_and_stands_in_for_replay(tmp_path):
    model = save(tmp_path / "m.onnx", _DET)
    good = nndump.check(save_arrays(tmp_path / "good", {"input0": X, "output0": determinants(X)}), model=model)
    assert good.verdict in ("same", "noise")
    assert any("ONNX Runtime's unoptimized kernels stood in" in warning for warning in good.warnings)
    bad = save_arrays(tmp_path / "bad", {"input0": X, "output0": determinants(X)[::-1]})
    assert nndump.check(bad, model=model, budget=0).verdict == "different"
    assert nndump.run(model, [X], tmp_path / "out", layers=True).engine == "ort"
    layers = nndump.open(tmp_path / "out").networks[0].requests[0].layers
    tanh = next(layer for layer in read_graph(model) if layer.operator and layer.operator.name == "Tanh")
    np.testing.assert_allclose(layers[Port(tanh.id)].load(), np.tanh(X), atol=1e-5)


def test_a_device_that_onnx_runtime_sides_with_is_not_accused(tmp_path, monkeypatch):
    model = save(tmp_path / "m.onnx", "(float[3, 2, 2] x) => (float[3, 2, 2] y) { y = Tanh(x) }")
    folder = save_arrays(tmp_path / "run", {"input0": X, "output0": np.tanh(X)})
    monkeypatch.setitem(OPS, "Activation", replace(OPS["Activation"], kernel=lambda layer, x: np.sin(x)))
    result = nndump.check(folder, model=model, budget=0)
    assert (result.verdict, result.findings) == ("incomplete", ())
    assert any("ONNX Runtime's unoptimized kernels agree with the device" in why for _, why in result.unjudged)


@pytest.fixture(scope="module")
def htp():
    if not find_spec("onnxruntime_qnn") or platform.machine() != "x86_64":
        pytest.skip("needs Qualcomm's emulator")
    with open_device("ort:qnn") as device:
        yield device


def test_the_curve_that_the_htp_fuses_into_a_convolution_is_no_fault(htp, tmp_path):
    random = np.random.default_rng(0)
    weights, x = (np.float32(random.normal(0, 0.8, shape)) for shape in ((8, 8, 1, 1), (1, 8, 8, 8)))
    text = "(float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) { a = Conv(x, w) \n y = Sigmoid(a) }"
    model = save(tmp_path / "m.onnx", text, w=weights)
    folder = save_arrays(tmp_path / "run", {"input0": x, "output0": infer(htp, model, [Tensor(x)]).outputs[0].data})
    verdicts = [nndump.check(folder, model=model, backend=name, budget=0).verdict for name in ("htp", None)]
    assert verdicts == ["noise", "incomplete"]


def test_the_htp_emulator_says_what_it_is_and_what_it_left_to_the_cpu(htp, tmp_path):
    model = save(tmp_path / "m.onnx", _DET)
    alone = save(tmp_path / "det.onnx", "(float[3, 2, 2] x) => (float[3] y) { y = Det(x) }")
    run = infer(htp, model, [Tensor(X)])
    assert infer(htp, alone, [Tensor(X)]).placement.where is Where.CPU
    nndump.run(model, [X], tmp_path / "out", device=htp)
    assert (htp.backend, run.placement.where, run.placement.on_cpu) == ("htp", Where.PARTLY, (1,))
    assert "HTP emulator (soc_model=57, htp_arch=75)" in run.notes[0]
    assert any("ran in Qualcomm's HTP emulator" in warning for warning in nndump.check(tmp_path / "out").warnings)
    assert 1e-6 < np.abs(run.outputs[0].data - determinants(X)).max() < 5e-3  # It computes in float16.


def test_an_output_may_rightly_be_empty(tmp_path):
    text = "(float[3, 2, 2] x) => (int64[3, N] y) { above = Greater(x, limit) \n y = NonZero(above) }"
    model = save(tmp_path / "m.onnx", text, limit=np.float32(9))
    assert nndump.debug(model, "ort:cpu", [X]).verdict == "same"


def test_an_output_of_strings_is_no_fault_of_the_device(tmp_path):
    text = "(float[3, 2, 2] x) => (float[3, 2, 2] a, string[3, 2, 2] y) { a = Neg(x) \n y = Cast<to = 8>(a) }"
    model = save(tmp_path / "m.onnx", text)
    with pytest.raises(nndump.NndumpError, match="a type that nndump cannot hold") as raised:
        nndump.debug(model, "ort:cpu", [X])
    assert not isinstance(raised.value, RunError)
    np.save(tmp_path / "input0.npy", X)
    np.save(tmp_path / "output0.npy", X)
    result = nndump.check(tmp_path, model=model)
    assert result.verdict == "incomplete"
    assert any("gives no second opinion" in entry.why for entry in result.unjudged)
