"""Opening a dump directory, and renaming its graph files."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from nndump.capture.renaming import Renaming, move, plan_renaming
from nndump.capture.scan import scan
from nndump.core import Capture, TensorInfo


def open(
    path: str | PathLike[str],
    *,
    layers: str | PathLike[str] | None = None,
    model: str | PathLike[str] | None = None,
    info: TensorInfo | None = None,
) -> Capture:
    """The networks, requests and tensors of a dump directory. A tensor's values are read by its `load()`.

    `layers` names a Debug log or -F folder that lies elsewhere. `model` types raw files, and `info` types what no model
    does. A file that is damaged, missing or contradictory raises nothing: it is among the `problems`.
    """
    return scan(Path(path), Path(layers) if layers else None, Path(model) if model else None, info)


def rename(
    directory: str | PathLike[str], *, assign: Mapping[str, int] | None = None, dry_run: bool = False
) -> Renaming:
    """Give timestamp-named graph files their network id, where order and tensor shapes leave one possibility.

    `assign` states ids, by file name or timestamp. No file is ever overwritten.
    """
    renaming = plan_renaming(Path(directory), assign or {})
    if not dry_run:
        for source, target in renaming.renamed.items():
            move(source, target)
    return renaming
