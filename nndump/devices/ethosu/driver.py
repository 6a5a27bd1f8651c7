"""Inferences through Ethos-U's kernel driver, in bytes.

Most revisions answer a request that they do not know with 0, as if it had worked. So a request counts as known only
if it returns a descriptor or fills in its argument. Otherwise a status that was never read would pass for OK.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import select
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from nndump.core.wording import count
from nndump.devices.base import SetupError
from nndump.devices.ethosu import abi
from nndump.devices.ethosu.abi import Request, Revision, Status

_GRACE = 2.0  # Seconds for a cancelled inference to end.
_SETTLING = 0.01  # Seconds. NXP's driver starts the firmware on the first open, and its own library waits this long.
_ROOM = 512  # Bytes for an answer. One form of the capabilities has no size in its code, and a word more.
_UNWRITTEN = 0xFF
_FIRMWARE = "see that the NPU's firmware is running, and read `dmesg`"
_WAYS_OUT = {
    errno.ENOENT: "run nndump on the board, with the driver ethosu loaded. Mainline's /dev/accel is another interface",
    errno.EACCES: "run as root, or give this user access to it",
}


class TooLarge(SetupError):
    """The driver cannot hold this job, though it may hold others."""


@dataclass(frozen=True)
class Capabilities:
    product: int
    architecture: int  # The major version.
    macs_per_cycle: int


@dataclass(frozen=True)
class Job:
    model: bytes
    inputs: Sequence[bytes]
    output_sizes: Sequence[int]
    arena_size: int  # For NXP's firmware. Arm's has an arena of its own.


@dataclass(frozen=True)
class Result:
    status: Status  # RUNNING if it passed the time limit.
    outputs: tuple[bytes, ...] = ()
    cycles: int = 0
    counts: tuple[int, ...] = ()  # One for each event that was asked for.


class Driver:
    """An open device node. `revision` is known after the first inference."""

    def __init__(self, node: Path) -> None:
        self.node = node
        self.revision: Revision | None = None
        self._unfinished: int | None = None  # An inference that could not be cancelled.
        try:
            self._fd = os.open(node, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            way_out = _WAYS_OUT.get(error.errno or 0, _FIRMWARE)
            raise SetupError(f"{node}: cannot be opened: {error.strerror}; {way_out}.") from error
        self._held = ExitStack()
        self._held.callback(os.close, self._fd)
        try:
            self.capabilities = self._greet()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._held.close()

    def infer(self, job: Job, events: Sequence[int], timeout: float) -> Result:
        """One inference, with the cycle counter. `events` must fit the slots: 4 until `revision` says more."""
        if self._unfinished is not None and not _finishes(self._unfinished, timeout):
            raise SetupError(f"{self.node}: is still busy with an inference that hung; restart the NPU's firmware.")
        self._unfinished = None
        with ExitStack() as stack:
            network = self._network(stack, job.model)
            inputs = [self._filled(stack, content) for content in job.inputs]
            outputs = [self._buffer(stack, size) for size in job.output_sizes]
            inference = self._start(stack, network, inputs, outputs, job.arena_size, events)
            finished = False
            try:
                finished = _finishes(inference, timeout)
            finally:
                if not finished:
                    self._cancel(inference)
            if not finished:
                return Result(Status.RUNNING)
            return self._result(inference, dict(zip(outputs, job.output_sizes, strict=True)), events)

    def _greet(self) -> Capabilities | None:
        """Drivers from before June 2021 have no capabilities."""
        time.sleep(_SETTLING)
        if self._send(self._fd, abi.PING, bytearray(_ROOM), "be reached") is None:
            raise SetupError(f"{self.node}: is not an Ethos-U; give its node with --device-option node=PATH.")
        with ExitStack() as stack:
            self._filled(stack, b"\0")  # Refuses the drivers whose buffers differ, before a model is compiled.
        for request in abi.CAPABILITIES:
            if answer := self._ask(self._fd, request, "tell its capabilities"):
                return Capabilities(answer.product_major, answer.arch_major_rev, 1 << (answer.macs_per_cc & 0xF))
        return None

    def _buffer(self, stack: ExitStack, size: int) -> int:
        if size >= 1 << 32:
            raise TooLarge(f"{self.node}: a buffer cannot hold {size:,} bytes.")
        argument = abi.CREATE_BUFFER.argument(size)
        buffer = self._create(stack, self._fd, abi.CREATE_BUFFER, argument, f"allocate {count(size, 'byte')}")
        if buffer is None:
            raise self._unsupported("Arm's driver of 2024 or later")
        return buffer

    def _filled(self, stack: ExitStack, content: bytes) -> int:
        buffer = self._buffer(stack, len(content))
        self._send(buffer, abi.SET_BUFFER, abi.SET_BUFFER.argument(0, len(content)), "size a buffer")
        if self._extent(buffer) != (0, len(content)):
            raise self._unsupported("Arm's driver of 2024 or later")
        with self._mapped(buffer, len(content)) as memory:
            memory[:] = content
        return buffer

    def _extent(self, buffer: int) -> tuple[int, int] | None:
        answer = self._ask(buffer, abi.GET_BUFFER, "measure a buffer")
        return (answer.offset, answer.size) if answer else None

    def _mapped(self, buffer: int, size: int) -> mmap.mmap:
        try:
            return mmap.mmap(buffer, size)
        except OSError as error:
            raise SetupError(f"{self.node}: cannot map a buffer: {error.strerror}; read `dmesg`.") from error

    def _network(self, stack: ExitStack, model: bytes) -> int:
        buffer = self._filled(stack, model)
        forms = {abi.CREATE_NETWORK: (abi.NETWORK_IN_BUFFER, buffer), abi.CREATE_UNTYPED_NETWORK: (buffer,)}
        for request, fields in forms.items():
            if network := self._create(stack, self._fd, request, request.argument(*fields), "create a network"):
                return network
        raise self._unsupported("a driver with another way to create a network")

    def _start(
        self, stack: ExitStack, network: int, inputs: list[int], outputs: list[int], arena: int, events: Sequence[int]
    ) -> int:
        arenas: list[int] = []
        for revision in [self.revision] if self.revision else abi.REVISIONS:
            if revision.nxp and not arenas:
                arenas.append(self._filled(stack, bytes(arena)))
            if max(len(arenas + inputs), len(outputs)) > abi.MOST_BUFFERS:
                most = f"{abi.MOST_BUFFERS - len(arenas)} inputs and {abi.MOST_BUFFERS} outputs"
                raise TooLarge(f"{self.node}: takes at most {most}.")
            argument = _inference(revision, arenas + inputs, outputs, events)
            if inference := self._create(stack, network, revision.create, argument, "start an inference"):
                self.revision = revision
                if revision.invoked:
                    self._send(inference, revision.invoke, revision.invoke.argument(), "start an inference")
                return inference
        early = "Arm's driver from before October 2020, which has no PMU"
        raise self._unsupported("a driver with another way to start an inference" if self.capabilities else early)

    def _cancel(self, inference: int) -> None:
        """Old drivers cannot, and nor can firmware that is stuck. Later inferences would then seem to hang too."""
        with suppress(SetupError):
            self._ask(inference, abi.CANCEL, "cancel")
        if not _finishes(inference, _GRACE):
            self._unfinished = os.dup(inference)
            self._held.callback(os.close, self._unfinished)

    def _result(self, inference: int, outputs: dict[int, int], events: Sequence[int]) -> Result:
        assert self.revision is not None
        answer = self._ask(inference, self.revision.status, "tell an inference's status")
        if not answer:
            raise self._unsupported("Arm's later driver, with 64-bit event counts")
        status = Status(answer.status) if answer.status in set(Status) else Status.ERROR
        if status is not Status.OK:
            return Result(status)
        if answer.pmu_config.events[: len(events)] != list(events):
            raise SetupError(f"{self.node}: its firmware did not count the events that were asked for.")
        contents = tuple(self._content(buffer, size) for buffer, size in outputs.items())
        return Result(status, contents, answer.pmu_count.cycle_count, tuple(answer.pmu_count.events[: len(events)]))

    def _content(self, buffer: int, size: int) -> bytes:
        _, written = self._extent(buffer) or (0, 0)
        if written != size:
            way_out = "see that the firmware and the kernel driver are of one release"
            raise SetupError(f"{self.node}: wrote {count(written, 'byte')} of an output, not {size:,}; {way_out}.")
        with self._mapped(buffer, size) as memory:
            return memory[:]

    def _create(self, stack: ExitStack, fd: int, request: Request, argument: ctypes.Structure, verb: str) -> int | None:
        """A new descriptor, which `stack` closes. It cannot be 0: had that been free, the node would have got it."""
        created = self._send(fd, request, argument, verb)
        if not created:
            return None
        stack.callback(os.close, created)
        return created

    def _ask(self, fd: int, request: Request, verb: str) -> ctypes.Structure | None:
        answer = bytearray([_UNWRITTEN]) * _ROOM
        self._send(fd, request, answer, verb)
        return None if set(answer) == {_UNWRITTEN} else request.argument.from_buffer_copy(answer)

    def _send(self, fd: int, request: Request, argument: ctypes.Structure | bytearray, verb: str) -> int | None:
        """None if the driver says that it does not know the request."""
        try:
            return int(fcntl.ioctl(fd, request.code, argument))
        except OSError as error:
            if error.errno == errno.ENOTTY:
                return None
            if error.errno == errno.ENOMEM:
                raise TooLarge(f"{self.node}: lacks the memory to {verb}.") from error
            raise SetupError(f"{self.node}: cannot {verb}: {error.strerror}; {_FIRMWARE}.") from error

    def _unsupported(self, driver: str) -> SetupError:
        way_out = "call its inference_runner from a script, and pass --device exec:SCRIPT"
        return SetupError(f"{self.node}: is {driver}. nndump cannot drive that; {way_out}.")


def _inference(revision: Revision, inputs: list[int], outputs: list[int], events: Sequence[int]) -> ctypes.Structure:
    argument = revision.create.argument(ifm_count=len(inputs), ofm_count=len(outputs))
    argument.ifm_fd[: len(inputs)] = inputs
    argument.ofm_fd[: len(outputs)] = outputs
    argument.pmu_config.events[: len(events)] = events
    argument.pmu_config.cycle_count = 1
    return argument


def _finishes(inference: int, timeout: float) -> bool:
    """In NXP's driver, polling is also what makes the outputs visible to the CPU's cache."""
    poll = select.poll()
    poll.register(inference, select.POLLIN)
    return bool(poll.poll(timeout * 1000))
