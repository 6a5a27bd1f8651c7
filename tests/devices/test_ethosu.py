"""`ethosu`, in each command: the real Vela, and a stand-in for the kernel whose outputs are LiteRT's."""

import itertools
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

import nndump
from nndump.core import Tensor
from nndump.devices import Crash, Hang, Refusal, SetupError, Where, open_device
from nndump.devices.ethosu import vela
from nndump.formats.tflite.decoding import decode
from tests.tflite_builder import Builder, interpreter, litert
from tests.tflite_writer import pack, unpack

pytestmark = pytest.mark.skipif(not find_spec("ethosu"), reason="needs the extra vela")

_COMPILED = {}  # Vela takes half a second, so each model is compiled once.


@pytest.fixture
def npu(board, monkeypatch, tmp_path):
    """As `board`. The firmware looks up what Vela was given, runs that, and binds tensors by their compiled names."""
    sources, compile_model = {}, vela.compile_model

    def compiling(model, graph, accelerator, flags, timeout):
        key = model.read_bytes(), accelerator, tuple(flags)
        if key not in _COMPILED:
            _COMPILED[key] = compile_model(model, graph, accelerator, flags, timeout)
        sources[_COMPILED[key].content] = key[0]
        return _COMPILED[key]

    def compute(model, inputs, spoil):
        (tmp_path / "loaded.tflite").write_bytes(model)
        compiled, running = decode(tmp_path / "loaded.tflite"), interpreter(spoil(sources[model]))
        tensors = {each["name"]: each for each in running.get_input_details() + running.get_output_details()}
        for operand, content in zip(compiled.inputs, inputs, strict=True):
            tensor = tensors[operand.name]
            running.set_tensor(tensor["index"], np.frombuffer(content, tensor["dtype"]).reshape(tensor["shape"]))
        running.invoke()
        return [running.get_tensor(tensors[operand.name]["index"]).tobytes() for operand in compiled.outputs]

    def boot(*arguments, spoil=bytes, **keywords):
        kernel = board(*arguments, **keywords)
        kernel.compute = partial(compute, spoil=spoil)
        return kernel

    monkeypatch.setattr(vela, "compile_model", compiling)
    return boot


@pytest.fixture
def whole(tmp_path):
    """A model that runs wholly on the NPU, and its inputs."""
    net = Builder()
    x, y = net.input(1, 8, 8, 2), net.input(2)
    difference = net.op("SUB", x, y, FusedActivationFunction=0)
    model = net.save(tmp_path / "-it's whole.tflite", net.conv(difference, 5), difference, precision="int8")
    return model, net.inputs("int8")


@pytest.fixture
def split(tmp_path):
    """Its operator 1 stays on the CPU, and it lists an output twice."""
    net = Builder()
    first = net.conv(net.input(1, 4, 3, 2), 5)
    last = net.conv(net.op("REVERSE_V2", first, [1]), 3)
    return net.save(tmp_path / "split.tflite", first, first, last, precision="int8"), net.inputs("int8")


def run_once(kernel, case, **options):
    with open_device("ethosu", {"node": kernel.node, **options}) as device:
        return device.run(case[0], [Tensor(values) for values in case[1]])


def profile(kernel, path, options=(), **keywords):
    return nndump.profile(path, device="ethosu", device_options={"node": kernel.node, **dict(options)}, **keywords)


def assert_outputs(outputs, case):
    for found, expected in zip(outputs, litert(*case), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("release", ["arm 2022-06", "nxp invoke"])
def test_run_writes_a_capture_that_checks(npu, whole, tmp_path, release):
    kernel = npu(release)
    result = nndump.run(*whole, tmp_path / "out", device="ethosu", device_options={"node": kernel.node})
    assert (result.placement.where, result.warnings) == (Where.DEVICE, ())
    (request,) = nndump.open(tmp_path / "out").networks[0].requests
    assert_outputs([stored.load() for stored in request.outputs.values()], whole)
    assert nndump.check(tmp_path / "out").verdict in ("same", "noise")
    assert [op.name for op in decode(tmp_path / "loaded.tflite").operators] == ["ethos-u"]


@pytest.mark.parametrize("flags", ["", "--debug-force-legacy-core"])
def test_what_stayed_on_the_cpu(npu, split, flags):
    run = run_once(npu(), split, vela=flags)
    assert_outputs(run.outputs, split)
    assert str(run.placement).startswith("operator 1 fell back to the CPU (REVERSE_V2")


def test_operators_that_cannot_be_told_apart_are_not_guessed(tmp_path):
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.conv(net.conv(net.input(1, 4, 4, 2), 2), 2), precision="int8")
    content = unpack(model.read_bytes())
    for tensor in content.subgraphs[0].tensors:
        tensor.name = ""
    model.write_bytes(pack(content))
    before = decode(model)
    after = replace(before, operators=(replace(before.operators[0], name="ethos-u"), before.operators[1]))
    placement = vela._placement(nndump.load_graph(model), before, after, "")
    assert (placement.where, placement.on_cpu) == (Where.PARTLY, ())


