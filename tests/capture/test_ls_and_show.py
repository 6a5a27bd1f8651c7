import json

import numpy as np
import pytest
from PIL import Image

from tests.capture.directories import request, write_dump
from tests.paths import SAMPLES

NAN_COLOR, MISSING_COLOR = (0xE6, 0x00, 0x9E), (0x9A, 0xA5, 0xB1)


def colors(path):
    with Image.open(path) as image:
        return {color for _, color in image.getcolors(2**24)}


def test_ls_sets_the_warmup_apart(cli):
    (network,) = cli("ls", SAMPLES / "legacy", "--json").json["networks"]
    assert (network["warmup"]["number"], [request["number"] for request in network["requests"]]) == (0, [1, 2, 3])
    assert "warm-up   request 0" in cli("ls", SAMPLES / "legacy").stdout


def test_ls_stays_short_for_many_requests(tmp_path, cli):
    for number in range(1, 400, 2):
        request(tmp_path, f"0_{number}", 2)
        (tmp_path / f"0_{number}.dump_Output0.dump").write_text("")
    output = cli("ls", tmp_path).stdout
    assert "399 (200 in all)" in output
    assert "and 170 more" in output
    assert len(output.splitlines()) < 45


def test_names_cannot_drive_the_terminal(tmp_path, cli):
    np.save(tmp_path / "\x1b[2J[red].npy", np.ones(2))
    assert "\\x1b[2J[red]" in cli("ls", tmp_path).stdout


def test_statistics_are_in_real_units(cli):
    shown = cli("show", SAMPLES / "int8/0_1.dump_Output0.dump", "--json").json
    real = (np.array([-122, -94, -116, -108, -127, -124, -127, -125, -112, 32]) + 128) / 256
    expected = {"min": real.min(), "max": real.max(), "mean": real.mean(), "std": real.std()}
    assert shown["statistics"] == pytest.approx(expected | {"zeros": 0, "nan": 0, "inf": 0})
    assert (shown["dtype"], shown["inferred"], shown["quantization"]["zero_point"]) == ("QAsymmS8", False, -128)
    for bin in shown["histogram"]:
        assert bin["count"] == np.count_nonzero((bin["low"] <= real) & (real <= bin["high"]))


def test_missing_elements_are_no_values(tmp_path, cli):
    path = tmp_path / "cut.dump"
    write_dump(path, [[1.5, np.nan, np.inf, 4, 5.25, 6]])
    path.write_text(path.read_text().partition(".25")[0])
    result = cli("show", path, "--json", "-o", tmp_path / "cut.png")
    assert (result.json["missing"], result.json["inferred"], result.json["statistics"]["max"]) == (2, True, 4)
    assert (result.json["statistics"]["nan"], result.json["statistics"]["inf"]) == (1, 1)
    assert "ends after 4 of 6" in result.stderr
    assert "1.5 nan inf 4 ? ?" in cli("show", path).stdout
    assert {NAN_COLOR, MISSING_COLOR} <= colors(tmp_path / "cut.png")


