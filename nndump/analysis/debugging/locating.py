"""Finds the operators at fault on one input.

One run with every tensor exposed shows each layer beside its own inputs. That gives leads, and no more: exposing a
tensor can spoil it, or make a fault go away. So each suspect is run again in a model that ends at it, and if the
exposed model behaves otherwise than the original, `narrowing` tries runs of operators as well.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nndump.analysis import thresholds
from nndump.analysis.debugging import narrowing
from nndump.analysis.debugging.cutting import Cutter, Fault, obstacle, run_allowance
from nndump.analysis.debugging.experiments import Observed, Outcome
from nndump.analysis.debugging.values import at, identical
from nndump.analysis.evidence import Cause
from nndump.core import Port, Tensor
from nndump.devices import Refusal, SetupError, Where

_FEW = 8  # Any device takes this many outputs, so it refuses a piece this small for another reason.


class Locator:
    def __init__(self, cutter: Cutter) -> None:
        self.cutter = cutter
        self.editor = cutter.editor
        self.faults = cutter.faults
        self.exposed: dict[Port, Tensor] = {}  # As the device gave them, in the first model that showed them.
        self.unjudged: dict[int, str] = {}  # Operators, and why.
        self.spoiled: set[int] = set()  # Operators that looked wrong when exposed, and are right in their own model.
        self.miscopied: Outcome | None = None  # The run in which the device spoiled a tensor that it only copied.
        self._suspects: dict[int, Outcome] = {}  # Of the last survey, with the run in which each looked wrong.
        self._all_exposed: Sequence[Tensor] = ()  # The outputs of the model with every tensor exposed, if it ran.
        self._spare_runs = 2 * run_allowance(cutter.editor)  # For pieces that show nothing.
        self._too_many = math.inf  # Operators in a piece that was refused only for being exposed.

    def locate(self, repeats: int, reruns: int) -> None:
        """`repeats` are further runs that are judged. `reruns` are only compared, if nothing at all looks wrong."""
        cutter, whole = self.cutter, self.cutter.whole
        if whole.placement.where is Where.CPU or _is_mixed_up(whole):
            return
        doubtful = self._survey_all()
        if self.miscopied:
            return
        ends = [layer.inputs[0] for layer in self.editor.graph.outputs]
        as_exposed = not whole.error and identical(whole.observed.outputs, at(self.exposed, ends))
        if not self.faults:
            self._run_again(reruns if as_exposed else 1)
        elif not (as_exposed or whole.error or any(fault.unstable for fault in self.faults)):
            self._run_again(1)
        self._catch_unstable(repeats, suspected=cutter.varies or bool(doubtful))
        if cutter.varies:
            return
        for position in doubtful:
            narrowing.try_with_feeders(cutter, position)
        if not as_exposed:
            narrowing.find_hidden(cutter)
        if cutter.varies:
            self._catch_unstable(0, suspected=True)
        self.spoiled -= {position for fault in self.faults for position in fault.positions}

    @property
    def observed(self) -> Observed:
        """The unedited model's outputs, with the layer values that can be trusted."""
        if self.miscopied:
            return self.cutter.whole.observed
        untrusted = {port for position in (*self.spoiled, *self.unjudged) for port in self.editor.outputs_of(position)}
        layers = {port: tensor for port, tensor in self.exposed.items() if port not in untrusted}
        return Observed(self.cutter.inputs, self.cutter.whole.observed.outputs, layers)

    def _survey_all(self) -> list[int]:
        """Gives the operators that were truly wrong in the exposed model, and are right alone."""
        crashing = {fault.key for fault in self.faults if fault.outcome.error}
        pending = [position for position in self.editor.operators if position not in crashing]
        # A model that has just crashed need not be seen to crash again.
        parts = _halves(pending) if self.cutter.whole.error and not crashing else [pending]
        doubtful = []
        while any(parts):
            self._survey(parts)
            if self._is_fault_of_transfer():
                break
            doubtful += self._confirm([position for position in self.cutter.rest() if position in self._suspects])
            # A fault can hide those after it, as when it gives them only zeros. They get clean inputs in their turn.
            rest = self.cutter.rest()
            reached = self.cutter.reach(set(self._suspects) - set(rest))
            parts = [[position for position in rest if self.editor.operators[position][-1].id in reached]]
        return doubtful

    def _is_fault_of_transfer(self) -> bool:
        """If most operators look wrong, and of several kinds, it may be the way in or out that spoils their values."""
        kinds = {self.editor.main_layer(position).type for position in self._suspects}
        if len(kinds) < 2 or 2 * len(self._suspects) <= len(self.editor.operators) or self.cutter.whole.passed:
            return False
        copied = self.cutter.run_trivial("Reshape", self.cutter.inputs[0])
        self.miscopied = copied if copied and copied.wrong else None
        return bool(self.miscopied)

    def _survey(self, parts: Iterable[Sequence[int]]) -> None:
        """Judge these operators from their own inputs, and make suspects of those that look wrong."""
        self._suspects = {}
        for positions in parts:
            self._expose(positions)
        # The device's own values lead to the very same outputs again, which replayed ones would not.
        tainted = self.cutter.reach([*self._suspects, *(fault.key for fault in self.faults)])
        self.cutter.feeds |= {port: tensor for port, tensor in self.cutter.latest.items() if port.layer not in tainted}

    def _expose(self, positions: Sequence[int]) -> None:
        """In one model if the device takes it, and otherwise in halves, which also corners a crash."""
        outcome = self.cutter.run(positions, exposed=True) if len(positions) < self._too_many else None
        if outcome and not outcome.error:
            self._note(positions, outcome)
            positions = [position for position in positions if position in outcome.on_cpu]
        if not positions:
            return
        self._spare_runs -= bool(outcome)
        if outcome and isinstance(outcome.error, Refusal) and not self.cutter.whole.error and len(positions) > _FEW:
            self._too_many = len(positions)
        if outcome and outcome.error and len(positions) == 1 and outcome.fails_like(self.cutter.whole):
            self._blame_crash(positions[0], outcome)
        elif len(positions) == 1 or self._spare_runs <= 0:
            self.unjudged |= dict.fromkeys(positions, obstacle(outcome))
        else:
            for half in _halves(positions):
                self._expose(half)

    def _note(self, positions: Sequence[int], outcome: Outcome) -> None:
        ports = [layer.inputs[0] for layer in outcome.graph.outputs]
        values = dict(zip(ports, outcome.observed.outputs, strict=True))
        judged = replace(outcome, observed=replace(outcome.observed, layers=values))
        on_device = {port: tensor for port, tensor in values.items() if self.cutter.writer(port) not in outcome.on_cpu}
        self.cutter.latest |= on_device
        if len(positions) == len(self.editor.operators):
            self._all_exposed = outcome.observed.outputs
        self.exposed = on_device | self.exposed
        for position in positions:
            self.unjudged.pop(position, None)
        rows = {Port(row.layer.candidate.id, row.slot): row for row in judged.evidence.layers if row.layer.candidate}
        wrong = {self.cutter.writer(port) for port, row in rows.items() if row.blamed or row.agreement.exceeds}
        # The pipeline sets aside a value that the next layers did not compute from, and judges them all as one.
        aside = {self.cutter.writer(port) for port in values if port not in rows}
        for position in (position for position in positions if position in aside):
            wrong |= {position, *self.cutter.readers[position]}
        wrong -= outcome.on_cpu
        self._suspects |= {position: judged for position in positions if position in wrong}

    def _blame_crash(self, position: int, outcome: Outcome) -> None:
        self._check_set_up(outcome)
        self._spare_runs += run_allowance(self.editor)
        if fault := self.cutter.reproduce([position], outcome):
            self.faults.append(fault)
        else:
            self.unjudged[position] = "it is slow, and was not waited for"

    def _check_set_up(self, outcome: Outcome) -> None:
        """A runner that fails on every model must not be taken for a fault in each operator."""
        # A device may decline several kinds of operator, and a lone Reshape too.
        patience = min(_FEW, len(self.editor.operators)) - 1 if isinstance(outcome.error, Refusal) else 0
        if self.cutter.lab.has_worked or len(self.faults) < patience:
            return
        for kind in ("Reshape", "Addition"):
            trivial = self.cutter.run_trivial(kind, outcome.observed.inputs[0])
            if not (trivial and trivial.error):
                return
        cause = "It does not run a lone Reshape or Addition either, so check how it is set up, and which types it takes"
        raise SetupError(f"{self.editor.path}: {self.cutter.whole.error}. {cause}.")

    def _is_believed(self, position: int) -> bool:
        """Whether the layers after it computed from the wrong value, so that it was not only shown wrongly."""
        return not any(reader in self._suspects for reader in self.cutter.readers[position])

    def _confirm(self, suspects: Sequence[int]) -> list[int]:
        """Run each alone. Gives those that are right alone, though they were truly wrong in the model."""
        suspects = [position for position in suspects if position not in self.spoiled]
        groups = [[position] for position in suspects]
        screened = self.cutter.run_together(groups) if len(suspects) > 2 else {}
        doubtful = []
        for position in suspects:
            alone = screened.get((position,))
            if not (alone and alone.passed):
                alone = self.cutter.run([position])
            if alone and alone.passed and self._gives_as_exposed(position, alone):
                # Alone it may pass as float16, which the layers around it have ruled out.
                self._blame_as_exposed(position, self._suspects[position], unstable=False)
            elif alone and alone.passed:
                blank = [reader for reader in self._blank_readers(position) if reader in self.cutter.rest()]
                self._suspects |= dict.fromkeys(blank, self._suspects[position])
                suspects += blank
                doubtful += [position] if self._is_believed(position) and self._had_clean_inputs(position) else []
                self.spoiled.add(position)
            elif not (alone and alone.wrong):
                self._confirm_in_company(position, alone)
            elif self._is_wrong_only_as_output(position):
                self.spoiled.add(position)
            else:
                self.faults += filter(None, [self.cutter.reproduce([position], alone)])
        return doubtful

    def _gives_as_exposed(self, position: int, outcome: Outcome) -> bool:
        """Whether a piece that ends at a suspect gave the very values that made it one."""
        shown = at(self.cutter.latest, self.editor.outputs_of(position))
        return self._had_clean_inputs(position) and identical(outcome.observed.outputs, shown)

    def _had_clean_inputs(self, position: int) -> bool:
        """After another suspect, however far, it may have been judged by an input that it never had."""
        shown = self._suspects[position].observed.layers
        ports = [port for port in self.editor.inputs_of(position) if port in shown]
        return identical(at(shown, ports), at(self.cutter.feeds, ports))

    def _blank_readers(self, position: int) -> list[int]:
        """Zeros follow from zeros, so a tensor that is spoiled like the one before it looks right."""
        shown = self._suspects[position].observed.layers
        readers = [reader for reader in self.cutter.readers[position] if reader not in self._suspects]
        outputs = {reader: at(shown, self.editor.outputs_of(reader)) for reader in readers}
        return [reader for reader in readers if any(x and x.data.min() == x.data.max() for x in outputs[reader])]

    def _is_wrong_only_as_output(self, position: int) -> bool:
        """The way out of the device may spoil a tensor that the next layers get whole, alone as in the model."""
        ends = {self.cutter.writer(layer.inputs[0]) for layer in self.editor.graph.outputs}
        readers = self.cutter.readers[position]
        if position in ends or not all(reader in self._suspects for reader in readers):
            return False
        inside = self.cutter.run([position, *readers])
        return bool(inside and inside.passed)

    def _confirm_in_company(self, position: int, alone: Outcome | None) -> None:
        """For an operator that the device does not take alone."""
        positions = self.cutter.leading_to(position, self.cutter.rest())
        ending = self.cutter.run(positions, search=False) if len(positions) > 1 else None
        if ending and (ending.wrong or self._gives_as_exposed(position, ending)):
            self._blame_as_exposed(position, self._suspects[position], unstable=False)
        elif ending and ending.passed:
            self.spoiled.add(position)
        elif self._is_believed(position) and self._had_clean_inputs(position) and not self.cutter.whole.passed:
            self._blame_as_exposed(position, self._suspects[position], unstable=False)
        else:
            self.unjudged[position] = obstacle(alone)

    def _blame_as_exposed(self, position: int, outcome: Outcome, *, unstable: bool) -> None:
        inputs = [self.cutter.feed(port) for port in self.editor.inputs_of(position)]
        self.faults.append(Fault((position,), outcome, inputs, position, unstable, confirmed=False))
        self.spoiled.discard(position)

    def _run_again(self, times: int) -> None:
        """Once as it is, and then exposed if it can be, since the outputs need not show what a layer did."""
        first, again = self.cutter.whole, self.cutter.run_whole()
        self.cutter.varies = not identical(again.observed.outputs, first.observed.outputs)
        if self.cutter.varies and again.failed and not first.failed:
            self.cutter.whole = again
        for _ in range(times - 1):
            if self.cutter.varies or not self._all_exposed:
                return
            exposed = self.cutter.run(list(self.editor.operators), exposed=True)
            self.cutter.varies = bool(exposed and not identical(exposed.observed.outputs, self._all_exposed))

    def _catch_unstable(self, repeats: int, *, suspected: bool) -> None:
        """Expose the model again, for an operator that gives other outputs from the same inputs."""
        known, retries = len(self.faults), 0
        if suspected:
            # One of those that were found may be what varies, by being right at times.
            retries = 1 if self.faults else thresholds.UNSTABLE_RETRIES
        for attempt in range(max(repeats, retries)):
            if not self.cutter.rest() or (attempt >= repeats and len(self.faults) > known):
                return
            before, believed = dict(self.cutter.latest), self._believed()
            self._survey([self.cutter.rest()])
            believed |= self._believed()
            for position in self.cutter.rest():
                ports = self.editor.outputs_of(position)
                if position not in believed:
                    continue
                if not identical(at(before, ports), at(self.cutter.latest, ports)):
                    self._blame_as_exposed(position, believed[position], unstable=True)
                elif self.cutter.varies and (alone := self.cutter.run([position])) and alone.wrong:
                    # It was right alone by luck.
                    self.faults.append(Fault((position,), alone, alone.observed.inputs, position, unstable=True))
                    self.spoiled.discard(position)

    def _believed(self) -> dict[int, Outcome]:
        """The suspects whose inputs and outputs were both shown as the device had them."""
        shown_wrongly = {position for position in self._suspects if not self._is_believed(position)}
        return {
            position: outcome
            for position, outcome in self._suspects.items()
            if shown_wrongly.isdisjoint([position, *self.cutter.feeders[position]])
        }


def _halves(positions: Sequence[int]) -> list[Sequence[int]]:
    middle = len(positions) // 2
    return [half for half in (positions[:middle], positions[middle:]) if half]


def _is_mixed_up(whole: Outcome) -> bool:
    """If the runner returns outputs in another order, every exposed tensor is some other one."""
    return whole.wrong and any(finding.cause is Cause.OUTPUT_ORDER for finding in whole.result.findings)
