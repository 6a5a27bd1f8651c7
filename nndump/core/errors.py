"""The one root of everything that nndump raises on purpose."""

from os import PathLike


class NndumpError(Exception):
    """A problem with the user's files or arguments, worded in one line."""


class FormatError(NndumpError):
    """A file that cannot be read as what it should be. `position` is text such as "line 3" or "byte 120"."""

    def __init__(self, path: str | PathLike[str], cause: str, position: str | None = None) -> None:
        super().__init__(path, cause, position)
        self.path = path
        self.cause = cause
        self.position = position

    def __str__(self) -> str:
        where = f"{self.path}, {self.position}" if self.position else f"{self.path}"
        return f"{where}: {self.cause}"


class NndumpWarning(UserWarning):
    """The result is usable, but part of it is missing or was inferred."""
