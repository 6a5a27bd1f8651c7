"""Reproducers and workarounds, each checked with LiteRT and the device itself, and not with nndump's own judgement."""

from dataclasses import replace

import numpy as np
import pytest

import nndump
from nndump.devices import Crash, Placement, Run
from nndump.formats.models import read_graph
from nndump.replay.executor import input_ports, replay
from tests.analysis.debugging.device import FaultyDevice, Program
from tests.analysis.debugging.models import (
    ignored_stride,
    is_depthwise,
    is_dilated,
    named,
    raising,
    residual,
    scrambled,
)
from tests.paths import SAMPLES
from tests.tflite_builder import litert

MODEL = SAMPLES / "residual_int8.tflite"
IMAGE = np.random.default_rng(7).integers(-128, 128, (1, 12, 12, 3)).astype(np.int8)


def on(device, model, inputs):
    return [tensor.data for tensor in device.run(model, list(map(nndump.Tensor, inputs))).outputs]


def steps_apart(one, other):
    return np.abs(one.astype(int).ravel() - other.astype(int).ravel()).max()


def reproduced(folder, device):
    """Holds a reproducer against its own files, and gives its operators."""
    model, inputs = folder / "model.tflite", [np.load(path) for path in sorted(folder.glob("input*.npy"))]
    expected, actual = np.load(folder / "expected/output0.npy"), np.load(folder / "output0.npy")
    assert steps_apart(litert(model, inputs)[0], expected) <= 1 < steps_apart(actual, expected)
    np.testing.assert_array_equal(on(device, model, inputs)[0], actual)
    return Program.parse(model.read_bytes()).operators


def worked_around(result, device, model=MODEL, inputs=(IMAGE,)):
    assert steps_apart(on(device, result.workaround, inputs)[0], litert(model, inputs)[0]) <= 2
    return dict(result.rewrites)


def test_the_reproducer_is_tiny_and_has_nothing_of_the_model(tmp_path):
    device = FaultyDevice(ignored_stride)
    result = nndump.debug(MODEL, device, IMAGE, tmp_path)
    (finding,) = result.findings
    assert finding.reproducer == tmp_path / "operator_4"
    (op,) = reproduced(finding.reproducer, device)
    assert (op.inputs[0].data.size, op.inputs[1].data.size, op.inputs[2].data.any()) == (3, 1, False)
    content = b"".join(path.read_bytes() for path in finding.reproducer.glob("*.*"))
    assert not [layer.name for layer in read_graph(MODEL) if layer.name and layer.name.encode() in content]
    assert "stride (2, 2)" in (finding.reproducer / "README.md").read_text()
    assert worked_around(result, device) == {4: "a 1x1 max pool takes the stride"}


def test_a_size_that_the_fault_needs_is_kept(tmp_path):
    def beyond_a_block(step):
        if not is_depthwise(step) or step.right.shape[3] <= 8:
            return None
        return np.concatenate([step.right[..., :8], ~step.right[..., 8:]], 3)

    device = FaultyDevice(beyond_a_block)
    result = nndump.debug(MODEL, device, output=tmp_path, budget=0)
    (op,) = reproduced(tmp_path / "operator_2", device)
    assert op.inputs[0].data.shape == (1, 1, 1, 9)
    assert op.options["fusedActivationFunction"] == 0
    assert "half of its channels" in worked_around(result, device)[2]


def test_a_fault_that_needs_the_users_weights_has_no_synthetic_reproducer(tmp_path):
    weights = Program.parse(MODEL.read_bytes()).operators[7].inputs[1].data
    device = FaultyDevice(scrambled(lambda step: is_dilated(step) and np.array_equal(step.op.inputs[1].data, weights)))
    result = nndump.debug(MODEL, device, output=tmp_path / "secret", budget=0)
    assert result.findings[0].reproducer is None
    assert {path.name for path in (tmp_path / "secret").iterdir()} == {"workaround.tflite", "WHAT_TO_SEND.md"}
    assert "pass --no-synthetic" in result.warnings[0]

    result = nndump.debug(MODEL, device, output=tmp_path / "open", synthetic=False, budget=0)
    assert len(reproduced(result.findings[0].reproducer, device)) == 1
    assert not result.reproducers[result.findings[0].reproducer].synthetic


def test_parameters_lose_their_names_too(tmp_path):
    result = nndump.debug(MODEL, FaultyDevice(scrambled(named("MEAN"))), output=tmp_path, budget=0)
    assert b"constant_" in MODEL.read_bytes()
    assert b"constant_" not in (tmp_path / "operator_9/model.tflite").read_bytes()
    assert "depthwise" in result.rewrites[9]


def test_a_crash_has_a_reproducer_without_an_output(tmp_path):
    device = FaultyDevice(raising(Crash("it dies"), is_dilated))
    result = nndump.debug(MODEL, device, output=tmp_path)
    folder = result.findings[0].reproducer
    with pytest.raises(Crash):
        on(device, folder / "model.tflite", [np.load(folder / "input0.npy")])
    assert not (folder / "output0.npy").exists()
    assert "dilation" in worked_around(result, device)[7]


