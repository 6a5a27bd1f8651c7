"""A stand-in for Ethos-U's kernel driver and firmware, behind `fcntl.ioctl`.

Its descriptors are real, so they are mapped, polled and leaked as a driver's would be. Its codes and layouts are
literal, and owe nothing to nndump's. It cannot execute a command stream: `compute` gives the outputs.
"""

import errno
import os
import struct
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Release:
    capabilities: int | None
    network: int
    inference: int
    status: int
    slots: int = 4
    arena: bool = False
    invoked: bool = False
    cancels: bool = True
    sized_buffers: bool = True
    strict: bool = False  # An unknown request gives ENOTTY, and not 0.


_ARM_2022 = Release(0x80340102, 0x80080120, 0x80AC0130, 0x80500131, slots=8)
_NXP = Release(0x80340102, 0x80080120, 0x80A00130, 0x80300131, arena=True)
RELEASES = {
    "arm 2020-09": Release(None, 0x80040120, 0x80880130, 0x131, cancels=False),
    "arm 2020-12": Release(None, 0x80040120, 0x809C0130, 0x80300131, cancels=False),
    "arm 2021-08": Release(0x102, 0x80040120, 0x809C0130, 0x80300131, cancels=False),
    "arm 2022-02": replace(_ARM_2022, capabilities=0x102, network=0x80040120, cancels=False),
    "arm 2022-06": _ARM_2022,
    "arm strict": replace(_ARM_2022, strict=True),
    "arm wide counts": replace(_ARM_2022, status=0x80700131, strict=True),
    "arm 2024": replace(_ARM_2022, capabilities=0x80380102, sized_buffers=False, strict=True),
    "nxp 2022": replace(_NXP, capabilities=0x102, network=0x80040120, cancels=False),
    "nxp 2023": _NXP,
    "nxp invoke": replace(_NXP, inference=0x81B00130, invoked=True),
    "other": replace(_NXP, inference=0x80B00130),
}
NPUS = {"U55-128": (4, 1, 7), "U55-256": (4, 1, 8), "U65-256": (6, 1, 8), "U85-256": (7, 2, 8)}
"""The product, the architecture, and the exponent of the MACs."""

_STATUSES = {"error": 1, "reject": 3, "abort": 4}


@dataclass
class Inference:
    model: bytes
    inputs: list
    outputs: list  # Descriptors.
    events: list
    counts_cycles: bool
    arena: int
    status: int = 1
    counts: list = field(default_factory=list)
    cycles: int = 0


class Kernel:
    """`fault` is error, reject, abort, hang, stuck, short, no memory, no firmware or no pmu."""

    def __init__(self, node, release="arm 2022-06", npu="U65-256"):
        self.node, self.release, self.npu = node, RELEASES[release], npu
        self.compute = lambda model, inputs: [content[::-1] for content in inputs]
        self.fault = None
        self.cycles = lambda: 90_000
        self.inferences = []
        self.cancelled = 0
        self._objects, self._sizes = {}, {}
        node.touch()

    @staticmethod
    def count(event):
        return 60_000 - 500 * event

    def ioctl(self, fd, code, argument):
        memory = memoryview(argument).cast("B")
        assert len(memory) >= code >> 16 & 0x3FFF
        if os.path.samestat(os.fstat(fd), self.node.stat()):
            result = self._device(code, memory)
        else:
            handler, *state = self._objects[fd]
            result = handler(fd, code, memory, *state)
        if result is None and self.release.strict:
            _fail(errno.ENOTTY)
        return result or 0

    def _device(self, code, memory):
        if self.fault == "no firmware":
            _fail(errno.ETIME)
        if code == 0x100:
            return 0
        if code == self.release.capabilities:
            product, architecture, macs = NPUS[self.npu]
            struct.pack_into("13I", memory, 0, 1, 0, 0, product, 6, 0, architecture, macs, 0, 0, 0, 16, 0)
            return 0
        if code == 0x80040110:
            (capacity,) = struct.unpack_from("I", memory)
            if not capacity or (self.fault == "no memory" and capacity > 1):
                _fail(errno.ENOMEM)
            fd = os.memfd_create("ethosu-buffer")
            os.ftruncate(fd, capacity)
            self._objects[fd], self._sizes[fd] = (self._buffer,), 0
            return fd
        if code == self.release.network:
            *kind, buffer = struct.unpack_from("2I" if code == 0x80080120 else "I", memory)
            assert kind in ([], [1])
            fd = os.memfd_create("ethosu-network")
            self._objects[fd] = self._network, self._read(buffer)
            return fd
        return None

    def _buffer(self, fd, code, memory):
        if code == 0x80080111 and self.release.sized_buffers:
            offset, self._sizes[fd] = struct.unpack_from("2I", memory)
            assert (offset, self._sizes[fd]) <= (0, os.fstat(fd).st_size)
            return 0
        if code == 0x40080112 and self.release.sized_buffers:
            struct.pack_into("2I", memory, 0, 0, self._sizes[fd])
            return 0
        return None

    def _read(self, fd):
        return os.pread(fd, self._sizes[fd], 0)

    def _network(self, _, code, memory, model):
        if code != self.release.inference:
            return None
        words = list(memory[: code >> 16 & 0x3FFF].cast("I"))
        inputs, outputs = [self._read(fd) for fd in words[1 : 1 + words[0]]], words[18 : 18 + words[17]]
        *events, counts_cycles = words[-1 - self.release.slots :]
        assert not any(words[34 : -1 - self.release.slots])  # A whole model, and no layout.
        arena = len(inputs.pop(0)) if self.release.arena else 0
        inference = Inference(model, inputs, outputs, events, counts_cycles, arena)
        fd = os.eventfd(0)
        self._objects[fd] = self._inference, inference
        if not self.release.invoked:
            self._run(fd, inference)
        return fd

    def _inference(self, fd, code, memory, inference):
        slots = self.release.slots
        if code == self.release.status:
            fields = inference.status, *inference.events, inference.counts_cycles, *inference.counts, inference.cycles
            struct.pack_into(f"{2 + 2 * slots}IQ", memory, 0, *fields)
            return 0
        if code == 0x80300133 and self.release.invoked:
            self._run(fd, inference)
            return 0
        if code == 0x80040132 and self.release.cancels:
            self.cancelled += 1
            if self.fault == "stuck":
                _fail(errno.ETIME)
            inference.status = 4
            os.eventfd_write(fd, 1)
            struct.pack_into("I", memory, 0, 0)
            return 0
        return None

    def _run(self, fd, inference):
        self.inferences.append(inference)
        inference.counts = [0] * self.release.slots
        if self.fault in ("hang", "stuck"):
            inference.status = 2
            return
        inference.status = _STATUSES.get(self.fault, 0)
        if not inference.status:
            self._finish(inference)
        os.eventfd_write(fd, 1)

    def _finish(self, inference):
        for buffer, content in zip(inference.outputs, self.compute(inference.model, inference.inputs), strict=True):
            assert len(content) <= os.fstat(buffer).st_size - self._sizes[buffer]
            self._sizes[buffer] += os.pwrite(buffer, content[:-1] if self.fault == "short" else content, 0)
        if self.fault == "no pmu":
            return
        counters = 8 if self.npu.startswith("U85") else 4
        inference.events = [event if slot < counters else 0 for slot, event in enumerate(inference.events)]
        inference.counts = [event and self.count(event) for event in inference.events]
        inference.cycles = self.cycles() if inference.counts_cycles else 0


def _fail(number):
    raise OSError(number, os.strerror(number))
