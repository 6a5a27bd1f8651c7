"""`run --device` writes an ordinary capture."""

import numpy as np
import pytest

import nndump
from tests.devices.test_litert import with_lrn
from tests.tflite_builder import Builder, litert


def backends(directory):
    (network,) = nndump.open(directory).networks
    return [layer.backend for layer in network.graph if layer.operator]


def test_the_capture_has_the_devices_outputs_and_its_backend(cli, tmp_path):
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.conv(net.conv(net.input(1, 8, 8, 3), 4), 5), precision="int8")
    requests = [net.inputs("int8", seed=seed) for seed in range(2)]
    np.save(tmp_path / "x.npy", np.stack([x for (x,) in requests]))
    out = tmp_path / "out"
    result = cli("run", model, "-i", tmp_path / "x.npy", "-o", out, "--device", "litert:builtin", "--layers", "--json")
    assert (result.json["engine"], result.json["backend"], result.stderr) == ("litert:builtin", "builtin", "")
    assert result.json["placement"]["where"] == "device"
    assert backends(out) == ["builtin", "builtin"]
    for request, inputs in zip(nndump.open(out).networks[0].requests, requests, strict=True):
        np.testing.assert_array_equal(request.outputs[0].load(), litert(model, inputs, optimized=True)[0])
        assert len(request.layers) == 3
    assert cli("check", out).exit_code == 0


def test_what_fell_back_is_said_and_recorded(tmp_path):
    net, model = with_lrn(tmp_path / "m.tflite")
    result = nndump.run(model, net.inputs(), tmp_path / "out", device="litert:xnnpack")
    assert result.warnings == (f"{model}: on litert:xnnpack, operator 1 fell back to the CPU.",)
    assert backends(tmp_path / "out") == ["xnnpack", "builtin", "xnnpack"]


def test_the_gpus_real_fault_shows_in_check(gpu, tmp_path):
    """LiteRT 2.4.1's accelerator ignores the stride of an int8 1x1 convolution. A release that mends it must pass."""
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.conv(net.input(1, 8, 8, 16), 32, 1, stride=2), precision="int8")
    nndump.run(model, net.inputs("int8"), tmp_path / "out", device="litert:gpu")
    assert backends(tmp_path / "out") == ["gpu"]
    found = nndump.load(tmp_path / "out/0_1.dump_Output0.dump").data.astype(int)
    wrong = np.abs(found - litert(model, net.inputs("int8"))[0]).max() > 2
    assert (nndump.check(tmp_path / "out").verdict == "different") == wrong


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "exec:false"], "exec:false fails on it (exit status 1)."),
        (["--device", "exec:true", "--layers"], "`nndump debug` gets them"),
        (["--device", "litert:xnnpack", "--layers"], "`nndump debug` gets them"),
        (["--device", "litert:xnnpack", "--profile"], "--profile times only replay"),
        (["--device-option", "serial=1"], "replay: has no option serial"),
        (["--device-option", "serial"], "give KEY=VALUE"),
    ],
)
def test_a_failure_is_one_line_and_leaves_nothing(cli, tmp_path, arguments, message):
    net, model = with_lrn(tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", net.inputs()[0])
    result = cli("run", model, "-i", tmp_path / "x.npy", "-o", tmp_path / "out", *arguments)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
