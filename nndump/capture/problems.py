"""Turns a failure to read one file into a Problem, so that the other files are still read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nndump.core import NndumpError, Problem

START_AFRESH = "Clear the app's model cache and the dump directory, then capture again."


@contextmanager
def reported(problems: list[Problem], path: Path, *, blocking: bool = True) -> Iterator[None]:
    try:
        yield
    except NndumpError as error:
        problems.append(Problem(str(error), path, blocking))
    except OSError as error:
        problems.append(Problem(f"{path}: cannot be read: {error.strerror or error}.", path, blocking))
