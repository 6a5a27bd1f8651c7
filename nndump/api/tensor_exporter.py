"""Streams many tensors through a converter."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from nndump.api.converters import Converter
from nndump.api.destinations import refuse_inputs
from nndump.api.tensor_sets import TensorSet
from nndump.api.tensors import notes_on
from nndump.capture.problems import reported
from nndump.core import NndumpError, Problem, Progress, StoredTensor, Tensor, TensorInfo
from nndump.core.wording import count, some
from nndump.formats.files import refuse_overwrite
from nndump.formats.masks import mask_path
from nndump.formats.threads import in_order
from nndump.report.conversion import Conversion

_ELEMENTS_AT_ONCE = 2**25
_WORTH_A_THREAD = 2**14

Result = TypeVar("Result")


@dataclass
class Exporter:
    """Streams tensors into files. One that cannot be read or expressed is noted, and the rest go on."""

    converter: Converter
    sources: Sequence[Path]
    dequantize: bool
    force: bool
    progress: Progress
    given: TensorInfo | None = None
    written: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _inferred: list[tuple[StoredTensor, str]] = field(default_factory=list)
    _unscaled: list[StoredTensor] = field(default_factory=list)

    def write_each(self, targets: Mapping[Path, StoredTensor]) -> None:
        self.check_targets(targets)
        for target in targets:
            refuse_overwrite(mask_path(target), self.force)
        for paths in self._run([(stored, partial(self._write, path, stored)) for path, stored in targets.items()]):
            self.written += paths

    def write_together(self, target: Path, tensors: Mapping[str, StoredTensor]) -> None:
        self.check_targets([target])

        def readable() -> Iterator[tuple[str, Tensor]]:
            loaded = self._run([(stored, partial(self._read, stored)) for stored in tensors.values()])
            found = False
            for name, tensor in zip(tensors, loaded, strict=True):
                if tensor:
                    found = True
                    yield name, tensor
            if not found:
                raise NndumpError(self.errors[0])

        self.written += self.converter.write(TensorSet(readable()), target, self.force)

    def check_targets(self, targets: Collection[Path]) -> None:
        refuse_inputs(targets, self.sources)
        for target in targets:
            refuse_overwrite(target, self.force)

    def result(self, commands: tuple[str, ...] = ()) -> Conversion:
        if self.errors and not self.written:
            raise NndumpError(min(self.errors))
        notes = sorted(set(self.warnings))
        if self._inferred:
            types = " or ".join(sorted({dtype for _, dtype in self._inferred}))
            names = _names([stored for stored, _ in self._inferred])
            notes.append(f"{names}: no type is stated, so {types} was inferred; pass --dtype to set it.")
        if self._unscaled:
            notes.append(f"{_names(self._unscaled)}: no scale is known, so stored values were written; pass --scale.")
        return Conversion(tuple(self.written), tuple(sorted(set(self.errors))), tuple(notes), commands)

    def _run(self, jobs: list[tuple[StoredTensor, Callable[[], Result]]]) -> Iterator[Result]:
        largest = max((stored.info.size or _WORTH_A_THREAD for stored, _ in jobs), default=0)
        threads = min(len(jobs), _ELEMENTS_AT_ONCE // largest) if largest >= _WORTH_A_THREAD else 1
        for done, result in enumerate(in_order((job for _, job in jobs), threads), 1):
            self.progress("Converting", done, len(jobs))
            yield result

    def _read(self, stored: StoredTensor) -> Tensor | None:
        problems: list[Problem] = []
        path = stored.path or Path(stored.name)
        with reported(problems, path):
            tensor = stored.load()
            self.warnings.extend(notes_on(path, tensor, self.given, inference=False))
            if tensor.inferred:
                self._inferred.append((stored, str(tensor.dtype)))
            return self._real(stored, tensor) if self.dequantize else tensor
        self.errors.append(problems[0].message)
        return None

    def _real(self, stored: StoredTensor, tensor: Tensor) -> Tensor:
        if tensor.dtype.is_float or tensor.info.quantization:
            return Tensor(tensor.dequantize(), missing=tensor.missing)
        if tensor.dtype.is_quantized or tensor.inferred:
            self._unscaled.append(stored)
        return tensor

    def _write(self, target: Path, stored: StoredTensor) -> list[Path]:
        if not (tensor := self._read(stored)):
            return []
        try:
            paths = list(self.converter.write(tensor, target, self.force))
        except NndumpError as error:
            if isinstance(error.__cause__, OSError):
                raise  # A full disk would fail all the others too.
            self.errors.append(f"{stored.path}: {error}")
            return []
        if len(paths) > 1 and not tensor.complete:
            self.warnings.append(f"{target}: has placeholders for missing values, which {paths[-1].name} marks.")
        return paths


def _names(tensors: list[StoredTensor]) -> str:
    files = some(sorted({str(stored.path) for stored in tensors}), 1)
    return files if len(tensors) == 1 else f"{files} ({count(len(tensors), 'tensor')})"
