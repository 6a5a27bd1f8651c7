"""A runtime in the worker, as a device. It keeps one process, and the last model in it, from run to run."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nndump.core import Graph, Port, Tensor
from nndump.core.placement import Placement
from nndump.core.wording import shortened
from nndump.devices.base import (
    DEFAULT_TIMEOUT,
    Crash,
    Fed,
    NotInstalled,
    Refusal,
    Run,
    SetupError,
    fed_in_order,
    output_tensor,
)
from nndump.devices.logs import because, last_words
from nndump.devices.processes import ending, hang
from nndump.devices.worker.child import Child
from nndump.formats.models import self_contained
from nndump.replay.state import has_state

Reply = dict[str, Any]

# Some kernels look at a type only when they are run, and then say that they lack it.
_LACKS = re.compile(
    r"not (?:currently |yet )?supported|unsupported|only supports?|not[ _]implemented"
    r"|only .{1,60} (?:is|are) (?:currently )?supported|type is \w+, requires|type != expected_type",
    re.IGNORECASE,
)
_LONGEST_CAUSE = 400


@dataclass(frozen=True)
class Runtime:
    name: str
    engine: str  # Its file in this folder.
    install: str  # The command.
    position: re.Pattern[str] | None = None  # What its errors say of its own source code.
    # Only for one that has the last word on a format:
    foreign: str = ""  # Its words, in lower case, for an operator of the application's own.
    reference_kernels: str = ""  # Those that have it, in words.
    default_device: str | None = None  # What an application gets, if that runs some more models.


class WorkerDevice:
    runtime: Runtime
    formats: tuple[str, ...]
    resizes = True
    emulator = ""  # Words for what stands in for the hardware, if anything does.

    def __init__(
        self, name: str, backend: str | None, timeout: float, settings: Mapping[str, object], *, installed: bool
    ) -> None:
        """`settings` are the arguments of the runtime's `Engine`. Its process starts on first use."""
        if not installed:
            raise NotInstalled(name, self.runtime.name, self.runtime.install)
        self.name, self.backend, self.timeout = name, backend, timeout
        self._settings = dict(settings)
        self._start_advice = ""
        self._crash_cause = f"the device is {name}"
        self._slow_imports: Sequence[str] = ()  # Of its engine's. They must be safe to fork after.
        self._child: Child | None = None
        self._spare: Child | None = None  # Its last fork crashed, and the next has yet to start.
        self._loaded: tuple[Path, Graph, bool] | None = None
        self._placement = Placement()

    def run(self, model: Path, inputs: Sequence[Tensor]) -> Run:
        return self.run_sequence(model, [inputs])[0]

    def run_sequence(self, model: Path, requests: Sequence[Sequence[Tensor]]) -> list[Run]:
        return self._run(fed_in_order(self, model, requests), {})

    def close(self) -> None:
        for child in filter(None, (self._child, self._spare)):
            child.close()
        self._child = self._spare = self._loaded = None

    def _loading(self, given: Fed, keep_all: bool) -> tuple[bytes, dict[str, object]]:
        """The arguments of the engine's `load`."""
        return self_contained(given.model).read_bytes(), {}

    def _placement_in(self, reply: Reply, log: str, graph: Graph) -> Placement:
        return Placement.of(graph, reply["on_cpu"])

    def _check_setup(self, log: str) -> None:
        """Raise a SetupError if a model did not load for a reason that is not in the model."""

    def _run(self, requests: Sequence[Fed], keep: Mapping[int, Port]) -> list[Run]:
        used = self._child is not None
        try:
            return self._attempt(requests, keep)
        except Crash as crash:
            if not used:
                raise
            # An earlier model may have damaged the process, so this one is blamed only if it crashes a fresh one.
            note = f"{crash} It ran in a fresh process, so an earlier run may be to blame."
            return [replace(run, notes=(*run.notes, note)) for run in self._attempt(requests, keep)]

    def _attempt(self, requests: Sequence[Fed], keep: Mapping[int, Port]) -> list[Run]:
        first, runs = requests[0], []
        try:
            child = self._child = self._child or self._started()
            deadline = time.monotonic() + self.timeout
            # Calls are independent, as NNAPI's requests are, so a model with state is loaded afresh for each.
            if self._loaded != (first.model, first.graph, bool(keep)) or has_state(first.graph) or requests[1:]:
                self._loaded = None
                self._placement = self._load(child, first, bool(keep), deadline)
                self._loaded = first.model, first.graph, bool(keep)
            for request in requests:
                runs.append(self._infer(child, request, keep, deadline))
                deadline = time.monotonic() + self.timeout
        except Refusal:
            self._loaded = None
            raise
        except BaseException as error:
            if isinstance(error, Crash) and child.renewed():
                self._spare, self._child, self._loaded = child, None, None
            else:
                self.close()
            raise
        return runs

    def _started(self) -> Child:
        child, self._spare = self._spare or Child(self.runtime.engine, self._slow_imports), None
        reply = child.ask("start", [self._settings], max(self.timeout, DEFAULT_TIMEOUT))
        if reply is None or "error" in reply:
            cause = self._cause(reply["error"], child.log) if reply else f"its process ended{because(child.log)}"
            child.close()
            raise SetupError(f"{self.name}: cannot be loaded: {cause}{self._start_advice}.")
        return child

    def _load(self, child: Child, given: Fed, keep_all: bool, deadline: float) -> Placement:
        reply = self._ask(child, given.model, deadline, "load", *self._loading(given, keep_all))
        if "error" in reply:
            self._check_setup(f"{child.log}{reply['error']}")
            raise Refusal(*self._failure(given.model, reply["error"], child.log))
        return self._placement_in(reply, child.log, given.graph)

    def _infer(self, child: Child, given: Fed, keep: Mapping[int, Port], deadline: float) -> Run:
        model, graph = given.model, given.graph
        reply = self._ask(child, model, deadline, "run", given.in_own_rank(), list(keep))
        if "error" in reply:
            words, log = self._failure(model, reply["error"], child.log)
            raise Refusal(words, log) if _LACKS.search(words.removeprefix(str(model))) else Crash(words, log)
        outputs = list(zip(reply["outputs"], graph.bound_infos("Output"), strict=True))
        for index, (values, info) in enumerate(outputs):
            if info.dtype and values.dtype != info.dtype.numpy:
                raise Refusal(f"{model}: {self.runtime.name} gives Output{index} only as {values.dtype}, not {info}.")
        layers = {keep[index]: values for index, values in reply.get("layers", {}).items() if values.size}
        return Run(
            tuple(output_tensor(model, values, info) for values, info in outputs),
            self._placement,
            {port: output_tensor(model, values, graph.info(port)) for port, values in layers.items()},
            (f"{self.name} is {self.emulator} here, and a real chip may differ.",) if self.emulator else (),
        )

    def _ask(self, child: Child, model: Path, deadline: float, step: str, *arguments: object) -> Reply:
        reply = child.ask(step, arguments, deadline - time.monotonic())
        if reply is not None:
            return reply
        if child.timed_out:
            raise hang(model, self.name, self.timeout, child.log)
        how = f"({ending(child.status())}){because(child.log, complaints_only=True)}"
        raise Crash(f"{model}: {self.runtime.name} crashes on it {how}; {self._crash_cause}.", child.log)

    def _failure(self, model: Path, error: str, log: str) -> tuple[str, str]:
        """The message and the log of an error that the runtime reported."""
        return f"{model}: {self.runtime.name} cannot run it: {self._cause(error, log)}.", f"{log}{error}"

    def _cause(self, error: str, log: str) -> str:
        """The exception of an accelerator or a delegate often holds only a source position, and the log the cause."""
        position = self.runtime.position
        raised = shortened(" ".join((position.sub("", error) if position else error).split()), _LONGEST_CAUSE)
        raised, logged = raised.rstrip("."), last_words(log, complaints_only=True)
        if not logged or logged.removeprefix("ERROR: ") in raised:
            return raised or "it gives no cause"
        return f"{logged} ({raised})" if raised else logged
