import re

import numpy as np
import pytest

import nndump
from nndump import NndumpError, Port, Recorder
from tests.capture.directories import fan_out, problems
from tests.paths import SAMPLES
from tests.tflite_builder import Builder

ROW, COLUMN = np.arange(4.0).reshape(1, 4), np.arange(4.0).reshape(4, 1)


def loaded(tensors):
    return [stored.load() for stored in tensors.values()]


@pytest.mark.parametrize("sample", ["int8", "float", "legacy"])
def test_files_are_those_of_the_driver(tmp_path, sample):
    (source,) = nndump.open(SAMPLES / sample).networks
    recorder = Recorder(tmp_path, legacy=sample == "legacy")
    network = recorder.rename(recorder.export(source.model_path or source.dot_path))
    for request in source.requests:
        layers = {port: stored.load() for port, stored in request.layers.items()}
        recorder.dump(network, loaded(request.inputs), loaded(request.outputs), request=request.number, layers=layers)
    for path in [*(SAMPLES / sample).glob("*.dump"), *(SAMPLES / sample).glob("*.armnn")]:
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    if sample != "legacy":
        ours, theirs = (
            sorted(line.partition(",")[2] for line in path.read_text().splitlines())
            for path in (tmp_path / "0_layers.log", SAMPLES / sample / "layers.log")
        )
        assert ours == theirs
    assert not problems(nndump.open(tmp_path))


def test_an_export_has_a_timestamp_until_its_id_is_known(tmp_path):
    recorder = Recorder(tmp_path)
    timestamp = recorder.export(fan_out(4))
    assert (tmp_path / f"{timestamp}_network.armnn").exists()
    assert all(re.fullmatch(r"\d+_\d+_network(.armnn|graph.dot)", path.name) for path in tmp_path.iterdir())
    assert recorder.rename(timestamp, 5) == 5
    assert [recorder.dump(5, [ROW], [COLUMN], request=number) for number in (0, None, None)] == [0, 1, 2]
    assert {path.name.partition("_")[0] for path in tmp_path.iterdir()} == {"5"}


def test_twin_networks_keep_their_own_layer_values(tmp_path):
    recorder = Recorder(tmp_path)
    for gain in (2, 3):
        recorder.dump(recorder.rename(recorder.export(fan_out(4))), [ROW], [COLUMN], layers={Port(1): gain * ROW})
    networks = nndump.open(tmp_path).networks
    assert [network.requests[0].layers[Port(1)].load().data.max() for network in networks] == [6, 9]


def test_a_tflite_model_is_copied_in(tmp_path):
    builder = Builder()
    builder.save(tmp_path / "m.tflite", builder.dense(builder.input(1, 4), 2, activation="RELU"))
    recorder = Recorder(tmp_path / "run")
    recorder.dump(recorder.rename(recorder.export(tmp_path / "m.tflite")), [ROW], [ROW[:, :2]])
    capture = nndump.open(tmp_path / "run")
    assert (capture.networks[0].model_path.name, problems(capture)) == ("0_network.tflite", [])


def test_the_support_library_keeps_only_the_last_request(tmp_path):
    recorder = Recorder(tmp_path, support_library=True)
    recorder.dump(0, [ROW], [COLUMN])
    recorder.dump(0, [ROW + 1])
    assert [path.name for path in tmp_path.iterdir()] == ["0.dump_Input0.dump"]
    assert nndump.open(tmp_path).networks[0].requests[0].inputs[0].load().data.min() == 1


def test_an_earlier_run_is_replaced_only_by_force_and_then_whole(tmp_path):
    first = Recorder(tmp_path)
    network = first.rename(first.export(fan_out(4)))
    for _ in range(2):
        first.dump(network, [ROW], [COLUMN], layers={Port(1): ROW})
    with pytest.raises(NndumpError, match="already exists"):
        first.dump(network, [ROW], [COLUMN], request=2)

    second = Recorder(tmp_path)
    timestamp = second.export(fan_out(6))
    with pytest.raises(NndumpError, match="already exists"):
        second.rename(timestamp, 0)
    assert second.rename(timestamp) == 1

    third = Recorder(tmp_path, force=True)
    third.dump(third.rename(third.export(fan_out(4))), [ROW], [COLUMN])
    replaced, kept = nndump.open(tmp_path).networks
    assert ([(request.number, len(request.layers)) for request in replaced.requests], kept.id) == ([(1, 0)], 1)


@pytest.mark.parametrize(
    ("inputs", "options", "complaint"),
    [
        ([], {}, "has 1 input, not 0"),
        (np.zeros((1, 12, 12, 3)), {}, "must be a list"),
        ([ROW], {}, r"should have \[1,12,12,3\]"),
        ([np.full((1, 12, 12, 3), 0.5)], {}, "quantize them"),
        ([np.zeros((1, 12, 12, 3))], {"layers": {Port(99): ROW}}, "no output of a layer"),
    ],
)
def test_values_that_do_not_fit_write_nothing(tmp_path, inputs, options, complaint):
    recorder = Recorder(tmp_path)
    network = recorder.rename(recorder.export(SAMPLES / "int8/0_network.armnn"))
    with pytest.raises(NndumpError, match=complaint):
        recorder.dump(network, inputs, **options)
    assert len(list(tmp_path.iterdir())) == 2