def test_a_float_model_says_nothing_of_the_npu(npu, tmp_path):
    net = Builder()
    case = net.save(tmp_path / "float.tflite", net.conv(net.input(1, 4, 4, 2), 2)), net.inputs()
    assert run_once(npu(), case).placement.where is Where.CPU
    with pytest.raises(Refusal, match=r"every operator fell back to the CPU \(CONV_2D: .*Float32.*nothing to count"):
        profile(npu(), case[0])


def test_a_compiled_model_needs_no_vela(npu, whole, tmp_path, monkeypatch):
    run_once(npu(), whole)
    compiled = (tmp_path / "loaded.tflite").rename(tmp_path / "whole_vela.tflite")
    kernel = npu("arm 2020-12")
    assert_outputs(run_once(kernel, (compiled, whole[1])).outputs, whole)
    assert kernel.inferences[0].model == compiled.read_bytes()
    assert profile(npu(), compiled, model=whole[0]).macs == nndump.profile(whole[0]).macs
    with pytest.raises(nndump.NndumpError, match="is compiled by Vela, so it cannot be cut"):
        nndump.debug(compiled, device="ethosu", device_options={"node": kernel.node})
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(SetupError, match=r"Vela is not installed; pip install ethos-u-vela"):
        run_once(npu(), whole, vela="--optimise Size")


@pytest.mark.parametrize("name", ["U55-256", "U65-256", "U85-256"])
def test_vela_compiles_for_the_npu_that_is_there(npu, whole, name):
    kernel = npu(npu=name)
    run_once(kernel, whole)
    assert kernel.inferences[0].model == _COMPILED[whole[0].read_bytes(), f"ethos-{name.lower()}", ()].content


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("hang", Hang, "ethosu did not finish in 0.01 s"),
        ("error", Crash, "firmware fails on it"),
        ("reject", SetupError, "rejects the inference, as its queue is full"),
        ("abort", SetupError, "aborted, and not by nndump"),
        ("no memory", Refusal, "is too large for .*ethosu0: lacks the memory"),
    ],
)
def test_each_failure_has_its_kind(npu, whole, fault, error, message):
    kernel = npu()
    kernel.fault = fault
    with pytest.raises(error, match=message):
        run_once(kernel, whole, timeout=0.01)


def test_a_missing_cpu_kernel_is_no_crash_of_the_npu(npu, split):
    kernel = npu()
    kernel.fault = "error"
    with pytest.raises(Refusal, match="probably lacks a CPU kernel for REVERSE_V2"):
        run_once(kernel, split)


@pytest.mark.parametrize(
    ("release", "options", "message"),
    [
        ("arm 2020-12", {}, "does not say which NPU it is.*accelerator=ethos-u65-256"),
        ("arm 2022-06", {"accelerator": "u65"}, "accelerator=u65 is not valid"),
        ("arm 2022-06", {"vela": "--accelerator-config ethos-u55-32"}, "give the NPU in accelerator="),
        ("arm 2022-06", {"vela": "'open"}, "cannot be split"),
        ("arm 2022-06", {"vela": "--absent"}, "Vela refuses an option: .*unrecognized arguments: --absent"),
        ("arm 2022-06", {"vela": "--memory-mode Absent"}, "Vela refuses an option: .*Memory_Mode.Absent not found"),
        ("arm 2022-06", {"serial": "1"}, "has no option serial"),
    ],
)
def test_a_mistake_in_the_options(npu, whole, release, options, message):
    with pytest.raises(SetupError, match=message):
        run_once(npu(release), whole, **options)


