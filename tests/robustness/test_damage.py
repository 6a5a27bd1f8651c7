"""Damaged files, through the commands. The `cli` fixture fails on a traceback or "a bug in nndump"."""

import math
import random
import struct

import numpy as np
import pytest

import nndump
from tests.paths import SAMPLES
from tests.robustness.captures import copied
from tests.tflite_builder import Builder
from tests.tflite_writer import pack, unpack

DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "mislabelled": lambda data: (SAMPLES / "int8/0_profiling.json").read_bytes(),
}
ODD_WORDS = [struct.pack("<I", word) for word in (0, 2, 7, 2**16, 2**31 - 1, 2**32 - 1)]
ODD_WORDS += [struct.pack("<f", real) for real in (math.nan, math.inf, -1, 1e-45, 3e38)]


@pytest.fixture
def small(tmp_path):
    """A quantized model, and a directory with two requests to it."""
    net = Builder()
    output = net.dense(net.pool(net.conv(net.input(1, 4, 4, 2), 3, activation="RELU")), 3)
    model = net.save(tmp_path / "small.tflite", output, precision="int8")
    requests = [net.inputs("int8", seed=seed) for seed in (1, 2)]
    loaded, recorder = nndump.load_model(model), nndump.Recorder(tmp_path / "good")
    recorder.rename(recorder.export(loaded.graph), 0)
    for inputs in requests:
        recorder.dump(0, inputs, loaded.run(*inputs))
    return model, tmp_path / "good"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["0_1.dump_Input0.dump", "0_1.dump_Output0.dump", "0_network.armnn"])
def test_a_bad_file_is_named_and_bars_a_pass(cli, small, name, damage):
    _, directory = small
    assert cli("check", directory).exit_code == 0
    (directory / name).write_bytes(DAMAGE[damage]((directory / name).read_bytes()))
    checked, compared = cli("check", directory, "--json"), cli("diff", directory, directory, "--json")
    for result in (checked, compared):
        assert result.json["verdict"] == "incomplete"
        assert any(name in warning for warning in result.json["warnings"])
    assert {row["verdict"] for row in compared.json["tensors"] if row["request"] == 2} == {"same"}


def loadable_mutant(source, path, seed):
    """Odd values in place of small integers and scales, which is where shapes and parameters are."""
    choose, original = random.Random(seed), source.read_bytes()
    words = np.frombuffer(original, "<u4", len(original) // 4)
    places = 4 * np.flatnonzero((words < 9) | ((words > 0x38000000) & (words < 0x40000000)))
    while True:
        data = bytearray(original)
        for place in choose.sample(places.tolist(), 3):
            data[place : place + 4] = choose.choice(ODD_WORDS)
        path.write_bytes(data)
        try:
            return nndump.load_graph(path)
        except nndump.FormatError:
            continue


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(8))
def test_a_mutated_model_that_still_loads(cli, small, tmp_path, seed):
    tflite, good = small
    source = tflite if seed % 2 else good / "0_network.armnn"
    directory = tmp_path / "bad"
    directory.mkdir()
    for dump in good.glob("*.dump"):
        (directory / dump.name).write_bytes(dump.read_bytes())
    model = directory / f"0_network{source.suffix}"
    loadable_mutant(source, model, seed)
    for arguments in (
        ("show", model),
        ("graph", model, "-o", tmp_path / "g.dot"),
        ("run", model, "-i", good, "-o", tmp_path / "out"),
        ("check", directory, "--budget", 5, "--html", tmp_path / "check.html"),
        ("diff", good, directory, "--budget", 5),
    ):
        result = cli(*arguments, "--json")
        assert result.json or (result.exit_code, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("scale", [math.nan, math.inf, -1])
def test_an_impossible_scale(cli, tmp_path, scale):
    model = copied("int8", tmp_path / "dump") / "0_network.armnn"
    model.write_bytes(model.read_bytes().replace(struct.pack("<f", 1 / 256), struct.pack("<f", scale)))
    result = cli("check", model.parent)
    assert (result.exit_code, "scale is negative or not finite" in result.stderr) == (2, True)


def test_a_model_that_kills_litert(cli, tmp_path):
    """LiteRT follows a null pointer where a needed input is marked as left out."""
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.op("STRIDED_SLICE", net.input(4), [0], [2], [1]))
    np.save(tmp_path / "x.npy", net.inputs()[0])
    content = unpack(model.read_bytes())
    content.subgraphs[0].operators[0].inputs = [0, 1, 2, -1]
    model.write_bytes(pack(content))
    result = cli("run", model, "-i", tmp_path / "x.npy", "-o", tmp_path / "out")
    assert (result.exit_code, "LiteRT crashes on it" in result.stderr) == (2, True)


def test_a_damaged_line_in_a_dot_is_named(cli, tmp_path):
    lines = (SAMPLES / "int8/0_networkgraph.dot").read_bytes().splitlines(keepends=True)
    (tmp_path / "a.dot").write_bytes(b"".join([*lines[:9], b"12 [la\0\xff\n", *lines[9:]]))
    assert "a.dot, line 10: cannot be read: it is neither" in cli("show", tmp_path / "a.dot").stderr


SAVERS = {
    "output0.npy": np.save,
    "output0.npz": lambda path, values: np.savez_compressed(path, output0=values),
    "output0.bin": lambda path, values: values.tofile(path),
    "output0.csv": lambda path, values: np.savetxt(path, values, "%d", ",", header="a,b,c", comments=""),
    "output0.json": lambda path, values: path.write_text(str(values.tolist())),
}


@pytest.mark.filterwarnings("ignore::nndump.NndumpWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", SAVERS)
def test_a_mutated_tensor_file_passes_only_with_its_values(small, tmp_path, name):
    model, directory = small
    request = nndump.open(directory).networks[0].requests[0]
    path, right = tmp_path / "plain" / name, request.outputs[0].load().data
    path.parent.mkdir()
    np.save(path.parent / "input0.npy", request.inputs[0].load())
    SAVERS[name](path, right)
    assert nndump.check(path.parent, model=model).verdict == "same"
    whole, choose, stopped = path.read_bytes(), random.Random(name), 0
    for _ in range(50):
        data, at = bytearray(whole), choose.randrange(len(whole))
        data[at : at + choose.choice((0, 1, 4, len(whole)))] = choose.choice([b"", choose.randbytes(1), *ODD_WORDS])
        path.write_bytes(data)
        result = nndump.check(path.parent, model=model, budget=0)
        if result.verdict == "same":
            assert result.tensors[0].candidate.load().real.tolist() == request.outputs[0].load().real.tolist(), data
        elif result.verdict == "incomplete":
            assert any("utput0" in warning for warning in result.warnings), data
            stopped += 1
    assert stopped > 5
