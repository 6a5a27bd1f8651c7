import re
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import nndump
from nndump.core import NndumpError, Tensor
from nndump.devices import Crash, Hang, Refusal, SetupError, Where, open_device
from nndump.devices.logs import KEPT_BYTES
from nndump.devices.processes import execute
from tests.paths import SAMPLES
from tests.tflite_builder import Builder


@pytest.fixture
def model(tmp_path):
    net = Builder()
    x, y = net.input(2, 3), net.input(2, 3)
    return net.save(tmp_path / "it's a model.tflite", net.op("SUB", x, y, FusedActivationFunction=0), net.add(x, y))


INPUTS = [Tensor(np.arange(6, dtype=np.float32).reshape(2, 3)), Tensor(np.ones((2, 3), np.float32))]
ECHO = 'cp "$2/input1.npy" "$3/output0.npy"; cp "$2/input0.npy" "$3/output1.npy"'


def shell(model, script, **options):
    with open_device(f"exec:sh -c {shlex.quote(script)} sh", options) as device:
        return device.run(model, INPUTS)


def test_a_program_gets_the_model_and_two_folders(model, tmp_path):
    (tmp_path / "my runner.py").write_text(
        "import sys, numpy as np\n"
        "flag, model, inputs, outputs = sys.argv[1:]\n"
        "assert flag == 'a b' and open(model, 'rb').read(8).endswith(b'TFL3')\n"
        "x, y = (np.load(f'{inputs}/input{i}.npy') for i in (0, 1))\n"
        "np.save(f'{outputs}/output0.npy', x - y); np.save(f'{outputs}/output1.npy', (x + y).ravel())\n"
    )
    command = shlex.join([sys.executable, str(tmp_path / "my runner.py"), "a b"])
    with open_device(f"exec:{command}", {"backend": "CpuAcc"}) as device:
        run = device.run(model, INPUTS)
    assert (device.backend, run.placement.where) == ("CpuAcc", Where.UNKNOWN)
    assert [tensor.data.tolist() for tensor in run.outputs] == [[[-1, 0, 1], [2, 3, 4]], [[1, 2, 3], [4, 5, 6]]]


@pytest.mark.parametrize(
    ("listed", "where"),
    [("", Where.DEVICE), ("1", Where.PARTLY), ("0, 1", Where.CPU), (r"\357\273\277ALL\r\n", Where.CPU)],
)
def test_a_program_may_say_what_fell_back(model, listed, where):
    assert shell(model, f'{ECHO}; printf "{listed}" > "$3/cpu.txt"').placement.where is where


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("kill -SEGV $$", Crash, r"fails on it \(SIGSEGV\)\.$"),
        ("echo 'error: no memory' >&2; echo bye >&2; exit 1", Crash, r"\(exit status 1\): error: no memory\.$"),
        ("echo 'WARNING: cannot open libcuda.so' >&2; echo NPU reset; exit 1", Crash, r": NPU reset\.$"),
        ("echo 'WARNING: cannot open libcuda.so' >&2; kill -SEGV $$", Crash, r"\(SIGSEGV\)\.$"),
        ("echo 0 errors; echo NPU reset >&2; exit 1", Crash, r": NPU reset\.$"),
        ("echo 'write: No space left on device' >&2; exit 1", SetupError, "No space left on device; free some"),
        ("echo no int16 >&2; exit 69", Refusal, "declines it: no int16"),
        ("no-such-program", SetupError, "cannot be started: .*not found"),
        ('cp "$2/input0.npy" "$3/output0.npy"', SetupError, "wrote no output1.npy"),
        (f'{ECHO}; truncate -s 140 "$3/output1.npy"', SetupError, "its output1.npy holds 12 bytes"),
        (f'{ECHO}; sed -i s/f4/i4/ "$3/output0.npy"', SetupError, r"output0.npy is int32 \[2, 3\], but"),
        (f'{ECHO}; echo 2 > "$3/cpu.txt"', SetupError, "must hold indices"),
    ],
)
def test_each_failure_has_its_kind_and_one_line(model, script, error, message):
    with pytest.raises(error, match=message) as raised:
        shell(model, script)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("end", "error"), [("wait", Hang), ("kill -SEGV $$", Crash), ("exit 69", Refusal)])
