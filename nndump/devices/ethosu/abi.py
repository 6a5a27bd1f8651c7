"""The ioctls of Ethos-U's Linux driver, in each revision that nndump can drive.

The driver states no version. But a request's code holds its argument's size, so a driver knows only its own forms.
"""

import ctypes
from ctypes import Structure, c_uint32, c_uint64
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

MOST_BUFFERS = 16
"""Inputs of one inference, and outputs."""

_TYPE = 0x01
_NONE, _WRITE, _READ = 0, 1, 2  # They do not follow the flow of the data.


class Status(IntEnum):
    OK = 0
    ERROR = 1
    RUNNING = 2
    REJECTED = 3
    ABORTED = 4
    ABORTING = 5


@dataclass(frozen=True)
class Request:
    number: int
    argument: type[Structure]
    direction: int = _READ

    @property
    def code(self) -> int:
        size = 0 if self.direction == _NONE else ctypes.sizeof(self.argument)
        return self.direction << 30 | size << 16 | _TYPE << 8 | self.number


def _struct(name: str, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _words(name: str, fields: str) -> type[Structure]:
    return _struct(name, **dict.fromkeys(fields.split(), c_uint32))


_CAPABILITIES = _words(
    "Capabilities",
    """version_status version_minor version_major product_major arch_patch_rev arch_minor_rev arch_major_rev
    macs_per_cc cmd_stream_version custom_dma driver_patch_rev driver_minor_rev driver_major_rev""",
)
_EXTENT = _words("Extent", "offset size")
_LIST = c_uint32 * MOST_BUFFERS
_MEMORY_LAYOUT = _struct(
    "MemoryLayout",
    flash_offset=c_uint32,
    arena_offset=c_uint32,
    input_count=c_uint32,
    input_offset=_LIST,
    input_size=_LIST,
    output_count=c_uint32,
    output_offset=_LIST,
    output_size=_LIST,
)

PING = Request(0x00, _struct("Nothing"), _NONE)
CAPABILITIES = (Request(0x02, _CAPABILITIES), Request(0x02, _CAPABILITIES, _NONE))
CREATE_BUFFER = Request(0x10, _words("BufferCreate", "capacity"))
SET_BUFFER = Request(0x11, _EXTENT)
GET_BUFFER = Request(0x12, _EXTENT, _WRITE)
CREATE_NETWORK = Request(0x20, _words("NetworkCreate", "type fd"))
CREATE_UNTYPED_NETWORK = Request(0x20, _words("NetworkCreate", "fd"))
NETWORK_IN_BUFFER = 1
CANCEL = Request(0x32, _words("CancelStatus", "status"))


@dataclass(frozen=True)
class Revision:
    name: str
    events: int  # Slots in its structures. The NPU may have fewer counters.
    nxp: bool = False  # The first input is the tensor arena, and a word chooses between a model and an operator.
    invoked: bool = False  # An inference has a memory layout, and starts only when it is invoked.

    @cached_property
    def create(self) -> Request:
        """Zeros in NXP's fields ask for a whole model, with its inputs and outputs in buffers of their own."""
        fields: dict[str, Any] = {"ifm_count": c_uint32, "ifm_fd": _LIST, "ofm_count": c_uint32, "ofm_fd": _LIST}
        if self.invoked:
            fields["memory_layout"] = _MEMORY_LAYOUT
        if self.nxp:
            fields["inference_type"] = c_uint32
        return Request(0x30, _struct("InferenceCreate", **fields, pmu_config=self._pmu(c_uint32)))

    @cached_property
    def status(self) -> Request:
        result = _struct("Result", status=c_uint32, pmu_config=self._pmu(c_uint32), pmu_count=self._pmu(c_uint64))
        return Request(0x31, result)

    @cached_property
    def invoke(self) -> Request:
        return Request(0x33, self.status.argument)

    def _pmu(self, cycles: type) -> type[Structure]:
        return _struct("Pmu", events=c_uint32 * self.events, cycle_count=cycles)


REVISIONS = (
    Revision("arm-2020", events=4),
    Revision("arm-2022", events=8),
    Revision("nxp-2022", events=4, nxp=True),
    Revision("nxp-invoke", events=4, nxp=True, invoked=True),
)
