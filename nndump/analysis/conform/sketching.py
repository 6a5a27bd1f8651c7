"""What can be told of a case before it runs: its operators as conditions see them, and whether a fault would show."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nndump.analysis.conform.facts import PEAK, SATURATION, Facts, Subject, Value, subject, working_layers
from nndump.analysis.conform.recipes import Invalid, Recipe, built
from nndump.analysis.debugging.values import magnitude, replayed
from nndump.core import Graph, Layer, Port, Tensor
from nndump.ops import moves_only, traits

_FEWEST_VALUES = 3
_NARROW, _COMMON_SHARE, _NEARLY_ALL = 0.1, 0.8, 0.9
CLEAR, FAINT, FLAT = range(3)  # Of an output: most faults would show in it; some would not; hardly any would.
MOST_WORK = 400_000  # Of a case that is planned or varied. A larger one takes several times as long as the usual.


def work(facts: Facts) -> int:
    """In products. A value that is read or written costs as much as ten."""
    given, made = (int(facts.get(f"{role} elements", 0)) for role in ("input", "output"))
    return made * int(facts.get("terms in a sum", 0)) + 10 * (given + made)


class Sketch(NamedTuple):
    subjects: tuple[Subject, ...] = ()  # Its own operator's, and then those of the others.
    faint: int = CLEAR

    @classmethod
    def of(cls, graph: Graph, own: Layer, values: Mapping[Port, Tensor]) -> "Sketch":
        """`values` are the right ones of every tensor."""
        inputs = [values[Port(layer.id)] for layer in graph.inputs]
        outputs = [values[port] for layer in graph.outputs for port in layer.inputs if port in values]
        request: dict[str, Value] = {}
        if outputs and outputs[-1].info.step:
            request[SATURATION] = _saturates(outputs[-1])
        if peaks := [magnitude(each) for each in inputs if each.dtype.is_float]:
            request[PEAK] = max(peaks)
        found = (subject(graph, each) for each in (own, *(each for each in working_layers(graph) if each is not own)))
        subjects = tuple(each._replace(facts={**each.facts, **request}) for each in found)
        facts = subjects[0].facts
        takes_no_step = "stride" in facts and 1 in (facts.get("output height"), facts.get("output width"))
        faint = min((_faintness(each, own) for each in outputs), default=CLEAR)
        return cls(subjects, max(faint, FAINT if takes_no_step or _copies(own, values) else CLEAR))


def _saturates(output: Tensor) -> bool:
    """Its range is fitted to its values, so one of them is at an end in any case."""
    low, high = output.dtype.limits
    is_floor = output.info.quantization and output.info.quantization.zero_point == low  # A ReLU's zeros lie there.
    return bool(np.count_nonzero((output.data == high) | ((output.data == low) & (not is_floor))) > 1)


def _faintness(output: Tensor, layer: Layer) -> int:
    counts, size = np.sort(np.unique(output.data, return_counts=True)[1]), output.data.size
    if len(counts) == 1 < size:
        return FLAT
    if not (output.info.step or output.dtype.is_float):
        return FAINT if counts[-1] > _NEARLY_ALL * size else CLEAR
    low, high = output.info.real_range if output.info.step else (0.0, np.abs(output.real).max())
    if len(counts) < _FEWEST_VALUES or np.ptp(output.real) < _NARROW * (high - low):
        return FAINT
    if moves_only(layer) and not traits(layer).elementwise:  # Its padding is flat, and hides nothing.
        return CLEAR
    rows = output.data.reshape(-1, output.shape[-1])
    has_flat_channel = len(rows) > 1 and (rows == rows[0]).all(axis=0).any()
    return FAINT if has_flat_channel or counts[-2:].sum() > _COMMON_SHARE * size else CLEAR


def _copies(layer: Layer, values: Mapping[Port, Tensor]) -> bool:
    """As when one operand of a Maximum is always the larger, or a LeakyReLu gets no negative value."""
    if not traits(layer).elementwise or not (output := values.get(Port(layer.id))):
        return False
    errors = (np.abs(np.clip(values[port].real, *output.info.real_range) - output.real) for port in layer.inputs)
    return any((each <= (output.info.step or 0.0)).mean() > _NEARLY_ALL for each in errors)


@lru_cache(maxsize=2048)
def sketch(recipe: Recipe) -> Sketch:
    """As it would be, before any format has written it. Empty if it cannot be built."""
    with suppress(Invalid):
        case, own = built(recipe)
        return Sketch.of(case.graph, case.graph[own], replayed(*case))
    return Sketch()
