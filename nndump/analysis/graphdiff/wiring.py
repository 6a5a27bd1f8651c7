"""Changes in how layers are connected: operands, bindings, and layers that are missing or extra."""

from collections.abc import Iterator
from functools import partial

from nndump.analysis.evidence import Cause
from nndump.analysis.graphdiff.alignment import Alignment
from nndump.analysis.graphdiff.editor import Change, GraphEditor
from nndump.analysis.graphdiff.outline import TRANSPOSES, title
from nndump.analysis.graphdiff.rewrites import LayerPair, Operand
from nndump.core import Graph, Layer, Port
from nndump.core.graph import MOVES
from nndump.core.wording import count

_TURNS = {(0, 3, 1, 2): " (NHWC to NCHW)", (0, 2, 3, 1): " (NCHW to NHWC)"}


def changed_bindings(reference: Graph, candidate: Graph, alignment: Alignment) -> Iterator[Change]:
    if alignment.partition:
        return
    sides = (("input", reference.inputs, candidate.inputs), ("output", reference.outputs, candidate.outputs))
    for noun, expected, actual in sides:
        cause = Cause.WIRING if noun == "input" else Cause.OUTPUT_ORDER
        places = {layer.id: place for place, layer in enumerate(actual)}
        paired = [layer for layer in expected if layer.id in alignment.pairs]
        now = [places[alignment.pairs[layer.id]] for layer in paired]
        moved = [
            (layer, should, at) for layer, should, at in zip(paired, sorted(now), now, strict=True) if should != at
        ]
        if moved and _states_bindings(reference, expected) and _states_bindings(candidate, actual):
            evidence = f"{noun} bindings {moved[0][1]} and {moved[0][2]} are exchanged"
            if len(moved) > 2:
                evidence = f"{noun}s {[should for _, should, _ in moved]} are bound as {[at for _, _, at in moved]}"
            bindings = {actual[at].id: actual[should].params.get("binding", should) for _, should, at in moved}
            yield Change(cause, evidence, moved[0][0], actual[moved[0][2]], partial(_rebind, bindings))
        for place, layer in enumerate(expected):
            if noun == "output" and layer.id not in alignment.pairs:
                yield Change(Cause.MISSING_LAYER, f"output {place} is missing", layer, None, _leave)


def _states_bindings(graph: Graph, layers: tuple[Layer, ...]) -> bool:
    """A DOT gives them only in names, which older drivers leave out."""
    return not graph.structure_only or all(layer.name for layer in layers)


def _rebind(bindings: dict[int, int], editor: GraphEditor) -> None:
    for layer_id, binding in bindings.items():
        editor.edit(layer_id, params={**editor.layers[layer_id].params, "binding": binding})


def _leave(editor: GraphEditor) -> None:
    """There is no dump to compare a restored output with."""


def changed_operands(reference: Graph, candidate: Graph, alignment: Alignment, pair: LayerPair) -> Iterator[Change]:
    expected, actual = pair.reference, pair.candidate
    # Weights that are computed on one side only are operands there, and cannot be compared.
    if expected and len(expected.inputs) != len(actual.inputs) and bool(expected.weights) == bool(actual.weights):
        evidence = f"has {count(len(actual.inputs), 'operand')}, not {len(expected.inputs)}"
        yield Change(Cause.WIRING, evidence, expected, actual, partial(_reconnect, expected, actual))
        return
    astray = [operand for operand in pair.operands if not operand.link.joined]
    if astray:
        evidence = _misrouting(reference, candidate, alignment, pair, astray)
        yield Change(Cause.WIRING, evidence, expected, actual, partial(_reroute, pair, astray))
    for operand in pair.operands:
        if operand.missing or operand.extra:
            yield _detour(candidate, pair, operand)


def _reroute(pair: LayerPair, operands: list[Operand], editor: GraphEditor) -> None:
    for operand, wanted in zip(pair.operands, pair.wanted, strict=True):
        if any(operand is other for other in operands):
            editor.reroute(pair.candidate, operand, wanted)