def test_fused_operators_stay_together_in_the_reproducer_and_apart_in_the_workaround(tmp_path):
    device = FaultyDevice(scrambled(lambda step: step.op.name == "TANH" and "CONV_2D" in step.fused_with))
    result = nndump.debug(MODEL, device, output=tmp_path, budget=0)
    assert [op.name for op in reproduced(result.findings[0].reproducer, device)] == ["CONV_2D", "TANH"]
    assert len(worked_around(result, device)) == 1
    assert (result.mending.operators, result.mending.macs) == (1, 0)


def test_float_is_the_last_resort(tmp_path):
    device = FaultyDevice(scrambled(lambda step: step.op.name == "TANH" and step.op.outputs[0].scales))
    assert worked_around(nndump.debug(MODEL, device, output=tmp_path, budget=0), device) == {8: "it runs in float"}


@pytest.mark.parametrize(
    "traits",
    [{"faults": [scrambled(named("MAX_POOL_2D"))]}, {"on_cpu": lambda step: not step.op.outputs[0].scales}],
    ids=["is wrong too", "falls back"],
)
def test_no_workaround_is_written_that_the_device_does_not_pass(tmp_path, traits):
    quantized_pool = scrambled(lambda step: step.op.name == "MAX_POOL_2D" and step.op.outputs[0].scales)
    device = FaultyDevice(quantized_pool, *traits.get("faults", ()), on_cpu=traits.get("on_cpu"))
    result = nndump.debug(MODEL, device, output=tmp_path, budget=0)
    assert result.workaround is None
    assert {path.name for path in tmp_path.iterdir()} == {"operator_6", "WHAT_TO_SEND.md"}
    assert result.warnings == ("there is no workaround: no rewrite of operator 6 passes on the device.",)


def test_a_rewrite_that_passes_alone_must_pass_in_the_model(tmp_path):
    def pool_after_convolution(step):
        return step.op.options.get("filterHeight") == 1 and len(step.program.operators) > 5

    def in_integers(step):
        return ignored_stride(step) if step.op.outputs[0].scales and step.right.shape[-1] == 12 else None

    device = FaultyDevice(in_integers, scrambled(pool_after_convolution))
    result = nndump.debug(MODEL, device, output=tmp_path, budget=0)
    assert "half of its channels" in worked_around(result, device)[4]


def _mirrored(layer):
    top, bottom, left, right = layer.params["padding"]
    return bottom, top, right, left


def test_an_armnn_model_is_cut_reduced_and_rewritten(tmp_path):
    class Mirroring:
        """Replay, with the padding of a strided convolution on the wrong side."""

        name, backend, timeout = "mirroring", None, 60.0

        def run(self, model, inputs):
            graph = read_graph(model)
            strided = [layer for layer in graph if "weights" in layer.weights and layer.params.get("stride") == (2, 2)]
            mirrored = [replace(one, params={**one.params, "padding": _mirrored(one)}) for one in strided]
            given = input_ports(graph, {index: tensor.real for index, tensor in enumerate(inputs)})
            values = replay(graph.replacing(*mirrored), given).values
            ports = [layer.inputs[0] for layer in graph.outputs]
            return Run(tuple(nndump.Tensor.from_real(values[port], graph.info(port)) for port in ports), Placement())

    model = SAMPLES / "stock_bad_kernel/0_network.armnn"
    result = nndump.debug(model, Mirroring(), SAMPLES / "stock_bad_kernel", tmp_path)
    assert result.findings
    for finding in result.findings:
        assert (finding.cause, finding.layer.candidate.params["stride"]) == ("parameters", (2, 2))
        assert (finding.reproducer / "model.armnn").stat().st_size < 2000
        written, own = (finding.reproducer / "model.armnn").read_bytes(), finding.layer.candidate
        assert own.weights["weights"].data.tobytes()[:8] not in written
        assert not own.name or own.name.encode() not in written
    assert result.workaround == tmp_path / "workaround.armnn"
    assert nndump.debug(result.workaround, Mirroring()).verdict == "same"


def test_an_operator_that_cannot_be_judged_alone_does_not_bar_a_workaround(tmp_path):
    def when_exposed(step):
        return step.op.name == "TANH" and any(step.op.outputs[0] is output for output in step.program.outputs)

    model, device = residual(tmp_path / "m.tflite", "float32"), FaultyDevice(ignored_stride, on_cpu=when_exposed)
    result = nndump.debug(model, device, output=tmp_path / "out", budget=0)
    assert result.workaround
    tanh = [op.name for op in Program.parse(result.workaround.read_bytes()).operators].index("TANH")
    assert any(f"its operator {tanh} could not be cut out and run alone" in warning for warning in result.warnings)


def test_an_error_too_large_for_rounding_bars_a_workaround_whose_outputs_pass(tmp_path):
    def astray(step):
        if step.op.name != "FULLY_CONNECTED":
            return None
        values = step.right.copy()
        values.flat[values.argmin()] += 2 if len(step.program.outputs) > 1 else 1
        return values

    result = nndump.debug(MODEL, FaultyDevice(ignored_stride, astray), output=tmp_path / "out", budget=0)
    assert [finding.layer.operator for finding in result.findings] == [4]
    assert not result.workaround
