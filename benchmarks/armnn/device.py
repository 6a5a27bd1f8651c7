"""Runs run.cpp under qemu. One process serves many captures, as a driver does."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

import numpy as np

from benchmarks.armnn.exact import Layer
from benchmarks.armnn.net import Net, Request

CPUS = {"max": "max,sve=off", "a53": "cortex-a53", "a76": "cortex-a76"}
"""qemu's processors: with int8 matrix multiplication, with no dot products, and with those alone."""


class ArmnnFailed(RuntimeError):
    """Arm NN refused the network, or crashed."""


@dataclass(frozen=True)
class Options:
    fp16: bool = False
    fast: bool = False
    profile: int = 0  # 1 for a profile, and 2 for one with layer details.
    log: str = ""  # `stdout` for a log of layer values, and `files` for ExecuteNetwork's -F.


@dataclass(frozen=True)
class Captured:
    guids: dict[str, int]  # By the key of each layer of a Net, before optimization.
    outputs: bytes  # Those of every request end to end, before printing rounded them.


class Device:
    """`work` is the folder that setup.sh filled. Use it in a `with` block."""

    def __init__(self, work: Path, backend: str = "CpuAcc", cpu: str = "max") -> None:
        self.work, self.backend, self.cpu = work.resolve(), backend, cpu
        if not (self.work / "run").is_file():
            raise FileNotFoundError(f"{work}: holds no Arm NN. Run benchmarks/armnn/setup.sh {work} first.")
        if backend == "GpuAcc" and not (self.work / "opencl").is_dir():
            raise FileNotFoundError(f"{work}: holds no GpuAcc. Run benchmarks/armnn/setup.sh {work} gpu first.")
        self._processes: list[subprocess.Popen] = []  # The runner first, then any OpenCL server.
        self._saved = 0

    def __enter__(self) -> "Device":
        self._scratch = Path(tempfile.mkdtemp(prefix="armnn"))
        (self._scratch / "plugins").mkdir()
        for name in {"CpuRef", self.backend}:  # Merely loading GpuAcc crashes where there is no GPU.
            plugin = self.work / f"arm64/usr/lib/aarch64-linux-gnu/armnn33/Arm_{name}_backend.so"
            shutil.copy(plugin, self._scratch / "plugins")
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
        shutil.rmtree(self._scratch)

    def capture(
        self,
        folder: Path,
        model: Net | Path,
        requests: Sequence[Request],
        options: Options,
        backends: Sequence[str] = (),
        serialized: Net | None = None,
    ) -> Captured:
        """Write a new dump directory for a Net, a .tflite or an .armnn. `serialized` goes in its .armnn instead."""
        folder.mkdir(parents=True)
        if not self._processes:
            self._start()
        source = {"file": self._link(model)} if isinstance(model, Path) else {"net": self._describe("net", model)}
        if serialized:
            source["serialize"] = self._describe("serialize", serialized)
        self._send(
            "capture",
            **source,
            **vars(options),
            dir=self._link(folder),
            backends=backends or [self.backend],
            inputs=[self._save(x) for request in requests for x in request],
            raw=self._scratch / "raw",
            plugins=self._scratch / "plugins",
        )
        status, _, answer = self._processes[0].stdout.readline().strip().partition(" ")
        if status != "ok":
            self._stop()
            shutil.rmtree(folder)
            raise ArmnnFailed(answer or "Arm NN crashed")
        for file in self._scratch.glob("ArmNNIntermediateLayerOutputs/*"):
            shutil.move(file, folder)
        guids = {key: int(guid) for key, guid in (word.split("=") for word in answer.split())}
        return Captured(guids, (self._scratch / "raw").read_bytes())

    def _start(self) -> None:
        environment, pipes, servers = {**os.environ, "TMPDIR": str(self._scratch)}, (), []
        if self.backend == "GpuAcc":
            servers = [server := self._start_opencl()]
            pipes = (server.stdout.fileno(), server.stdin.fileno())
            environment |= {"CL_IN": str(pipes[0]), "CL_OUT": str(pipes[1]), "CL_NAME": "Mali-G77"}
            environment["QEMU_SET_ENV"] = f"LD_LIBRARY_PATH={self.work}/opencl"
        qemu = [self.work / "host/usr/bin/qemu-aarch64", "-cpu", CPUS[self.cpu], "-L", self.work / "arm64"]
        runner = subprocess.Popen(
            [*qemu, self.work / "run"], stdin=PIPE, stdout=PIPE, text=True, env=environment, pass_fds=pipes
        )
        for server in servers:  # It ends when its input does, so only the runner may hold that open.
            server.stdin.close()
            server.stdout.close()
        self._processes = [runner, *servers]

    def _start_opencl(self) -> subprocess.Popen:
        """The host's end of opencl.c, with the unpacked Mesa as its root."""
        environment = {
            "PATH": "/usr/bin:/usr/sbin",
            "RUSTICL_ENABLE": "llvmpipe",
            "RUSTICL_FEATURES": "fp16",
            "LP_NUM_THREADS": "1",
            "MESA_SHADER_CACHE_DIR": "/cache",
        }
        command = ["unshare", "-r", "--root", self.work / "host", "/opencl-server"]
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment)

    def _stop(self) -> None:
        if self._processes:
            self._processes[0].communicate()
        for process in self._processes:
            process.wait()
        self._processes = []

    def _describe(self, name: str, net: Net) -> str:
        for key, layer in net.layers.items():
            self._send("layer", net=name, id=key, **self._fields(layer))
        return name

    def _fields(self, layer: Layer) -> dict[str, object]:
        fields = {"op": layer.op, "in": layer.inputs, "shape": layer.shape, "type": layer.type, **layer.params}
        if layer.scale is not None:
            fields |= {"scale": layer.scale, "zp": layer.zero_point, "qdim": layer.axis}
        if layer.data is not None:
            fields["data"] = self._save(layer.data)
        if layer.backend:
            fields["backend"] = layer.backend
        return fields

    def _send(self, command: str, **fields: object) -> None:
        words = [command]
        for key, value in fields.items():
            values = np.atleast_1d(int(value) if isinstance(value, bool) else value)
            words.append(f"{key}={','.join(map(str, values))}")
        print(*words, file=self._processes[0].stdin, flush=True)

    def _fresh_path(self, suffix: str = "") -> Path:
        self._saved += 1
        return self._scratch / f"{self._saved}{suffix}"

    def _save(self, array: np.ndarray) -> Path:
        array.tofile(path := self._fresh_path())
        return path

    def _link(self, path: Path) -> Path:
        """A name with no space or comma, at which the runner would split it."""
        link = self._fresh_path(path.suffix if path.is_file() else "")
        link.symlink_to(path.resolve())
        return link