def test_a_program_that_fails_ends_with_its_children(model, tmp_path, end, error):
    with pytest.raises(error) as raised:
        shell(model, f"echo loading; sleep 60 & echo $! > {tmp_path}/pid; {end}", timeout=1 if error is Hang else 60)
    assert raised.value.log == "loading"
    status = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/cmdline")
    for _ in range(100):
        if not status.exists() or not status.read_bytes():
            return
        time.sleep(0.05)
    pytest.fail("the program's child lives on")


def test_a_long_log_keeps_both_of_its_ends():
    finished = execute(["sh", "-c", "echo first; head -c 50000000 /dev/zero; echo last; sleep 1 &"], 60)
    assert len(finished.stdout) < 2.1 * KEPT_BYTES
    assert (finished.stdout[:6], finished.stdout[-5:]) == ("first\n", "last\n")
    lost = int(re.search(r"\[([\d,]+) bytes left out", finished.stdout)[1].replace(",", ""))
    assert lost + finished.stdout.count("\0") == 50_000_000


@pytest.mark.parametrize("rows", [1, 10_000])
def test_a_full_disk_is_no_crash(tmp_path, rows):
    """With one row the input fits, and the program dies of writing its output."""
    resource = pytest.importorskip("resource")
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.conv(net.input(1, rows, 1, 1), 2000 if rows == 1 else 1))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = shlex.quote('exec head -c 8128 /dev/zero > "$3/output0.npy" 2>&-')
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        with open_device(f"exec:sh -c {script} sh") as device, pytest.raises(SetupError, match="set TMPDIR"):
            device.run(model, [Tensor(net.inputs()[0])])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_inputs_that_do_not_fit_never_reach_the_program(model):
    with open_device("exec:false") as device, pytest.raises(NndumpError, match=r"Input1 is Float32 \[2,3\], not"):
        device.run(model, [INPUTS[0], Tensor(np.ones(5, np.float32))])


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("gpu", [], "is not a device; the kinds are replay, litert"),
        ("litert:npu", [], "LiteRT has litert:reference"),
        ("litert:gpu", ["precision=int8"], "give float16 or float32"),
        ("litert:xnnpack", ["threads=2"], "has no option threads; it takes backend, timeout"),
        ("exec:true", ["timeout=soon"], "give a positive number"),
        ("exec:true", ["timeout"], "give KEY=VALUE"),
        ("exec:true", ["timeout=1", "timeout=2"], "is given twice"),
        ("exec:true", ["backend=CpuAc"], "is no backend; choose from"),
        ("exec:", [], "needs a program"),
        ("exec:'a", [], "No closing quotation"),
        ("exec:./absent", [], "is not a program"),
        ("delegate:", [], "needs a library"),
    ],
)
def test_a_mistake_in_naming_a_device(device, options, message, cli):
    settings = [f"--device-option={option}" for option in options]
    result = cli("debug", SAMPLES / "residual_int8.tflite", "--device", device, *settings)
    assert result.exit_code == 2
    assert message in result.stderr


def test_another_package_adds_a_device(tmp_path, monkeypatch, model):
    (tmp_path / "vendor-1.dist-info").mkdir()
    (tmp_path / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    (tmp_path / "vendor-1.dist-info/entry_points.txt").write_text("[nndump.devices]\nnpu = vendor_npu:Npu\n")
    (tmp_path / "vendor_npu.py").write_text(
        "class Npu:\n"
        "    def __init__(self, argument, options): self.given, self.closed = (argument, options), False\n"
        "    def close(self): self.closed = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with open_device("npu:core:1", {"clock": 800}) as device:
        assert (device.given, device.closed) == (("core:1", {"clock": "800"}), False)
    assert device.closed


def test_an_empty_output_where_the_model_declares_values_has_the_wrong_shape(tmp_path):
    net = Builder()
    model = net.save(tmp_path / "m.tflite", net.op("TANH", net.input(2, 3)))
    np.save(tmp_path / "empty.npy", np.float32([]))
    script = f'cp {tmp_path}/empty.npy "$3/output0.npy"'
    (finding,) = nndump.debug(model, f"exec:sh -c {shlex.quote(script)} sh").findings
    assert (finding.cause, finding.evidence) == ("shape", "an output has the shape [0], not [2,3]")
