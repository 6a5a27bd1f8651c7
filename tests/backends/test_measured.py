"""Backends that nobody has measured, and those that a file describes."""

import json
import zlib

import numpy as np
import pytest

import nndump
from nndump.backends import backend_named, backend_of
from nndump.backends.measured import Measurements
from nndump.core import FormatError, Tensor
from nndump.formats.models import open_editor
from tests.analysis.debugging.device import FaultyDevice
from tests.capture.test_folders import save
from tests.tflite_builder import Builder, litert


@pytest.fixture(autouse=True)
def _no_reruns(monkeypatch):
    monkeypatch.setattr("nndump.analysis.thresholds.MOST_RERUNS", 0)


def network(path, precision):
    net = Builder(3)
    x = net.conv(net.input(1, 8, 8, 4), 8)
    y = net.depthwise(x)
    return net, net.save(path, net.conv(net.add(x, y), 6), precision=precision)


def moved(values, steps):
    limits = np.iinfo(values.dtype)
    noise = np.random.default_rng(zlib.crc32(values.tobytes())).normal(0, steps, values.shape)
    return np.clip(np.rint(values + noise), limits.min, limits.max).astype(values.dtype)


def noisy(steps, names=("CONV_2D", "DEPTHWISE_CONV_2D", "ADD")):
    return lambda step: moved(step.right, steps) if step.op.name in names else None


def reversed_channels(step):
    return step.right[..., ::-1] if step.op.name == "DEPTHWISE_CONV_2D" else None


def blamed(result):
    return [finding.layer.operator for finding in result.findings]


@pytest.mark.parametrize(("precision", "steps"), [("int8", 0.9), ("int16", 50)])
def test_coarse_rounding_in_every_layer_is_no_list_of_faults(precision, steps, tmp_path):
    _, model = network(tmp_path / "m.tflite", precision)
    result = nndump.debug(model, FaultyDevice(noisy(steps), backend=None), budget=0)
    assert (result.verdict, result.findings) == ("incomplete", ())
    assert any("errors.json" in why for _, why in result.unjudged)
    assert blamed(nndump.debug(model, FaultyDevice(reversed_channels, noisy(steps), backend=None), budget=0)) == [1]


def test_the_same_errors_accuse_one_kernel_or_a_backend_that_was_measured(tmp_path):
    _, model = network(tmp_path / "m.tflite", "int8")
    assert blamed(nndump.debug(model, FaultyDevice(noisy(0.9, ["CONV_2D"]), backend=None), budget=0)) == [0, 3]
    assert blamed(nndump.debug(model, FaultyDevice(noisy(0.9), backend="reference"), budget=0)) == [0, 1, 2, 3]


def test_16_bit_errors_that_an_npu_makes_pass_only_on_that_npu(tmp_path):
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.conv(net.input(1, 8, 8, 4), 8), precision="int16")
    (x,) = net.inputs("int16")
    folder = save(tmp_path / "run", {"input0": x, "output0": moved(litert(model, [x])[0], 12)})
    verdicts = [nndump.check(folder, model=model, backend=name, budget=0).verdict for name in (None, "htp", "builtin")]
    assert verdicts == ["incomplete", "noise", "different"]


def measured(device, model, tmp_path):
    """As `conform` does it, one operator at a time."""
    editor, found = open_editor(model), Measurements("npu:/home/me/core")
    for position in editor.operators:
        piece = editor.piece([position])
        (tmp_path / "piece.tflite").write_bytes(editor.cut([piece]))
        infos, random = piece.graph.bound_infos("Input"), np.random.default_rng(position)
        inputs = [Tensor.from_real(random.uniform(*info.real_range, info.shape) / 3, info) for info in infos]
        (output,) = device.run(tmp_path / "piece.tflite", inputs).outputs
        yield found, found.add(editor.main_layer(position), [each.real for each in inputs], output.real)


def test_a_device_passes_by_its_own_errors_and_its_faults_are_still_found(tmp_path):
    _, model = network(tmp_path / "m.tflite", "int16")
    device = FaultyDevice(noisy(50), backend=None)
    *_, (found, kept) = measured(device, model, tmp_path)
    assert kept
    assert found.tables["16-bit"]["Addition"].spread == pytest.approx(50, rel=0.15)
    (errors := tmp_path / "errors.json").write_bytes(found.as_json().replace("\n", "\r\n").encode("utf-8-sig"))
    result = nndump.debug(model, device, backend=str(errors), budget=0)
    assert (result.verdict, result.networks[0].backend.name) == ("noise", "npu, as measured")
    faulty = FaultyDevice(reversed_channels, noisy(50), backend=None)
    assert blamed(nndump.debug(model, faulty, backend=str(errors), budget=0)) == [1]
    assert backend_of(None).sixteen_bits == {}  # It says nothing of any other device.


def test_a_fault_is_not_measured_as_rounding(tmp_path):
    _, model = network(tmp_path / "m.tflite", "int8")
    found = list(measured(FaultyDevice(reversed_channels), model, tmp_path))
    assert [kept for _, kept in found] == [True, False, True, True]
    assert list(found[0][0].tables["8-bit"]) == ["Convolution2d", "Addition"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda listed: listed.update(schema=2), "has schema 2, and this nndump reads 1; upgrade it"),
        (lambda listed: listed.update(schema="1"), "has schema '1', .*; write it with"),
        (lambda listed: listed.pop("format"), "does not hold a device's errors"),
        (lambda listed: listed.update(more=1), "must have just the fields"),
        (lambda listed: listed.update(device=None), "its device is not one line"),
        (lambda listed: listed["errors"].update({"8-bit": []}), "its 8-bit errors are not an object"),
        (lambda listed: listed["errors"]["8-bit"].update(Mean={"spread": 9, "bias": 0}), "8-bit Mean .* no rounding"),
        (lambda listed: listed["errors"]["16-bit"].update(Mean={"spread": np.nan, "bias": 0}), "from 0 to 256"),
        (lambda listed: listed["errors"]["float16"].update(Mean={"spread": "1", "bias": 0}), "from 0 to 16"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, message, tmp_path):
    change(listed := json.loads(Measurements("npu").as_json()))
    (tmp_path / "errors.json").write_text(json.dumps(listed))
    with pytest.raises(FormatError, match=rf"errors\.json.*{message}"):
        backend_named(str(tmp_path / "errors.json"))
