import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

import nndump
from nndump.capture.sequences import align_in_order
from tests.capture.directories import export, fan_out, problems, request


def names(directory):
    return {path.name for path in directory.glob("*_network*")}


def new_names(directory, **options):
    return {old.name: new.name for old, new in nndump.rename(directory, dry_run=True, **options).renamed.items()}


def test_shapes_give_ids_and_a_dry_run_changes_nothing(tmp_path, cli):
    export(tmp_path, fan_out(4), "5_10", "5_20")
    export(tmp_path, fan_out(6), "6_10", "6_20")
    request(tmp_path, "3_1", 4)
    request(tmp_path, "1_1", 6)
    before = names(tmp_path)
    assert [network.model_path.name for network in nndump.open(tmp_path).networks] == [
        "6_10_network.armnn",
        "5_10_network.armnn",
    ]
    assert "5_20_networkgraph.dot -> 3_networkgraph.dot" in cli("rename", tmp_path, "--dry-run").stdout
    assert names(tmp_path) == before
    assert len(cli("rename", tmp_path, "--json").json["renamed"]) == 4
    assert names(tmp_path) == {"1_network.armnn", "1_networkgraph.dot", "3_network.armnn", "3_networkgraph.dot"}
    assert not problems(nndump.open(tmp_path))
    assert "Nothing to rename" in cli("rename", tmp_path).stdout


def test_order_tells_lookalikes_apart_though_nanoseconds_are_not_padded(tmp_path):
    for network, stamp in enumerate(("7_99", "7_100000")):
        export(tmp_path, fan_out(4), dot=stamp)
        request(tmp_path, f"{network}_1", 4)
    assert new_names(tmp_path) == {
        "7_99_networkgraph.dot": "0_networkgraph.dot",
        "7_100000_networkgraph.dot": "1_networkgraph.dot",
    }


def test_a_choice_is_explained_and_left_to_the_user(tmp_path, cli):
    export(tmp_path, fan_out(4), "5_10", "5_20")
    for network in (0, 1):
        request(tmp_path, f"{network}_1", 4)
    assert {file["reason"] for file in cli("rename", tmp_path, "--json").json["left"]} == {
        "it fits networks 0-1 equally well"
    }
    assert all(network.graph is None for network in nndump.open(tmp_path).networks)
    assert cli("rename", tmp_path, "--assign", "5_20=1").exit_code == 0
    assert names(tmp_path) == {"1_network.armnn", "1_networkgraph.dot"}


def test_one_stated_id_can_settle_the_rest(tmp_path):
    for stamp in ("5_1", "6_1"):
        export(tmp_path, fan_out(4), dot=stamp)
    request(tmp_path, "0_1", 4)
    assert not new_names(tmp_path)
    assert new_names(tmp_path, assign={"5_1_networkgraph.dot": 9})["6_1_networkgraph.dot"] == "0_networkgraph.dot"


def test_a_model_that_failed_to_optimize_keeps_its_name(tmp_path):
    export(tmp_path, fan_out(4), model="4_1")
    export(tmp_path, fan_out(4), "5_1", "5_2")
    request(tmp_path, "0_1", 4)
    result = nndump.rename(tmp_path)
    assert names(tmp_path) == {"4_1_network.armnn", "0_network.armnn", "0_networkgraph.dot"}
    assert "optimization probably failed" in result.left[tmp_path / "4_1_network.armnn"]


@pytest.mark.parametrize(("model", "dot"), [(0, "5_2"), ("5_1", 0)])
def test_a_half_renamed_pair_is_completed(tmp_path, model, dot):
    export(tmp_path, fan_out(4), model, dot)
    request(tmp_path, "0_1", 4)
    assert not problems(nndump.open(tmp_path))
    nndump.rename(tmp_path)
    assert names(tmp_path) == {"0_network.armnn", "0_networkgraph.dot"}


@pytest.mark.parametrize(
    ("assignment", "complaint"), [("5_1=0", "already belongs"), ("9_9=1", "no graph file"), ("5_1", "such as")]
)
def test_nothing_is_overwritten_or_half_done(tmp_path, cli, assignment, complaint):
    export(tmp_path, fan_out(4), dot=0)
    export(tmp_path, fan_out(6), "5_1", "5_2")
    before = names(tmp_path)
    result = cli("rename", tmp_path, "--assign", assignment)
    assert (result.exit_code, names(tmp_path)) == (2, before)
    assert complaint in result.stderr


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=4)))
def test_alignment_agrees_with_trying_everything(fits):
    every = [
        dict(zip(rows, columns, strict=True))
        for size in range(min(fits.shape) + 1)
        for rows in itertools.combinations(range(fits.shape[0]), size)
        for columns in itertools.combinations(range(fits.shape[1]), size)
        if np.all(fits[list(rows), list(columns)])
    ]
    best = [pairs for pairs in every if len(pairs) == len(every[-1])]
    always = [row for row in best[0] if all(row in pairs for pairs in best)]
    assert align_in_order(fits) == {row: sorted({pairs[row] for pairs in best}) for row in always}
