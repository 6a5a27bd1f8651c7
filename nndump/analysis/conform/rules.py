"""What is known of a device's failures so far: rules, the cases for and against each, and which are the likelier.

Rules are compared by the length of their description: that of their tests, and that of saying which of the cases that
meet them passed all the same. So a bug that depends on the values is one wide rule, and two sharp bugs are two.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nndump.analysis.conform.conditions import Condition, Test
from nndump.analysis.conform.facts import Subject, Unit
from nndump.analysis.conform.fitting import Fit, Rows, cost
from nndump.analysis.conform.lab import Lab, Status, Trial
from nndump.analysis.conform.recipes import FUSED, NEIGHBOURS, Recipe, function_choice
from nndump.analysis.conform.sketching import sketch
from nndump.core import Array

# Weights, where the usual is 1. A failure may be another bug's, and a pass may only hide the fault.
_OTHER_FAILURE, _SHARED_FAILURE, _FAINT_PASS, _VEILED_PASS = 0.1, 0.02, 0.08, 0.3
_SMALL_PASS, _FEW_VALUES = 0.6, 24
_PASS, _LUCKY_PASS = 3.0, 0.3  # What a condition pays for one, where it gains 1 for a failure.
_RULE = 1.7  # The length of one with no tests, in the unit of their costs.
_NATS = 6.0  # In that unit.
_INEXACT, _PASS_AGAINST_TESTS = 1.5, 0.7  # In nats.
_REPEATED = 0.8  # Cases that are made from each other end alike, so together they say less than their number.


@dataclass(eq=False)
class Rule:
    example: Trial  # The plainest case that fails.
    condition: Condition
    unstable: bool = False
    by_chance: bool = False  # Its example passes on some other values, as where a sum may saturate.
    runs_left: int = 0  # To confirm it with.
    challenged: set[object] = field(default_factory=set)  # The tests and cases that were tried by single changes.
    exceptions: int = 0  # The passes that met it when it was last found too wide.
    borne_out: bool = False  # It has foretold how fresh cases end.

    @property
    def symptom(self) -> Status:
        return self.example.status

    def covers(self, subjects: Iterable[Subject]) -> bool:
        return any(map(self.condition.is_met_by, subjects))


class Evidence(NamedTuple):
    """Of some units: the failures that no other rule accounts for, and each pass with its weight."""

    failures: list[Trial]
    passes: dict[Trial, float]
    shared: list[Trial]  # The other failures.

    def inside(self, condition: Condition) -> "Evidence":
        failures = [each for each in self.failures if condition.is_met_by(each.subjects[0])]
        passes = {each: weight for each, weight in self.passes.items() if condition.is_met_by(each.subjects[0])}
        return Evidence(failures, passes, [])

    @property
    def clear(self) -> list[Trial]:
        return [each for each, weight in self.passes.items() if weight >= _SMALL_PASS]

    @property
    def passed(self) -> float:
        return sum(self.passes.values())


class Rulebook:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.rules = lab, list[Rule]()

    def is_explained(self, trial: Trial) -> bool:
        return any(rule.symptom is trial.status and rule.covers(trial.subjects) for rule in self.rules)

    def unexplained(self) -> list[Trial]:
        """The plainest first, since its rule may account for the others. Of a pair, the later operator is blamed."""
        found = (trial for trial in self.lab.done.values() if trial.failed and not self.is_explained(trial))
        return sorted(
            found, key=lambda trial: (len(trial.subjects), trial.recipe["reader"] != "none", len(trial.recipe.changed))
        )

    def meeting(self, recipe: Recipe, rules: Iterable[Rule]) -> Rule | None:
        """One of them that a case would meet."""
        near = [
            rule
            for rule in rules
            if recipe.has_neighbour or any(unit.type == recipe.type for unit in rule.condition.units)
        ]
        return next((rule for rule in near if rule.covers(sketch(recipe).subjects)), None)

    def run(self, recipes: Iterable[Recipe], rule: Rule | None = None) -> list[Trial]:
        """Each crash or hang takes long, so one that is understood is seen again only for the sake of its `rule`."""
        fatal = [each for each in self.rules if each.symptom is not Status.WRONG and each is not rule]
        return self.lab.trials(recipe for recipe in recipes if not self.meeting(recipe, fatal))

    def evidence(self, *rules: Rule, units: Iterable[Unit] = ()) -> Evidence:
        """For these rules as one, and by default of their own units."""
        units = set(units) or {unit for rule in rules for unit in rule.condition.units}
        symptom, examples = rules[0].symptom, [rule.example for rule in rules]
        own = [each for unit in sorted(units) for each in self.lab.by_unit[unit]]
        others = [rule for rule in self.rules if rule not in rules and rule.symptom is symptom]
        near = [rule for rule in others if not units.isdisjoint(rule.condition.units)]
        failures, shared = list[Trial](), list[Trial]()
        for trial in (each for each in own if each.status is symptom):
            is_shared = any(rule.covers(trial.subjects) for rule in (others if trial.subjects[1:] else near))
            (shared if is_shared and trial not in examples else failures).append(trial)
        if symptom is not Status.WRONG:
            ended = (each for each in own if each.status in (Status.PASSED, Status.WRONG, Status.UNDECIDED))
            return Evidence(failures, dict.fromkeys(ended, 1.0), shared)
        passes = {each: _weight(each, examples[0]) for each in own if each.status is Status.PASSED}
        return Evidence(failures, passes, shared)

    def fit(self, rule: Rule) -> Fit:
        """Gives it the tests that fit best, which may leave failures to other rules, and whole units too."""
        found, own = self.evidence(rule), set(needed(rule.example.recipe))
        # A failure that lacks a choice which the example needs is likely to be another bug's.
        gains = {each: 1.0 if own <= dict(each.recipe.changed).keys() else _OTHER_FAILURE for each in found.failures}
        # Of two conditions that fit as well, the one that also foretells other rules' failures is the likelier.
        gains = {rule.example: 1.0} | gains | dict.fromkeys(found.shared, _SHARED_FAILURE)
        price = _LUCKY_PASS if rule.by_chance else _PASS
        rows, known = _rows(gains, found.passes, 1), self._known([rule])
        fit = Fit(rows, lambda failed, passed: failed - price * passed, by_chance=rule.by_chance, known=known)
        before, rule.condition = rule.condition.units, replace(rule.condition, tests=fit.tests)
        units = frozenset(each.subjects[0].unit for each in found.inside(rule.condition).failures)
        rule.condition = replace(rule.condition, units=units)
        return fit if units == before else self.fit(rule)

    def covering(self, rules: Sequence[Rule], more: Sequence[Trial] = ()) -> tuple[Condition, float]:
        """The shortest condition for their failures and for `more`, and how much longer it is than they are."""
        units = frozenset(each.subjects[0].unit for each in more).union(*(rule.condition.units for rule in rules))
        found, surprise = self.evidence(*rules, units=units), partial(_surprise, rules)
        insides = [found.inside(rule.condition).failures for rule in rules]
        required = [*(rule.example for rule in rules), *more, *(each for own in insides for each in own)]
        gains = dict.fromkeys(required, 1.0)
        count, known = len(gains), self._known(rules)
        gains |= dict.fromkeys(found.shared, 1e-6)  # They only show which values are worth a bound.
        rows, by_chance = _rows(gains, found.passes, count), any(rule.by_chance for rule in rules)
        fit = Fit(rows, lambda _, passed: -surprise(count, passed), by_chance=by_chance, known=known)
        condition = Condition(units, fit.tests)

        def length(condition: Condition, failed: int) -> float:
            passed = np.array(found.inside(condition).passed)
            return _RULE + cost(condition.tests, known) + float(surprise(failed, passed))

        # Sharp rules that have each foretold fresh cases are no accident, so their union may not be less exact.
        lost = found.inside(condition).passed - sum(found.inside(rule.condition).passed for rule in rules)
        if len(rules) > 1 and not by_chance and all(rule.borne_out for rule in rules) and lost >= _SMALL_PASS:
            return condition, np.inf
        before = sum(length(rule.condition, len(own)) for rule, own in zip(rules, insides, strict=True))
        return condition, length(condition, count) - before

    def _known(self, rules: Sequence[Rule]) -> list[Test]:
        """A pass says little of a bug that depends on the values, so it may borrow tests from others that do."""
        others = (each for each in self.rules if each.by_chance and each not in rules)
        return [test for each in others for test in each.condition.tests] * any(rule.by_chance for rule in rules)


def _rows(failures: dict[Trial, float], passes: dict[Trial, float], required: int) -> Rows:
    failed = np.array([*failures.values(), *[0.0] * len(passes)])
    passed = np.array([*[0.0] * len(failures), *passes.values()])
    return Rows([each.subjects[0].facts for each in (*failures, *passes)], failed, passed, required)


def _weight(passed: Trial, example: Trial) -> float:
    """What does not hide the fault in its example is unlikely to hide it here."""
    if passed.faint > example.faint:
        return _FAINT_PASS
    added = {name for name, _ in passed.recipe.changed} - {name for name, _ in example.recipe.changed}
    if not added.isdisjoint((*NEIGHBOURS, *FUSED)):
        return _VEILED_PASS
    own, theirs = (int(each.subjects[0].facts.get("output elements", 0)) for each in (passed, example))
    return _SMALL_PASS if own < min(_FEW_VALUES, theirs / 4) else 1.0


def _surprise(rules: Sequence[Rule], failed: int, passed: Array) -> Array:
    """The length of saying which cases passed. Unless the values are known to matter, some fact should tell them."""
    if rules[0].symptom is not Status.WRONG:
        return _PASS / 2 * passed
    failed, cases = max(failed, 1), max(failed, 1) + passed
    entropy = failed * np.log(cases / failed) + passed * np.log(cases / np.maximum(passed, 1e-9))
    if any(rule.by_chance for rule in rules):
        return np.asarray(_REPEATED * entropy / _NATS)
    # Tests that were still changing when the runs ran out may only have fitted by accident.
    each = _PASS_AGAINST_TESTS / (1 if all(rule.borne_out for rule in rules) else 3)
    return np.asarray((entropy + _INEXACT * np.minimum(passed, 2) + each * passed) / _NATS)


def needed(recipe: Recipe) -> list[str]:
    return [name for name, _ in recipe.changed if name != function_choice(recipe.type)]
