import json
import random

import pytest
from rich.console import Console

from nndump.formats.logcat import read_summaries
from nndump.nnapi import Hal, ModelSummary, Operand, OperandType, OperationType, model_summary, parse_model_summary
from nndump.report.logcat import summaries_json, summaries_text
from nndump.report.strict_json import plain

MODEL = ModelSummary.of(
    [Operand(OperandType.TENSOR_QUANT8_ASYMM, (1, 0), 0.5), Operand(OperandType.INT32)],
    [OperationType.PAD_V2, 25],
    [Operand(OperandType.TENSOR_FLOAT32, (2,))],
    7,
)
OTHER = ModelSummary.of([Operand(0x10001, (3,))], [0x10002, 999], [Operand(77)], 4)
EXECUTE = "ArmnnPreparedModel_1_3::execute(): "
THREADTIME = "03-01 10:00:00.123   811   {} V ArmnnDriver: "


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "log.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_summaries(tmp_path / "log.txt")

    return read


def logged(prefix, model, hal=Hal.V1_3):
    return [prefix + line for line in (EXECUTE + model_summary(model, hal=hal)).splitlines(keepends=True)]


def test_both_styles_are_written_as_the_driver_does():
    head = "2 input(s), 2 operation(s), 1 output(s), 7 operand(s) \n"
    assert model_summary(MODEL) == head + (
        "Inputs: {1, 0} TENSOR_QUANT8_ASYMM, {} INT32, \nOperations: PAD_V2, SOFTMAX, \nOutputs: {2} TENSOR_FLOAT32, \n"
    )
    assert model_summary(MODEL, hal=Hal.SUPPORT_LIBRARY) == head + (
        "Inputs: operand dimensions: [ 1 0 ] operand type: TENSOR_QUANT8_ASYMM, "
        "operand dimensions: [ ] operand type: INT32, \nOperations: PAD_V2, SOFTMAX, \n"
        "Outputs: operand dimensions: [ 2 ] operand type: TENSOR_FLOAT32, \n"
    )
    assert "Extension OperationType 65538, OperationType{999}, " in model_summary(OTHER, hal=Hal.SUPPORT_LIBRARY)


@pytest.mark.parametrize("hal", [Hal.V1_3, Hal.SUPPORT_LIBRARY])
@pytest.mark.parametrize("model", [MODEL, OTHER])
def test_a_summary_cut_anywhere_keeps_only_whole_items(model, hal):
    text = model_summary(model, hal=hal)
    assert parse_model_summary(text) == model
    for end in range(text.index("\n"), text.rindex(",")):
        cut = parse_model_summary(text[:end])
        assert cut.truncated
        for name in ("inputs", "operations", "outputs"):
            kept = getattr(cut, name) or ()
            assert kept == getattr(model, name)[: len(kept)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("prefix", ["", THREADTIME.format(815), "I/arm-armnn-sl(  811): ", "> V/ArmnnDriver: "])
def test_log_styles_read_alike(read, prefix, ending):
    lines = logged(prefix, MODEL) + logged(prefix, MODEL, Hal.SUPPORT_LIBRARY)
    (model,) = read("\ufeff" + "".join(line.rstrip() + ending for line in lines)).models
    assert (model.summary, model.executions) == (MODEL, 2)


def test_threads_may_interleave(read):
    pairs = zip(logged(THREADTIME.format(1), MODEL), logged(THREADTIME.format(2), OTHER), strict=True)
    assert [model.summary for model in read("".join(map("".join, pairs))).models] == [MODEL, OTHER]


def test_one_model_cut_in_two_places_is_one_model(read):
    text = model_summary(ModelSummary.of(MODEL.inputs, [3, 4] * 99, MODEL.outputs, 900))
    log = read(
        "\n".join((caller + text)[:1023] for caller in (EXECUTE, "ModelToINetworkConverter::Convert():" + " " * 30))
    )
    (model,) = log.models
    assert (model.conversions, model.executions, model.summary.outputs) == (1, 1, None)
    assert "of 198 operations" in log.warnings[0]


def test_times_and_rejections_are_shown(read):
    log = read(
        "".join(logged("", MODEL)).encode()
        + b"X::ExecuteGraph Execution time = 12 \xb5s\nConvertPad: not supported by armnn \x07\n"
        + b"X::ExecuteGraph Execution time = 34"
    )
    assert log.execution_times_us == (12,)
    console = Console(width=200, record=True)
    console.print(summaries_text(log))
    assert "ConvertPad: not supported by armnn \\x07" in console.export_text()
    assert not read("nothing of the driver's\n")


def test_a_damaged_log_never_raises(read):
    generator = random.Random(0)
    whole = "".join(logged(THREADTIME.format(1), MODEL) + logged("", OTHER, Hal.SUPPORT_LIBRARY)).encode()
    for _ in range(300):
        damaged = bytearray(whole[: generator.randrange(1, len(whole))])
        for _ in range(3):
            damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        assert len(summaries_json(read(bytes(damaged)))["models"]) <= 2


@pytest.mark.parametrize("name", ["threadtime.log", "android_studio.log"])
def test_the_reported_logs(shared, name):
    folder = shared / "reports" / "logcat_model_summary"
    expected = json.loads((folder / "expected.json").read_text())["expect"]
    found = plain(summaries_json(read_summaries(folder / name)))
    assert found["summary_count"] == expected["summary_count"]
    assert found["execution_times_us"] == expected["execution_times_us"]
    assert sorted({each["converter"] for each in found["rejections"]}) == expected["rejected_converters"]
    for model, wanted in zip(found["models"], expected["models"], strict=True):
        model["complete_operation_names"] = len(model["operations"])
        assert {key: model[key] for key in wanted} == wanted
