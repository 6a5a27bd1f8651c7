"""`conform` and `avoid` on replay with planted bugs, whose true conditions are known."""

import json
from itertools import combinations, product
from xml.etree import ElementTree

import numpy as np
import pytest

import nndump
from benchmarks.planted import faults
from benchmarks.planted.device import PlantedDevice
from nndump.analysis.conform.planning import Planner, plainest
from nndump.analysis.conform.recipes import Recipe, built, cases_of
from nndump.devices import Crash, Placement, Refusal, Run, SetupError, Where
from nndump.formats.models import format_named, read_graph
from nndump.ops import compute
from tests.report import made
from tests.tflite_builder import litert

write = format_named(".tflite").write


def long_softmax(graph, layer):
    return layer.type == "Softmax" and faults.shape(graph, layer)[-1] > 12 and layer.params["beta"] == 1


def strided_pool(graph, layer):
    is_max = layer.type == "Pooling2d" and layer.params["method"] == "Max"
    return is_max and max(layer.params["stride"]) > 1 and max(layer.params["size"]) > 1


def scaled_softmax(graph, layer):
    return layer.type == "Softmax" and layer.params["beta"] != 1


def softmaxes(*conditions, fault=faults.shifted):
    return PlantedDevice([(condition, fault) for condition in conditions])


def conform(device, output=None, **options):
    return nndump.conform(device, output, **{"only": "softmax", "types": "float32", "pack": 1, **options})


def model(folder, kind, dtype="float32", **chosen):
    case, _ = built(Recipe(kind, dtype, seed=7).but(**chosen))
    path = folder / f"model{len(list(folder.iterdir()))}.tflite"
    path.write_bytes(write(case.graph))
    return path, case.inputs


@pytest.fixture(scope="module")
def softmax_run(tmp_path_factory):
    return conform(softmaxes(long_softmax), tmp_path_factory.mktemp("conform") / "out")


@pytest.fixture(scope="module")
def pool_run(tmp_path_factory):
    device = PlantedDevice([(strided_pool, faults.halved)])
    return conform(device, tmp_path_factory.mktemp("conform") / "out", only="Pooling2d", types="int8", effort=0.3)


def test_many_failures_are_one_bug_with_its_exact_boundary(softmax_run, tmp_path):
    (bug,) = softmax_run.bugs
    assert (softmax_run.verdict, bug.types, bug.exceptions) == ("different", ["float32"], 0)
    assert bug.cases > 5
    for shape, beta in product(((3, 12), (3, 13), (1, 2, 30, 12), (1, 2, 2, 500)), (1.0, 0.5)):
        path, _ = model(tmp_path, "Softmax", shape=shape, beta=beta)
        assert nndump.avoid(path, softmax_run.output).exit_code == (shape[-1] > 12 and beta == 1), (shape, beta)


def test_two_bugs_that_overlap_each_get_their_own_condition():
    def sharp(graph, layer):
        return layer.type == "CumulativeSum" and layer.params["exclusive"] and layer.params["reverse"]

    def leading(graph, layer):
        return layer.type == "CumulativeSum" and layer.params["exclusive"] and len(layer.outputs[0].shape) == 2

    result = conform(PlantedDevice([(sharp, faults.halved), (leading, faults.shifted)]), only="CumulativeSum")
    harmless = {"length of the axis over 1"}  # Such an exclusive sum is all zeros.
    found = {frozenset(map(str, each.tests)) - harmless for bug in result.bugs for each in bug.conditions}
    assert found == {frozenset({"with exclusive", other}) for other in ("with reverse", "input rank is 2")}


def test_the_reproducer_fails_on_the_device_and_expects_what_litert_gives(softmax_run):
    folder = softmax_run.bugs[0].reproducer
    x, expected = np.load(folder / "input0.npy"), np.load(folder / "expected/output0.npy")
    np.testing.assert_allclose(litert(folder / "model.tflite", [x])[0], expected, atol=1e-6)
    assert nndump.check(folder, model=folder / "model.tflite").verdict == "different"


