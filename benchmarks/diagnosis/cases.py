"""Random networks with one faulty layer, or none: draws a case from its seed, and writes its directories."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.diagnosis import held_out, networks
from benchmarks.diagnosis.devices import DEVICES
from benchmarks.diagnosis.faults import FAULTS, Fault, half_overflow
from benchmarks.diagnosis.model import Model
from benchmarks.diagnosis.recording import Request, graph_of, in_float16, record, relax
from benchmarks.diagnosis.scoring import COMMANDS, PASSING
from nndump import Graph
from tests.tflite_builder import Builder, Node
from tests.tflite_writer import Operator

KINDS = {
    "visible": "visible in the .armnn",
    "logged": "silent, with layer values",
    "stock": "silent, stock driver",
    "healthy": "random weights",
    "frozen_logged": "silent, with layer values",
    "frozen_stock": "silent, stock driver",
}
"""With their rows in the report. A kind's position seeds its cases, so new ones go last."""


class Case(NamedTuple):
    seed: int
    kind: str
    large: bool
    number: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{'large' if self.large else 'small'}-{self.number}"

    def write(self, folder: Path) -> dict:
        """Writes reference/, candidate/ and model.tflite, and gives what expected.json should hold."""
        random = np.random.default_rng([self.seed, list(KINDS).index(self.kind), self.large, self.number])
        writer = {"healthy": _write_healthy, "frozen_logged": _write_frozen, "frozen_stock": _write_frozen}
        expected = writer.get(self.kind, _write_faulty)(self, folder, random)
        (folder / "scratch.tflite").unlink()
        # Without the source model, nothing says that a fault in the .armnn is one. Half the healthy runs get it too.
        if self.kind == "visible" or (self.kind == "healthy" and self.number % 2):
            expected["check"]["args"] = ["candidate", "--model", "model.tflite"]
        return {"row": KINDS[self.kind]} | expected


@dataclass(frozen=True)
class Setup:
    family: str
    precision: str
    device: str
    reference_precision: str
    relaxed: bool  # float16 through conversion layers, in a network that is declared float32.
    logged: bool
    requests: int

    def __str__(self) -> str:
        return f"{self.family}, {self.precision} on {self.device} against {self.reference_precision}"


def _draw_setup(case: Case, random: np.random.Generator, fault: Fault | None) -> Setup:
    overflows = fault is not None and fault.inject is half_overflow
    family = "mobilenet" if case.large else "cnn" if overflows or random.random() < 0.8 else "transformer"
    # LiteRT has no uint8 kernels for a transformer's operators.
    precisions = ["float32", "float16", "int8", *(["uint8"] if family != "transformer" else [])]
    precision = "float32" if overflows else str(random.choice(precisions))
    device = "half" if precision == "float16" else str(random.choice(["reference", "builtin", "xnnpack"]))
    reference = "float32" if precision == "float16" or random.random() < 0.5 else precision
    logged = case.kind.endswith("logged") or (case.kind == "healthy" and random.random() < 0.5)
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
        runs = [DEVICES["builtin"].run(model, self.net.inputs(seed=100 + index)) for index in range(6)]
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


def _write_healthy(case: Case, folder: Path, random: np.random.Generator) -> dict:
    bench = _Bench(_draw_setup(case, random, None), folder, int(random.integers(2**32)))
    bench.write(graph_of(bench.model, bench.scratch), bench.on_device(bench.model))
    facts = {"about": str(bench.setup), "group": "healthy", "row": f"{KINDS['healthy']}, {bench.setup.device}"}
    return facts | {command: {"verdict": PASSING} for command in COMMANDS}


def _write_faulty(case: Case, folder: Path, random: np.random.Generator) -> dict:
    """Small cases take the faults in turn, and draw networks until one has a place where the fault shows."""
    faults = [fault for fault in FAULTS if fault.can_be_visible or case.kind != "visible"]
    fault, bench = faults[case.number % len(faults)], None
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
    name = op.outputs[0].name
    declared = graph_of(faulty if case.kind == "visible" and not fault.declare else bench.model, bench.scratch)
    if case.kind == "visible" and fault.declare:
        declared = fault.declare(declared, next(layer for layer in declared if layer.name == name))
    answers = _blaming(case, name, *bench.write(declared, requests), causes=fault.causes)
    return {"about": f"{bench.setup}: {fault.name} in {op.name}"} | answers


def _write_frozen(case: Case, folder: Path, random: np.random.Generator) -> dict:
    """The files do not say which fault it is."""
    while True:
        bench = _Bench(_draw_setup(case, random, None), folder, int(random.integers(2**32)))
        healthy = bench.on_device(bench.model)
        for index in random.permutation(len(bench.model.operators)):
            op = bench.model.operators[index]
            requests = [_with_frozen_fault(case.number, bench, op, request) for request in healthy]
            if _outputs_differ(bench.model, requests, healthy):
                guids = bench.write(graph_of(bench.model, bench.scratch), requests)
                return {"about": str(bench.setup), "frozen": True} | _blaming(case, op.outputs[0].name, *guids)


def _with_frozen_fault(number: int, bench: _Bench, op: Operator, healthy: Request) -> Request:
    inputs, values = healthy
    values = values | {tensor.name: array for tensor, array in zip(bench.model.inputs, inputs, strict=True)}
    wrong = held_out.misrun(number, op, values)
    if wrong is None:
        return healthy
    values[op.outputs[0].name], rest = wrong, bench.model.after(op)
    if rest.operators:
        values |= DEVICES[bench.setup.device].run(rest, [values[tensor.name] for tensor in rest.inputs])
    return inputs, values


def _blaming(case: Case, tensor: str, theirs: dict[str, int], ours: dict[str, int], **more: object) -> dict:
    """The answers for a fault in the layer that writes this tensor."""
    layers = {command: {"candidate_guid": ours.get(tensor)} for command in COMMANDS}
    if tensor not in ours:
        # A source model has no guids, so a layer that is missing from the candidate is known by its name there.
        layers["diff"]["reference_guid"], layers["check"]["name"] = theirs[tensor], tensor
    answers = {command: {"verdict": ["different"], "layers": [layer], **more} for command, layer in layers.items()}
    return {"group": "search" if case.kind.endswith("stock") else "fault"} | answers


def _outputs_differ(model: Model, first: list[Request], second: list[Request]) -> bool:
    pairs = zip(first, second, strict=True)
    return any(
        not np.array_equal(one[end.name], other[end.name]) for (_, one), (_, other) in pairs for end in model.outputs
    )
