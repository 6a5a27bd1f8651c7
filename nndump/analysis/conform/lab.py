"""Writes cases, has the format's reference vouch for them, runs them on the device, and remembers how each ended."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.conform.facts import Subject, Unit, working_layers
from nndump.analysis.conform.recipes import Invalid, Recipe, built, sketched
from nndump.analysis.conform.sketching import CLEAR, Sketch
from nndump.analysis.debugging.experiments import DeviceRunner, Judge, Misshapen, Observed, Outcome
from nndump.analysis.debugging.values import alike, replayed
from nndump.core import Graph, Layer, NndumpError, Port, Tensor
from nndump.core.graph import Operator
from nndump.devices import Hang, Refusal, RunError, SetupError, Where
from nndump.devices.base import UnfitOutputs, read_model
from nndump.devices.borrowing import lacking
from nndump.formats.editor import CannotEdit
from nndump.formats.models import Format
from nndump.ops import OPS, GraphBuilder, traits
from nndump.ops.cases import Case
from nndump.replay.state import has_state

COMMON = ("Convolution2d", "Addition")
PACK = 24  # Cases in one model, on a device where that saves time.
_SLOW_RUN = 0.1  # Seconds.
_FREE = ("Constant", "Reshape", "Cast")  # A format may add these to an operator.
_CRASH_COST = 7  # In runs. The device must start again.
_CLEAR_SHARE = 0.05  # Where rounding can explain a larger error than this, it could hide a fault too.
_QUICK_RUN, _MOST_COST, _TIMED = 0.04, 40, 99  # Seconds, within which all runs cost the same; runs; runs.


class Status(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    DECLINED = "declined"
    ON_CPU = "on_cpu"
    UNDECIDED = "undecided"  # Its error cannot be told from rounding.
    INVALID = "invalid"  # It says nothing of the device.


FAILURES = (Status.WRONG, Status.CRASHED, Status.HUNG)
NOT_TAKEN = (Status.DECLINED, Status.ON_CPU)
_SYMPTOMS: dict[type, Status] = {Hang: Status.HUNG, Misshapen: Status.WRONG}


class Made(NamedTuple):
    """A case as a file, with the graph that the file gives."""

    recipe: Recipe
    source: Case
    model: bytes
    graph: Graph
    layer: Layer
    subjects: tuple[Subject, ...]
    faint: int
    expected: Sequence[Tensor]  # By replay.
    by_reference: Sequence[Tensor]  # Empty if the format's reference is not installed.


@dataclass(eq=False)
class Trial:
    recipe: Recipe
    status: Status
    subjects: tuple[Subject, ...] = ()
    faint: int = CLEAR

    @property
    def failed(self) -> bool:
        return self.status in FAILURES


class Spent(Exception):
    """The runs that were allowed for a task are used up."""


class RationedRunner(DeviceRunner):
    """A device has many bugs, so no search for one of them may go on for long."""

    _left: float = np.inf

    @contextmanager
    def rationed(self, runs: int) -> Iterator[None]:
        self._left = runs
        try:
            yield
        except Spent:
            pass
        finally:
            self._left = np.inf

    def run(
        self, path: Path, graph: Graph, inputs: Sequence[Tensor], *, search: bool = False, patient: bool = False
    ) -> Outcome:
        if self._left <= 0:
            raise Spent
        try:
            outcome = super().run(path, graph, inputs, search=search, patient=patient)
        except UnfitOutputs as error:
            if not self.has_worked:
                raise
            self.note("some outputs came in another type or order than their model's, so those count as declined.")
            outcome = Outcome(graph, Observed(inputs, ()), self.judge, error=Refusal(str(error)))
        self._left -= _CRASH_COST if outcome.error and not isinstance(outcome.error, Refusal | Misshapen) else 1
        return outcome


class Lab:
    """For one format. `journal` has the statuses of an earlier run that was cut short, and gains the new ones."""

    def __init__(
        self,
        runner: RationedRunner,
        form: Format,
        journal: MutableMapping[str, str],
        on_close: Callable[[Made, Outcome], None],
    ) -> None:
        """`on_close` hears of each run whose error is at most a matter of rounding."""
        assert form.write is not None
        self.runner, self.form, self.write = runner, form, form.write
        self.done: dict[Recipe, Trial] = {}
        self.by_unit = defaultdict[Unit, list[Trial]](list)  # The same, but for those that could not be made.
        self.pack = 1
        # Of cases that ran alone, by their operator and how they ended, and under None of the first of any.
        self._seconds = defaultdict[tuple[str, Status] | None, list[float]](list)
        self._journal, self._on_close = journal, on_close

    def made(self, recipe: Recipe) -> Made:
        case, own = built(recipe, self.form.layout)
        model, path, graph, layer = self._written(case, own)
        try:
            outputs = self.runner.reference.run(path, case.inputs).outputs if self.runner.reference else ()
        except RunError as error:
            raise Invalid(str(error)) from error
        values, ports = replayed(graph, case.inputs), [each.inputs[0] for each in graph.outputs]
        if not values.keys() >= set(ports):
            raise Invalid("replay cannot run it")
        expected = [values[port] for port in ports]
        return Made(recipe, case, model, graph, layer, *Sketch.of(graph, layer, values), expected, outputs)

    def has_type(self, dtype: str) -> bool:
        """Whether the format computes in it. A runtime may copy values of a type that no converter writes."""
        return any(self._valid(Recipe(kind, dtype) for kind in COMMON))

    def can_write(self, recipe: Recipe) -> bool:
        """Raises Invalid if its choices do not go together."""
        case, own = sketched(recipe, self.form.layout)
        try:
            self._written(case, own)
        except Invalid:
            return False
        return True

    def _written(self, case: Case, own: int) -> tuple[bytes, Path, Graph, Layer]:
        """What a format can hold only as other operators is no case of this one."""
        try:
            model = self.write(case.graph)
        except CannotEdit as error:
            raise Invalid(str(error)) from error
        graph, kind = read_model(path := self.saved(model)), case.graph[own].type
        alike_before = sum(each.type == kind and each.id < own for each in working_layers(case.graph))
        same = [layer for layer in working_layers(graph) if layer.type == kind]
        before, after = (sum(layer.type not in _FREE for layer in each) for each in (case.graph, graph))
        if len(same) <= alike_before or after > before or lacking(graph) or any(layer.unread for layer in graph):
            raise Invalid("the format has no such operator")
        if any(name in case.graph[own].params and name not in same[alike_before].params for name in OPS[kind].rare):
            raise Invalid("the format has no such parameter")
        return model, path, graph, same[alike_before]

    def saved(self, model: bytes) -> Path:
        return self.runner.save(model, self.form.suffix)

    def run(self, made: Made, **options: bool) -> Outcome:
        """Alone."""
        return self.runner.run(self.saved(made.model), made.graph, made.source.inputs, **options)

    def warm_up(self, plain: Iterable[Recipe], pack: int | None) -> None:
        """A missing library must not look like a thousand crashes. Also see whether packing saves time."""
        errors = []
        for made in self._valid(plain):
            outcome = self.run(made)
            if not outcome.error:
                self.pack = pack or (PACK if self._gains_by_packing(made) else 1)
                return
            errors.append(outcome.error)
        if errors and not any(isinstance(error, Refusal) for error in errors):
            raise SetupError(f"{self.runner.device.name}: runs none of the plainest models: {errors[0]}.")
        self.pack = pack or 1

    def _gains_by_packing(self, made: Made) -> bool:
        def seconds(count: int) -> float:
            # Each has other sizes, or a device would compile one and reuse it.
            others = list(self._valid(made.recipe.but(shape=(1, 7, 6, next(channels))) for _ in range(count)))
            start = time.monotonic()
            self._run_packed(others or [made])
            return time.monotonic() - start

        channels = iter(range(2, 100, 4))
        alone = np.inf
        for _ in range(3):
            if (alone := min(alone, seconds(1))) < _SLOW_RUN:
                return False
        return seconds(8) < 2 * alone

    def _valid(self, recipes: Iterable[Recipe]) -> Iterator[Made]:
        for recipe in recipes:
            try:
                yield self.made(recipe)
            except Invalid:
                self.done[recipe] = Trial(recipe, Status.INVALID)

    def trials(self, recipes: Iterable[Recipe]) -> list[Trial]:
        """None is run twice."""
        wanted = list(recipes)
        fresh = (made for made in self._valid(dict.fromkeys(r for r in wanted if r not in self.done)))
        pending = (made for made in fresh if not self._recalled(made))
        while some := list(islice(pending, self.pack)):
            self._settle(some)
        return [self.done[recipe] for recipe in wanted]

    def cost(self, trial: Trial) -> int:
        """In usual runs. Some operators take long to compile, and after a crash a device may take long to start."""
        own, usual = self._seconds[trial.recipe.type, trial.status], self._seconds[None]
        times = int(median(own) / max(2 * median(usual), _QUICK_RUN)) if own else 0
        least = 2 if trial.status in (Status.CRASHED, Status.HUNG) else trial.status is not Status.INVALID
        return max(least, min(times, _MOST_COST))

    def _key(self, recipe: Recipe) -> str:
        return f"{self.form.name} {recipe.type} {recipe.dtype} {recipe.changed} {recipe.seed}"

    def _recalled(self, made: Made) -> bool:
        if status := self._journal.get(self._key(made.recipe)):
            self._enter(made, Status(status))
        return bool(status)

    def _enter(self, made: Made, status: Status) -> None:
        self.done[made.recipe] = trial = Trial(made.recipe, status, made.subjects, made.faint)
        self.by_unit[trial.subjects[0].unit].append(trial)

    def _keep(self, made: Made, status: Status) -> None:
        self._enter(made, status)
        self._journal[self._key(made.recipe)] = status

    def _settle(self, some: Sequence[Made]) -> None:
        """Only a pass counts in a pack, since one case can spoil its neighbours."""
        packable = [made for made in some if not has_state(made.graph)]
        alone = [made for made in some if has_state(made.graph) or len(packable) < 3]
        outcomes = self._run_packed(packable) if len(packable) >= 3 else []
        if outcomes and outcomes[0].placement.where is Where.CPU:
            for made in packable:
                self._keep(made, Status.ON_CPU)
        elif outcomes and not outcomes[0].placement.fell_back:
            for made, outcome in zip(packable, outcomes, strict=True):
                if self.status(made, outcome) is Status.PASSED:
                    self._keep(made, Status.PASSED)
                else:
                    alone.append(made)
        elif len(packable) >= 3:
            part = -(-len(packable) // 3)  # Thirds, as a pack that is declined seldom has only one such case.
            for start in range(0, len(packable), part):
                self._settle(packable[start : start + part])
        for made in alone:
            status, began = Status.UNDECIDED, time.monotonic()
            with self.costing_one_case(made.subjects[0]):
                status = self.status(made, self.run(made))
            for seconds in (self._seconds[made.recipe.type, status], self._seconds[None]):
                seconds += [time.monotonic() - began][: _TIMED - len(seconds)]
            self._keep(made, status)

    @contextmanager
    def costing_one_case(self, of: Subject) -> Iterator[None]:
        """Only trouble with the device or this machine ends the run."""
        try:
            yield
        except SetupError:
            raise
        except NndumpError as error:
            words = str(error).replace(f"{self.runner.folder}{os.sep}", "").rstrip(".")
            self.runner.note(f"a case of {of.unit.title} could not be examined: {words}.")

    def _run_packed(self, some: Sequence[Made]) -> list[Outcome]:
        """Empty if the run failed."""
        try:
            path = self.saved(self.write(_side_by_side([made.source.graph for made in some])))
        except CannotEdit:
            return []
        together = self.runner.run(path, some[0].graph, [each for made in some for each in made.source.inputs])
        if together.error:
            return []
        outputs = iter(together.observed.outputs)
        seen = (Observed(made.source.inputs, list(islice(outputs, len(made.graph.outputs)))) for made in some)
        return [replace(together, graph=made.graph, observed=own) for made, own in zip(some, seen, strict=True)]

    def status(self, made: Made, outcome: Outcome, *, in_full: bool = False) -> Status:
        """`check` takes long over a gross error, so unless asked `in_full`, one is taken to be wrong at sight."""
        if isinstance(outcome.error, Refusal):
            return Status.DECLINED
        if outcome.placement.fell_back:
            return Status.ON_CPU
        expected = made.expected
        if outcome.error:
            failure = _SYMPTOMS.get(type(outcome.error), Status.CRASHED)
            if failure is not Status.WRONG:
                self.runner.check_device()
            return Status.INVALID if _is_disputed(made, outcome, expected) else failure
        share = _error_share(outcome.observed.outputs, expected)
        is_gross = share > thresholds.GROSS_SHARE and _is_smooth(made) and not in_full
        if not is_gross and (not share or outcome.passed):
            self._on_close(made, outcome)
            return Status.PASSED if share <= _CLEAR_SHARE else Status.UNDECIDED
        if _is_disputed(made, outcome, expected):
            return Status.INVALID
        is_wide = all(each.info.step and each.dtype.bits > 8 for each in expected)
        if is_wide and share <= thresholds.COARSE_KERNEL_SHARE:
            self._on_close(made, outcome)
            return Status.UNDECIDED
        is_wrong = (is_gross or outcome.wrong) and not _differs_only_at_ties(made, outcome.observed.outputs)
        return Status.WRONG if is_wrong else Status.UNDECIDED


def _error_share(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error, as a share of the type's range, or of a float output's largest value."""
    shares = [0.0 if len(actual) == len(expected) else np.inf]
    for given, right in zip(actual, expected, strict=False):
        if given.shape != right.shape:
            return np.inf
        low, high = right.info.real_range if right.info.step else (0.0, max(np.abs(right.real).max(), 1.0))
        shares.append(np.nan_to_num(np.abs(given.real - right.real), nan=np.inf).max() / (high - low))
    return float(max(shares))


