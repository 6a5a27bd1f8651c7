"""Where a command's results, warnings, progress and errors go."""

import io
import os
import sys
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


def emit(
    as_json: bool,
    document: Callable[[], Mapping[str, object]],
    terminal: Callable[[], "RenderableType"],
    notes: Iterable[str] = (),
) -> None:
    """Print a result on stdout in the form that was asked for, then its warnings on stderr."""
    if as_json:
        from nndump.report.strict_json import dumps

        click.echo(dumps(document()))
    else:
        from rich.console import Console

        # In a pipe nothing is folded, so that grep finds whole lines.
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
        with console.capture() as captured:
            console.print(terminal())
        click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)
    for note in notes:
        _complain("warning", note)


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """A bar on stderr that goes away when the work is done; nothing if that is not a terminal."""
    from nndump.core import no_progress

    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("", visible=False)
        yield lambda task, done, total: bars.update(bar, description=task, completed=done, total=total, visible=True)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn warnings and failures into one line each. Exit status 1 is left to mean `different`."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not exist in the locale's character set.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_where, **_how: _complain("warning", message)
            yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except BrokenPipeError:
        sys.exit(2)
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

    with suppress(OSError):  # With nowhere to say it, the exit status must still be the right one.
        click.echo(f"{level}: {printable(message)}", err=True)
