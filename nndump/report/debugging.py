"""What `debug` adds to the words and the JSON of `check`, and the README of a reproducer."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict

import numpy as np

from nndump.analysis.debugging.results import Diagnosis, Reproducer
from nndump.analysis.results import Comparison
from nndump.core import Graph, Layer, Tensor
from nndump.core.wording import count, numbered
from nndump.report.terminal import printable

_MOST_VALUES = 64


def diagnosis_fields(result: Comparison) -> dict[str, object]:
    if not isinstance(result, Diagnosis):
        return {}
    return {
        "device": result.device,
        "placement": result.placement,
        "runs": asdict(result.runs),
        "reproducers": [
            {"path": path, "bytes": len(each.model), "operators": _operators(each.graph), "synthetic": each.synthetic}
            for path, each in result.reproducers.items()
        ],
        "workaround": result.workaround,
        "rewrites": [{"operator": position, "rewrite": words} for position, words in result.rewrites.items()],
    }


def device_rows(result: Comparison) -> Iterator[tuple[str, str]]:
    """What `debug` ran and wrote, as labels and their sentences."""
    if not isinstance(result, Diagnosis):
        return
    runs = result.runs
    purposes = {"to locate": runs.locate, "to explain and reduce": runs.reduce, "to work around": runs.workaround}
    spent = ", ".join(f"{number:,} {purpose}" for purpose, number in purposes.items() if number)
    yield "Runs", f"{spent}, on {result.device}; {result.placement}."
    for path, reproducer in result.reproducers.items():
        size = f"{count(_operators(reproducer.graph), 'operator')}, {count(len(reproducer.model), 'byte')}"
        origin = "made-up values" if reproducer.synthetic else "some of your weights or inputs"
        yield "Reproducer", f"{path} ({size}, {origin})."
    if result.workaround:
        sentences = [f"{result.workaround} computes the same, and passes on the device.", *_rewrites(result)]
        yield "Workaround", " ".join(sentences)
    if any(finding.operators for finding in result.findings) and not result.output:
        yield "Next", "Add -o DIR for a reproducer and a workaround."


def _rewrites(result: Diagnosis) -> Iterator[str]:
    for words in dict.fromkeys(result.rewrites.values()):
        positions = [position for position, own in result.rewrites.items() if own == words]
        yield f"For {numbered('operator', positions)}, {words}."


def _working(graph: Graph) -> list[Layer]:
    return [layer for layer in graph if layer.type not in ("Input", "Output")]


def _operators(graph: Graph) -> int:
    return len({layer.operator or layer.id for layer in _working(graph) if layer.type != "Constant"})


def reproducer_readme(reproducer: Reproducer, suffix: str, device: str, options: Mapping[str, object]) -> str:
    """To paste into a bug report. It has no name from the user's model."""
    names = (layer.operator.name if layer.operator else layer.type for layer in _working(reproducer.graph))
    title = " + ".join(dict.fromkeys(name for name in names if name != "Constant"))
    inputs = [f"input{index}.npy" for index in range(len(reproducer.inputs))]
    settings = [word for key, value in options.items() for word in ("--device-option", f"{key}={value}")]
    command = ["nndump", "debug", f"model{suffix}", "--device", device, *settings, "--input", *inputs]
    origin = "Its weights and inputs are made up." if reproducer.synthetic else "Its values are from a real model."
    parts = [
        f"# {_plain(title)} fails" + ("" if device.startswith("exec:") else f" on {_plain(device)}"),
        f"`model{suffix}` has {count(_operators(reproducer.graph), 'operator')}. {origin}",
        _plain(reproducer.evidence[:1].upper() + reproducer.evidence[1:]) + ".",
        "## Model",
        _block(_described(reproducer.graph)),
        "## Values",
        "Each file is a NumPy array of stored values. The expected ones are computed on the host.",
        _block(_values(reproducer)),
        "## To see it",
        f"Run `model{suffix}` on the inputs with any runner, or:",
        _block(iter([shlex.join(command)])),
    ]
    return "\n\n".join(parts) + "\n"


def _plain(words: str) -> str:
    return re.sub(r"([\\`*<>\[\]])", r"\\\1", printable(words))


def _block(lines: Iterator[str]) -> str:
    """Indented, since nothing in the text can end such a block."""
    return "\n".join(f"    {printable(line)}" for line in lines)


def _described(graph: Graph) -> Iterator[str]:
    for layer in graph.inputs:
        yield f"input{layer.params['binding']}: {layer.outputs[0]}"
    for layer in _working(graph):
        yield f"{layer.type}: {_settings(layer.params)}".removesuffix(": ")
        yield from (f"  {name}: {tensor.info}" for name, tensor in layer.weights.items())
        yield from (f"  output: {info}" for info in layer.outputs)


def _settings(params: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in params.items())


def _values(reproducer: Reproducer) -> Iterator[str]:
    for index, tensor in enumerate(reproducer.inputs):
        yield f"input{index}.npy:           {_listed(tensor)}"
    for index, tensor in enumerate(reproducer.expected):
        yield f"expected/output{index}.npy: {_listed(tensor)}"
    for index, tensor in enumerate(reproducer.actual):
        yield f"output{index}.npy, actual:  {_listed(tensor)}"
    for index, (expected, actual) in enumerate(zip(reproducer.expected, reproducer.actual, strict=False)):
        if expected.data.size > _MOST_VALUES:
            worst = np.unravel_index(np.argmax(np.abs(expected.real - actual.real)), expected.shape)
            yield f"output{index}{list(map(int, worst))} is {actual.data[worst]}, and should be {expected.data[worst]}"


def _listed(tensor: Tensor) -> str:
    values = tensor.data.ravel()
    return " ".join(map(str, values[:_MOST_VALUES])) + " ..." * (values.size > _MOST_VALUES)
