"""Replay against what Arm NN 20.08's CpuRef backend computed."""

import json
from pathlib import Path

import numpy as np
import pytest

from nndump.capture.scan import scan
from nndump.core import DataType, Layer, Port, Quantization, Tensor, TensorInfo
from nndump.replay.executor import replay
from tests.paths import SAMPLES

CASES = [json.loads(line) for line in Path(__file__).with_name("armnn_cases.jsonl").read_text().splitlines()]


def tensor(stored):
    dtype = DataType(stored["dtype"])
    quantization = Quantization.per_tensor(stored["scale"], stored["zero_point"]) if stored["scale"] else None
    return Tensor(np.array(stored["data"], dtype.numpy).reshape(stored["shape"]), TensorInfo(None, dtype, quantization))


def assert_close(ours, theirs, relative):
    if quantization := theirs.info.quantization:
        steps = np.abs(ours - theirs.real) / quantization.scales[0]
        assert steps.max() < 1.01
        return int(np.count_nonzero(steps > 0.5))
    np.testing.assert_allclose(ours, theirs.real, rtol=relative, atol=1e-5)
    return 0


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['type']}-{case['output']['dtype']}")
def test_single_layers(case):
    expected = tensor(case["output"])
    weights = {name: tensor(stored) for name, stored in case["weights"].items()}
    layer = Layer(1, case["type"], "", (Port(0),), (expected.info,), case["params"], weights)
    result = replay([layer], {Port(0): tensor(case["input"]).real})
    assert not result.unsupported
    assert_close(result.values[Port(1)], expected, 2 * expected.dtype.epsilon)


def ties_broken_otherwise(directory):
    """Replay each layer from its logged inputs."""
    (network,) = scan(directory).networks
    logged = {port: stored.load() for port, stored in network.requests[0].layers.items()}
    given = {port: values.real for port, values in logged.items()}
    layers = [layer for layer in network.graph if layer.inputs and layer.outputs]
    assert len(layers) >= 5
    ours = {layer.id: replay([layer], given).values[Port(layer.id)] for layer in layers}
    return sum(assert_close(ours[layer.id], logged[Port(layer.id)], 2e-3 if layer.half else 1e-4) for layer in layers)


@pytest.mark.parametrize("sample", ["float", "int8", "int8_bad_scales"])
def test_every_layer_of_a_logged_run(sample):
    assert ties_broken_otherwise(SAMPLES / sample) == 0


@pytest.mark.parametrize("case", ["noise_fp16", "noise_uint8_vs_int8", "random_healthy_f32_u8", "fault_nchw_hidden"])
def test_every_layer_of_shared_runs(shared, case):
    assert ties_broken_otherwise(shared / "runs" / case / "candidate") == 0
