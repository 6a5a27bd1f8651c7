"""Follows values through each pair of layers, to learn which tensors correspond and in what order of axes."""

from dataclasses import dataclass, replace

from nndump.analysis.networks.detours import Arrival, arrive
from nndump.analysis.networks.kinds import same_parameters
from nndump.analysis.networks.links import Link, Linker
from nndump.analysis.networks.probing import (
    View,
    outputs_of,
    random_values,
    same_order,
    seen_as,
    simplified,
    views_between,
)
from nndump.core import FloatArray, Layer, Port
from nndump.core.graph import MOVES

_LAYOUT_VIEWS = {("NHWC", "NCHW"): (0, 3, 1, 2), ("NCHW", "NHWC"): (0, 2, 3, 1)}


@dataclass(frozen=True)
class Counterparts:
    """A layer on both sides. `reference` is None for the Output of a partition."""

    reference: Layer | None
    candidate: Layer
    arrivals: tuple[Arrival, ...]
    wanted: tuple[View, ...]  # The view in which the candidate's layer needs each operand.
    equivalent: bool = False  # Shown to compute the same, whatever their parameters say.
    relaid: bool = False  # One is NCHW and the other NHWC, and the operand is moved to suit.


class Follower:
    def __init__(self, linker: Linker) -> None:
        self.linker = linker
        self.views: dict[Port, View] = {}
        self._turned: dict[Port, tuple[tuple[Layer, ...], tuple[Layer, ...]]] = {}

    def follow(self, theirs: Layer | None, ours: Layer, links: tuple[Link, ...]) -> Counterparts:
        arrivals = tuple(self._arrive(link, (theirs or ours, ours)) for link in links)
        pair = Counterparts(theirs, ours, arrivals, (None,) * len(arrivals))
        outputs: list[View] = []
        if theirs and ours.outputs and ours.inputs:
            pair, outputs = self._through(theirs, pair)
        for slot, view in enumerate(outputs[: len(theirs.outputs)] if theirs else ()):
            if theirs and (view := simplified(view, theirs.outputs[slot])):
                self.views[Port(ours.id, slot)] = view
                self._turned[Port(ours.id, slot)] = max((arrival.turned for arrival in arrivals), key=any)
        checked = map(self._checked, pair.arrivals, pair.wanted, [pair] * len(arrivals))
        return replace(pair, arrivals=tuple(checked))

    def _arrive(self, link: Link, users: tuple[Layer, Layer]) -> Arrival:
        arrival = arrive(self.linker, link, users, self.views)
        if arrival.view and not any(arrival.turned):
            return replace(arrival, turned=self._turned.get(link.actual.source, ((), ())))
        return arrival

    def _through(self, theirs: Layer, pair: Counterparts) -> tuple[Counterparts, list[View]]:
        ours, views = pair.candidate, tuple(arrival.view for arrival in pair.arrivals)
        if theirs.type == ours.type and same_parameters(theirs, ours) and not any(views):
            return replace(pair, equivalent=True), []
        relaid = _LAYOUT_VIEWS.get((theirs.params.get("layout", ""), ours.params.get("layout", "")))
        if relaid and pair.arrivals:
            first = pair.arrivals[0]
            shape = self.linker.reference.info(first.link.expected.end).shape
            moved = any(layer.type in MOVES for layer in first.link.expected.via + first.link.actual.via)
            if first.view or moved or shape != self.linker.candidate.info(first.link.actual.end).shape:
                pair = replace(pair, wanted=(relaid, *pair.wanted[1:]), relaid=True)
        if not theirs.weights and not ours.weights and not any(any(arrival.pads) for arrival in pair.arrivals):
            found = self._probe(theirs, pair)
            if found:
                return replace(pair, wanted=views, equivalent=True), found
            if not {"layout", "axis", "axes"} & ours.params.keys() and len(set(views)) == 1:
                return replace(pair, wanted=views), list(views[:1])
        return pair, [relaid] if pair.relaid else []

    def _probe(self, theirs: Layer, pair: Counterparts) -> list[View]:
        """The view of each output if the two layers compute the same from the same operands; else nothing."""
        reference, candidate, ours = self.linker.reference, self.linker.candidate, pair.candidate
        if len(theirs.inputs) != len(ours.inputs) or len(theirs.outputs) != len(ours.outputs):
            return []
        # What a DOT does not print is taken to be the same.
        if theirs.type == ours.type:
            theirs = replace(theirs, params={**ours.params, **theirs.params})
            ours = replace(ours, params={**theirs.params, **ours.params})
        found: list[View] = []
        for attempt in range(1 + 64 // (theirs.outputs[0].size or 64)):
            given = [random_values(reference.info(port), attempt * 64 + n) for n, port in enumerate(theirs.inputs)]
            moved: list[FloatArray | None] = [None] * len(given)
            for values, arrival in zip(given, pair.arrivals, strict=True):
                moved[arrival.link.slot] = seen_as(values, arrival.view, candidate.info(arrival.link.actual.end))
            expected, actual = outputs_of(theirs, given), outputs_of(ours, moved)
            if expected is None or actual is None:
                return []
            found = [view for both in zip(expected, actual, strict=False) for view in views_between(*both, 1e-9)]
            if len(found) < len(ours.outputs):
                return []
        return found

    def _checked(self, arrival: Arrival, wanted: View, pair: Counterparts) -> Arrival:
        """Blame the moves that bring an operand in an order or a shape that its layer does not take."""
        link = arrival.link
        if not arrival.sound or link.constant:
            return arrival
        expected, actual = self.linker.reference.info(link.expected.end), self.linker.candidate.info(link.actual.end)
        moves = [tuple(layer for layer in way.via if layer.type in MOVES) for way in (link.expected, link.actual)]
        if wanted and expected.shape and len(wanted) != len(expected.shape):
            return arrival
        if not same_order(arrival.view, wanted, expected):
            missing, extra = arrival.turned if any(arrival.turned) else moves
            return replace(arrival, missing=missing, extra=extra)
        spatial = pair.reference and "layout" in pair.reference.params and "layout" in pair.candidate.params
        if spatial and expected.known_shape and actual.known_shape and expected.size == actual.size:
            shape = expected.known_shape
            if actual.known_shape != tuple(shape[axis] for axis in wanted or range(len(shape))) and not wanted:
                return replace(arrival, missing=moves[0], extra=moves[1])
        return arrival
