"""A zip or tar of a capture. It is unpacked once, into a temporary folder that lasts as long as the process."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from nndump.capture.listing import is_housekeeping
from nndump.core import Capture, FormatError, Network, NndumpError, Problem, Request, StoredTensor, Tensor
from nndump.core.wording import some
from nndump.formats.archives import is_archive, unpack

_Key = TypeVar("_Key")
_ARCHIVES: dict[Path, Path] = {}  # By the folder that each was unpacked into.


@dataclass(frozen=True)
class _Unpacked:
    home: tempfile.TemporaryDirectory[str]  # Removes the files when it goes.
    folder: Path
    skipped: list[str]


def archive_of(path: Path) -> Path | None:
    """The archive that `path` is, or that it leads into, as `bug.zip/device` does."""
    return next(filter(is_archive, (path, *path.parents)), None)


def on_disk(path: Path) -> Path:
    """Where the files at `path` can be read: `path` itself, unless it is an archive or leads into one."""
    if not (archive := archive_of(path)):
        return path
    folder, inside = _unpacked(archive).folder, path.relative_to(archive)
    # People pack the folder itself, or all the way from /data/local/tmp.
    while inside == Path() or not (folder / inside).exists():
        entries = [entry for entry in folder.iterdir() if not is_housekeeping(entry.name)]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        folder = entries[0]
    if not (folder / inside).exists():
        held = some(sorted(entry.name for entry in folder.iterdir()), 6)
        raise NndumpError(f"{archive}: has no {inside}; it has {held or 'no files'}.")
    return folder / inside


def as_named(path: Path) -> Path:
    """The reverse of `on_disk`: a path that the user can give to another command."""
    for folder, archive in _ARCHIVES.items():
        if path.is_relative_to(folder):
            return archive / path.relative_to(folder)
    return path


def scan_archive(path: Path, scan: Callable[[Path], Capture]) -> Capture:
    """What `scan` finds in the unpacked files, with messages that name the archive and not the temporary folder."""
    archive = archive_of(path)
    assert archive is not None
    unpacked = _unpacked(archive)
    naming = _Naming(str(unpacked.folder), str(archive))
    try:
        capture = scan(on_disk(path))
    except NndumpError as error:
        raise naming.error(error) from None
    problems = naming.problems(capture.problems)
    if unpacked.skipped:
        message = f"{archive}: left out {some(unpacked.skipped)}, as links are not followed; pack it with tar -h."
        problems += (Problem(message, archive),)
    return Capture(
        path, tuple(map(naming.network, capture.networks)), tuple(map(naming.tensor, capture.loose)), problems
    )


def _unpacked(archive: Path) -> _Unpacked:
    state = archive.stat()
    return _unpack_once(archive, (state.st_dev, state.st_ino, state.st_size, state.st_mtime_ns))


@cache
def _unpack_once(archive: Path, version: tuple[int, ...]) -> _Unpacked:
    home = tempfile.TemporaryDirectory(prefix="nndump-")
    folder = Path(home.name, archive.name)
    _ARCHIVES[folder] = archive
    try:
        folder.mkdir()
        return _Unpacked(home, folder, unpack(archive, folder))
    except BaseException:
        home.cleanup()
        raise


@dataclass(frozen=True)
class _Naming:
    folder: str
    archive: str

    def _text(self, text: str) -> str:
        return text.replace(self.folder, self.archive)

    def error(self, error: NndumpError) -> NndumpError:
        if isinstance(error, FormatError):
            return FormatError(self._text(os.fspath(error.path)), self._text(error.cause), error.position)
        return NndumpError(self._text(str(error)))

    def problems(self, problems: tuple[Problem, ...]) -> tuple[Problem, ...]:
        return tuple(replace(problem, message=self._text(problem.message)) for problem in problems)

    def network(self, network: Network) -> Network:
        requests = tuple(map(self._request, network.requests))
        return replace(network, requests=requests, problems=self.problems(network.problems))

    def _request(self, request: Request) -> Request:
        inputs, outputs = self._tensors(request.inputs), self._tensors(request.outputs)
        return replace(request, inputs=inputs, outputs=outputs, layers=self._tensors(request.layers))

    def _tensors(self, tensors: Mapping[_Key, StoredTensor]) -> dict[_Key, StoredTensor]:
        return {key: self.tensor(stored) for key, stored in tensors.items()}

    def tensor(self, stored: StoredTensor) -> StoredTensor:
        return replace(stored, load=partial(self._load, stored))

    def _load(self, stored: StoredTensor) -> Tensor:
        try:
            tensor = stored.load()
        except NndumpError as error:
            raise self.error(error) from None
        tensor.warnings = tuple(map(self._text, tensor.warnings))
        return tensor
