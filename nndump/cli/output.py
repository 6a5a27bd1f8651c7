"""Where a command's results, warnings, progress and errors go."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

import click

if TYPE_CHECKING:
    from rich.console import RenderableType

    from nndump.core import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
force_option = click.option("--force", is_flag=True, help="Overwrite files that exist.")

_LOST_OUTPUT = "nndump.lost_output"


class _Terminated(KeyboardInterrupt):
    """A signal to stop. It unwinds as Ctrl-C does, so that partial files go and devices are restored."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def emit(
    as_json: bool,
    document: Callable[[], Mapping[str, object]],
    terminal: Callable[[], "RenderableType"],
    notes: Iterable[str] = (),
) -> None:
    """Print a result on stdout in the form that was asked for, then its warnings on stderr."""
    if as_json:
        from nndump.report.strict_json import dumps

        say(dumps(document()))
    else:
        from rich.console import Console

        # In a pipe nothing is folded, so that grep finds whole lines.
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
        with console.capture() as captured:
            console.print(terminal(), crop=False)
        say("\n".join(line.rstrip() for line in captured.get().splitlines()))
    for note in notes:
        _complain("warning", note)


def say(text: str) -> None:
    """Print on stdout. If that fails, the command still writes its files, and then exits 2."""
    try:
        click.echo(text, color=True)
    except OSError as error:
        click.get_current_context().meta[_LOST_OUTPUT] = error


def remark(text: str) -> None:
    """Print on stderr. With nowhere to say it, the exit status must still be the right one."""
    with suppress(OSError):
        click.echo(text, err=True)


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """A bar on stderr that goes away when the work is done; nothing if that is not a terminal."""
    from nndump.core import no_progress

    if not sys.stderr.isatty():
        yield no_progress
        return
    from nndump.cli.watching import watching

    with watching() as watcher:
        yield watcher


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn warnings and failures into one line each. Exit status 1 is left to mean `different`."""
    _prepare_streams()
    try:
        with warnings.catch_warnings(), _unwinding_on_signals():
            warnings.showwarning = lambda message, *_where, **_how: _complain("warning", message)
            yield
    except click.exceptions.Exit:
        raise
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
        sys.exit(2)
    except BrokenPipeError:
        sys.exit(2)
    except _Terminated as stop:
        _complain("error", f"stopped by {signal.Signals(stop.number).name}.")
        sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        _complain("error", "interrupted.")
        sys.exit(130)
    except Exception as error:
        if os.environ.get("NNDUMP_TRACEBACK"):
            raise
        _complain("error", _describe(error))
        sys.exit(2)
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)


def raise_lost_output(context: click.Context) -> None:
    """Call when the command is done: a result that nobody could read is an error, whatever the verdict."""
    if error := context.meta.get(_LOST_OUTPUT):
        raise OSError(error.errno, f"cannot be written: {error.strerror}", "stdout")


def _prepare_streams() -> None:
    # A closed stream's number would go to the next file that is opened, and a library's messages into that file.
    for name, access in (("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, access)  # Read-only for stdout, so that writing a result fails.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w", errors="backslashreplace"))
    if not isinstance(stdout := sys.stdout, io.TextIOWrapper):
        return
    if stdout.errors == "strict":
        stdout.reconfigure(errors="backslashreplace")  # A name need not exist in the locale's character set.
    if isinstance(stdout.buffer, io.FileIO):  # Unbuffered, as with `python -u`, a short write passes in silence.
        sys.stdout = os.fdopen(stdout.fileno(), "w", encoding=stdout.encoding, errors=stdout.errors, closefd=False)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    stopping = False

    def stop(number: int, _frame: object) -> None:
        nonlocal stopping
        if not stopping:  # `timeout` signals twice, and the second must not cut the cleaning short.
            stopping = True
            raise _Terminated(number)

    wanted = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    may_handle = threading.current_thread() is threading.main_thread()
    handled = [each for each in wanted if may_handle and signal.getsignal(each) is signal.SIG_DFL]  # Not under nohup.
    for each in handled:
        signal.signal(each, stop)
    try:
        yield
    finally:
        for each in handled:
            signal.signal(each, signal.SIG_DFL)


def _flush_or_discard(stream: TextIO) -> None:
    """Python flushes again as it exits, and would then report a closed pipe or a full disk with its own status."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _describe(error: Exception) -> str:
    from nndump.core import NndumpError

    if isinstance(error, NndumpError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    if isinstance(error, MemoryError):
        return "out of memory."
    return f"a bug in nndump: {error!r}. Set NNDUMP_TRACEBACK=1 to see where."


def _complain(level: str, message: object) -> None:
    from nndump.report.terminal import printable

    remark(f"{level}: {printable(message)}")
