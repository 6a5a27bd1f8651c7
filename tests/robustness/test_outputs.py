"""What the commands write: never over an input, never in part, and never a name as anything but text."""

import csv
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import nndump
from nndump.core import Graph
from tests.paths import SAMPLES
from tests.robustness.captures import contents, copied

NAME = "=1+1\x1b]0;x\x07\x9b2J/../../../up"


@pytest.fixture
def here(tmp_path, monkeypatch):
    copied("int8", tmp_path / "a")
    copied("int8", tmp_path / "b")
    shutil.copy(SAMPLES / "profiles/tiny_int8.tflite", tmp_path / "m.tflite")
    (tmp_path / "raw.png").write_bytes(bytes(64))
    os.link(tmp_path / "a/0_profiling.json", tmp_path / "link.json")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def started(arguments, **options):
    """In a process of its own, with the buffered output that users have."""
    options["env"] = {**os.environ, "PYTHONUNBUFFERED": "", **options.get("env", {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([sys.executable, "-m", "nndump", *arguments.split()], check=False, **options)


@pytest.mark.parametrize(
    "arguments",
    [
        "profile link.json --trace link.json",
        "profile a --trace link.json",
        "profile b --against a --csv a/0_profiling.json",
        "check a --html a/layers.log",
        "check a --model m.tflite --junit m.tflite",
        "diff a b --export csv b/0_1.dump_Input0.dump",
        "convert a a/0_network.armnn --to npz",
        "convert a/0_1.dump_Input0.dump m.tflite --to raw --model m.tflite",
        "graph a --against b -o b/0_networkgraph.dot",
        "debug a/0_network.armnn --device replay -i a/0_1.dump_Input0.dump --csv a/0_1.dump_Input0.dump",
        "diff a/0_network.armnn b/0_network.armnn -i a/0_1.dump_Input0.dump a/0_2.dump_Input0.dump"
        " --junit a/0_2.dump_Input0.dump",
        "show raw.png --dtype uint8 -o raw.png",
    ],
)
def test_force_does_not_reach_an_input(cli, here, arguments):
    before = contents(here)
    result = cli(*arguments.split(), "--force")
    assert (result.exit_code, "is one of the inputs" in result.stderr, contents(here)) == (2, True, before)


def test_force_replaces_a_report_inside_a_capture(cli, here):
    (here / "a/times.csv").write_text("old")
    assert cli("profile", "a", "--csv", "a/times.csv", "--force").exit_code == 0
    with pytest.raises(nndump.NndumpError, match="is one of the inputs"):
        nndump.export(nndump.profile("link.json"), "link.json", to="csv", force=True)


@pytest.mark.parametrize("arguments", ["convert a out.npz", "run a/0_network.armnn -i a -o out", "profile a"])
def test_a_full_disk(here, arguments):
    resource = pytest.importorskip("resource")
    with (here / "stdout").open("wb") as stdout:
        before = contents(here)
        done = started(arguments, stdout=stdout, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert (done.returncode, contents(here)) == (2, before)
    assert re.fullmatch(rb"error: (stdout|out|out\.npz): cannot be written: File too large\.\n", done.stderr)


@pytest.mark.parametrize("arguments", ["ls a", "ls absent"])
def test_a_closed_pipe_is_not_a_verdict(here, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:  # noqa: PTH123
        assert started(arguments, stdout=pipe, stderr=pipe).returncode == 2


def test_ctrl_c_in_mid_file(cli, here, monkeypatch):
    def interrupted(file, *_arguments, **_options):
        file.write(b"half")
        raise KeyboardInterrupt

    (here / "old.npz").write_text("old")
    before = contents(here)
    monkeypatch.setattr(np.lib.format, "write_array", interrupted)
    assert (cli("convert", "a", "old.npz", "--force").exit_code, contents(here)) == (130, before)


def test_a_name_that_the_locale_cannot_print(here):
    (here / "a").rename(here / "é立")
    done = started("ls é立", env={"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, done.stdout[:8]) == (0, b"\xe9\\u7acb:")


def test_names_stay_text(cli, tmp_path, monkeypatch):
    model = nndump.load_graph(SAMPLES / "stock_bad_kernel")
    recorder = nndump.Recorder(tmp_path / "source")
    recorder.rename(recorder.export(Graph(replace(layer, name=f"{NAME}{layer.id}") for layer in model)), 0)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    folder = "\x1b]0;y\x07"
    nndump.run(tmp_path / "source/0_network.armnn", SAMPLES / "stock_bad_kernel", folder, layers=True, profile=True)
    shutil.copy(SAMPLES / "stock_bad_kernel/0_1.dump_Output0.dump", folder)
    (tmp_path / "work" / folder / "\x1b]0;z\x07.txt").touch()
    printed = ""
    for arguments in (
        ("ls", folder),
        ("show", f"{folder}/0_network.armnn"),
        ("show", f"{folder}/0_layers.log"),
        ("show", f"{folder}/0_layers.log", "-o", "many.png"),
        ("check", folder, "-v", "--budget", 0, "--csv", "check.csv", "--table", "layers", "--junit", "check.xml"),
        ("profile", folder, "--csv", "profile.csv"),
        ("graph", folder, "-o", "graph.dot"),
        ("convert", folder, "arrays"),
        ("convert", folder, "rerun", "--to", "executenetwork"),
        ("rename", folder),
    ):
        printed += cli(*arguments).output
    printed += "".join(path.read_text(encoding="utf-8") for path in (tmp_path / "work").glob("*.*"))
    assert "=1+1" in printed
    assert not re.search(r"[\x1b\x07\x9b]", printed)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "work"]
    assert len(list((tmp_path / "work/arrays/layers").glob("*up*.npy"))) > 10
    for table in (tmp_path / "work").glob("*.csv"):
        cells = [cell for row in csv.reader(table.read_text(encoding="utf-8").splitlines()) for cell in row]
        assert any("=1+1" in cell for cell in cells)
        assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize("command", ["run", "debug"])
def test_a_file_is_no_output_directory(command, cli, here):
    result = cli(command, "a/0_network.armnn", "--device", "replay", "-i", "a", "-o", "m.tflite")
    assert (result.exit_code, result.stderr) == (2, "error: m.tflite: is a file; name a directory.\n")
