"""Starts the worker, asks it, and stops it when it passes a time limit."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nndump.devices.logs import Log
from nndump.devices.processes import kill

_HERE = Path(__file__).parent
_ENDING = 5.0  # Seconds.


class Child:
    """The worker process, and the log of its last step."""

    def __init__(self, engine: str, slow_imports: Sequence[str]) -> None:
        self._log = Log()
        self.log = ""
        folder = tempfile.TemporaryDirectory(prefix="nndump-")  # A process that is killed cannot tidy up.
        self._process = subprocess.Popen(
            [sys.executable, "-P", _HERE / "main.py", _HERE / engine, *slow_imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log.descriptor,
            env=os.environ | {"TMPDIR": folder.name},
            start_new_session=True,
        )
        self.timed_out = False
        self._forks = bool(slow_imports) and sys.platform != "win32"
        self._fork_status: int | None = None  # If the last step ended one.
        self.close = weakref.finalize(self, _end, self._process, self._log, folder)

    def ask(self, step: str, arguments: Sequence[object], timeout: float) -> dict[str, Any] | None:
        """The reply, or None if the process died or was stopped."""
        assert self._process.stdin is not None and self._process.stdout is not None  # noqa: PT018
        self._fork_status = None
        watchdog = threading.Timer(timeout, self._stop)
        watchdog.start()
        try:
            pickle.dump((step, arguments), self._process.stdin)
            self._process.stdin.flush()
            reply: dict[str, Any] = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return None
        finally:
            watchdog.cancel()
            self.log = self._log.take()
        self._fork_status = reply.get("ended")
        return reply if self._fork_status is None else None

    def renewed(self) -> bool:
        """Whether a fresh fork now waits to be started."""
        if self._forks and self._fork_status is None and self._process.poll() is None:
            self.ask("end", [], _ENDING)
        return self._fork_status is not None

    def status(self) -> int:
        if self._fork_status is not None:
            return self._fork_status
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_ENDING)
        kill(self._process)
        return self._process.returncode

    def _stop(self) -> None:
        self.timed_out = True
        kill(self._process)


def _end(process: "subprocess.Popen[bytes]", log: Log, folder: "tempfile.TemporaryDirectory[str]") -> None:
    kill(process)
    folder.cleanup()
    log.close()
    for file in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):  # Closing a pipe to a dead process tries to flush it.
            file.close()
