"""Pairs of dump directories with known answers: CpuRef as the reference, and CpuAcc or GpuAcc as the candidate."""

import copy
import itertools
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.armnn import networks
from benchmarks.armnn.device import Captured, Device, Options
from benchmarks.armnn.exact import exact_values
from benchmarks.armnn.faults import FAULTS, hide
from benchmarks.armnn.net import Net, Request, quantized

MODES = {
    "f32": ("f32", Options()),
    "fast": ("f32", Options(fast=True)),
    "fp16": ("f32", Options(fp16=True)),
    "u8": ("u8", Options()),
    "s8": ("s8", Options()),
    "fp16fast": ("f32", Options(fp16=True, fast=True)),
}
"""A mode's type of tensors, and Arm NN's options."""

_TYPES = {
    "conv": "Convolution2d",
    "dw": "DepthwiseConvolution2d",
    "binary": "Subtraction",
    "pool": "Pooling2d",
    "resize": "Resize",
    "mean": "Mean",
}
_FALLING_BACK = ("dw", "pool", "resize", "softmax", "mean", "floor")
_DOT = "0_networkgraph.dot"
_PASSES = {"verdict": ["same", "noise"]}


@dataclass(frozen=True)
class Case:
    stem: str
    network: Callable[[int], Net]
    mode: str
    layers: str = "stock"  # Layer values: `stock` has none; `log`; `files`, as -F writes; `rerun`, from a second run.
    fault: str | None = None
    silent: bool = False  # The .armnn and the DOT stay healthy.
    fallback: bool = False  # Some layers run on CpuRef.
    against: str | None = None  # The reference's type, if it is not the candidate's.
    cpu: str = "max"

    def name(self, backend: str) -> str:
        return f"{'gpu_' * (backend == 'GpuAcc')}{self.stem}_{self.layers}"


def all_cases(backend: str) -> Iterator[Case]:
    yield from _healthy_cases(backend)
    for network, layers in itertools.product((networks.rescaled_mean, networks.pooled), ("log", "stock")):
        yield Case(f"real_bug_{network.__name__}_s8", network, "s8", layers)
    styles = [("log", True), ("stock", True), ("stock", False), ("log", False)]
    for name, fault in FAULTS.items():
        # Debian's CpuAcc has no float16 kernels, so GpuAcc has the only real float16.
        modes = ("fp16",) if backend == "GpuAcc" and "f32" in fault.modes else fault.modes
        for mode, (layers, silent) in zip(itertools.cycle(modes), styles):
            yield Case(f"fault_{name}_{mode}{'_silent' * silent}", fault.network, mode, layers, name, silent)


def _healthy_cases(backend: str) -> Iterator[Case]:
    def healthy(network: Callable[[int], Net], mode: str, note: str = "", **fields) -> Case:
        return Case(f"healthy_{network.__name__}_{mode}{note}", network, mode, **fields)

    modes = [mode for mode in MODES if mode != "fp16fast" or backend == "GpuAcc"]
    large = (networks.classifier, networks.mobilenet, networks.segmenter)
    for network, layers in itertools.product((*large, networks.twins, networks.rewritten), ("stock", "log", "rerun")):
        # Arm NN aborts on a quantized Sum over two axes.
        fitting = [mode for mode in modes if network is not networks.rewritten or MODES[mode][0] == "f32"]
        yield from (healthy(network, mode, layers=layers) for mode in fitting)
        falling_back = [mode for mode in fitting if mode in ("f32", "s8", "fp16")]
        yield from (healthy(network, mode, "_fallback", layers=layers, fallback=True) for mode in falling_back)
        if network in large and layers != "rerun":
            yield healthy(network, "s8", "_vs_f32", layers=layers, against="f32")
    yield from (healthy(network, "u8", layers="files") for network in (*large, networks.twins))
    for mode in ("f32", "s8"):
        yield healthy(networks.padded, mode)
        yield healthy(networks.branches, mode, "_fallback", fallback=True)
    yield healthy(networks.floored, "f32", "_fallback", fallback=True)
    if backend == "CpuAcc":
        for cpu, network, mode in itertools.product(("a53", "a76"), large, ("u8", "s8", "fast")):
            yield healthy(network, mode, f"_{cpu}", cpu=cpu)


def prepare(network: Callable[[int], Net], seed: int, kind: str) -> tuple[Net, list[Request]]:
    """The network in this type, and two requests."""
    net = network(seed)
    pictures = net.pictures(8)
    net = net if kind == "f32" else quantized(net, kind, pictures)
    return net, [net.stored(request) for request in pictures[:2]]


