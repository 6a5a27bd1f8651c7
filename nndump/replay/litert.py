"""LiteRT's reference kernels, for .tflite models with operators that replay lacks. Needs the `litert` extra."""

import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import numpy.typing as npt

from nndump.core import NndumpError, Port, Tensor
from nndump.formats.tflite import read_tflite, tensor_ports

INSTALL_HINT = "pip install 'nndump[litert]'"
_TRIAL = Path(__file__).with_name("litert_trial.py")


def available() -> bool:
    return find_spec("ai_edge_litert") is not None


def load(path: Path, *, layers: bool = False) -> "LiteRt":
    """A user's model. LiteRT trusts parameters, and bad ones kill its process, so another process tries it first."""
    if subprocess.run([sys.executable, "-P", _TRIAL, path], capture_output=True, check=False).returncode:
        raise NndumpError(f"{path}: LiteRT crashes on it; the file is probably corrupt.")
    return LiteRt(path, layers=layers)


class LiteRt:
    """A loaded model."""

    def __init__(self, path: Path, *, layers: bool = False) -> None:
        if not available():
            raise NndumpError(f"{path}: needs LiteRT, which is not installed; {INSTALL_HINT}.")
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self._path = path
        self._graph = read_tflite(path)  # First, since LiteRT's errors do not say where a file is broken.
        self._layers = tensor_ports(path) if layers else {}
        with self._reporting():
            self._interpreter = Interpreter(
                model_content=path.read_bytes(),
                experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
                experimental_preserve_all_tensors=layers,
            )
            self._interpreter.allocate_tensors()

    def run(self, inputs: Sequence[npt.ArrayLike]) -> dict[Port, Tensor]:
        """From stored inputs, the values at the ports of `read_tflite`'s graph that feed its outputs.

        With `layers`, every operator's outputs too. A layer that has a fused activation has no values of its own.
        """
        interpreter = self._interpreter
        with self._reporting():
            expected = interpreter.get_input_details()
            if len(inputs) != len(expected):
                raise ValueError(f"it has {len(expected)} inputs, and {len(inputs)} were given")
            # Requests are independent, as NNAPI's are, so an LSTM starts each from the same state.
            interpreter.reset_all_variables()
            for details, values in zip(expected, inputs, strict=True):
                interpreter.set_tensor(details["index"], np.ascontiguousarray(values).reshape(details["shape"]))
            interpreter.invoke()
            outputs = zip(interpreter.get_output_details(), self._graph.outputs, strict=True)
            ports = self._layers | {details["index"]: layer.inputs[0] for details, layer in outputs}
            infos = {index: self._graph.info(port) for index, port in ports.items()}
            return {
                ports[index]: Tensor(np.atleast_1d(interpreter.get_tensor(index)), info)
                for index, info in infos.items()
                if info.dtype and info.size != 0
            }

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It warns whenever it is asked to keep every tensor.
                yield
        except (ValueError, RuntimeError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise NndumpError(f"{self._path}: LiteRT cannot run it: {reason}.") from error
