"""`diff`: a candidate against a reference."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import numpy.typing as npt

from nndump.analysis.comparing.captures import compare_captures
from nndump.analysis.results import Comparison, NetworkResult
from nndump.analysis.tensors.borrowing import borrow
from nndump.analysis.tensors.tolerance import Tolerance
from nndump.capture.archive import on_disk
from nndump.capture.scan import is_capture, scan
from nndump.core import Capture, NndumpError, Progress, Request, StoredTensor, Tensor, TensorInfo, no_progress
from nndump.formats.models import read_graph

Side = str | PathLike[str] | Tensor | npt.ArrayLike


def diff(
    reference: Side,
    candidate: Side,
    *,
    tolerance: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    model: str | PathLike[str] | None = None,
    layers: str | PathLike[str] | None = None,
    reference_layers: str | PathLike[str] | None = None,
    info: TensorInfo | None = None,
    budget: int | None = None,
    progress: Progress = no_progress,
) -> Comparison:
    """Say whether the candidate differs from the reference, where, and why.

    A side is a dump directory, a folder of tensor files, a Debug log, one tensor file, a `Tensor` or an array.
    Replay decides where there are networks, unless `tolerance` names a preset or `atol` or `rtol` is given, in real
    units. `model` types raw files and is replayed where neither side has one, and `info` types whatever else fits it.
    `layers` and `reference_layers` hold layer values that are kept elsewhere, and `budget` is the most mistakes to try
    in a search.
    """
    limits = Tolerance(tolerance or "cts", atol, rtol)
    captures = _open(reference, reference_layers, model, info), _open(candidate, layers, model, info)
    comparison = compare_captures(*captures, limits, progress)
    decides = (tolerance, atol, rtol) != (None, None, None)
    results = [_with_model(result, on_disk(Path(model))) if model else result for result in comparison.networks]
    networks = tuple(_diagnosed(result, decides, budget, progress) for result in results)
    paths = [Path(side) if isinstance(side, str | PathLike) else None for side in (reference, candidate)]
    return replace(comparison, reference=paths[0], candidate=paths[1], networks=networks)


def _with_model(result: NetworkResult, path: Path) -> NetworkResult:
    """Where neither side has a model, the reference is taken to have run this one."""
    from nndump.analysis.diagnosis import judging, lending

    reference, candidate = result.reference, result.candidate
    if not reference or not candidate or not result.requests:
        return result
    if judging.has_model(reference) or judging.has_model(candidate):
        return result
    theirs, ours = zip(*result.requests, strict=True)
    model = read_graph(path)
    lent = None if model.structure_only else lending.borrow(model, replace(reference, requests=theirs))
    if lent is None:
        return replace(result, warnings=(*result.warnings, f"{path}: does not fit network {reference.id}'s tensors."))
    return replace(result, reference=lent, requests=tuple(zip(lent.requests, ours, strict=True)))


def _diagnosed(result: NetworkResult, tolerance_decides: bool, budget: int | None, progress: Progress) -> NetworkResult:
    if not result.graph:
        return result
    from nndump.analysis.diagnosis.pair import diagnose_pair  # Slow to import, and bare tensors have no use for it.

    return diagnose_pair(result, tolerance_decides=tolerance_decides, budget=budget, progress=progress)


def _open(
    side: Side, layers: str | PathLike[str] | None, model: str | PathLike[str] | None, info: TensorInfo | None
) -> Capture:
    is_path = isinstance(side, str | PathLike)
    if layers and not (isinstance(side, str | PathLike) and is_capture(Path(side))):
        raise NndumpError(
            f"{layers}: layer values belong to a dump directory, and {side if is_path else 'an array'} is none."
        )
    if isinstance(side, str | PathLike):
        capture = scan(Path(side), Path(layers) if layers else None, Path(model) if model else None)
    else:
        tensor = side if isinstance(side, Tensor) else _tensor(np.asarray(side))
        capture = Capture(Path("array"), loose=(StoredTensor("tensor", tensor.info, lambda: tensor),))
    return _typed(capture, info) if info else capture


def _tensor(array: npt.NDArray[np.generic]) -> Tensor:
    if array.dtype.kind == "u" and 1 < array.dtype.itemsize < 8:
        return Tensor(array.astype(np.int64))
    return Tensor(array.astype(array.dtype.newbyteorder("="), copy=False))


def _typed(capture: Capture, info: TensorInfo) -> Capture:
    """One hint serves both sides, as with float against int8, so a tensor takes it only where its values fit."""

    def each(tensors: Mapping[int, StoredTensor]) -> dict[int, StoredTensor]:
        return {index: borrow(stored, info, stated=True) for index, stored in tensors.items()}

    def typed(request: Request) -> Request:
        return replace(request, inputs=each(request.inputs), outputs=each(request.outputs))

    networks = tuple(replace(network, requests=tuple(map(typed, network.requests))) for network in capture.networks)
    return replace(capture, networks=networks, loose=tuple(each(dict(enumerate(capture.loose))).values()))
