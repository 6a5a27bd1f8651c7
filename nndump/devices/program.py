"""`exec:`, any program as a device. It is given a model, a folder of inputs, and an empty folder for its outputs."""

import io
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from nndump.capture.feeding import fitting_shape
from nndump.core import Array, FormatError, Graph, Tensor, TensorInfo
from nndump.core.placement import Placement, Where
from nndump.core.tensor import squeezed
from nndump.devices.base import (
    Crash,
    Options,
    Refusal,
    Run,
    SetupError,
    UnfitOutputs,
    fed_in_order,
    no_sequences,
    output_tensor,
)
from nndump.devices.logs import because, statements
from nndump.devices.processes import Finished, ending, execute, hang, require_room, scratch
from nndump.formats.files import read_text
from nndump.formats.npy_array import read_array_file, write_npy

REFUSED = 69
"""The exit status by which a program declines a model: EX_UNAVAILABLE of sysexits.h."""

_CANNOT_START = (126, 127)  # From a shell or the loader: not executable, or not found.
_FALLBACK_FILE = "cpu.txt"
_NPY_HEADER = 128


class Program:
    def __init__(self, command: str, given: Mapping[str, str]) -> None:
        self.name = f"exec:{command}"
        options = Options(self.name, given)
        self.sequences, self.resizes = options.flag("sequences"), options.flag("resizes")
        options.refuse_rest()
        self.backend, self.timeout = options.backend, options.timeout
        try:
            self._command = shlex.split(command, posix=sys.platform != "win32")
        except ValueError as error:
            raise SetupError(f"{self.name}: cannot be split into arguments: {error}.") from error
        if not self._command:
            raise SetupError("exec: needs a program, as in 'exec:python runner.py'.")
        if not shutil.which(self._command[0]):
            way_out = "give its path, as in ./runner, or its interpreter, as in 'exec:python runner.py'"
            raise SetupError(f"{self._command[0]}: is not a program that can be run; {way_out}.")

    def run(self, model: Path, inputs: Sequence[Tensor]) -> Run:
        return self.run_sequence(model, [inputs])[0]

    def run_sequence(self, model: Path, requests: Sequence[Sequence[Tensor]]) -> list[Run]:
        if len(requests) > 1 and not self.sequences:
            raise no_sequences(self.name)
        given = fed_in_order(self, model, requests)
        graph, infos = given[0].graph, given[0].graph.bound_infos("Output")
        parts = [f"request{number}" for number in range(1, len(given) + 1)] if self.sequences else [""]
        with scratch() as folder:
            inputs, outputs = folder / "inputs", folder / "outputs"
            for part, request in zip(parts, given, strict=True):
                _write_inputs(inputs / part, request.arrays)
                (outputs / part).mkdir(parents=True)
            timeout = self.timeout * len(given)
            finished = execute([*self._command, model.absolute(), inputs, outputs], timeout)
            try:
                self._check_status(model, finished, timeout)
                taken = [self._outputs(model, outputs, part, infos) for part in parts]
            except (Crash, SetupError):
                size = sum((info.nbytes or 0) + _NPY_HEADER for info in infos)
                require_room(folder, size * len(parts), finished.log)
                raise
            placements = (self._placement(graph, outputs / part, outputs) for part in parts)
            return list(map(Run, taken, placements))

    def close(self) -> None:
        """Nothing outlives a run."""

    def _check_status(self, model: Path, finished: Finished, timeout: float) -> None:
        if finished.status is None:
            raise hang(model, self.name, timeout, finished.log)
        cause = because(finished.stderr if statements(finished.stderr) else finished.log)
        if finished.status in _CANNOT_START:
            raise SetupError(f"{self.name}: cannot be started{cause}.")
        if finished.status == REFUSED:
            raise Refusal(f"{model}: {self.name} declines it{cause}.", finished.log)
        if finished.status:
            raise Crash(f"{model}: {self.name} fails on it ({ending(finished.status)}){cause}.", finished.log)

    def _outputs(self, model: Path, folder: Path, part: str, infos: Sequence[TensorInfo]) -> tuple[Tensor, ...]:
        """One of the wrong shape is the device's answer, unless the program has only saved them in another order."""
        names = [Path(part, f"output{index}.npy") for index in range(len(infos))]
        arrays = [self._array(folder, name) for name in names]
        in_other_order = sorted(squeezed(each.shape) for each in arrays) == sorted(
            squeezed(info.known_shape or ()) for info in infos
        )
        for name, values, info in zip(names, arrays, infos, strict=True):
            misplaced = in_other_order and fitting_shape(values.shape, info) is None
            if info.dtype and (misplaced or values.dtype != info.dtype.numpy):
                wrote = f"its {name} is {values.dtype} {list(values.shape)}, but that output of {model.name} is {info}"
                raise UnfitOutputs(f"{self.name}: {wrote}; save stored values, in the model's order.")
        return tuple(output_tensor(model, values, info) for values, info in zip(arrays, infos, strict=True))

    def _array(self, folder: Path, name: Path) -> Array:
        if not (folder / name).is_file():
            way_out = "it must save each output there, in the model's order"
            raise UnfitOutputs(f"{self.name}: wrote no {name} into the folder that is its last argument; {way_out}.")
        try:
            return read_array_file(folder / name)
        except FormatError as error:
            raise SetupError(f"{self.name}: its {name} {error.cause}") from error

    def _placement(self, graph: Graph, *folders: Path) -> Placement:
        if not (path := next(filter(Path.is_file, (each / _FALLBACK_FILE for each in folders)), None)):
            return Placement()
        words = read_text(path).replace(",", " ").lower().split()
        if words == ["all"]:
            return Placement(Where.CPU)
        operators = {layer.operator.position for layer in graph if layer.operator}
        if not all(word.isdecimal() and int(word) <= max(operators, default=-1) for word in words):
            raise SetupError(f"{self.name}: its {path.name} must hold indices of the model's operators, or `all`.")
        return Placement.of(graph, [int(word) for word in words])


def _write_inputs(folder: Path, arrays: Sequence[Array]) -> None:
    folder.mkdir(parents=True)
    for index, values in enumerate(arrays):
        write_npy(content := io.BytesIO(), values)
        (folder / f"input{index}.npy").write_bytes(content.getbuffer())