def _reconnect(reference: Layer, candidate: Layer, editor: GraphEditor) -> None:
    editor.edit(candidate.id, inputs=tuple(map(editor.rebuild, reference.inputs)))


def _misrouting(
    reference: Graph, candidate: Graph, alignment: Alignment, pair: LayerPair, astray: list[Operand]
) -> str:
    def held(port: Port) -> Port | None:
        if port.layer in alignment.pairs:
            return Port(alignment.pairs[port.layer], port.slot)
        return next((actual for actual, expected in alignment.ports.items() if expected == port), None)

    def name(graph: Graph, port: Port) -> str:
        layer = graph[port.layer]
        return f"output {port.slot} of {layer.label}" if len(layer.outputs) > 1 else layer.label

    wanted = [held(operand.link.expected.source) for operand in astray]
    sources = [operand.link.actual.source for operand in astray]
    constants = [candidate[port.layer].type == "Constant" for port in sources]
    if len(astray) == 2 and all(wanted[n] == sources[1 - n] or constants[1 - n] for n in range(2)) and any(wanted):
        slots = f"{astray[0].link.slot} and {astray[1].link.slot} " if len(pair.operands) > 2 else ""
        inputs = [candidate[port.layer] for port in sources]
        if all(layer.type == "Input" and len(candidate.consumers(layer.id)) == 1 for layer in inputs):
            first, second = sorted(candidate.inputs.index(layer) for layer in inputs)
            return (
                f"operands {slots}are swapped or, to the same effect, input bindings {first} and {second} are exchanged"
            )
        return f"operands {slots}are swapped"
    if len(astray) > 2 and set(wanted) == set(sources):
        order = list(range(len(pair.operands)))
        for operand, source in zip(astray, sources, strict=True):
            order[operand.link.slot] = astray[wanted.index(source)].link.slot
        return f"operands are in the order {order}"
    which = f"operand {astray[0].link.slot}" if len(pair.operands) > 1 else "its input"
    right = (
        name(candidate, wanted[0])
        if wanted[0]
        else f"the reference's {name(reference, astray[0].link.expected.source)}"
    )
    others = f", and {count(len(astray) - 1, 'other operand')} from the wrong place too" if len(astray) > 1 else ""
    return f"{which} comes from {name(candidate, sources[0])}, not from {right}{others}"


def _detour(candidate: Graph, pair: LayerPair, operand: Operand) -> Change:
    mend = partial(_reroute, pair, [operand])
    missing, extra = operand.missing, operand.extra
    source = candidate[operand.link.actual.source.layer]
    if missing and extra:
        unlike = [(one, other) for one, other in zip(missing, extra, strict=False) if _title(one) != _title(other)]
        if len(missing) == len(extra):
            one, other = (unlike or [(missing[0], extra[0])])[0]
            return Change(Cause.PARAMETERS, f"computes {_title(other)}, not {_title(one)}", one, other, mend)
        if all(layer.type in MOVES for layer in missing + extra):
            missing, extra = _without(missing, extra), _without(extra, missing)
    if missing and len(missing) >= len(extra):
        instead = f", and {_listed(extra)} takes its place" if extra else ""
        evidence = f"{_listed(missing)} after {source.label} is missing{instead}"
        return Change(Cause.MISSING_LAYER, evidence, missing[0], None, mend, between=(source, pair.candidate))
    instead = f", in place of {_listed(missing)}" if missing else ""
    return Change(Cause.EXTRA_LAYER, f"an extra {_listed(extra)} follows {source.label}{instead}", None, extra[0], mend)


def _without(layers: tuple[Layer, ...], others: tuple[Layer, ...]) -> tuple[Layer, ...]:
    rest = list(layers)
    for other in others:
        if twin := next((layer for layer in rest if layer.params == other.params), None):
            rest.remove(twin)
    return tuple(rest)


def _title(layer: Layer) -> str:
    return title(layer) + (_TURNS.get(layer.params.get("axes", ()), "") if layer.type in TRANSPOSES else "")


def _listed(layers: tuple[Layer, ...]) -> str:
    return _title(layers[0]) + (f" (with {count(len(layers) - 1, 'more layer')})" if len(layers) > 1 else "")
