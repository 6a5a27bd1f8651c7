"""A full disk, a second writer, a signal or a closed stream leaves no part of a file, and no status that misleads."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import nndump
from nndump.formats.files import atomic_write
from tests.paths import SAMPLES
from tests.robustness.captures import contents
from tests.robustness.test_outputs import started

resource = pytest.importorskip("resource")
HEALTHY = SAMPLES / "int8"
MODEL = HEALTHY / "0_network.armnn"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "a").symlink_to(HEALTHY)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"convert a/0_1.dump_Input0.dump out/x.{suffix}" for suffix in ("npy", "npz", "bin")),
        "convert a out",
        "convert a out --to executenetwork",
        "run a/0_network.armnn -i a -o out --layers",
        "graph a -o out/x.dot",
        "show a/0_1.dump_Input0.dump -o out/x.png",
        "profile a --csv out/x.csv",
        "profile a --trace out/x.json",
        "diff a a --junit out/x.xml",
        "diff a a --model-explorer out/x.json",
    ],
)
def test_the_last_byte_does_not_fit(cli, here, arguments):
    assert cli(*arguments.split()).exit_code == 0
    whole = contents(here / "out")
    largest = max(path.stat().st_size for path in (here / "out").rglob("*") if path.is_file())
    shutil.rmtree("out")
    (here / "out").mkdir()
    with room_for(largest - 1):
        result = cli(*arguments.split())
    assert (result.exit_code, "File too large" in result.stderr) == (2, True)
    assert contents(here / "out").items() < whole.items()


def test_a_layer_log_keeps_only_whole_requests(here):
    graph = nndump.load_graph(MODEL)
    recorder = nndump.Recorder("out")
    recorder.rename(recorder.export(graph), 0)
    info = graph.bound_infos("Input")[0]
    values = np.zeros(info.shape, info.dtype.numpy)
    layers = {nndump.Port(graph.inputs[0].id): values}
    recorder.dump(0, [values], layers=layers)
    first = (here / "out/0_layers.log").read_bytes()
    with room_for(2 * len(first) - 1), pytest.raises(OSError, match="too large"):
        recorder.dump(0, [values], layers=layers)
    assert (here / "out/0_layers.log").read_bytes() == first


def test_the_last_byte_of_unbuffered_output_does_not_fit(cli, here):
    size = len(cli("ls", "a", "--json").stdout)
    with (here / "x.json").open("wb") as file, room_for(size - 1):
        assert started("ls a --json", stdout=file, env={"PYTHONUNBUFFERED": "1"}).returncode == 2


@pytest.mark.parametrize("force", [False, True])
def test_a_second_run_into_one_folder_is_refused(force):
    refusals = []

    def second(*_progress):
        with pytest.raises(nndump.NndumpError, match="another nndump is writing") as refusal:
            nndump.run(MODEL, HEALTHY, "out", force=force)
        refusals.append(refusal)

    nndump.run(MODEL, HEALTHY, "out", progress=second)
    assert refusals
    assert nndump.check("out").verdict == "same"


def test_a_file_that_appears_meanwhile_is_kept(here):
    with pytest.raises(nndump.NndumpError, match="already exists"), atomic_write(here / "out/x"):
        (here / "out/x").write_text("theirs")
    assert [path.read_text() for path in (here / "out").iterdir()] == ["theirs"]


def signalled(arguments, number):
    """The command sends itself the signal when its first file is written but not yet in place."""
    script = f"""
import os, time
from nndump.cli import main
def stop(*_):
    os.kill(os.getpid(), {int(number)})
    time.sleep(30)
os.link = stop
main()
"""
    return subprocess.run([sys.executable, "-c", script, *arguments.split()], check=False, capture_output=True)


@pytest.mark.parametrize(
    ("arguments", "name"), [("run a/0_network.armnn -i a -o out/new", "SIGTERM"), ("convert a out/x.npz", "SIGHUP")]
)
def test_a_signal_leaves_nothing(here, arguments, name):
    if signal.getsignal(signal.Signals[name]) is signal.SIG_IGN:
        pytest.skip("the tests run under nohup")
    done = signalled(arguments, signal.Signals[name])
    assert (done.returncode, done.stderr.decode()) == (128 + signal.Signals[name], f"error: stopped by {name}.\n")
    assert list((here / "out").iterdir()) == []


def test_the_next_run_clears_what_a_killed_one_left(here):
    signalled("run a/0_network.armnn -i a -o out", signal.SIGKILL)
    assert [path.suffix for path in (here / "out").iterdir()] == [".part"]
    nndump.run(MODEL, HEALTHY, "out")
    assert list((here / "out").glob("*.part")) == []


def test_closed_stdout_is_an_error_and_files_are_still_written(here):
    done = started("check a --junit out/x.xml", preexec_fn=lambda: os.close(1))
    assert (done.returncode, (here / "out/x.xml").exists()) == (2, True)
    assert done.stderr.endswith(b"error: stdout: cannot be written: Bad file descriptor.\n")


def test_closed_stderr_keeps_the_verdict():
    done = started("check a --junit out/x.xml", preexec_fn=lambda: os.close(2))
    assert (done.returncode, bool(done.stdout)) == (0, True)


@pytest.mark.parametrize("arguments", ["--help", "ls --no-such-option"])
def test_help_and_usage_into_a_closed_pipe(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert started(arguments, stdout=pipe, stderr=pipe).returncode == 2
