"""With no device: the operators of a model that meet a bug's condition, and the model with the confirmed rewrites."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nndump.analysis.conform.facts import OF_THE_REQUEST, subject, working_layers
from nndump.analysis.conform.naming import NAMED, of_the_file
from nndump.analysis.conform.results import Bug, Hit, Rewrite
from nndump.analysis.debugging.experiments import Judge, Observed
from nndump.analysis.debugging.values import expected_outputs, scene
from nndump.analysis.debugging.workarounds import Replacement, replacement
from nndump.analysis.evidence import Finding, LayerRef
from nndump.core import Graph, Layer
from nndump.formats.editor import CannotEdit, Editor


def bugs_at(graph: Graph, layer: Layer, bugs: Sequence[Bug]) -> tuple[Bug, ...]:
    """A device may run the operators inside a composite, so those count too."""
    own = subject(graph, layer) if any(unit.type == layer.type for bug in bugs for unit in bug.units) else None
    body = layer.body
    inner = {bug.name for each in working_layers(body) for bug in bugs_at(body, each, bugs)} if body else ()
    return tuple(bug for bug in bugs if bug.name in inner or (own and bug.hits(own)))


def hits_in(editor: Editor, bugs: Sequence[Bug], signature: str | None) -> dict[int, Hit]:
    """By the position of the operator. A bug in reading the file is laid to the first."""
    found: dict[int, Hit] = {}
    of_file, first = of_the_file(editor, bugs), next(iter(editor.operators), None)
    for layer in working_layers(editor.graph):
        position = editor.position_of(layer)
        if position not in editor.operators or position in found:
            continue
        if own := (*bugs_at(editor.graph, layer, bugs), *(of_file if position == first else ())):
            assert position is not None
            bug = own[0]
            needs_input = any(test.fact in OF_THE_REQUEST for each in bug.conditions for test in each.tests)
            evidence = f"it meets the condition of {bug.name} ({bug.condition})"
            evidence += f"{', given such an input' * needs_input}: {bug.evidence}"
            ref = LayerRef.of(None, layer)
            found[position] = Hit(Finding(bug.cause, evidence, ref, operators=(position,), signature=signature), own)
    return found


class Mended(NamedTuple):
    model: bytes
    rewrites: dict[int, Rewrite]


def mended(editor: Editor, hits: dict[int, Hit], bugs: Sequence[Bug]) -> Mended | None:
    """With a rewrite of each operator that has one. One that meets no other bug is preferred."""
    graphs, rewrites = dict[int, Graph](), dict[int, Rewrite]()
    for position, hit in hits.items():
        options = [(_meets(each, bugs), each) for each in _replacements(editor, position, hit.bugs)]
        usable = [(len(met), each) for met, each in options if not met >= {bug.name for bug in hit.bugs if bug.units}]
        if usable:
            _, best = min(usable, key=lambda pair: pair[0])
            graphs |= best.graphs
            rewrites[position] = Rewrite(best.name, best.words)
        elif not hit.bugs[0].units:
            rewrites[position] = NAMED
    is_needed = rewrites or of_the_file(editor, bugs)
    return Mended(editor.replace(graphs), rewrites) if is_needed else None


def _replacements(editor: Editor, position: int, bugs: Sequence[Bug]) -> Iterator[Replacement]:
    for name in dict.fromkeys(rewrite.name for bug in bugs if bug.units for rewrite in bug.rewrites):
        with suppress(CannotEdit):
            yield replacement(editor, position, name)


def _meets(found: Replacement, bugs: Sequence[Bug]) -> set[str]:
    layers = ((graph, layer) for graph in found.graphs.values() for layer in working_layers(graph))
    return {bug.name for graph, layer in layers for bug in bugs_at(graph, layer, bugs)}


def computes_the_same(original: Graph, rewritten: Graph) -> bool | None:
    """By a replay of both whole models. None if that cannot tell."""
    if not all(info.dtype and info.known_shape for info in original.bound_infos("Input")):
        return None
    random = np.random.default_rng(0)
    inputs = [scene(info, random) for info in original.bound_infos("Input")]
    if not (outputs := expected_outputs(rewritten, inputs)):
        return None
    result = Judge(None, 0)(original, [Observed(inputs, outputs)], search=False)
    return False if result.findings else not result.verdict.exit_code or None