def write_case(device: Device, case: Case, seed: int, folder: Path) -> dict:
    """Write `reference/`, `candidate/` and `expected.json`, and return what that holds."""
    kind, options = MODES[case.mode]
    healthy, requests = prepare(case.network, seed, kind)
    net = copy.deepcopy(healthy)
    if case.fallback:
        _move_to_cpuref(net)
    spot = _spoil(net, case.fault, f"{seed}{folder.name}") if case.fault else None

    log = {"log": "stdout", "files": "files"}.get(case.layers, "")
    profile = 0 if log else 1 + case.fallback
    backends = [device.backend, "CpuRef"] if log or case.fallback else [device.backend]
    options = replace(options, log=log, profile=profile)
    serialized = healthy if case.silent else None
    candidate = device.capture(folder / "candidate", net, requests, options, backends, serialized)
    if case.layers == "rerun":
        _rerun(device, folder, requests, options)
    source = prepare(case.network, seed, case.against or kind)
    reference = device.capture(folder / "reference", *source, Options(log="stdout" if log else ""), ["CpuRef"])

    expected = {"group": "healthy", "check": _PASSES, "diff": _PASSES}
    if spot:
        expected = _fault_answers(case, net, spot, folder, reference, candidate)
    elif case.stem.startswith("real_bug") and device.backend == "CpuAcc" and (keys := _clipped_means(net, requests)):
        means = [{"type": "Mean", "candidate_guid": candidate.guids[key]} for key in keys]
        answer = {"verdict": ["different"], "layers": means}
        expected = {"group": "search" if case.layers == "stock" else "fault", "check": answer, "diff": answer}
    elif case.layers == "rerun":
        expected["check"] = _PASSES | {"args": ["candidate", "--layers", "rerun"]}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    return expected


def _clipped_means(net: Net, requests: list[Request]) -> list[str]:
    """CpuAcc stores the means over height in the output's range. These lose over two steps by that."""
    runs = [exact_values(net.layers, request) for request in requests]

    def loss(key: str, x: np.ndarray) -> float:
        columns = x.mean(1)
        return np.abs((net[key].real(net[key].stored(columns)) - columns).mean(1)).max() / net[key].scale

    return [key for key in net.keys_of("mean") if any(loss(key, run[net[key].inputs[0]]) > 2 for run in runs)]


def _move_to_cpuref(net: Net) -> None:
    for key in net.keys_of(*_FALLING_BACK):
        for moved in (key, *net[key].inputs[1:]):
            net[moved].backend = "CpuRef"


def _spoil(net: Net, name: str, salt: str) -> str:
    """Put the fault in one of the layers that can have it, and return that layer's key."""
    fault = FAULTS[name]
    spots = [key for key, layer in net.layers.items() if fault.fits(net, layer)]
    spot = spots[zlib.crc32(salt.encode()) % len(spots)]
    fault.spoil(net, net[spot])
    return spot


def _rerun(device: Device, folder: Path, requests: list[Request], options: Options) -> None:
    """What ExecuteNetwork's -p and -v leave of the candidate's .armnn: other guids, and no hints of backends."""
    model, whole = folder / "candidate/0_network.armnn", folder / "whole"
    device.capture(whole, model, requests, replace(options, log="stdout", profile=0), [device.backend, "CpuRef"])
    (folder / "rerun").mkdir()
    (whole / "layers.log").rename(folder / "rerun/0_layers.log")
    (whole / _DOT).rename(folder / "rerun/0_network.dot")
    shutil.rmtree(whole)


def _fault_answers(case: Case, net: Net, spot: str, folder: Path, reference: Captured, candidate: Captured) -> dict:
    fault = FAULTS[case.fault]
    layer = {"type": _TYPES[net[spot].op], "candidate_guid": _node(folder / "candidate" / _DOT, net, spot, candidate)}
    paired = layer | {"reference_guid": _node(folder / "reference" / _DOT, net, spot, reference)}
    answers = {"group": "fault", "diff": {"verdict": ["different"], "layers": [paired], "causes": fault.causes}}
    if not case.silent:
        return answers | {"check": _PASSES}  # The backend ran what the .armnn says.
    hide(fault, folder / "candidate" / _DOT, layer["candidate_guid"])
    answers["check"] = {"verdict": ["different"], "layers": [layer], "causes": fault.causes}
    return answers | {"group": "search"} if case.layers == "stock" else answers


def _node(dot: Path, net: Net, key: str, captured: Captured) -> int:
    """A layer's node in the DOT. Fusion makes a new one, which is found from the Constant layer of its weights."""
    text, node = dot.read_text(), captured.guids[key]
    if f"\n    {node} [" in text:
        return node
    node = captured.guids[net[key].inputs[1]]
    while re.search(rf'\n    {node} \[label="{{(Constant|MemCopy|Debug|ConvertFp)', text):
        node = int(re.search(rf"\n    {node} -> (\d+)", text)[1])
    return node
