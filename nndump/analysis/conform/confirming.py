"""Tries to refute a rule with fresh cases, on both sides of each of its tests, for as many runs as it is allowed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from random import Random

from nndump.analysis.conform import varying
from nndump.analysis.conform.conditions import SIDES, Condition, Test
from nndump.analysis.conform.facts import Facts, Subject, Unit
from nndump.analysis.conform.lab import Status, Trial
from nndump.analysis.conform.recipes import Recipe, cases_of, choices_of
from nndump.analysis.conform.rules import Evidence, Rule, Rulebook, needed
from nndump.analysis.conform.sketching import MOST_WORK, sketch, work

_ROUNDS = 8
_POOL = 35  # Cases that are built for each round. Of all that have not run, the most telling do.
_WITNESSES = 3  # Failing cases, in each of which a test is broken by one change, to see that it then passes.
_LUCKY_WITNESSES = 18  # As many, where a case may pass by chance.
_TRIES = 12  # Cases that are built in search of one with some fact.
_CLOSE = 0.04  # A real number's boundary is found to within this share.


class Confirmer:
    def __init__(self, book: Rulebook, rule: Rule, random: Random) -> None:
        self.book, self.rule, self.random = book, rule, random
        self._most_work = max(MOST_WORK, 4 * work(rule.example.subjects[0].facts))
        self._pool: dict[Recipe, Subject] = {}

    def confirm(self, first: Sequence[Recipe] = ()) -> None:
        """Until its condition foretells how fresh cases end. The `first` round is chosen among those."""
        book, rule = self.book, self.rule
        fit, is_calm = book.fit(rule), rule.borne_out
        for _ in range(_ROUNDS):
            if rule.runs_left <= 0:
                break
            before = _facts(rule.condition)
            self._stock(first or self._near())
            inside = 2 if rule.symptom is not Status.WRONG else 8 if first else 5
            recipes, facts = list(self._pool), [each.facts for each in self._pool.values()]
            self._run(recipes[index] for index in fit.telling(facts, inside, 8 if first else 5))
            fit = book.fit(rule)
            for step in () if first else (self._challenge,) if rule.by_chance else (self._challenge, self._bisect):
                if _facts(rule.condition) == before and step():
                    fit = book.fit(rule)
            rule.borne_out = _facts(rule.condition) == before
            if rule.borne_out and is_calm:
                break
            is_calm, first = is_calm or rule.borne_out, ()

    def try_bounds(self) -> None:
        """The pass that sets a bound may have another reason. So its example is tried there, whatever runs are left."""
        rule = self.rule
        for test in (each for each in rule.condition.tests if each.relation in SIDES and self._is_new((each,))):
            found = self.book.evidence(rule).inside(_without(rule.condition, test))
            for passed, failed in filter(None, (_ends(found, test, sign) for sign in SIDES[test.relation])):
                for base in dict.fromkeys((rule.example, failed)):
                    self.book.run(islice(self._breaking(test, base, [passed]), 1))

    def _run(self, recipes: Iterable[Recipe]) -> list[Trial]:
        fresh = [each for each in dict.fromkeys(recipes) if each not in self.book.lab.done]
        trials, step = list[Trial](), self.book.lab.pack if self.rule.symptom is Status.WRONG else 1
        for start in range(0, len(fresh), step):
            if self.rule.runs_left > 0:
                trials += (some := self.book.run(fresh[start : start + step], self.rule))
                self.rule.runs_left -= sum(map(self.book.lab.cost, some))
        for each in fresh:
            self._pool.pop(each, None)
        return trials

    def _stock(self, recipes: Iterable[Recipe]) -> None:
        self._pool |= {recipe: own for recipe in recipes if (own := self._open(recipe))}

    def _open(self, recipe: Recipe) -> Subject | None:
        """Its operator, if the case has yet to run, is of the rule's units, and nothing would hide how it ends."""
        rule, is_wrong = self.rule, self.rule.symptom is Status.WRONG
        if recipe in self.book.lab.done:
            return None
        subjects, faint = sketch(recipe)
        if not subjects or work(subjects[0].facts) > self._most_work or subjects[0].unit not in rule.condition.units:
            return None
        if is_wrong and faint > rule.example.faint:
            return None
        hiding = (
            each for each in self.book.rules if each is not rule and (is_wrong or each.symptom is not Status.WRONG)
        )
        return None if any(each.covers(subjects) for each in hiding) else subjects[0]

    def _near(self) -> Iterator[Recipe]:
        """Changes to the cases that meet it, to passes that nearly do, and to a few failures that it leaves out."""
        rule, random = self.rule, self.random
        found, tests, example = self.book.evidence(rule), rule.condition.tests, rule.example.recipe
        names = needed(example) or list(cases_of(example.type).choices)
        close = [each for each in found.passes if sum(not test.holds(each.subjects[0].facts) for test in tests) <= 1]
        by_unit: dict[Unit, list[Trial]] = {}
        for trial in (rule.example, *found.inside(rule.condition).failures):
            by_unit.setdefault(trial.subjects[0].unit, []).append(trial)
        for index in range(_POOL):
            inside = random.choice(random.choice(list(by_unit.values()))).recipe
            other = random.choice(found.failures if index % 10 == 0 else close or found.failures).recipe
            if index % 5 == 0:
                yield varying.mutated(other, random)
            elif index % 5 == 1:
                yield varying.crossed(inside, other, random)
            elif index % 5 == 2:
                yield varying.mutated(inside, random)
            else:
                yield varying.focused(random.choice((inside, inside, other)), names, random)

    def _challenge(self) -> bool:
        """A test may fit by accident. So cases that fail are changed in one choice alone, and whether any ran."""
        rule, random = self.rule, self.random
        found = self.book.evidence(rule)
        inside, wanted = found.inside(rule.condition), list[Recipe]()
        bases = _LUCKY_WITNESSES if rule.by_chance else _WITNESSES
        for test in rule.condition.tests:
            if self._is_new(_fact(test)):
                rest = _without(rule.condition, test)
                witnesses = [each for each in found.inside(rest).passes if each not in inside.passes]
                for base in (rule.example, *random.sample(inside.failures, min(len(inside.failures), bases - 1))):
                    broken = self._breaking(test, base, random.sample(witnesses, min(len(witnesses), _WITNESSES)))
                    wanted += islice((each for each in broken if each not in wanted), 1)
                for witness in witnesses[:1] if len(witnesses) < _WITNESSES else ():  # It may take several changes.
                    others = (varying.mutated(witness.recipe, random) for _ in range(_TRIES))
                    wanted += islice((each for each in others if self._breaks_only(test, each)), 2)
        for passed in [each for each in inside.clear if not rule.by_chance and self._is_new(each)][
            :2
        ]:  # What of it keeps the fault away?
            wanted += islice(filter(self._open, varying.towards(rule.example.recipe, passed.recipe)), 4)
        for name in needed(rule.example.recipe):
            if self._is_new((name, frozenset(_facts(rule.condition)))):
                wanted += islice(self._meeting_without(name), 2)
        return bool(self._run(wanted))

    def _meeting_without(self, name: str) -> Iterator[Recipe]:
        """Cases that meet the condition in another way than by this choice of its example's."""
        rule, example = self.rule, self.rule.example.recipe
        tries = _TRIES if rule.symptom is Status.WRONG else _POOL  # Cases that meet a crash's will not run later.
        listed = [value for value in choices_of(example.type)[name] if value != example[name]]
        for base in (
            example.but(**{name: value}) for value in self.random.sample(listed, min(len(listed), _WITNESSES))
        ):
            changed = [each for each in varying.one_change(base, self.random) if each[name] == base[name]]
            others: Iterable[Recipe] = self.random.sample(changed, min(len(changed), tries))
            for own in sketch(base).subjects[:1]:
                for test in (each for each in rule.condition.tests if not each.holds(own.facts)):
                    others = chain(_aimed(base, own.facts, rule.example.subjects[0].facts, test.fact), others)
            yield from islice((each for each in others if (found := self._open(each)) and rule.covers([found])), 1)

    def _is_new(self, doubt: object) -> bool:
        is_new = doubt not in self.rule.challenged
        self.rule.challenged.add(doubt)
        return is_new

    def _breaking(self, test: Test, base: Trial, witnesses: Sequence[Trial]) -> Iterator[Recipe]:
        """Changes to a failing case after which only this test keeps it out, as it does those passes."""
        for witness in witnesses:
            aimed = _aimed(base.recipe, base.subjects[0].facts, witness.subjects[0].facts, test.fact)
            changed = chain(aimed, varying.towards(base.recipe, witness.recipe))
            yield from (each for each in changed if self._breaks_only(test, each))

    def _breaks_only(self, test: Test, recipe: Recipe) -> bool:
        own = self._open(recipe)
        return own is not None and _without(self.rule.condition, test).is_met_by(own) and not test.holds(own.facts)

    def _bisect(self) -> bool:
        """Between the nearest pass and the nearest failure on the two sides of each bound. Says whether any ran."""
        before, condition = len(self.book.lab.done), self.rule.condition
        for test in (each for each in condition.tests if each.relation in SIDES):
            rest = _without(condition, test)
            found = self.book.evidence(self.rule).inside(rest)
            for sign in SIDES[test.relation]:
                ends = _ends(found, test, sign)
                while ends and (ran := self._run(islice(self._halfway(rest, test.fact, *ends), 1))):
                    if ran[0].status not in (Status.PASSED, self.rule.symptom):
                        break
                    ends = (ends[0], ran[0]) if ran[0].failed else (ran[0], ends[1])
        return len(self.book.lab.done) > before

    def _halfway(self, rest: Condition, fact: str, passed: Trial, failed: Trial) -> Iterator[Recipe]:
        low, high = sorted(_number(each, fact) for each in (passed, failed))
        if _is_closed(low, high, isinstance(failed.subjects[0].facts[fact], int)):
            return
        middle = (low + high) / 2
        aimed = (
            varying.aimed(each.recipe, _number(each, fact), target)
            for target in (middle, (low + middle) / 2, (middle + high) / 2)
            for each in dict.fromkeys((self.rule.example, failed, passed))
            if fact in each.subjects[0].facts
        )
        near = {}
        for recipe in chain(varying.between(failed.recipe, passed.recipe, 0.5), *aimed):
            own = self._open(recipe)
            if own and rest.is_met_by(own) and fact in own.facts and low < float(own.facts[fact]) < high:
                near[recipe] = abs(float(own.facts[fact]) - middle)
                if near[recipe] <= (high - low) / 4:
                    break
        yield from sorted(near, key=near.__getitem__)