@pytest.mark.parametrize(
    "array",
    [
        np.float32(3),
        np.full((2, 3), np.nan),
        np.array([-1.7e308, 1.7e308]),
        np.array([1, 1 + 2e-16]),
        np.array([True, False]),
        np.array([-(2**62), 2**62]),
        np.arange(1009, dtype=np.int32),
        np.ones((2, 1, 1, 7), np.float16),
        np.ones((2, 2, 2, 2, 90), np.uint8),
        np.ones((5000, 2), np.int8),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_any_tensor_is_shown_and_drawn(tmp_path, cli, array):
    np.save(tmp_path / "x.npy", array)
    assert cli("show", tmp_path / "x.npy").exit_code == 0
    result = cli("show", tmp_path / "x.npy", "-o", tmp_path / "x.png", "--json")
    assert sum(bin["count"] for bin in result.json["histogram"]) == np.isfinite(array).sum()
    assert not result.stderr
    with Image.open(tmp_path / "x.png") as image:
        assert max(image.size) < 3000


def test_channels_first_draws_the_same_tiles(tmp_path, cli):
    array = np.random.default_rng(0).normal(size=(1, 4, 5, 3))
    pictures = []
    for name, values, options in (("a", array, ()), ("b", array.transpose(0, 3, 1, 2), ("--nchw",))):
        np.save(tmp_path / f"{name}.npy", values)
        cli("show", tmp_path / f"{name}.npy", "-o", tmp_path / f"{name}.png", *options)
        with Image.open(tmp_path / f"{name}.png") as image:
            pictures.append(np.asarray(image)[60:])
    np.testing.assert_array_equal(*pictures)


def test_thinning_hides_no_nan(tmp_path, cli):
    array = np.zeros((9, 5000), np.float32)
    array[1, 1] = np.nan
    np.save(tmp_path / "x.npy", array)
    cli("show", tmp_path / "x.npy", "-o", tmp_path / "x.png")
    with Image.open(tmp_path / "x.png") as image:
        assert {NAN_COLOR, (0, 0, 0)} & {color for _, color in image.crop((0, 120, 40, 140)).getcolors()}


def test_a_record_is_picked_and_typed_by_its_network(cli):
    log = SAMPLES / "int8/layers.log"
    assert len(cli("show", log, "--json").json["tensors"]) == 69
    record = cli("show", log, "--layer", 46, "--iteration", 1, "--json").json
    dump = cli("show", SAMPLES / "int8/0_2.dump_Output0.dump", "--json").json
    assert (record["guid"], record["statistics"], record["dtype"]) == (46, dump["statistics"], "QAsymmS8")


def test_an_archive_a_raw_file_a_model_and_a_logcat(tmp_path, cli):
    np.savez(tmp_path / "x.npz", a=np.ones(2), b=np.zeros(3))
    assert cli("show", tmp_path / "x.npz", "--layer", "b", "--json").json["shape"] == [3]
    (tmp_path / "x.raw").write_bytes(bytes([10, 20]))
    assert cli("show", tmp_path / "x.raw", "--dtype", "uint8", "--scale", 0.5, "--json").json["statistics"]["max"] == 10
    assert "DepthwiseConvolution2d" in cli("show", SAMPLES / "int8/0_network.armnn").stdout
    lines = ["1 input(s), 1 operation(s), 1 output(s), 2 operand(s)", "Inputs: {1, 4} TENSOR_FLOAT32, "]
    lines += ["Operations: RELU, ", "Outputs: {1, 4} TENSOR_FLOAT32, "]
    (tmp_path / "logcat.txt").write_text("".join(f"V/ArmnnDriver( 77): {line}\n" for line in lines))
    assert "RELU" in cli("show", tmp_path / "logcat.txt").stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["int8"], "nndump ls"),
        (["int8/absent.dump"], "absent.dump"),
        (["int8/0_profiling.json"], "nndump profile"),
        (["int8/layers.log", "--layer", "conv"], "nothing with the guid or name conv"),
        (["int8/layers.log", "--iteration", "9"], "no record"),
        (["int8/layers.log", "-o", "x.png"], "--layer"),
        (["int8/0_network.armnn", "-o", "x.png"], "nndump graph"),
        (["int8/0_1.dump_Input0.dump", "-o", "x.npy"], "nndump convert"),
    ],
)
def test_mistakes_are_told_the_way_out(cli, arguments, complaint):
    result = cli("show", SAMPLES / arguments[0], *arguments[1:])
    assert (result.exit_code, complaint in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("case", "source", "key"),
    [
        ("debug_stdout_operands_swapped", "stdout.log", "records"),
        ("debug_stdout_operands_swapped", "serial_console.log", "records"),
        ("layer_files_fp16_overflow", "ArmNNIntermediateLayerOutputs", "records_in_execution_order"),
    ],
)
def test_reported_layer_values(shared, cli, case, source, key):
    expected = json.loads((shared / "reports" / case / "expected.json").read_text())["expect"][key]
    shown = cli("show", shared / "reports" / case / source, "--json").json["tensors"]
    for want, got in zip(expected, shown, strict=True):
        values = [None if isinstance(value, str) else value for value in want.pop("values_row_major")]
        assert (got | want, got["first_values"]) == (got, values)


@pytest.mark.parametrize(
    ("case", "key", "file"),
    [
        ("dump_input_layout", "device_input", "1_1.dump_Input0.dump"),
        ("dump_resize_align_corners", "device_output", "1_1.dump_Output0.dump"),
        ("dump_same_input_every_request", "device_input", "1_11.dump_Input0.dump"),
    ],
)
def test_reported_dumps(shared, cli, case, key, file):
    expected = json.loads((shared / "reports" / case / "expected.json").read_text())["expect"]
    shown = cli("show", shared / "reports" / case / "device" / file, "--json").json
    assert shown["shape"] == expected[key]["shape"]
    assert shown["first_values"] == pytest.approx(expected[key]["values_row_major"])
    (network,) = cli("ls", shared / "reports" / case / "device", "--json").json["networks"]
    assert [request["number"] for request in network["requests"]] == expected.get("requests", [1])