def test_avoid_writes_a_model_that_the_device_gets_right(pool_run, tmp_path, cli):
    path, inputs = model(tmp_path, "Pooling2d", "int8", shape=(1, 11, 9, 4), size=(3, 3))
    assert cli("avoid", path, "--bugs", pool_run.output / "bugs.json").exit_code == 1
    result = cli("avoid", path, "--bugs", pool_run.output, "-o", tmp_path / "safe.tflite", "--json")
    assert (result.exit_code, [each["layer"]["operator"] for each in result.json["findings"]]) == (0, [0])
    device, (right,) = PlantedDevice([(strided_pool, faults.halved)]), litert(path, [inputs[0].data])
    assert not np.array_equal(device.run(path, inputs).outputs[0].data, right)
    assert np.array_equal(device.run(tmp_path / "safe.tflite", inputs).outputs[0].data, right)
    assert "already exists" in cli("avoid", path, "--bugs", pool_run.output, "-o", tmp_path / "safe.tflite").stderr
    assert "one of the inputs" in cli("avoid", path, "--bugs", pool_run.output, "-o", path, "--force").stderr


def test_the_page_of_avoid_marks_the_operators(pool_run, tmp_path, cli):
    path, _ = model(tmp_path, "Pooling2d", "int8", shape=(1, 11, 9, 4), size=(3, 3))
    page = tmp_path / "page.html"
    assert cli("avoid", path, "--bugs", pool_run.output, "--html", page, "--no-values").exit_code == 1
    (marked,) = (item for item in made.embedded_items(page).values() if "state" in item)
    assert marked["title"].startswith("Pooling2d #0")
    assert "1 of 1 operator would meet a known bug" in made.words_of(page)
    assert tmp_path.name not in page.read_text(encoding="utf-8")


def test_avoid_says_what_was_never_tested(pool_run, tmp_path):
    result = nndump.avoid(model(tmp_path, "Softmax")[0], pool_run.output)
    assert (result.exit_code, result.warnings) == (
        0,
        ("the device was not tested on Softmax in float32, which the model has.",),
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"schema": 1', '"schema": 2', "has schema 2, and this nndump reads 1; upgrade it"),
        ('"schema": 1', '"schema": "1"', "give the bugs.json that"),
        ('"nndump-bugs"', '"other"', "is not a list of bugs"),
        ('"relation": "over"', '"relation": "eval"', "'eval' is no relation"),
        ('"value": 12', '"value": "12"', "is no value for"),
        ('"value": 12', '"value": NaN', "is no value for"),
        ('"conditions"', '"other"', 'bug 1: "conditions" is missing'),
        ('"bugs": [', '"bugs": [[', "is not JSON"),
    ],
)
def test_a_damaged_list_of_bugs_is_refused(softmax_run, tmp_path, cli, old, new, words):
    (tmp_path / "bugs.json").write_text((softmax_run.output / "bugs.json").read_text().replace(old, new))
    result = cli("avoid", model(tmp_path, "Softmax")[0], "--bugs", tmp_path / "bugs.json")
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_a_list_saved_by_powershell_is_the_same(softmax_run, tmp_path):
    text = (softmax_run.output / "bugs.json").read_text().replace("\n", "\r\n")
    (tmp_path / "bugs.json").write_bytes(text.encode("utf-16"))
    assert nndump.avoid(model(tmp_path, "Softmax", shape=(2, 20))[0], tmp_path / "bugs.json").exit_code == 1


def test_against_an_earlier_run_only_a_new_bug_counts(softmax_run):
    same = conform(softmaxes(long_softmax), against=softmax_run.output)
    assert (same.verdict.exit_code, [bug.new for bug in same.bugs], same.mended) == (0, [False], ())
    other = conform(softmaxes(scaled_softmax), against=softmax_run.output)
    assert (other.verdict.exit_code, {bug.new for bug in other.bugs}, len(other.mended)) == (1, {True}, 1)
    elsewhere = conform(softmaxes(), only="Floor", against=softmax_run.output)
    assert (elsewhere.mended, len(elsewhere.untested)) == ((), 1)


class Watched(PlantedDevice):
    def __init__(self, planted, before):
        super().__init__(planted)
        self.before, self.runs = before, 0

    def run(self, model, inputs):
        self.runs += 1
        return self.before(self, read_graph(model)) or super().run(model, inputs)


