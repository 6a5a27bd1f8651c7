"""Keeps the rules as short as their cases allow: each loses weak tests and units, and some become one or part again."""

from collections import Counter
from dataclasses import replace
from random import Random

from nndump.analysis.conform.conditions import Condition
from nndump.analysis.conform.confirming import Confirmer
from nndump.analysis.conform.facts import Unit
from nndump.analysis.conform.lab import Lab, Status, Trial
from nndump.analysis.conform.recipes import family_of
from nndump.analysis.conform.rules import Rule, Rulebook

STRETCH = 0.7  # How much longer a rule may grow to take in more failures.
_FEW = 4
_MOST_REVISITS = 20  # Two rules that share failures could change each other for ever.


class Reviser(Rulebook):
    def __init__(self, lab: Lab, seed: int) -> None:
        super().__init__(lab)
        self._seed = seed
        self._left: set[Unit] = set()  # Each has left a rule that it had joined, and may not do so again.
        self._settled: dict[Rule, tuple[Condition, int]] = {}  # With the passes that met it at the time.
        self._revisits = Counter[Rule]()

    def reopen(self) -> None:
        """Exceptions can gather a few at a time. So at the end, each rule that has some is fitted to all cases."""
        for rule in (each for each in self.rules if self._state(each)[1] > max(each.exceptions, 2)):
            rule.exceptions, self._settled[rule] = 0, (rule.condition, 0)

    def _confirmer(self, rule: Rule) -> Confirmer:
        return Confirmer(self, rule, Random(f"{self._seed} {rule.example.recipe} {rule.runs_left}"))

    def _kin(self, trial: Trial) -> list[Rule]:
        """The rules of related operators that end alike."""
        family, alike = family_of(trial.recipe.type), (rule for rule in self.rules if rule.symptom is trial.status)
        return [rule for rule in alike if any(family_of(unit.type) is family for unit in rule.condition.units)]

    def _holds_for(self, rule: Rule, unit: Unit) -> bool:
        """Whether those of a unit's cases that meet its tests fail, about as often as its own do."""
        own = self.evidence(rule).inside(rule.condition)
        theirs = self.evidence(rule, units=[unit]).inside(replace(rule.condition, units=frozenset({unit})))
        odds = 1.5 * own.passed / max(len(own.failures), 1) + 0.2 * (rule.symptom is Status.WRONG)
        return bool(theirs.failures) and theirs.passed <= odds * len(theirs.failures)

    def _settle(self, rule: Rule) -> None:
        """It loses the tests that too few cases bear out, and becomes one with rules with which that is shorter."""
        own = rule.example.subjects[0].unit
        passing = {each.subjects[0].unit for each in self.evidence(rule).inside(rule.condition).clear}
        doubted = {unit for unit in passing - self._left - {own} if not self._holds_for(rule, unit)}
        rule.condition = replace(rule.condition, units=rule.condition.units - doubted)
        self._left |= doubted
        self._shorten(rule)
        while shorter := [(*found, some) for some in self._unions(rule) if (found := self.covering(some))[1] < 0]:
            condition, _, some = min(shorter, key=lambda each: each[1])
            rule = some[0]
            rule.condition, rule.by_chance = condition, any(each.by_chance for each in some)
            rule.runs_left = max(each.runs_left for each in some)
            self.rules = [each for each in self.rules if each not in some[1:]]
        if rule.symptom is Status.WRONG and not rule.by_chance:
            self._confirmer(rule).try_bounds()
        self._settled[rule] = self._state(rule)
        for other in self._kin(rule.example):
            if other is not rule and self._is_redundant(other):
                self.rules.remove(other)
        for other in self._neighbours(rule):  # It may have taken failures for which they were stretched.
            self._shorten(other)

    def _revisit(self, rule: Rule) -> bool:
        """If it was stretched since it was settled, or later cases show it to be too wide."""
        if not rule.condition.tests and len(rule.condition.units) > _FEW:
            return False  # Of a type that does not work, a few cases of some one operator may.
        (condition, exceptions), (before, known) = self._state(rule), self._settled[rule]
        if (condition.tests == before.tests and exceptions <= known) or self._revisits[rule] >= _MOST_REVISITS:
            return False
        self._revisits[rule] += 1
        if is_too_wide := exceptions > 2 * rule.exceptions + 2 and not rule.by_chance:
            rule.exceptions = exceptions
        if is_too_wide or (rule.runs_left > 0 and known < _FEW):
            rule.runs_left -= 1
            self._confirmer(rule).confirm()  # Even with no runs, it then leaves some failures to another rule.
        self._settle(rule)
        return True

    def _state(self, rule: Rule) -> tuple[Condition, int]:
        return rule.condition, len(self.evidence(rule).inside(rule.condition).clear)

    def _shorten(self, rule: Rule) -> None:
        condition, growth = self.covering([rule])
        only_widens = [test[:2] for test in condition.tests] == [test[:2] for test in rule.condition.tests]
        if growth < -1e-3 or (rule.by_chance and only_widens and growth < STRETCH):
            rule.condition = condition

    def _neighbours(self, rule: Rule) -> list[Rule]:
        """The others that share an operator with it."""
        titles = {unit.title for unit in rule.condition.units}
        others = (each for each in self._kin(rule.example) if each is not rule)
        return [each for each in others if any(unit.title in titles for unit in each.condition.units)]

    def _unions(self, rule: Rule) -> list[list[Rule]]:
        """It with each of those, and with all, the earliest first."""
        others = self._neighbours(rule)
        choices = [*([each] for each in others), *([others] if len(others) > 1 else ())]
        return [sorted((rule, *some), key=self.rules.index) for some in choices]

    def _is_redundant(self, rule: Rule) -> bool:
        others = [each for each in self.rules if each is not rule and each.symptom is rule.symptom]
        own = (rule.example, *self.evidence(rule).inside(rule.condition).failures)
        return all(any(each.covers(trial.subjects) for each in others) for trial in own)