def _aimed(recipe: Recipe, own: Facts, wanted: Facts, fact: str) -> Iterator[Recipe]:
    """Changes that may give it the other's value of a fact, if that is a number."""
    now, goal = own.get(fact), wanted.get(fact)
    if isinstance(now, int | float) and isinstance(goal, int | float) and not isinstance(now, bool):
        yield from islice(varying.aimed(recipe, now, goal), _TRIES)


def _number(trial: Trial, fact: str) -> float:
    return float(trial.subjects[0].facts[fact])


def _ends(found: Evidence, test: Test, sign: int) -> tuple[Trial, Trial] | None:
    """The pass and the failure that are nearest to a bound."""

    def place(trial: Trial) -> tuple[float, int]:
        return sign * _number(trial, test.fact), len(trial.recipe.changed)

    passes = (each for each in found.clear if test.fact in each.subjects[0].facts)
    passed = max((each for each in passes if not test.holds(each.subjects[0].facts)), key=place, default=None)
    failures = (each for each in found.failures if test.fact in each.subjects[0].facts)
    beyond = (each for each in failures if passed and place(each)[0] > place(passed)[0])
    failed = min(beyond, key=place, default=None)
    return (passed, failed) if passed and failed else None


def _without(condition: Condition, test: Test) -> Condition:
    return replace(condition, tests=tuple(each for each in condition.tests if each != test))


def _fact(test: Test) -> object:
    """The same while only its bounds move."""
    return test[:2] if test.relation in SIDES else test


def _facts(condition: Condition) -> set[object]:
    return set(map(_fact, condition.tests))


def _is_closed(low: float, high: float, is_whole: bool) -> bool:
    if is_whole:
        return high - low <= max(1, abs(high) // 256)
    return high - low <= _CLOSE * max(abs(low), abs(high), 0.5 * (low * high <= 0))
