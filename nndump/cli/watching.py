"""Long work at a terminal: a bar, the verdict as soon as it is known, and Ctrl-C to settle for that."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bars

from nndump.core.progress import Watcher

_EARLY = "[bold red]DIFFERENT[/]  Searching for the layer and the cause. Ctrl-C ends the search and keeps the verdict."


class _Terminal(Watcher):
    def __init__(self, bars: Bars) -> None:
        self._bars, self._bar = bars, bars.add_task("", visible=False)
        self._has_verdict = False

    def __call__(self, task: str, done: int, total: int) -> None:
        self._bars.update(self._bar, description=task, completed=done, total=total, visible=True)

    def found_wrong(self) -> None:
        if self._has_verdict:
            return
        self._has_verdict = True
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._stop)
        self._bars.console.print(_EARLY, soft_wrap=True)

    def _stop(self, _number: int, _frame: object) -> None:
        self.wants_to_stop = True
        self.release()  # A second Ctrl-C ends the command, as ever.

    def release(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._stop:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def watching() -> Iterator[Watcher]:
    with Bars(console=Console(stderr=True, highlight=False), transient=True, redirect_stdout=False) as bars:
        terminal = _Terminal(bars)
        try:
            yield terminal
        finally:
            terminal.release()