def test_debug_finds_a_fault_among_more_tensors_than_the_driver_takes(npu, tmp_path):
    def flip_wide_kernels(model):
        content = unpack(model)
        for tensor in content.subgraphs[0].tensors:
            if list(tensor.shape[1:3]) == [3, 3]:
                buffer = content.buffers[tensor.buffer]
                buffer.data = np.reshape(buffer.data, tensor.shape)[:, ::-1, ::-1].ravel()
        return pack(content)

    net = Builder()
    x = net.input(1, 6, 6, 8)
    for position in range(18):
        x = net.op("REVERSE_V2", x, [1]) if position == 3 else net.conv(x, 8, 3 if position == 15 else 1)
    model = net.save(tmp_path / "deep.tflite", x, precision="int8")
    kernel = npu("nxp invoke", spoil=flip_wide_kernels)
    result = nndump.debug(model, device="ethosu", device_options={"node": kernel.node})
    assert [finding.layer.operator for finding in result.findings] == [15]
    assert "operator 3 fell back to the CPU" in result.placement


def test_profile_merges_the_inferences_of_a_run(cli, npu, whole):
    kernel = npu()
    kernel.cycles = itertools.count(90_000).__next__
    arguments = ["profile", whole[0], "--device", "ethosu", "--device-option", f"node={kernel.node}", "--runs", "2"]
    found = cli(*arguments, "--json").json
    assert (found["format"], found["npu"], found["driver"], found["warnings"]) == ("ethosu", "U65", "arm-2022", [])
    assert [run["warmup"] for run in found["runs"]] == [True, False, False]
    assert [run.get("inference_cycles") for run in found["runs"]] == [None, [90_001, 90_002], [90_003, 90_004]]
    counted = {each["name"]: each["value"] for each in found["runs"][1]["counters"]}
    assert list(counted.values()) == [kernel.count(event) for event in (5, 6, 40, 45, 62, 67)]
    derived = found["summary"]["derived"]
    assert derived["active_share"] == pytest.approx(counted["NPU_ACTIVE"] / 90_003)
    assert derived["mac_efficiency"] == pytest.approx(8 * 8 * 5 * 18 / (256 * counted["NPU_ACTIVE"]))
    assert "AXI1_WR_DATA_BEAT_WRITTEN" in cli(*arguments).stdout


@pytest.mark.parametrize(
    ("release", "name", "events", "groups"),
    [
        ("nxp 2023", "U65-256", ["npu_idle", "ETHOSU_PMU_NPU_IDLE", 62], [[2, 62]]),
        ("arm 2020-12", "U65-256", ["AXI1_RD_DATA_BEAT_RECEIVED"], [[53]]),
        ("arm 2022-06", "U65-256", "all", [list(range(first, min(first + 4, 74))) for first in range(1, 74, 4)]),
        ("arm 2022-06", "U85-256", range(101, 111), [list(range(101, 109)), [109, 110]]),
    ],
)
def test_events_are_numbered_and_grouped_for_the_board(npu, whole, release, name, events, groups):
    kernel = npu(release, name)
    timing = profile(kernel, whole[0], {"accelerator": f"ethos-{name}"}, events=events, runs=1, inputs=whole[1])
    assert [list(filter(None, each.events)) for each in kernel.inferences] == [[], *groups]
    asked = [event for group in groups for event in group]
    assert [(each.event, each.value) for each in timing.counters] == [(event, kernel.count(event)) for event in asked]
    assert kernel.inferences[-1].inputs == [values.tobytes() for values in whole[1]]


def test_profile_says_what_the_counts_leave_out(npu, split, whole):
    timing = profile(npu(), split[0], runs=1)
    assert "operator 1 fell back" in timing.warnings[0]
    assert "in 2 parts, and Arm's firmware may report only the last" in timing.warnings[1]
    assert timing.macs is None
    assert "is really" in profile(npu("arm 2021-08"), whole[0], runs=1).warnings[0]
    for cycles, words in (([0], "stayed at 0"), ([100, 200], "over a tenth"), ([2**32], "may have wrapped")):
        kernel = npu()
        kernel.cycles = itertools.cycle(cycles).__next__
        assert words in profile(kernel, whole[0], runs=1).warnings[0]


def test_two_models_are_compared_on_the_board(npu, whole, split):
    kernel = npu()
    kernel.cycles = lambda: len(kernel.inferences[-1].inputs) * 1000
    assert profile(kernel, whole[0], against=split[0], fail_over=50, runs=1).against.failed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "ethosu", "--event", "NPU_ACTIV"], "is not an event; try NPU_ACTIVE"),
        (["--device", "ethosu", "--event", "5,74"], "ids go from 1 to 73"),
        (["--device", "replay"], "replay: has no counters"),
        (["--event", "5"], "pass --device too"),
    ],
)
def test_a_mistake_in_profiles_arguments(cli, npu, whole, arguments, message):
    node = ["--device-option", f"node={npu().node}"] if "ethosu" in arguments else []
    result = cli("profile", whole[0], *arguments, *node)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
