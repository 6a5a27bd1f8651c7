"""An Android phone over adb: `adb:*` with stock binaries, and the restart of the Arm NN driver for `capture`."""

from collections.abc import Mapping

from nndump.devices.android.benchmark_model import DELEGATES, BenchmarkModel
from nndump.devices.android.execute_network import ExecuteNetwork
from nndump.devices.base import Device, Options, SetupError


def open_adb(runner: str, given: Mapping[str, str]) -> Device:
    name = f"adb:{runner}".removesuffix(":")
    if runner == "armnn":
        return ExecuteNetwork(Options(name, given, any_backend=True))
    if runner in DELEGATES:
        return BenchmarkModel(runner, Options(name, given))
    known = ", ".join(f"adb:{each}" for each in (*DELEGATES, "armnn"))
    raise SetupError(f"{name}: is not a device; a phone has {known}. A serial goes in --device-option serial=SERIAL.")
