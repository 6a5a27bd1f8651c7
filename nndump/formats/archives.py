"""Unpacks a zip or tar file, as attached to a bug report. Only plain files are written, and only inside the folder."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from nndump.core import FormatError
from nndump.core.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_ENTRIES, MAX_NESTING

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")

_BLOCK = 1 << 20
_BY_HAND = "unpack it yourself and name the folder"
# RuntimeError is an encrypted entry, or a kind of compression that zipfile lacks.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
_MISREAD = (ValueError, KeyError, OverflowError, MemoryError)

Entry = tuple[str, int, IO[bytes] | None]
"""A name, the size that is claimed for it, and its bytes. A link or a device has none."""


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def unpack(path: Path, folder: Path) -> list[str]:
    """Write the archive's files into an empty folder. Returns the names of links and devices, which are left out."""
    skipped = []
    room, free = MAX_ARCHIVE_BYTES, shutil.disk_usage(folder).free
    with path.open("rb") as file:
        try:
            entries = _zip_entries(file) if path.suffix.lower() == ".zip" else _tar_entries(file)
            for number, (name, size, source) in enumerate(entries):
                room, free = room - size, free - size
                if room < 0 or number >= MAX_ARCHIVE_ENTRIES:
                    limit = f"{MAX_ARCHIVE_BYTES // 2**30} GiB or {MAX_ARCHIVE_ENTRIES:,} entries"
                    raise FormatError(path, f"holds more than the limit of {limit}; {_BY_HAND}.")
                if free < 0:
                    raise FormatError(path, f"does not fit in {folder.parent.parent}; set TMPDIR, or {_BY_HAND}.")
                if name.endswith("/"):
                    continue
                if source is None:
                    skipped.append(name)
                else:
                    _write(path, name, source, folder)
        except (*_DAMAGE, *_MISREAD) as error:
            cause = str(error).partition("\n")[0].rstrip(".:") or "it is cut short"
            raise FormatError(path, f"cannot be unpacked: {cause}. Download it again, or {_BY_HAND}.") from error
    return skipped


def _write(archive: Path, name: str, source: IO[bytes], folder: Path) -> None:
    """Both readers stop at the size that an entry claims, so that size bounds what is written."""
    # Windows tools write backslashes. A leading slash or drive is dropped, as tar and unzip drop it.
    inside = PureWindowsPath(name)
    parts = inside.parts[1:] if inside.anchor else inside.parts
    if not parts or ".." in parts or len(parts) > MAX_NESTING:
        raise FormatError(archive, f"its entry {name!r} does not lie inside its folder, so nothing of it is used.")
    target = folder.joinpath(*parts)
    if target.exists():
        raise FormatError(archive, f"has {name!r} twice, and either may be the one that is meant; {_BY_HAND}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as file:
        shutil.copyfileobj(source, file, _BLOCK)


def _zip_entries(file: IO[bytes]) -> Iterator[Entry]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")
            if stat.S_ISLNK(member.external_attr >> 16):
                yield name, 0, None
                continue
            with archive.open(member) as source:
                yield name, member.file_size, source


def _tar_entries(file: IO[bytes]) -> Iterator[Entry]:
    with tarfile.open(fileobj=file) as archive:
        sizes: dict[str, int] = {}
        for member in archive:
            # Of two names for one file, tar keeps the second as a hard link.
            if member.isfile() or (member.islnk() and member.linkname in sizes):
                sizes[member.name] = sizes[member.linkname] if member.islnk() else max(member.size, 0)
                yield member.name, sizes[member.name], archive.extractfile(member)
            else:
                yield member.name + "/" * member.isdir(), 0, None
        # tarfile takes a damaged header for the end, and leaves the checksum of a compressed stream unread.
        assert archive.fileobj
        archive.fileobj.seek(archive.offset)
        end = archive.fileobj.read(_BLOCK)
        if not end or end.strip(b"\0"):
            raise tarfile.ReadError("it is cut short or damaged")