def test_an_interrupted_run_resumes(softmax_run, tmp_path):
    def interrupt(device, graph):
        if device.runs == 30:
            raise KeyboardInterrupt

    planted = [(long_softmax, faults.shifted)]
    first = conform(Watched(planted, interrupt), tmp_path)
    assert isinstance(first.stopped, KeyboardInterrupt)
    assert first.verdict.exit_code
    assert json.loads((tmp_path / "bugs.json").read_text())["complete"] is False
    with pytest.raises(nndump.NndumpError, match="unfinished run with another device or other options"):
        conform(softmaxes(), tmp_path, seed=1)
    second = conform(softmaxes(long_softmax), tmp_path)
    assert [bug.conditions for bug in second.bugs] == [bug.conditions for bug in softmax_run.bugs]
    assert second.runs <= softmax_run.runs - 25
    assert not (tmp_path / "journal.txt").exists()
    with pytest.raises(nndump.NndumpError, match="already exists"):
        conform(softmaxes(), tmp_path)
    (notes := second.bugs[0].reproducer / "README.md").write_text("mine")
    conform(softmaxes(), tmp_path, force=True)
    assert (notes.read_text(), [path.name for path in notes.parent.iterdir()]) == ("mine", ["README.md"])


def test_packing_saves_runs_and_one_declined_or_crashing_case_costs_no_other():
    def decline(device, graph):
        if any(len(info.shape) == 5 for info in graph.bound_infos("Input")):
            raise Refusal("rank 5")

    def wide(graph, layer):
        return layer.type == "Floor" and len(layer.outputs[0].shape) == 1

    alone, packed = (conform(Watched([(wide, faults.crash)], decline), only="Floor,Softmax", pack=n) for n in (1, 16))
    assert packed.support[1] == alone.support[1]
    assert packed.support[1].declined
    assert conform(softmaxes(), pack=16).runs < alone.support[1].passed / 3
    assert [(bug.cause, bug.operators) for bug in packed.bugs] == [("crash", ["Floor"])]


def test_a_healthy_device_passes_and_one_that_takes_nothing_does_not():
    def on_cpu(device, graph):
        return Run(
            tuple(np.zeros(info.shape, np.float32) for info in graph.bound_infos("Output")), Placement(Where.CPU)
        )

    assert conform("litert:builtin", only="Softmax,Pad", types="int8").verdict.exit_code == 0
    result = conform(Watched([], on_cpu))
    assert (result.verdict, result.bugs, result.support[0].passed) == ("incomplete", (), 0)


def test_an_operator_whose_outputs_the_runner_cannot_save_costs_only_its_own_cases():
    def forgets(device, graph):
        return Run((), Placement(Where.DEVICE)) if any(layer.type == "Floor" for layer in graph) else None

    result = conform(Watched([(long_softmax, faults.shifted)], forgets), only="Floor,Softmax")
    assert (result.stopped, [bug.operators for bug in result.bugs]) == (None, [["Softmax"]])
    assert (result.support[0].passed, "count as declined" in result.warnings[0]) == (0, True)


def test_a_device_that_runs_nothing_is_no_list_of_crashes():
    def broken(device, graph):
        raise Crash("libnpu.so is missing")

    with pytest.raises(SetupError, match="runs none of the plainest models: libnpu"):
        conform(Watched([], broken))


def test_like_finds_a_bug_at_the_models_own_size(tmp_path):
    def rare(graph, layer):
        return layer.type == "Softmax" and faults.shape(graph, layer)[-1] == 777

    path, _ = model(tmp_path, "Softmax", shape=(1, 777))
    result = nndump.conform(softmaxes(rare), tmp_path / "out", like=path, pack=1)
    assert {row.unit.type for row in result.support} == {"Softmax"}
    assert nndump.avoid(path, result.output).exit_code == 1


def test_every_pair_of_choices_is_in_some_case():
    recipes = Planner(plainest("FullyConnected", ["float32", "int8"]), lambda recipe: True, 0).alone(0)
    for (one, values), (other, others) in combinations(cases_of("FullyConnected").choices.items(), 2):
        assert {(each[one], each[other]) for each in recipes} >= set(product(values, others))


