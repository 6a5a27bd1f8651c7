"""Ethos-U's ioctls: their layout by a C compiler, and their use against a stand-in for the kernel."""

import ctypes
import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from nndump.devices import SetupError
from nndump.devices.ethosu import abi, driver
from nndump.devices.ethosu.abi import Status
from nndump.devices.ethosu.driver import Driver, Job, TooLarge

JOB = Job(b"a model", [b"first", b"the second"], [5, 10], 4096)


def offsets(structure, prefix="", start=0):
    for name, kind in structure._fields_:
        offset = start + getattr(structure, name).offset
        yield prefix + name, offset, ctypes.sizeof(kind)
        if issubclass(kind, ctypes.Structure):
            yield from offsets(kind, f"{prefix}{name}.", offset)


@pytest.mark.parametrize("compiler", ["cc", "aarch64-linux-gnu-gcc"])
@pytest.mark.parametrize("revision", abi.REVISIONS, ids=lambda revision: revision.name)
def test_a_c_compiler_agrees_on_every_code_size_and_offset(compiler, revision):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    requests = [
        (abi.CAPABILITIES[0], "_IOR", 0x02, "capabilities"),
        (abi.CREATE_BUFFER, "_IOR", 0x10, "buffer_create"),
        (abi.SET_BUFFER, "_IOR", 0x11, "extent"),
        (abi.GET_BUFFER, "_IOW", 0x12, "extent"),
        (abi.CREATE_NETWORK, "_IOR", 0x20, "network"),
        (abi.CREATE_UNTYPED_NETWORK, "_IOR", 0x20, "untyped_network"),
        (revision.create, "_IOR", 0x30, "inference"),
        (revision.status, "_IOR", 0x31, "result"),
        (abi.CANCEL, "_IOR", 0x32, "cancel"),
        (revision.invoke, "_IOR", 0x33, "result"),
    ]
    claims = [f"_IO(1, 0) == {abi.PING.code}", f"_IO(1, 2) == {abi.CAPABILITIES[1].code}"]
    claims += [f"{status.name} == {status.value}" for status in Status]
    for request, macro, number, name in requests:
        claims.append(f"{macro}(1, {number}, struct {name}) == {request.code}")
        for member, offset, size in offsets(request.argument):
            claims.append(f"offsetof(struct {name}, {member}) == {offset}")
            claims.append(f"sizeof(((struct {name} *)0)->{member}) == {size}")
    flags = [f"-DEVENTS={revision.events}", f"-DNXP={revision.nxp:d}", f"-DINVOKED={revision.invoked:d}"]
    command = [compiler, *flags, "-include", Path(__file__).with_name("ethosu_uapi.h"), "-fsyntax-only", "-xc", "-"]
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    compiled = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize(
    ("release", "revision"),
    [
        ("arm 2020-12", "arm-2020"),
        ("arm 2021-08", "arm-2020"),
        ("arm 2022-02", "arm-2022"),
        ("arm 2022-06", "arm-2022"),
        ("arm strict", "arm-2022"),
        ("nxp 2022", "nxp-2022"),
        ("nxp 2023", "nxp-2022"),
        ("nxp invoke", "nxp-invoke"),
    ],
)
def test_each_revision_is_found_and_driven(board, release, revision):
    kernel = board(release)
    kernel.cycles = lambda: 2**40 + 1
    with closing(Driver(kernel.node)) as opened:
        results = [opened.infer(JOB, events, 1) for events in ([], [5, 40, 62])]
        assert opened.revision.name == revision
        assert opened.capabilities == (None if release == "arm 2020-12" else driver.Capabilities(6, 1, 256))
    assert [result.outputs for result in results] == [(b"tsrif", b"dnoces eht")] * 2
    assert (results[1].cycles, results[1].counts) == (2**40 + 1, tuple(map(kernel.count, (5, 40, 62))))
    assert [(each.model, each.arena) for each in kernel.inferences] == [(b"a model", 4096 * ("nxp" in release))] * 2


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("arm 2020-09", "Arm's driver from before October 2020"),
        ("arm wide counts", "Arm's later driver, with 64-bit event counts"),
        ("arm 2024", "Arm's driver of 2024 or later"),
        ("other", "a driver with another way to start an inference"),
    ],
)
def test_other_revisions_are_refused_by_name(board, release, name):
    with pytest.raises(SetupError, match=f"is {name}.*--device exec:"), closing(Driver(board(release).node)) as opened:
        opened.infer(JOB, [], 1)


