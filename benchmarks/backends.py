"""LiteRT's real backends, called directly so that a benchmark of nndump does not rest on nndump's own devices."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.tflite_writer import Operator, Stored, serialize

KERNELS = {
    "reference": OpResolverType.BUILTIN_REF,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.BUILTIN,
}
_SOFTWARE_VULKAN = Path("/usr/lib/chromium/vk_swiftshader_icd.json")


class UnsupportedError(Exception):
    """The work cannot be done here, which says nothing of nndump."""


class CrashError(UnsupportedError):
    """The worker died."""


def interpreter(backend: str, model: bytes) -> Interpreter:
    running = Interpreter(model_content=model, experimental_op_resolver_type=KERNELS[backend], num_threads=1)
    running.allocate_tensors()
    return running


def run(backend: str, model: bytes, inputs: list[np.ndarray], *, whole: bool = False) -> list[np.ndarray]:
    """Stored outputs, from a fresh state. With `whole`, a delegate may leave no operator to the builtin kernels."""
    try:
        return _on_gpu(model, inputs, whole) if backend == "gpu" else _on_cpu(backend, model, inputs, whole)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"{backend}: {str(error).splitlines()[0]}") from None


def _on_cpu(backend: str, model: bytes, inputs: list[np.ndarray], whole: bool) -> list[np.ndarray]:
    running = interpreter(backend, model)
    if whole and backend == "xnnpack" and running._get_ops_details()[-1]["op_name"] != "DELEGATE":
        raise RuntimeError("left to the builtin kernels")
    for details, values in zip(running.get_input_details(), inputs, strict=True):
        running.set_tensor(details["index"], values)
    running.invoke()
    return [running.get_tensor(details["index"]) for details in running.get_output_details()]


def _on_gpu(model: bytes, inputs: list[np.ndarray], whole: bool) -> list[np.ndarray]:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import Options

    if _SOFTWARE_VULKAN.exists() and not any(Path("/dev").glob("dri/render*")):
        os.environ.setdefault("VK_ICD_FILENAMES", str(_SOFTWARE_VULKAN))
    # The buffers have neither shape nor type, and follow the signature's order where there is a signature.
    plain = interpreter("builtin", model)
    with CompiledModel.from_buffer(model, options=Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)) as gpu:
        if whole and not gpu.is_fully_accelerated():
            raise RuntimeError("left to the CPU")
        if plain.get_signature_list() and max(len(inputs), len(plain.get_output_details())) > 1:
            raise RuntimeError("the order of a signature's buffers is not known")
        sources, results = gpu.create_input_buffers(0), gpu.create_output_buffers(0)
        for buffer, values in zip(sources, inputs, strict=True):
            buffer.write(np.ascontiguousarray(values))
        gpu.run_by_index(0, sources, results)
        return [
            buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"]).copy()
            for buffer, details in zip(results, plain.get_output_details(), strict=True)
        ]


def real(tensor: Stored, stored: np.ndarray) -> np.ndarray:
    """What a tensor's stored values stand for, in float64. Plain integers stay as they are."""
    if not tensor.scales:
        return stored.astype(float) if stored.dtype.kind == "f" else stored
    scales = np.array(tensor.scales, float).reshape([-1 if axis == tensor.axis else 1 for axis in range(stored.ndim)])
    return (stored.astype(float) - tensor.zero_point) * scales


def stored_as(tensor: Stored, values: np.ndarray) -> np.ndarray:
    """Real values in the type of a tensor that has at most one scale."""
    dtype = tensor.data.dtype
    if tensor.scales:
        values = np.round(values / tensor.scales[0]) + tensor.zero_point
    if dtype.kind in "iu":
        values = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


class Worker:
    """A quiet child process with one thread. LiteRT aborts on some models, and then the next call gets a new child."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> "Worker":
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def call(self, function: Callable, *arguments: object):
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"), _silence)
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            raise CrashError("the process crashed") from None


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def available() -> list[str]:
    """The three kernel sets, and the GPU accelerator if it loads."""
    x, y = (Stored(name, np.ones((1, 2, 2, 4), np.float32)) for name in "xy")
    with Worker() as worker:
        try:
            worker.call(_on_gpu, serialize([x], [Operator("TANH", [x], [y])], [y]), [x.data], True)
        except (CrashError, RuntimeError, ImportError):
            return list(KERNELS)
    return [*KERNELS, "gpu"]