def test_the_page_and_junit_list_the_bug(softmax_run, tmp_path):
    nndump.export(softmax_run, tmp_path / "page.html")
    nndump.export(softmax_run, tmp_path / "tests.xml")
    assert softmax_run.bugs[0].condition in (tmp_path / "page.html").read_text()
    failed = ElementTree.parse(tmp_path / "tests.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["verdict", softmax_run.bugs[0].name]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (("--only", "Conv"), "no layer type"),
        (("--types", "int7"), "no data type"),
        (("--format", "onnx"), "give --format"),
    ],
)
def test_a_wrong_option_names_the_choices(cli, option, words):
    result = cli("conform", "--device", "litert:builtin", *option)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_bug_that_depends_on_the_values_is_one_entry_and_takes_in_no_other_type():
    def quantized(graph, layer):
        return layer.type == "FullyConnected" and faults.dtype(layer) == "int8"

    def by_chance(layer, inputs, output):
        return output / 2 if inputs[0].flat[0] > -1 else output

    result = conform(PlantedDevice([(quantized, by_chance)]), only="FullyConnected", types="float32,int8")
    (bug,) = result.bugs
    assert (bug.types, bug.cases > bug.exceptions > 0) == (["int8"], True)


def test_a_type_that_never_works_is_one_bug_and_costs_few_cases():
    def wide(graph, layer):
        return bool(layer.operator) and faults.dtype(layer) == "int16"

    kinds = "Addition,Multiplication,Mean,Pad,Transpose"
    result = conform(PlantedDevice([(wide, faults.halved)]), only=kinds, types="int16")
    (bug,) = result.bugs
    assert (bug.condition, sorted(bug.operators)) == ("always", sorted(kinds.split(",")))
    assert result.cases < 80


def test_one_crash_is_not_blamed_on_a_fact_that_only_follows_from_its_condition():
    result = conform(PlantedDevice([(faults.many_parts, faults.crash)]), only="Concat")
    assert {str(test) for test in result.bugs[0].conditions[0].tests} == {"inputs over 2", "axis from the last is 0"}