def test_a_status_that_was_never_written_is_not_ok(board):
    kernel = board("arm wide counts")
    kernel.release = replace(kernel.release, strict=False)
    with closing(Driver(kernel.node)) as opened, pytest.raises(SetupError, match="64-bit event counts"):
        opened.infer(JOB, [], 1)


def test_what_is_not_an_npu(tmp_path):
    with pytest.raises(SetupError, match="cannot be opened: No such file or directory; run nndump on the board"):
        Driver(tmp_path / "ethosu0")
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="is not an Ethos-U"):
        Driver(tmp_path / "file")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("no firmware", SetupError, "see that the NPU's firmware is running"),
        ("no memory", TooLarge, "lacks the memory to allocate 7 bytes"),
        ("short", SetupError, "wrote 4 bytes of an output, not 5"),
    ],
)
def test_a_failure_leaves_no_descriptor_open(board, fault, error, message):
    kernel = board()
    kernel.fault = fault
    with pytest.raises(error, match=message), closing(Driver(kernel.node)) as opened:
        opened.infer(JOB, [], 1)


@pytest.mark.parametrize("release", ["arm 2022-06", "nxp invoke"])
def test_an_interrupt_at_any_request_leaves_no_descriptor_open(board, monkeypatch, release):
    kernel = board(release)
    for last in range(1000):
        calls = iter(range(last + 1))

        def ioctl(*arguments, calls=calls, last=last):
            if next(calls, None) == last:
                raise KeyboardInterrupt
            return kernel.ioctl(*arguments)

        monkeypatch.setattr("fcntl.ioctl", ioctl)
        try:
            with closing(Driver(kernel.node)) as opened:
                opened.infer(JOB, [], 1)
            break
        except KeyboardInterrupt:
            continue
    assert 15 < last < 100


def test_a_hang_is_cancelled_and_the_next_inference_runs(board):
    kernel = board()
    with closing(Driver(kernel.node)) as opened:
        kernel.fault = "hang"
        assert (opened.infer(JOB, [], 0.01).status, kernel.cancelled) == (Status.RUNNING, 1)
        kernel.fault = None
        assert opened.infer(JOB, [], 1).status is Status.OK


@pytest.mark.parametrize(("release", "fault"), [("arm 2020-12", "hang"), ("nxp 2023", "stuck")])
def test_a_hang_that_cannot_be_cancelled_is_not_blamed_on_the_next_model(board, monkeypatch, release, fault):
    monkeypatch.setattr(driver, "_GRACE", 0.01)
    kernel = board(release)
    kernel.fault = fault
    with closing(Driver(kernel.node)) as opened:
        assert opened.infer(JOB, [], 0.01).status is Status.RUNNING
        with pytest.raises(SetupError, match="still busy with an inference that hung"):
            opened.infer(JOB, [], 0.01)
        assert len(kernel.inferences) == 1
        kernel.fault = None
        os.eventfd_write(opened._unfinished, 1)  # It was only slow.
        assert opened.infer(JOB, [], 1).status is Status.OK


@pytest.mark.parametrize(("release", "most"), [("arm 2022-06", 16), ("nxp 2023", 15)])
def test_the_most_buffers(board, release, most):
    with closing(Driver(board(release).node)) as opened:
        assert len(opened.infer(Job(b"m", [b"x"] * most, [1] * most, 1), [], 1).outputs) == most
        with pytest.raises(TooLarge, match=f"at most {most} inputs and 16 outputs"):
            opened.infer(Job(b"m", [b"x"] * (most + 1), [1], 1), [], 1)


def test_an_event_that_was_not_counted_is_not_reported_as_zero(board):
    with closing(Driver(board().node)) as opened:
        opened.infer(JOB, [], 1)
        with pytest.raises(SetupError, match="did not count the events"):
            opened.infer(JOB, [1, 2, 3, 4, 5], 1)
