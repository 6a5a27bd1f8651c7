"""The steps of `conform` in order, for one format: plain cases, each operator's cases, pairs, and reproducers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from nndump.analysis.conform import concluding, varying
from nndump.analysis.conform.concluding import Explained
from nndump.analysis.conform.facts import Facts, subject, working_layers
from nndump.analysis.conform.lab import COMMON, FAILURES, NOT_TAKEN, Lab, Status, Trial
from nndump.analysis.conform.learning import Learner
from nndump.analysis.conform.naming import try_without_names
from nndump.analysis.conform.planning import Planner, nearest, plainest, within_support
from nndump.analysis.conform.recipes import Recipe, is_fusing
from nndump.analysis.conform.results import Bug, Support, type_order
from nndump.analysis.conform.rules import Rule
from nndump.analysis.evidence import Cause, Finding
from nndump.core import Graph, Layer, Progress
from nndump.core.wording import some
from nndump.ops import OPS

_SECOND_CHANCES = 3  # For a unit whose plainest case the device does not take.
_PROBES = 9  # If a slow device takes none of so many common operators in a type, it is taken to lack the type.
_VARIANTS = 6  # Of each operator of `like`.
_MOST_LIKE = 200
_FOR_CONDITIONS, _MOST_SPARE = 1900, 3.0  # Cases; times as many as are planned beyond the pairwise ones.


@dataclass(frozen=True)
class Scope:
    """What to test."""

    kinds: Sequence[str]
    dtypes: Sequence[str]
    like: Sequence[Graph] = ()
    earlier: Sequence[Bug] = ()
    seed: int = 0
    effort: float = 1.0
    pack: int | None = None


class Session:
    """It may be cut short at any point. `bugs` then gives what is known."""

    def __init__(self, lab: Lab, scope: Scope, progress: Progress) -> None:
        self.lab, self.scope, self._progress = lab, scope, progress
        self._taken: list[Trial] = []  # A case of each unit that the device runs, the plainest if it can be.
        self.learner = Learner(lab, self._taken, scope.seed)
        self._explained: dict[Rule, Explained] = {}
        self._planners: list[Planner] = []
        self._done = self._total = 0
        self.of_files: list[Bug] = []  # Those that were tried. One that the device lacks has no cases.

    def run(self) -> None:
        common = [Recipe(kind, dtype) for kind in COMMON for dtype in self.scope.dtypes]
        own = [Recipe(kind, dtype) for kind in self.scope.kinds[:2] for dtype in self.scope.dtypes[:1]]
        self.lab.warm_up([*common, *own], self.scope.pack)
        batches = self._like() if self.scope.like else self._everything()
        self._done, self._total = 0, sum(map(len, batches))
        for batch in batches:
            self._test(batch)
        self._use_spare_runs()
        earlier = (bug.example for bug in self.scope.earlier if bug.format == self.lab.form.name)
        self.learner.run(each for each in earlier if each and self._is_wanted(each.type, each.dtype))
        self.learner.reopen()
        self.learner.learn()
        self._explain()
        self._try_without_names()

    def _use_spare_runs(self) -> None:
        """A device with few bugs gets more cases, in the runs that another needs for its conditions."""
        breadth = sum(planner.breadth for planner in self._planners)
        effort = min(_MOST_SPARE, (_FOR_CONDITIONS - self.learner.cases) / max(breadth, 1)) * self.scope.effort
        batches = [planner.further(effort) for planner in self._planners] if effort > 0 else []
        self._total += sum(map(len, batches))
        for batch in batches:
            self._test(batch)

    def _try_without_names(self) -> None:
        """On a convolution if it can be, since that has two constants."""
        passed = (each for each in self.lab.done.values() if each.status is Status.PASSED)
        for trial in sorted(passed, key=lambda each: (each.recipe.type != COMMON[0], len(each.recipe.changed)))[:1]:
            with self.lab.costing_one_case(trial.subjects[0]):
                self.of_files += try_without_names(self.lab, trial)

    def _is_wanted(self, kind: str, dtype: str) -> bool:
        return kind in self.scope.kinds and dtype in self.scope.dtypes

    def _everything(self) -> list[list[Recipe]]:
        """A batch for each operator, and then one of pairs, whose operators are understood by then."""
        scope = self.scope
        kinds = sorted(scope.kinds, key=lambda kind: not is_fusing(kind))
        plain = [replace(each, seed=scope.seed) for kind in kinds for each in plainest(kind, scope.dtypes)]
        self._done, self._total = 0, len(plain)
        for dtype in filter(self.lab.has_type, scope.dtypes):
            self._try_plainest([each for each in plain if each.dtype == dtype])
        self.learner.learn_broken_types()
        working = [each.recipe for each in self._taken if not self.learner.never_works(each.subjects[0].unit)]
        batches, pairs = [], []
        for index, kind in enumerate(kinds):
            self._progress("Planning", index, len(kinds))
            if own := [each for each in working if each.type == kind]:
                self._planners.append(planner := Planner(own, self.lab.can_write, scope.seed))
                batches.append(planner.alone(scope.effort))
                pairs += planner.in_pairs(scope.effort)
        return [*batches, pairs]

    def _try_plainest(self, plain: Sequence[Recipe]) -> None:
        if self.lab.pack > 1 and len(plain) > 2 * _PROBES:
            valid = (each for recipe in plain for each in self.lab.trials([recipe]) if each.subjects)
            if all(each.status in NOT_TAKEN for _, each in zip(range(_PROBES), valid, strict=False)):
                self.lab.runner.note(f"the device takes no common operator in {plain[0].dtype}, so no other was tried.")
                self._done += len(plain)
                return
        trials = [each for each in self._in_steps("Trying each operator", plain, as_is=True) if each.subjects]
        self._taken += [each for each in trials if each.status not in (*NOT_TAKEN, Status.INVALID)]
        random = Random(self.scope.seed)
        for trial in (each for each in trials if each.status in NOT_TAKEN):
            others = (varying.mutated(trial.recipe, random).without("source", "reader") for _ in range(_SECOND_CHANCES))
            tried = (each for recipe in others for each in self.lab.trials([recipe]) if each.subjects)
            same = (each for each in tried if each.subjects[0].unit == trial.subjects[0].unit)
            if any(each.status not in (*NOT_TAKEN, Status.INVALID) for each in same):
                self._taken.append(trial)

    def _like(self) -> list[list[Recipe]]:
        """Each distinct operator of the model, as it is and with a few changes."""
        found, lacking = dict[object, tuple[Graph, Layer, str, Facts]](), set[str]()
        for graph in self.scope.like:
            for layer in working_layers(graph):
                unit, facts = subject(graph, layer)
                if layer.type not in OPS or not OPS[layer.type].cases or layer.unread:
                    lacking.add(layer.type)
                elif self._is_wanted(layer.type, unit.dtype):
                    shapes = tuple(each for each in facts.items() if "scale" not in each[0] and "zero" not in each[0])
                    found.setdefault((unit, shapes), (graph, layer, unit.dtype, facts))
        if lacking:
            self.lab.runner.note(f"there are no cases of {some(sorted(lacking), 6)}, which the model has.")
        if len(found) > _MOST_LIKE * self.scope.effort:
            self.lab.runner.note("the model has too many distinct operators to try each; raise --effort.")
        anchors, batch, random = list[Recipe](), list[Recipe](), Random(self.scope.seed)
        for graph, layer, dtype, facts in list(found.values())[: int(_MOST_LIKE * self.scope.effort)]:
            self._progress("Planning", len(anchors), len(found))
            anchors.append(recipe := replace(nearest(graph, layer, dtype), seed=self.scope.seed))
            paired = (recipe.but(**{name: facts[name]}) for name in ("source", "reader") if recipe.offers(name, facts))
            changed = (varying.mutated(recipe, random) for _ in range(round(_VARIANTS * self.scope.effort)))
            batch += [*paired, *(each.without("source", "reader") for each in changed)]
        self._done, self._total = 0, len(anchors)
        self._taken += [each for each in self._in_steps("Trying each operator", anchors, as_is=True) if each.subjects]
        return [batch]

    def _in_steps(self, task: str, recipes: Sequence[Recipe], *, as_is: bool = False) -> Iterator[Trial]:
        for start in range(0, len(recipes), self.lab.pack):
            self._progress(task, self._done, max(self._total, self._done + 1))
            chunk = recipes[start : start + self.lab.pack]
            self._done += len(chunk)
            worthwhile = (each for recipe in chunk for each in self._worth_running(recipe))
            yield from self.learner.run(chunk) if as_is else self.lab.trials(worthwhile)

    def _worth_running(self, recipe: Recipe) -> list[Recipe]:
        """With other choices where its own are known to be declined, or to meet a bug."""
        tried = [each for unit, own in self.lab.by_unit.items() if unit.type == recipe.type for each in own]
        return self.learner.unmasked(within_support(recipe, tried))

    def _test(self, batch: Sequence[Recipe]) -> None:
        failed = []
        for trial in self._in_steps("Testing", batch):
            failed += [trial.recipe] * trial.failed
            if trial.failed and trial.status is not Status.WRONG:
                self.learner.learn(fatal_only=True)
        kinds = {each.type for each in batch}
        self.learner.learn(kinds)
        if failed:
            self._total += len(failed)
            list(self._in_steps("Testing", failed))
            self.learner.learn(kinds)
        self._explain()

    def _explain(self) -> None:
        for rule in self.learner.rules:
            if rule not in self._explained:
                with self.lab.costing_one_case(rule.example.subjects[0]):
                    known = concluding.as_known(rule, (self._explained.get(each) for each in self.learner.rules))
                    self._explained[rule] = known or concluding.explain(self.learner, rule)

    def bugs(self, taken: set[str]) -> list[tuple[Bug, Explained | None]]:
        """It needs no device. `taken` gains their names."""
        unexplained = Finding(Cause.UNKNOWN, "it fails, and the search for the cause did not finish")
        rules = [self._explained.get(rule) or Explained(rule, unexplained) for rule in self.learner.rules]
        found = [(concluding.as_bug(self.learner, group, taken), group[0]) for group in concluding.grouped(rules)]
        return [*found, *((bug, None) for bug in self.of_files if bug.cases)]

    def support(self) -> Iterator[Support]:
        """A case of two operators counts only if it passes or fails, since it is not known which one was declined."""
        trials = (each for each in self.lab.done.values() if each.status is not Status.INVALID)
        counted = (each for each in trials if not each.recipe.has_neighbour or each.status not in NOT_TAKEN)
        tally = Counter((each.subjects[0].unit, each.status) for each in counted)
        for unit in sorted({unit for unit, _ in tally}, key=lambda unit: (unit.title, type_order(unit.dtype))):
            failed = sum(tally[unit, status] for status in FAILURES)
            others = (tally[unit, status] for status in (*NOT_TAKEN, Status.UNDECIDED))
            yield Support(self.lab.form.name, unit, tally[unit, Status.PASSED], failed, *others)