def test_avoid_rewrites_an_onnx_model(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    device = PlantedDevice([(strided_pool, faults.halved)])
    device.formats = (".onnx",)
    result = conform(device, tmp_path / "out", only="Pooling2d", effort=0)
    case, _ = built(Recipe("Pooling2d", "float32", seed=7).but(shape=(1, 11, 9, 4), size=(3, 3)), "NCHW")
    (path := tmp_path / "model.onnx").write_bytes(format_named(".onnx").write(case.graph))
    assert nndump.avoid(path, result.output).exit_code == 1
    assert nndump.avoid(path, result.output, tmp_path / "safe.onnx").exit_code == 0
    session = runtime.InferenceSession(path)
    (right,) = session.run(None, {session.get_inputs()[0].name: case.inputs[0].data})
    np.testing.assert_array_equal(device.run(tmp_path / "safe.onnx", case.inputs).outputs[0].data, right)


def test_a_bug_of_a_recurrent_operator_is_laid_to_it_and_not_to_the_reshape_after_it():
    def recurrent(graph, layer):
        return layer.type == "Rnn"

    (bug,) = conform(PlantedDevice([(recurrent, faults.crash)]), only="Rnn").bugs
    assert bug.operators == ["Rnn"]


def test_two_sharp_bugs_of_one_operator_do_not_become_one_that_takes_in_its_healthy_cases(tmp_path):
    def pointwise(layer):
        return layer.type == "Convolution2d" and layer.weights["weights"].shape[1:3] == (1, 1)

    def strided(graph, layer):
        return pointwise(layer) and max(layer.params["stride"]) > 1

    def grouped(graph, layer):
        return pointwise(layer) and layer.weights["weights"].shape[3] < faults.shape(graph, layer)[3]

    device = PlantedDevice([(strided, faults.shifted), (grouped, faults.halved)])
    result = conform(device, tmp_path / "out", only="Convolution2d", effort=0)
    for chosen in ({}, {"stride": (2, 2)}, {"groups": 2}):
        path, _ = model(tmp_path, "Convolution2d", kernel=(1, 1), shape=(1, 14, 14, 8), **chosen)
        assert nndump.avoid(path, result.output).exit_code == bool(chosen), chosen


def test_a_bug_of_int8_weights_is_known_in_float_models_that_have_them(tmp_path):
    def stored(graph, layer):
        weights = layer.weights.get("weights")
        return bool(weights and weights.info.quantization) and layer.outputs[0].shape[-1] == 1

    device = PlantedDevice([(stored, faults.halved)])
    result = conform(device, tmp_path / "out", only="FullyConnected", types="float32,int8", effort=0)
    for int8_weights in (False, True):
        path, _ = model(tmp_path, "FullyConnected", shape=(5, 20), channels=1, int8_weights=int8_weights)
        assert nndump.avoid(path, result.output).exit_code == int8_weights


def test_a_neighbour_that_fails_by_itself_is_blamed_and_not_the_operator_beside_it():
    def by_a_vector(graph, layer):
        return layer.type == "Multiplication" and len(faults.shape(graph, layer, 1)) == 1 < layer.outputs[0].size

    (bug,) = conform(PlantedDevice([(by_a_vector, faults.shifted)]), only="FullyConnected").bugs
    assert bug.operators == ["Multiplication"]


def test_a_case_that_hides_the_fault_adds_no_test_that_a_network_would_miss(tmp_path):
    """After a ReLU there is no negative value, so a wrong slope does not show."""

    def steep(graph, layer):
        return layer.type == "Activation" and layer.params["function"] == "LeakyReLu" and layer.params["a"] > 1

    def as_relu(layer, inputs, output):
        return np.maximum(inputs[0], 0)

    (bug,) = conform(PlantedDevice([(steep, as_relu)]), only="Activation", types="float32,int8").bugs
    assert bug.condition == "a over 1"


def test_a_choice_that_is_always_declined_gives_way_so_that_the_others_are_tested():
    def decline(device, graph):
        if any(layer.params.get("mode") in ("Reflect", "Symmetric") for layer in graph):
            raise Refusal("it only fills")

    (row,) = conform(Watched([], decline), only="Pad").support
    assert 4 <= row.declined <= 10 < row.passed / 3


def test_comparing_equal_values_of_unlike_scales_either_way_is_no_bug():
    def of_two(graph, layer):
        return layer.type == "Comparison" and len(set(layer.inputs)) == 2

    def by_a_hair(layer, inputs, output):
        return compute(layer, [inputs[0] - 1e-8, inputs[1]])[0]

    result = conform(PlantedDevice([(of_two, by_a_hair)]), only="Comparison", types="int8", effort=0)
    assert result.bugs == ()
    assert sum(row.undecided for row in result.support)


class NeedsNames(PlantedDevice):
    """As LiteRT's schema reads the file."""

    def run(self, model, inputs):
        from ai_edge_litert.schema_py_generated import Model

        if not Model.GetRootAs(model.read_bytes()).Subgraphs(0).Name():
            raise Crash("it reads a null pointer")
        return super().run(model, inputs)


def test_a_bug_in_reading_a_file_is_found_avoided_and_seen_to_be_mended(tmp_path, cli):
    result = conform(NeedsNames([]), tmp_path / "out")
    (bug,) = result.bugs
    assert (bug.title, bug.condition, bug.cause) == ("Any model", "with unnamed subgraph", "crash")
    bare, inputs = bug.reproducer / "model.tflite", [nndump.load(bug.reproducer / "input0.npy")]
    with pytest.raises(Crash):
        NeedsNames([]).run(bare, inputs)
    assert nndump.avoid(model(tmp_path, "Softmax")[0], result.output).exit_code == 0
    assert cli("avoid", bare, "--bugs", result.output).exit_code == 1
    assert cli("avoid", bare, "--bugs", result.output, "-o", tmp_path / "safe.tflite").exit_code == 0
    (given,) = NeedsNames([]).run(tmp_path / "safe.tflite", inputs).outputs
    np.testing.assert_allclose(given.data, litert(bare, [inputs[0].data])[0], atol=1e-6)
    assert conform(NeedsNames([]), against=result.output).verdict.exit_code == 0
    assert [each.name for each in conform(softmaxes(), against=result.output).mended] == [bug.name]

    class LeavesItToTheCpu(NeedsNames):
        def run(self, model, inputs):
            try:
                return super().run(model, inputs)
            except Crash:
                return Run(softmaxes().run(model, inputs).outputs, Placement(Where.CPU))

    unseen = conform(LeavesItToTheCpu([]), against=result.output)
    assert (unseen.mended, [each.name for each in unseen.untested]) == ((), [bug.name])
