"""Reduces a failure to a rule: changes one thing at a time on the device, and sees which other units share it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from random import Random

from nndump.analysis.conform import varying
from nndump.analysis.conform.conditions import Condition
from nndump.analysis.conform.facts import Unit, working_layers
from nndump.analysis.conform.lab import Lab, Status, Trial
from nndump.analysis.conform.planning import nearest
from nndump.analysis.conform.recipes import GENERAL, NEIGHBOURS, Recipe, choices_of, family_of, function_choice
from nndump.analysis.conform.revising import STRETCH, Reviser
from nndump.analysis.conform.rules import Rule, needed
from nndump.analysis.conform.sketching import sketch
from nndump.ops import OPS

_REPEATS = 3
# The runs that confirm the first rule of an operator, its second, and so on. Later ones rest on those cases.
_RUNS = (100, 80, 60, 50, 40, 30, 20, 20)
_PROBES = 4  # Cases that must all fail before a unit is taken never to work.
_BROKEN_SHARE = 0.15  # Of the units of a type. If so many fail in their plainest cases, the type is at fault.


class Learner(Reviser):
    def __init__(self, lab: Lab, plain: Sequence[Trial], seed: int) -> None:
        """`plain` has the plainest case of each unit that the device runs."""
        super().__init__(lab, seed)
        self._plain = plain
        self.cases = 0  # That it has made for its rules.
        self._learnt: list[Rule] = []  # Also those that were dropped since.
        self._taken_in: set[Trial] = set()  # If one of these is left out again, it gets a rule of its own.

    def learn(self, among: Collection[str] | None = None, *, fatal_only: bool = False) -> None:
        """From the failures of these operators, or of all."""

        def is_wanted(trial: Trial) -> bool:
            return (among is None or trial.recipe.type in among) and not (fatal_only and trial.status is Status.WRONG)

        before = len(self.lab.done)
        while True:
            if trial := next(filter(is_wanted, self.unexplained()), None):
                self._learn_from(trial)
            elif fatal_only or not any(self._revisit(rule) for rule in self.rules):
                break
        self.cases += len(self.lab.done) - before

    def learn_broken_types(self) -> None:
        """Before their other cases are planned, since those would all fail too."""
        for trial in self._plain:
            if trial.failed and self._is_broken(trial) and not self.is_explained(trial):
                self._learn_from(trial)

    def never_works(self, unit: Unit) -> bool:
        return any(unit in rule.condition.units and not rule.condition.tests for rule in self.rules)

    def unmasked(self, recipe: Recipe) -> list[Recipe]:
        """A case that a known bug spoils tests none of its other choices. These keep them, and avoid that bug."""
        rule, trial = self.meeting(recipe, self.rules), self.lab.done.get(recipe)
        if not rule or (not trial.failed if trial else self._may_refute(recipe, rule)):
            return [recipe]

        def is_open(other: Recipe) -> bool:
            return bool(sketch(other).subjects) and not self.meeting(other, self.rules)

        # Each choice that the bug needs may be half of another bug, if it is of this very operator.
        plainer = filter(is_open, (recipe.without(name) for name in needed(rule.example.recipe)))
        if found := list(islice(plainer, _PROBES if recipe.type == rule.example.recipe.type else 1)):
            return found
        passes = (each for each in self.lab.by_unit[rule.example.subjects[0].unit] if each.status is Status.PASSED)
        nearer = (each for passed in passes for each in varying.towards(recipe, passed.recipe))
        return list(islice(filter(is_open, chain([recipe.without(*NEIGHBOURS)], islice(nearer, 2 * _PROBES))), 1))

    def _may_refute(self, recipe: Recipe, rule: Rule) -> bool:
        """No rule may keep away all that could: its unit's first cases, and some that meet it in another way."""
        own = sketch(recipe).subjects[0]
        if not rule.covers([own]):
            return False
        if rule.runs_left > 0 and any(recipe == recipe.without(name) for name in needed(rule.example.recipe)):
            rule.runs_left -= max(self.lab.cost(rule.example), _PROBES)
            return True
        known = sum(rule.covers(each.subjects[:1]) for each in self.lab.by_unit[own.unit])
        return rule.symptom is Status.WRONG and known < 2

    def _fails_like(self, trial: Trial, other: Trial) -> bool:
        return other.status is trial.status and not self.is_explained(other)

    def _learn_from(self, trial: Trial) -> None:
        if self._takes_in(trial):
            return
        example = self._reduced(trial)
        if example is not trial and self._takes_in(example):
            return
        if alone := self._failing_neighbour(example):
            self._learn_from(alone)
            return
        repeats, unit = self._repeats(example), example.subjects[0].unit
        if not any(repeats):
            example.status = Status.UNDECIDED
            self.lab.runner.note(f"a case of {unit.title} failed once, and never again.")
            return
        own = (rule for rule in self._learnt if any(each.title == unit.title for each in rule.condition.units))
        earlier = sum(1 if rule in self.rules else 3 for rule in own)  # One that was dropped since was a waste of runs.
        rule = Rule(example, Condition(frozenset({unit})), not all(repeats), self._depends_on_values(example))
        rule.runs_left = sum(_RUNS[earlier : earlier + 1])
        for other in self.run(self._in_other_types(example.recipe)):  # So that no test rests on a fact of one type.
            if self._fails_like(example, other):
                _add(rule, other.subjects[0].unit)
        confirmer = self._confirmer(rule)
        confirmer.confirm(varying.one_change(example.recipe, confirmer.random))
        if self._spread(rule):
            self._confirmer(rule).confirm()
        self._learnt.append(rule)
        self.rules.append(rule)
        self._settle(rule)

    def _takes_in(self, trial: Trial) -> bool:
        """Whether a rule holds for its unit too, or was only a little too narrow."""
        if trial in self._taken_in:
            return False
        self._taken_in.add(trial)
        (unit, facts), kin = trial.subjects[0], self._kin(trial)
        for rule in (each for each in self.rules if each.symptom is trial.status):
            is_near = rule in kin or self._is_of_type(rule, trial)
            if is_near and all(test.holds(facts) for test in rule.condition.tests):
                if not rule.condition.tests and not self.evidence(rule, units=[unit]).clear:
                    random = Random(f"{self._seed} {unit}")
                    self.run(varying.mutated(trial.recipe, random).without("source", "reader") for _ in range(_PROBES))
                if self._holds_for(rule, unit):
                    _add(rule, unit)
                    return True
        wider = [(*self.covering([rule], [trial]), rule) for rule in kin if unit in rule.condition.units]
        for condition, growth, rule in sorted(wider, key=lambda each: each[1])[:1]:
            if growth <= STRETCH:
                rule.condition = condition
                return True
        return False

    def _is_of_type(self, rule: Rule, trial: Trial) -> bool:
        """Whether the rule may be of a data type, whatever the operator. Each further crash would take long."""
        if {unit.dtype for unit in rule.condition.units} != {trial.subjects[0].unit.dtype}:
            return False
        return trial.status is not Status.WRONG if rule.condition.tests else self._is_broken(trial)

    def _is_broken(self, like: Trial) -> bool:
        dtype = like.subjects[0].unit.dtype
        own = [each.status is like.status for each in self._plain if each.subjects[0].unit.dtype == dtype]
        return sum(own) >= max(_PROBES, _BROKEN_SHARE * len(own))

    def _reduced(self, trial: Trial) -> Trial:
        """With each choice put back to its plainest while it still fails."""
        while names := needed(trial.recipe):
            if trial.status is Status.WRONG and self.lab.pack > 1:
                self.run(trial.recipe.without(name) for name in names)
            before = trial
            for name in names:
                for other in self.run([trial.recipe.without(name)]):
                    trial = other if self._fails_like(trial, other) else trial
            if trial is before:
                break
        return self._at_listed_sizes(trial)

    def _at_listed_sizes(self, trial: Trial) -> Trial:
        """Each case near it will be about as large, and take as long."""
        listed = choices_of(trial.recipe.type).get("shape", ())
        if trial.status is not Status.WRONG or not listed or trial.recipe["shape"] in listed:
            return trial
        same_rank = (shape for shape in listed if len(shape) == len(trial.recipe["shape"]))
        others = (other for shape in same_rank for other in self.run([trial.recipe.but(shape=shape)]))
        return next((other for other in others if self._fails_like(trial, other)), trial)

    def _failing_neighbour(self, trial: Trial) -> Trial | None:
        """Of a case with several operators, another one that fails so by itself."""
        if len(trial.subjects) == 1:
            return None
        made = self.lab.made(trial.recipe)
        others = [each for each in working_layers(made.graph) if each is not made.layer and OPS[each.type].cases]
        alone = self.run(nearest(made.graph, layer, trial.recipe.dtype) for layer in others)
        return next((each for each in alone if len(each.subjects) == 1 and self._fails_like(trial, each)), None)

    def _repeats(self, trial: Trial) -> list[bool]:
        made, seen = self.lab.made(trial.recipe), list[bool]()
        while len(seen) < _REPEATS and not any(seen):
            seen.append(self.lab.status(made, self.lab.run(made, patient=True), in_full=True) is trial.status)
        return seen

    def _depends_on_values(self, trial: Trial) -> bool:
        seeds = range(trial.recipe.seed + 1, trial.recipe.seed + _PROBES) if trial.status is Status.WRONG else ()
        others = self.run(replace(trial.recipe, seed=seed) for seed in seeds)
        return any(each.status is Status.PASSED and each.faint <= trial.faint for each in others)

    def _in_other_types(self, recipe: Recipe) -> list[Recipe]:
        dtypes = (each.recipe.dtype for each in self._plain if each.recipe.type == recipe.type)
        others = [recipe.of(dtype=dtype) for dtype in dict.fromkeys(dtypes) if dtype != recipe.dtype]
        return list(dict.fromkeys([*others, *(each.but(int8_weights=True) for each in others)]))

    def _spread(self, rule: Rule) -> bool:
        """To its operator's other types, and then to related operators in its types. Says whether any joined."""
        before, own = rule.condition.units, rule.example.subjects[0].unit
        failures = self.evidence(rule).inside(rule.condition).failures
        failures = sorted(failures, key=lambda each: (each.faint, len(each.recipe.changed)))
        for is_own in (True, False):
            dtypes = {unit.dtype for unit in rule.condition.units}
            for plain in self._plain:
                unit = plain.subjects[0].unit
                fuses_alike = rule.example.recipe.has_neighbour and _has_weights(own) and _has_weights(unit)
                is_sibling = (fuses_alike or family_of(unit.type) is family_of(own.type)) and unit.dtype in dtypes
                if unit not in rule.condition.units and (unit.title == own.title if is_own else is_sibling):
                    wanted = 3 if unit.type == own.type and rule.symptom is Status.WRONG else 1
                    self._probe(rule, unit, (_ported(each.recipe, plain.recipe) for each in failures), wanted)
        return rule.condition.units != before

    def _probe(self, rule: Rule, unit: Unit, recipes: Iterable[Recipe], passes: int) -> None:
        """Until the unit joins, or has so many passes that meet the tests."""
        condition = replace(rule.condition, units=frozenset({unit}))
        sketches = ((each, sketch(each)) for each in islice(recipes, 2 * _PROBES))
        met = (each for each, own in sketches if own.subjects and condition.is_met_by(own.subjects[0]))
        for _ in range(passes + 1):
            theirs = self.evidence(rule, units=[unit]).inside(condition)
            if theirs.failures or theirs.passed >= passes or not self.run(islice(met, 1)):
                break
        if self._holds_for(rule, unit):
            _add(rule, unit)


def _add(rule: Rule, unit: Unit) -> None:
    rule.condition = replace(rule.condition, units=rule.condition.units | {unit})


def _has_weights(unit: Unit) -> bool:
    return bool(OPS[unit.type].traits.weight_axes)


def _ported(recipe: Recipe, plain: Recipe) -> Recipe:
    """To the unit of a plainest case."""
    own, theirs = (sketch(each).subjects[0].unit for each in (recipe, plain))
    chosen = recipe.changed if own.title == theirs.title else recipe.without(function_choice(recipe.type) or "").changed
    is_alike = family_of(recipe.type) is family_of(plain.type)
    return replace(plain, seed=recipe.seed).but(**{name: each for name, each in chosen if is_alike or name in GENERAL})
