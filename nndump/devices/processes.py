"""Child processes with a time limit, and words for how they end."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nndump.core.wording import shortened
from nndump.devices.base import Hang, SetupError

_COMPLAINT = re.compile(r"error|fail|fatal|cannot|unable|not supported|unsupported|what\(\)|assert", re.IGNORECASE)


@dataclass(frozen=True)
class Finished:
    status: int | None  # Negative for a signal, and None if it was stopped at the time limit.
    stdout: str
    stderr: str

    @property
    def log(self) -> str:
        return f"{self.stdout}\n{self.stderr}"


def execute(command: Sequence[str | Path], timeout: float, environment: Mapping[str, str] | None = None) -> Finished:
    """Run a program to its end or to the time limit. Its own children are stopped with it."""
    # Files, not pipes: a daemon that the program starts, as adb does, would hold a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | dict(environment or {}),
                start_new_session=True,
            )
        except OSError as error:
            raise SetupError(f"{command[0]}: cannot be started: {error.strerror}.") from error
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
        finally:
            if status is None:
                kill(process)
        stdout.seek(0)
        stderr.seek(0)
        return Finished(status, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace"))


def kill(process: "subprocess.Popen[bytes]") -> None:
    """End a process that leads its own session, and all that it started."""
    if sys.platform != "win32" and process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def ending(status: int) -> str:
    """`SIGSEGV` or `exit status 1`. A shell reports its child's signal as 128 more."""
    number = -status if status < 0 else status - 128
    return signal.Signals(number).name if number in set(signal.Signals) else f"exit status {status}"


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C and SIGTERM while a device is put back in order. They take effect afterwards."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    stopping = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {each: signal.signal(each, lambda number, _frame: held.append(number)) for each in stopping}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        if held:
            signal.raise_signal(held[0])


def last_words(log: str, *, complaints_only: bool = False) -> str:
    """The line of a log that is likeliest to say why a program failed."""
    lines = [" ".join(line.split()) for line in log.splitlines() if line.strip()]
    complaints = [line for line in lines if _COMPLAINT.search(line)]
    candidates = complaints if complaints or complaints_only else lines
    return shortened(candidates[-1], 300).rstrip(".") if candidates else ""


def because(log: str, *, complaints_only: bool = False) -> str:
    """`: its last words`, to end a sentence with."""
    words = last_words(log, complaints_only=complaints_only)
    return f": {words}" if words else ""


def hang(model: Path, device: str, timeout: float) -> Hang:
    way_out = "if it only needs longer, pass --device-option timeout=SECONDS"
    return Hang(f"{model}: {device} did not finish in {timeout:g} s; {way_out}.")
