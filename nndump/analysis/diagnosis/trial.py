"""One segment in one request: what the device produced, and what it should have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nndump.analysis.diagnosis.band import Band
from nndump.analysis.diagnosis.mistake import Mistake, kernel_with
from nndump.analysis.diagnosis.non_finite import lost
from nndump.analysis.diagnosis.readings import Reading
from nndump.analysis.diagnosis.segments import Segment, stored_info
from nndump.analysis.results import Verdict
from nndump.analysis.tensors.metrics import Mask, absolute_error
from nndump.core import DataType, FloatArray, Layer, Port, TensorInfo
from nndump.core.wording import bracketed
from nndump.replay.arithmetic import AnyBackend, BeforeQuantization
from nndump.replay.executor import Replay, replay
from nndump.replay.rounding import last_place

# A near tie may break either way. Wider jitter finds the ties; a wider margin on the outputs would not.
_TIE_STRENGTH = 3.0


@dataclass(frozen=True)
class Leeway:
    """Precision that the files do not settle, for which the band must allow."""

    half: bool = False  # Float32 layers may have run in float16.
    unquantized: bool = False  # The values come from the float model that this network was quantized from.


@dataclass(frozen=True, eq=False)
class Trial:
    segment: Segment
    given: Mapping[Port, Reading]
    observed: Mapping[Port, Reading]
    leeway: Leeway = Leeway()

    def observing(self, observed: Mapping[Port, Reading]) -> "Trial":
        """The same inputs, with other values for the outputs."""
        return replace(self, observed=observed)

    @cached_property
    def _replayed(self) -> tuple[Sequence[Layer], Replay]:
        given = {port: reading.values for port, reading in self.given.items()}
        layers = self.segment.layers
        result = replay(layers, given)
        if any(layer.half for layer in layers) and not _all_finite(result.values.values()) and not self._poisoned:
            # The model asked for float32, so overflow in float16 is a fault to find and not the thing to expect.
            layers = tuple(replace(layer, half=False) for layer in layers)
            result = replay(layers, given)
        for port, reading in self.observed.items():
            if port in result.values and (shape := result.values[port].shape) != reading.values.shape:
                del result.values[port]
                result.unsupported[port.layer] = f"it gives shape {bracketed(shape)}, and the device another"
        return layers, result

    @property
    def layers(self) -> Sequence[Layer]:
        return self._replayed[0]

    @property
    def baseline(self) -> Replay:
        return self._replayed[1]

    @cached_property
    def targets(self) -> tuple[Port, ...]:
        """The observed outputs that replay reaches."""
        return tuple(port for port in self.segment.targets if port in self.baseline.values and port in self.observed)

    @property
    def expected(self) -> list[FloatArray]:
        return [self.baseline.values[port] for port in self.targets]

    @property
    def actual(self) -> list[FloatArray]:
        return [self.observed[port].values for port in self.targets]

    @cached_property
    def _poisoned(self) -> bool:
        return any(lost(reading.values).any() for reading in self.given.values())

    @cached_property
    def _undefined(self) -> dict[Port, Mask]:
        """Where an overflow in the inputs reaches the targets. Backends differ on what becomes of it."""
        given = {port: np.where(lost(source.values), np.nan, source.values) for port, source in self.given.items()}
        spread = replay(self.layers, given).values
        return {port: lost(spread[port]) | lost(self.observed[port].values) for port in self.targets}

    def _differs_unjudged(self, port: Port) -> bool:
        if not self._poisoned:
            return False
        return bool(absolute_error(self.baseline.values[port], self.observed[port].values)[self._undefined[port]].any())

    def errors(self, expected: Sequence[FloatArray]) -> list[FloatArray]:
        """How far the device is from these values of the targets."""
        errors = []
        for port, values, actual in zip(self.targets, expected, self.actual, strict=True):
            error = self._distance(port, values, actual)
            if (missing := self.observed[port].missing) is not None:
                error = np.where(missing, 0.0, error)
            if self._poisoned:
                error = np.where(self._undefined[port], 0.0, error)
            errors.append(error)
        return errors

    def _distance(self, port: Port, expected: FloatArray, actual: FloatArray) -> FloatArray:
        error = absolute_error(expected, actual)
        # One wrong index is as wrong as another.
        return np.sign(error) if self.segment.graph[port.layer].type == "ArgMinMax" else error

    @cached_property
    def own_errors(self) -> list[FloatArray]:
        return self.errors(self.expected)

    @cached_property
    def band(self) -> Band:
        return self.band_around(self.expected)

    def band_around(self, expected: Sequence[FloatArray], mistakes: Sequence[Mistake] = ()) -> Band:
        """The band of a backend that makes these mistakes, and whose values without jitter are `expected`."""
        half = {layer.id for layer in self.segment.layers if layer.half or self.leeway.half}
        half |= {mistake.layer.id for mistake in mistakes if mistake.half}
        wrong = {mistake.layer.id: mistake.layer for mistake in mistakes}
        layers = [wrong.get(layer.id, layer) for layer in self.layers]

        def sample(seed: int) -> list[FloatArray]:
            arithmetic = BeforeQuantization(self.segment.graph) if self.leeway.unquantized else AnyBackend()
            jitter = arithmetic.sample(seed, _TIE_STRENGTH if self.segment.discontinuous else 1.0, half)
            given = {port: jitter.as_printed(source.values, source.digits) for port, source in self.given.items()}
            values = jitter.replay(layers, given, kernel_with(mistakes)).values
            pairs = zip(self.targets, expected, strict=True)
            return [self._distance(port, centre, values[port]) for port, centre in pairs]

        pairs = zip(self.targets, expected, strict=True)
        return Band([last_place(self.info(port), centre, self.observed[port].digits) for port, centre in pairs], sample)

    def info(self, port: Port) -> TensorInfo:
        info = stored_info(self.segment.graph, port)
        return replace(info, dtype=DataType.FLOAT16) if self.leeway.half and info.dtype is DataType.FLOAT32 else info

    @cached_property
    def verdicts(self) -> dict[Port, Verdict]:
        verdicts = {}
        excess = self.band.excess(self.own_errors)
        for port, ratio, expected, error in zip(self.targets, excess, self.expected, self.own_errors, strict=True):
            reading = self.observed[port]
            if ratio > 1:
                verdicts[port] = Verdict.DIFFERENT
            elif reading.missing is not None or self._differs_unjudged(port):
                verdicts[port] = Verdict.INCOMPLETE
            else:
                verdicts[port] = Verdict.SAME if reading.prints_as(expected, error) else Verdict.NOISE
        return verdicts

    @property
    def failed(self) -> bool:
        return Verdict.DIFFERENT in self.verdicts.values()

    def predict(self, mistakes: Sequence[Mistake]) -> list[FloatArray] | None:
        """The targets if the backend made these mistakes; None if they change nothing here, or cannot be run."""
        kernel, before = kernel_with(mistakes), self.baseline.values
        values, wrong = dict(before), {mistake.layer.id: mistake.layer for mistake in mistakes}
        changed: set[Port] = set()
        for layer in self.layers:
            if layer.id not in wrong and changed.isdisjoint(layer.inputs):
                continue
            if Port(layer.id) not in before:
                continue
            step = replay([wrong.get(layer.id, layer)], {port: values[port] for port in layer.inputs}, kernel=kernel)
            if step.unsupported:
                return None
            for port in (Port(layer.id, slot) for slot in range(len(layer.outputs))):
                if not np.array_equal(step.values[port], before[port]):
                    values[port] = step.values[port]
                    changed.add(port)
        return None if changed.isdisjoint(self.targets) else [values[port] for port in self.targets]


def _all_finite(arrays: Collection[FloatArray]) -> bool:
    return all(np.isfinite(values).all() for values in arrays)
