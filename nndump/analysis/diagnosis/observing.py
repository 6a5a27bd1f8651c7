"""Reads one request, and sets up the trials that its tensors allow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nndump.analysis.diagnosis.non_finite import lost
from nndump.analysis.diagnosis.readings import Reading, read
from nndump.analysis.diagnosis.segments import Segment, cut, stored_info
from nndump.analysis.diagnosis.trial import Leeway, Trial
from nndump.analysis.tensors.metrics import absolute_error
from nndump.core import FloatArray, Graph, NndumpError, Port, Request, StoredTensor
from nndump.replay.executor import Replay, replay
from nndump.replay.rounding import last_place


@dataclass(eq=False)
class Observation:
    """A request as a run of `graph`. What cannot be read is left out, and `problems` says why."""

    graph: Graph
    request: Request
    leeway: Leeway = field(default_factory=Leeway)
    problems: list[str] = field(default_factory=list)

    def _read(self, stored: StoredTensor | None, port: Port, *, whole: bool = False) -> Reading | None:
        if stored is None:
            return None
        try:
            reading = read(stored, self.graph.info(port))
        except NndumpError as error:
            self.problems.append(str(error))
            return None
        if reading.missing is not None:
            effect = "nothing was replayed from it" if whole else "they were not checked"
            lost = f"{np.count_nonzero(reading.missing):,} of {reading.missing.size:,}"
            self.problems.append(f"{stored.path or stored.name}: lacks {lost} values; {effect}.")
        return None if whole and reading.missing is not None else reading

    @cached_property
    def inputs(self) -> dict[Port, Reading]:
        stored = {
            Port(layer.id): self.request.inputs.get(index) or self.request.layers.get(Port(layer.id))
            for index, layer in enumerate(self.graph.inputs)
        }
        return {port: reading for port, one in stored.items() if (reading := self._read(one, port, whole=True))}

    @cached_property
    def has_lost_inputs(self) -> bool:
        return any(lost(reading.values).any() for reading in self.inputs.values())

    @cached_property
    def outputs(self) -> dict[int, Reading]:
        ports = enumerate(layer.inputs[0] for layer in self.graph.outputs)
        return {
            index: reading for index, port in ports if (reading := self._read(self.request.outputs.get(index), port))
        }

    @cached_property
    def logged(self) -> dict[Port, Reading]:
        computed = {layer.id for layer in self.graph if layer.type != "Input"}
        stored = {port: one for port, one in self.request.layers.items() if port.layer in computed}
        return {port: reading for port, one in stored.items() if (reading := self._read(one, port, whole=True))}

    @cached_property
    def known(self) -> dict[Port, Reading]:
        return self.inputs | self.logged

    @cached_property
    def replayed(self) -> Replay:
        """The whole network, from the request's inputs alone."""
        return replay(self.graph, {port: reading.values for port, reading in self.inputs.items()})

    @property
    def values(self) -> Mapping[Port, FloatArray]:
        """The best that is known of each tensor: as logged, or else as replayed."""
        return self.replayed.values | {port: reading.values for port, reading in self.logged.items()}

    def replay_of(self, port: Port) -> Replay:
        """The replay that an output is judged against."""
        trial = self.output_trial
        return trial.baseline if trial and port in trial.observed else self.replayed

    def is_logged(self, index: int) -> bool:
        """Whether the layer log has this very output. A log from another process may not."""
        port = self.graph.outputs[index].inputs[0]
        if port not in self.logged or index not in self.outputs:
            return False
        logged, dumped = self.logged[port], self.outputs[index]
        # A log keeps six digits even of integers, and the same integers must be equal.
        allowed = last_place(stored_info(self.graph, port), logged.values, 6) if logged.digits or dumped.digits else 0
        agree = absolute_error(logged.values, dumped.values) <= np.maximum(allowed, 1e-9 * np.abs(dumped.values))
        return bool(np.all(agree | np.isnan(logged.values) & np.isnan(dumped.values)))

    def follows_log(self, trial: Trial) -> bool:
        """Whether the outputs are within the band of what the logged values lead to, right or wrong as those are."""
        if not self.logged:
            return False
        known = {port: reading.values for port, reading in self.known.items()}
        rest = [layer for layer in trial.layers if Port(layer.id) not in known]
        values = replay(rest, known).values
        return max(trial.band.excess(trial.errors([values[port] for port in trial.targets])), default=0) <= 1

    def layer_trial(self, segment: Segment) -> Trial:
        given = {port: self.known[port] for port in segment.sources if port in self.known}
        observed = {port: self.known[port] for port in segment.targets}
        in_half = any(reading.half and not self.graph[port.layer].half for port, reading in observed.items())
        leeway = replace(self.leeway, half=True) if in_half else self.leeway
        return Trial(segment, given, observed, leeway)

    def layer_segments(self) -> list[Segment]:
        return cut(self.graph, self.known, self.logged)

    @cached_property
    def output_trial(self) -> Trial | None:
        """From the inputs to the outputs that no layer log accounts for."""
        observed: dict[Port, Reading] = {}
        for index, reading in self.outputs.items():
            if not self.is_logged(index):
                observed.setdefault(self.graph.outputs[index].inputs[0], reading)
        if not observed:
            return None
        needed = {layer.id for segment in cut(self.graph, self.inputs, observed) for layer in segment.layers}
        segment = Segment(self.graph, tuple(layer for layer in self.graph if layer.id in needed), tuple(observed))
        return Trial(segment, self.inputs, observed, self.leeway)
