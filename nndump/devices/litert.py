"""LiteRT on this machine: its CPU kernels, its GPU accelerator, or an external delegate. Needs the `litert` extra."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from nndump.core import Graph, Tensor
from nndump.core.placement import Placement, Where
from nndump.devices.base import DEFAULT_TIMEOUT, TFLITE, Fed, Options, Run, SetupError, fed, no_layer_values
from nndump.devices.worker.device import Reply, Runtime, WorkerDevice
from nndump.formats.models import open_model, self_contained
from nndump.formats.tflite.entry import bound_in_order

KERNELS = ("reference", "builtin", "xnnpack", "gpu")
LITERT = Runtime(
    name="LiteRT",
    engine="in_litert.py",
    install="pip install ai-edge-litert",
    position=re.compile(r"ERROR: \[\S+:\d+\]|└"),
    foreign="unresolved custom op",
    reference_kernels="LiteRT's reference kernels",
    default_device="litert:xnnpack",
)

_NO_GPU = re.compile(r"Failed to initialize \w+ environment|No adapters found|GPU accelerator could not be loaded")
_UNSUPPORTED = re.compile(r"not supported by GPU delegate:\s*\n(.*?)\n(No|\d+) operations will run on", re.DOTALL)


def available() -> bool:
    return find_spec("ai_edge_litert") is not None


def open_litert(kernels: str, given: Mapping[str, str]) -> "LiteRt":
    name = f"litert:{kernels}".removesuffix(":")
    if kernels not in KERNELS:
        raise SetupError(f"{name}: is not a device; LiteRT has {', '.join(f'litert:{each}' for each in KERNELS)}.")
    options = Options(name, given)
    settings = {"precision": options.choice("precision", "float16", "float32")} if kernels == "gpu" else {}
    options.refuse_rest()
    return LiteRt(kernels, settings=settings, backend=options.backend, timeout=options.timeout)


def open_delegate(library: str, given: Mapping[str, str]) -> "LiteRt":
    if not library:
        raise SetupError("delegate: needs a library, as in delegate:./libarmnnDelegate.so.")
    options = Options(f"delegate:{library}", given)
    return LiteRt("delegate", library, options.rest(), backend=options.backend, timeout=options.timeout)


class LiteRt(WorkerDevice):
    runtime = LITERT
    formats = (TFLITE,)

    def __init__(
        self,
        kernels: str = "reference",
        library: str = "",
        settings: Mapping[str, str] | None = None,
        *,
        backend: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        name = f"delegate:{library}" if library else f"litert:{kernels}"
        # The loader looks for a bare name everywhere but in the current folder.
        found = str(Path(library).resolve()) if Path(library).is_file() else library
        start = {"kernels": kernels, "library": found, "options": dict(settings or {})}
        super().__init__(name, backend or (None if library else kernels), timeout, start, installed=available())
        self._kernels = kernels
        self._slow_imports = ["ml_dtypes"] if kernels == "gpu" else []
        self.resizes = kernels != "gpu"  # That compiles for the sizes in the file.
        self._start_advice = "; check the library's path and its options" if library else ""
        if kernels == "reference":
            self._crash_cause = "the file is probably corrupt"

    def run_layers(self, model: Path, inputs: Sequence[Tensor]) -> Run:
        """With every operator's outputs. A layer that has a fused activation has no values of its own."""
        if self._kernels not in ("reference", "builtin"):
            raise no_layer_values(self.name)
        given = fed(self, model, inputs)
        graph, tensors = given.graph, open_model(given.sized)[None].tensors
        infos = {index: (port, graph.info(port)) for index, port in tensors.items() if graph[port.layer].operator}
        keep = {index: port for index, (port, info) in infos.items() if info.dtype and info.size != 0}
        return self._run([given], keep)[0]

    def _loading(self, given: Fed, keep_all: bool) -> tuple[bytes, dict[str, object]]:
        model = self_contained(given.model)
        content = bound_in_order(model) if self._kernels == "gpu" else model.read_bytes()
        shapes = [array.shape for array in given.in_own_rank()] if given.sized != given.model else []
        return content, {"keep_all": keep_all, "shapes": shapes}

    def _placement_in(self, reply: Reply, log: str, graph: Graph) -> Placement:
        if reply["on_cpu"] is None:
            return gpu_fallback(log, graph) or Placement(Where.PARTLY)
        return super()._placement_in(reply, log, graph)

    def _check_setup(self, log: str) -> None:
        if self._kernels == "gpu" and _NO_GPU.search(log):
            way_out = "install a Vulkan driver, or point VK_ICD_FILENAMES at Chromium's vk_swiftshader_icd.json"
            raise SetupError(f"{self.name}: LiteRT finds no GPU; {way_out}.")


def gpu_fallback(log: str, graph: Graph) -> Placement | None:
    """What the GPU delegate says that it leaves to the CPU. It names types of operator, and not their indices."""
    found = _UNSUPPORTED.search(log)
    if not found:
        return None
    lines = [line.strip().rstrip(".") for line in found[1].splitlines()]
    if found[2] == "No":
        return Placement(Where.CPU, reason="; ".join(lines))
    types = tuple(line.partition(":")[0].removeprefix("CUSTOM ") for line in lines)
    return Placement.counted(graph, int(found[2]), "; ".join(lines), types)