def _is_smooth(made: Made) -> bool:
    """No near tie, second operator or clamp of larger values magnifies its rounding."""
    layer, facts = made.layer, made.subjects[0].facts
    is_clamped = facts["fused activation"] and not layer.outputs[0].step
    is_coarse = traits(layer).discontinuous or "input_quantization" in layer.params
    return len(made.subjects) == 1 and not is_coarse and not is_clamped


def _differs_only_at_ties(made: Made, actual: Sequence[Tensor]) -> bool:
    """A device that computes in float may not get quite the same number from two tensors with unlike scales."""
    layer, own = made.layer, traits(made.layer)
    if not (own.discontinuous and own.elementwise and len(set(layer.inputs)) == 2):
        return False
    values = replayed(made.graph, made.source.inputs)
    x, y = (values[port] for port in layer.inputs)
    ties = np.isclose(x.real, y.real, atol=1e-6) & (x.info.quantization != y.info.quantization)
    pairs = zip(actual, made.expected, strict=True)
    return all(given.shape == ties.shape and (ties | (given.data == right.data)).all() for given, right in pairs)


def _is_disputed(made: Made, outcome: Outcome, expected: Sequence[Tensor]) -> bool:
    """The format's reference must take replay's side."""
    if not made.by_reference:
        return False
    theirs = Outcome(made.graph, Observed(made.source.inputs, made.by_reference), Judge(None, 0))
    agrees = not _error_share(made.by_reference, expected) or theirs.passed
    return not agrees or alike(outcome.observed.outputs, made.by_reference, expected)


def _side_by_side(graphs: Sequence[Graph]) -> Graph:
    builder, outputs = GraphBuilder(), []
    for index, graph in enumerate(graphs):
        ids = {layer.id: builder.input(layer.outputs[0]).layer for layer in graph.inputs}
        for layer in graph:
            if layer.type not in ("Input", "Output"):
                inputs = tuple(Port(ids[port.layer], port.slot) for port in layer.inputs)
                operator = layer.operator and Operator(index, layer.operator.name)
                ids[layer.id] = builder.put(replace(layer, inputs=inputs, operator=operator)).layer
        outputs += [Port(ids[port.layer], port.slot) for layer in graph.outputs for port in layer.inputs]
    return builder.finish(*outputs)
