"""Runs a model with every tensor as an output, which shows each layer beside its own inputs.

That gives leads, and no more: exposing a tensor can spoil it, or make a fault go away.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nndump.analysis.debugging.accusing import accuse
from nndump.analysis.debugging.cutting import PieceRunner, obstacle, run_allowance
from nndump.analysis.debugging.experiments import Misshapen, Outcome
from nndump.analysis.debugging.grouping import kernel_of, path_of
from nndump.analysis.debugging.knowledge import Status
from nndump.analysis.debugging.values import identical, overflows, tamed
from nndump.analysis.evidence import MeasuredLayer
from nndump.analysis.record import Entry
from nndump.backends import backend_of
from nndump.core import Port, Tensor
from nndump.devices import Refusal, SetupError
from nndump.formats.editor import Editor

WRITES_STATE = "it only leaves state for the next request"

_NOT_EXPOSED = "its output has no fixed type or shape, so it cannot be exposed"
_MOST_WRONG_GUESSES = 3
_FEW = 8  # Any device takes this many outputs, so it refuses a piece this small for another reason.


class Exposer:
    def __init__(self, cutter: PieceRunner) -> None:
        self.cutter = cutter
        self.editor = cutter.editor
        self.known = cutter.known
        self.first: dict[Port, Tensor] = {}  # As the device gave them, in the first model that showed them.
        self._last: dict[tuple[int, ...], Outcome] = {}  # By the operators of each exposed model that ran.
        self._spare_runs = 2 * run_allowance(cutter.editor)  # For pieces that show nothing.
        self._too_many = math.inf  # Operators in a piece that was refused only for being exposed.
        self._tried_alone: dict[int, object] = {}  # Those that were likely to fail, each with its path.

    @property
    def takes_one_run(self) -> bool:
        return tuple(self.cutter.rest()) in self._last

    def survey(self, parts: Iterable[Sequence[int]], *, search: bool = True) -> None:
        """Judge these operators from their own inputs, and make suspects of those that look wrong."""
        self.known.forget_sightings()
        for positions in parts:
            self._expose(positions, search)
        self._renew_feeds()

    def is_believed(self, position: int) -> bool:
        """Whether the layers after it computed from the wrong value, so that it was not only shown wrongly."""
        return not any(self.known[reader].sighting for reader in self.cutter.readers[position])

    def _renew_feeds(self) -> None:
        cutter = self.cutter
        tainted = cutter.reach([*self.known.sightings, *self.known.having(Status.AT_FAULT, Status.EXCUSED)])
        for port, tensor in cutter.latest.items():
            if port.layer not in tainted:
                # The device's own values lead to the very same outputs again, which replayed ones would not.
                cutter.feeds[port] = tensor
            elif port in cutter.feeds and overflows(cutter.feeds[port], tensor).any():
                # The device cannot hold the right value, so its readers would fail on it however healthy they are.
                cutter.feeds[port] = tamed(cutter.feeds[port])

    def _expose(self, positions: Sequence[int], search: bool) -> None:
        """In one model if the device takes it, and otherwise in halves, which also corners a crash."""
        whole, positions = self.cutter.whole, list(positions)
        while len(positions) > 1 and (likely := self.likely_to_fail(positions)) is not None:
            positions.remove(likely)
            self._tried_alone[likely] = path_of(self.editor, likely)
            self._spare_runs += 1
            self._expose([likely], search)
        outcome = self.cutter.run(positions, exposed=True, search=search) if len(positions) < self._too_many else None
        if outcome and not outcome.error:
            self._note(positions, outcome)
            positions = [position for position in positions if position in outcome.on_cpu]
        elif outcome and tuple(positions) in self._last:
            self.known.doubts.append((Entry("a repeated run"), f"{outcome.error}, though it had run that model before"))
            return
        if not positions:
            return
        self._spare_runs -= bool(outcome)
        if outcome and isinstance(outcome.error, Refusal) and not whole.error and len(positions) > _FEW:
            self._too_many = len(positions)
        if outcome and outcome.error and len(positions) == 1 and self._may_be_the_models(outcome):
            self._accuse_of_crash(positions[0], outcome)
        elif len(positions) == 1 or self._spare_runs <= 0:
            has_run = outcome and isinstance(outcome.error, Misshapen)
            self.known.saw_nothing(positions, obstacle(outcome), inseparable=not has_run)
        else:
            for half in halves(positions):
                self._expose(half, search)

    def likely_to_fail(self, positions: Sequence[int]) -> int | None:
        """An operator like one that crashed or was declined, or one that the device named. That saves the halving."""
        editor, error = self.editor, self.cutter.whole.error
        if not error:
            return None
        failing = {fault.key for fault in self.cutter.faults if fault.outcome.error}
        cleared = {path for position, path in self._tried_alone.items() if position not in failing}
        kernels = {kernel_of(editor, position) for position in failing}
        named = set(re.findall(r"[\w.]*\w", f"{error} {error.log}"))
        named -= {_name(editor, position) for position in self._tried_alone}
        if len(cleared) >= _MOST_WRONG_GUESSES:
            return None
        likely = (p for p in positions if kernel_of(editor, p) in kernels or _name(editor, p) in named)
        return next((position for position in likely if path_of(editor, position) not in cleared), None)

    def _may_be_the_models(self, outcome: Outcome) -> bool:
        """Whether an operator's error, when it is alone, may be what goes wrong in the model."""
        if isinstance(outcome.error, Misshapen):
            return self.cutter.whole.failed  # The next operator may crash on it, or broadcast it.
        return outcome.fails_like(self.cutter.whole)

    def _note(self, positions: Sequence[int], outcome: Outcome) -> None:
        cutter, judged = self.cutter, self._with_layers(positions, outcome)
        values = judged.observed.layers
        self._allow_for_rounding(judged)
        on_device = {port: tensor for port, tensor in values.items() if cutter.writer(port) not in outcome.on_cpu}
        cutter.latest |= on_device
        self.first = on_device | self.first
        rows = {Port(row.layer.candidate.id, row.slot): row for row in judged.evidence.layers if row.layer.candidate}
        wrong = {cutter.writer(port) for port, row in rows.items() if row.blamed or row.agreement.exceeds}
        # The pipeline sets aside a value that the next layers did not compute from, and judges them all as one.
        aside = {cutter.writer(port) for port in values if port not in rows}
        for position in (position for position in positions if position in aside):
            wrong |= {position, *cutter.readers[position]}
        for position in reversed([position for position in positions if position not in outcome.on_cpu]):
            if position in wrong:
                self.known.saw_wrong(position, judged)
            elif why := self._why_unjudged(position, [rows[p] for p in self.editor.outputs_of(position) if p in rows]):
                self.known.saw_nothing([position], why, inseparable=why == _NOT_EXPOSED)
            else:
                self.known.saw_right(position)

    def _allow_for_rounding(self, judged: Outcome) -> None:
        """What the layer values show of a backend's rounding holds for every later run, though those have none."""
        cutter, chosen = self.cutter, judged.evidence.backend
        if not chosen or not (why := backend_of(chosen.name).doubt):
            return
        self.known.doubts.append((Entry("the rounding"), why))
        cutter.runner.judge = replace(cutter.runner.judge, backend=chosen.name)
        cutter.whole = replace(cutter.whole, judge=cutter.runner.judge)

    def _with_layers(self, positions: Sequence[int], outcome: Outcome) -> Outcome:
        """Its outputs as the values of its layers. A run that only repeats the last one is not judged anew."""
        last, seen = self._last.get(tuple(positions)), outcome.observed
        if last and identical([*last.observed.inputs, *last.observed.outputs], [*seen.inputs, *seen.outputs]):
            return last
        ports = [layer.inputs[0] for layer in outcome.graph.outputs]
        judged = replace(outcome, observed=replace(seen, layers=dict(zip(ports, seen.outputs, strict=True))))
        self._last[tuple(positions)] = judged
        return judged

    def _why_unjudged(self, position: int, rows: Sequence[MeasuredLayer]) -> str | None:
        if any(row.agreement.partial for row in rows):
            return "replay cannot work out its output from its inputs"
        if any(row.agreement.doubtful for row in rows):
            return "its error is too large to pass as rounding, and yet may be; --backend may settle that"
        if rows:
            return None
        if not self.editor.outputs_of(position):
            return WRITES_STATE
        # Its output cannot be exposed, so it was judged as one with those that read it.
        readers = self.cutter.readers[position]
        if readers and all(self.known[reader].status is Status.RIGHT for reader in readers):
            return None
        return _NOT_EXPOSED

    def _accuse_of_crash(self, position: int, outcome: Outcome) -> None:
        self._check_set_up(outcome)
        self._spare_runs += run_allowance(self.editor)
        if isinstance(outcome.error, Misshapen) and self.cutter.is_right_for_its_readers(position):
            self.known.settle(position, Status.SHOWN_WRONGLY)
        elif fault := self.cutter.reproduce([position], outcome):
            accuse(self.cutter, fault)
        else:
            self.known.saw_nothing([position], "it is slow, and was not waited for")

    def _check_set_up(self, outcome: Outcome) -> None:
        """A runner that fails on every model must not be taken for a fault in each operator."""
        # A device may decline several kinds of operator, and a lone Reshape too.
        patience = min(_FEW, len(self.editor.operators)) - 1 if isinstance(outcome.error, Refusal) else 0
        if self.cutter.runner.has_worked or len(self.known.having(Status.AT_FAULT, Status.EXCUSED)) < patience:
            return
        for kind in ("Reshape", "Addition"):
            trivial = self.cutter.run_trivial(kind, outcome.observed.inputs[0])
            if not (trivial and trivial.error):
                return
        self.cutter.faults.clear()  # Those that it declined before were no more at fault than this one.
        cause = "It does not run a lone Reshape or Addition either, so check how it is set up, and which types it takes"
        raise SetupError(f"{self.editor.path}: {self.cutter.whole.error}. {cause}.")


def _name(editor: Editor, position: int) -> str:
    """As the file has it, and so as a device's messages do."""
    layer = editor.main_layer(position)
    return layer.operator.name if layer.operator else layer.type


def halves(positions: Sequence[int]) -> list[Sequence[int]]:
    middle = len(positions) // 2
    return [half for half in (positions[:middle], positions[middle:]) if half]
