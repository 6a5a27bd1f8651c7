"""Draws a case from its seed, and writes its two directories and its answer."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.diagnosis import networks
from benchmarks.diagnosis.devices import DEVICES
from benchmarks.diagnosis.faults import FAULTS, Fault, half_overflow
from benchmarks.diagnosis.model import Model
from benchmarks.diagnosis.recording import Request, graph_of, in_float16, record, relax
from nndump.core import Graph
from tests.tflite_builder import Builder, Node

KINDS = ("visible", "logged", "stock", "healthy")
"""The fault is in the .armnn; or only in the execution, with or without layer values; or there is none."""


class Case(NamedTuple):
    seed: int
    kind: str
    large: bool
    number: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{'large' if self.large else 'small'}-{self.number}"


@dataclass(frozen=True)
class Setup:
    family: str
    precision: str
    device: str
    reference_precision: str
    relaxed: bool  # float16 through conversion layers, in a network that is declared float32.
    logged: bool
    requests: int


@dataclass(frozen=True)
class Answer:
    setup: Setup
    fault: str | None = None
    listed: bool = True
    causes: tuple[str, ...] = ()
    operator: str = ""
    tensor: str = ""  # The name of its output in model.tflite.
    reference_guid: int | None = None
    candidate_guid: int | None = None
    redrawn: int = 0  # Faults passed over because they changed no output.


def write_case(case: Case, folder: Path) -> Answer:
    """Writes reference/, candidate/, model.tflite and answer.json."""
    random = np.random.default_rng([case.seed, KINDS.index(case.kind), case.large, case.number])
    folder.mkdir(parents=True)
    answer = _write_healthy(case, folder, random) if case.kind == "healthy" else _write_faulty(case, folder, random)
    (folder / "answer.json").write_text(json.dumps(asdict(answer), indent=1))
    (folder / "scratch.tflite").unlink()
    return answer


def _draw_setup(case: Case, random: np.random.Generator, fault: Fault | None) -> Setup:
    overflows = fault is not None and fault.inject is half_overflow
    family = "mobilenet" if case.large else "cnn" if overflows or random.random() < 0.8 else "transformer"
    # LiteRT has no uint8 kernels for a transformer's operators.
    precisions = ["float32", "float16", "int8", *(["uint8"] if family != "transformer" else [])]
    precision = "float32" if overflows else str(random.choice(precisions))
    device = "half" if precision == "float16" else str(random.choice(["reference", "optimized", "xnnpack"]))
    reference = "float32" if precision == "float16" or random.random() < 0.5 else precision
    logged = case.kind == "logged" or (case.kind == "healthy" and random.random() < 0.5)
    relaxed = precision == "float16" and random.random() < 0.7
    return Setup(family, precision, device, reference, relaxed, logged, 1 if case.large else int(random.integers(1, 4)))


class _Bench:
    """One network, ready to run on either side."""

    def __init__(self, setup: Setup, folder: Path, seed: int, large_values: bool = False) -> None:
        self.setup, self.folder, self.scratch = setup, folder, folder / "scratch.tflite"
        build = getattr(networks, setup.family)
        built: tuple[Builder, list[Node]] = networks.cnn(seed, True) if large_values else build(seed)
        self.net, self.ends = built
        self.precision = "float32" if setup.precision == "float16" else setup.precision
        if setup.precision.endswith("int8") and setup.requests > 1:
            self._calibrate()
        self.model = self._model(self.precision)

    def _calibrate(self) -> None:
        """Widen each range from the first input's to that of several. Later requests are not among them."""
        model = self._model("float32")
        runs = [DEVICES["optimized"].run(model, self.net.inputs(seed=100 + index)) for index in range(6)]
        for node in (node for op in self.net._operators for node in op.outputs):
            node.peers.append(Node("calibration", np.stack([values[node.name] for values in runs])))

    def _model(self, precision: str) -> Model:
        return Model.parse(self.net.save(self.scratch, *self.ends, precision=precision).read_bytes())

    def run(self, model: Model, device: str, precision: str) -> list[Request]:
        feeds = [self.net.inputs(precision, seed=request or None) for request in range(self.setup.requests)]
        return [(inputs, DEVICES[device].run(model, inputs)) for inputs in feeds]

    def on_device(self, model: Model) -> list[Request]:
        return self.run(model, self.setup.device, self.precision)

    def write(self, declared: Graph, requests: list[Request]) -> tuple[dict[str, int], dict[str, int]]:
        """Both directories and the source model. Gives the guids on either side."""
        setup = self.setup
        model = self._model(setup.reference_precision)
        expected = self.run(model, "reference", setup.reference_precision)
        theirs = record(
            self.folder / "reference", graph_of(model, self.scratch), "CpuRef", expected, logged=setup.logged
        )
        if setup.precision == "float16" and not setup.relaxed:
            declared = in_float16(declared)
        ours = record(self.folder / "candidate", declared, DEVICES[setup.device].backend, requests, logged=setup.logged)
        if setup.relaxed:
            relax(self.folder / "candidate")
        self.net.save(self.folder / "model.tflite", *self.ends, precision=self.precision)
        return theirs, ours


def _write_healthy(case: Case, folder: Path, random: np.random.Generator) -> Answer:
    bench = _Bench(_draw_setup(case, random, None), folder, int(random.integers(2**32)))
    bench.write(graph_of(bench.model, bench.scratch), bench.on_device(bench.model))
    return Answer(bench.setup)


def _write_faulty(case: Case, folder: Path, random: np.random.Generator) -> Answer:
    """Small cases take the faults in turn, and draw networks until one has a place where the fault shows."""
    faults = [fault for fault in FAULTS if fault.can_be_visible or case.kind != "visible"]
    fault, redrawn, bench = faults[case.number % len(faults)], 0, None
    while True:
        if not (case.large and bench):
            setup = _draw_setup(case, random, None if case.large else fault)
            large_values = fault.inject is half_overflow and not case.large
            bench = _Bench(setup, folder, int(random.integers(2**32)), large_values)
        if case.large:
            fault = faults[random.integers(len(faults))]
        sites = [(op, new) for op in bench.model.operators if (new := fault.inject(op, random))]
        if not sites:
            continue
        op, replacement = sites[random.integers(len(sites))]
        faulty = bench.model.replacing(op, replacement)
        requests = bench.on_device(faulty)
        if _outputs_differ(bench.model, requests, bench.on_device(bench.model)):
            break
        redrawn += 1
    name = op.outputs[0].name
    declared = graph_of(faulty if case.kind == "visible" and not fault.declare else bench.model, bench.scratch)
    if case.kind == "visible" and fault.declare:
        declared = fault.declare(declared, next(layer for layer in declared if layer.name == name))
    theirs, ours = bench.write(declared, requests)
    answer = Answer(bench.setup, fault.name, fault.listed, fault.causes, op.name, name, theirs[name], ours.get(name))
    return replace(answer, redrawn=redrawn)


def _outputs_differ(model: Model, first: list[Request], second: list[Request]) -> bool:
    pairs = zip(first, second, strict=True)
    return any(
        not np.array_equal(one[end.name], other[end.name]) for (_, one), (_, other) in pairs for end in model.outputs
    )
