"""From cases that failed and cases that passed, the simplest tests that tell them apart; and what to try next.

Costs and gains are in one unit, about the information that picks one test among all that could be written.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nndump.analysis.conform.conditions import RELATIONS, SIDES, Test
from nndump.analysis.conform.facts import NO_READER, NO_SOURCE, OF_THE_REQUEST, Facts, Value
from nndump.core import Array

Worth = Callable[[Array, Array], Array]
"""Of a condition, from the weights of the failures and of the passes that meet it."""

_TEST, _KNOWN_TEST = 1.1, 0.35
_RELATION_COSTS = {"is not": 0.45, "one of": 0.3, "outside": 0.7, "remainder": 0.6, "no multiple of": 0.5}
# Of facts that fit equally well, one that a kernel is likely to branch on is preferred.
_WORD_COSTS = {
    **dict.fromkeys(("height", "width", "function", "steps"), 0.1),
    **dict.fromkeys(("output", "second", "third", "least", "top", "bottom", "left", "right", "terms", "lowest"), 0.15),
    **dict.fromkeys(("elements", "pixels", "area", "0", "1", "2", "3", "but", "growth", "less", "beyond"), 0.4),
    **dict.fromkeys(("scale", "scales", "source's", "border", "quantization", "window", "windows"), 0.4),
}
_ALONE = {("source", NO_SOURCE), ("reader", NO_READER)}  # Either would clear nearly every operator of a real model.
_NO_SIZES = {"zero", "weight", "rank", "less", "mask"}  # Words of whole numbers that no kernel divides into vectors.
_OWN_SCALES = {f"{role} scale" for role in ("input", "second input", "constant", "output")}  # Each case has others.
_NEAR, _UNIT_NEAR = 0.1, 0.3
_LUCKY_SHARE = 0.3
_SHARED = 0.05  # A failure that weighs less is known to be another bug's.
_RIVALRY = 2.9  # A condition that scores at most this much less than the best is still to be ruled out.
_DIVISORS = (2, 3, 4, 8, 16, 32)
_BEAM, _MOST_TESTS, _WIDE = 6, 5, 5
_MOST_EXCLUDED = 6  # A number with more values than this gets `is not` only for the usual ones.


@lru_cache(maxsize=2**16, typed=True)
def _cost(fact: str, relation: str, value: Value | tuple[Value, ...]) -> float:
    total = _TEST + _RELATION_COSTS.get(relation, 0.1) + sum(_WORD_COSTS.get(word, 0.0) for word in fact.split())
    total += 0.9 * (fact in OF_THE_REQUEST or fact in _OWN_SCALES) + 0.02 * (not isinstance(value, bool | str))
    if relation in ("is", "is not"):
        if not isinstance(value, bool | str) and value not in (0, 1) and "rank" not in fact:
            total += 0.8 if isinstance(value, float) else 0.35
        total += fact == "axes" or (isinstance(value, float) and "scale" in fact)
        total += 1.5 * (relation == "is" and (fact, value) in _ALONE)
        total += relation == "is not" and fact in ("source", "reader", "reader's function")
    elif relation == "one of" and isinstance(value, tuple):
        total += 0.3 * (len(value) - 2) + (fact == "axes" or not isinstance(value[0], str))
    return total


def cost(tests: Iterable[Test], known: Sequence[Test]) -> float:
    """A test that is `known` from another rule need only be pointed to."""
    return sum(_KNOWN_TEST if test in known else _cost(*test) for test in tests)


class _Columns(dict[str, Array]):
    """Each fact's values in some cases: numbers with NaN where it is lacking, or else objects."""

    def __init__(self, rows: Sequence[Facts]) -> None:
        self._rows = rows

    def __missing__(self, fact: str) -> Array:
        values = [row.get(fact) for row in self._rows]
        self[fact] = np.array(values, object if str in set(map(type, values)) else float)
        return self[fact]

    def holding(self, tests: Sequence[Test]) -> Array:
        """[test, row]"""
        result = np.zeros((len(tests), len(self._rows)), bool)
        with np.errstate(invalid="ignore"):
            for index, test in enumerate(tests):
                values = self[test.fact]
                if values.dtype == object or test.relation == "one of" or isinstance(test.value, str):
                    result[index] = [test.holds(row) for row in self._rows]
                else:
                    holds = RELATIONS[test.relation](values, test.value)
                    result[index] = np.where(np.isnan(values), test.fact in OF_THE_REQUEST, holds)
        return result


def _tests_of_words(fact: str, own: Value, failing: set[Value], passing: set[Value]) -> Iterator[Test]:
    yield from (Test(fact, "is not", value) for value in sorted((failing | passing) - {own}, key=str))
    # What fails alone needs no neighbour, so it may fail beside one that was never tried.
    if len(failing) > 1 and failing.isdisjoint((NO_SOURCE, NO_READER)):
        yield Test(fact, "one of", tuple(sorted(failing, key=str)))


def _tests_of_numbers(fact: str, own: float, failing: Array, passing: Array) -> Iterator[Test]:
    """`failing` and `passing` are sorted, and distinct."""
    seen, kind = np.union1d(failing, passing), type(own)
    fails = np.isin(seen, failing)
    yield from (Test(fact, "over", kind(value)) for value in seen[:-1][fails[1:]] if value < own)
    yield from (Test(fact, "under", kind(value)) for value in seen[1:][fails[:-1]] if value > own)
    usual = seen if len(seen) <= _MOST_EXCLUDED else np.intersect1d(seen, (0, 1, 128))
    yield from (Test(fact, "is not", kind(value)) for value in usual if value != own)
    gaps = np.searchsorted(failing, seen[~fails])
    if len(inner := gaps[(gaps > 0) & (gaps < len(failing))]):
        widest = seen[~fails][gaps == np.bincount(inner).argmax()]
        if len(widest) > 1:
            yield Test(fact, "outside", (kind(widest[0]), kind(widest[-1])))
    if kind is int and len(failing) == 2 and len(seen) > 3:
        yield Test(fact, "one of", tuple(map(int, failing)))
    if kind is int and len(seen) > 2 and _NO_SIZES.isdisjoint(fact.split()):
        for divisor in (each for each in _DIVISORS if each <= seen[-1]):
            yield Test(fact, "no multiple of", divisor)
            yield Test(fact, "remainder", (divisor, own % divisor))


class Rows(NamedTuple):
    """Each has a weight as a failure, or one as a pass."""

    facts: Sequence[Facts]
    failed: Array
    passed: Array
    required: int  # Every test must hold for so many of the first.


class Fit:
    def __init__(self, rows: Rows, worth: Worth, *, by_chance: bool, known: Sequence[Test]) -> None:
        self._columns, self._worth = _Columns(rows.facts), worth
        self._failed, self._passed = rows.failed.astype(np.float32), rows.passed.astype(np.float32)
        tests = [test for fact, own in rows.facts[0].items() for test in self._tests_of(fact, own)]
        tests += [test for test in known if test not in tests]
        holds = self._columns.holding(tests)
        usable = np.flatnonzero(holds[:, : rows.required].all(axis=1))
        self._all, self._holds = [tests[index] for index in usable], holds[usable]
        self._costs = np.array([cost([test], known) for test in self._all]) + np.arange(len(usable)) * 1e-7
        self._chosen = self._search()
        for index in self._chosen:
            self._all[index] = self._widened(index, _LUCKY_SHARE if by_chance else 0.0)
            self._holds[index] = self._columns.holding([self._all[index]])[0]

    @property
    def tests(self) -> tuple[Test, ...]:
        """One of a source's parameter comes with that source's type, which is plainer to read."""
        tests = tuple(self._all[index] for index in self._chosen)
        words = {test.fact.partition(" ")[0] for test in tests}
        sources = set(self._columns["source"][self._met(self._chosen) & (self._failed > 0)])
        is_implied = "source's" in words and "source" not in words and len(sources) == 1
        return (Test("source", "is", sources.pop()), *tests) if is_implied else tests

    def _tests_of(self, fact: str, own: Value) -> Iterator[Test]:
        yield Test(fact, "is", own)
        failing, passing = (self._columns[fact][weights > 0] for weights in (self._failed, self._passed))
        if failing.dtype == object or isinstance(own, str):
            own_failures = self._columns[fact][self._failed > _SHARED]
            yield from _tests_of_words(fact, own, set(own_failures) - {None}, {*failing, *passing} - {None})
        elif not isinstance(own, bool):
            yield from _tests_of_numbers(fact, own, *(np.unique(each[~np.isnan(each)]) for each in (failing, passing)))

    def _widened(self, index: int, lucky: float) -> Test:
        """Up to the nearest pass, so that what was not tried counts as failing. A share of them may be `lucky`."""
        test = self._all[index]
        if test.relation not in SIDES:
            return test
        near = self._met([each for each in self._chosen if each != index])
        values, bounds = self._columns[test.fact], test.value if isinstance(test.value, tuple) else (test.value,)
        outside = near & ~self._holds[index] & (self._passed > 0)
        inside = near & self._holds[index] & (self._failed > 0)
        found = []
        for sign, bound in zip(SIDES[test.relation], bounds, strict=True):
            assert not isinstance(bound, str)
            passes, failures = sign * values[outside & ~np.isnan(values)], sign * values[inside]
            low = np.quantile(passes, 1 - lucky, method="lower") if len(passes) else sign * bound
            high = failures[failures > low].min(initial=np.inf)
            found.append(type(bound)(sign * _round_between(low, high, is_whole=isinstance(bound, int)) + 0.0))
        return test._replace(value=tuple(found) if len(found) > 1 else found[0])

    def _search(self, without: str | None = None) -> tuple[int, ...]:
        """The best that has no test of that fact."""
        allowed = (index for index in np.argsort(-self._costs) if self._all[index].fact != without)
        usable = np.array(list({self._holds[index].tobytes(): index for index in allowed}.values()), int)
        holds = self._holds[usable].T.astype(np.float32)

        def extended(beam: Sequence[Sequence[int]]) -> tuple[Array, Array]:
            """[condition, further test]: the score, and the weight of the failures."""
            met = np.array([self._met(each) for each in beam])
            failed, passed = (met * self._failed) @ holds, (met * self._passed) @ holds
            spent = np.array([self._costs[list(each)].sum() for each in beam])
            return self._worth(failed, passed) - self._costs[usable] - spent[:, None], failed

        beam: list[tuple[int, ...]] = [()]
        best = (self._score(()), beam[0])
        for _ in range(_MOST_TESTS if self._passed.any() and len(usable) else 0):
            scores, failed = extended(beam)
            # A first step is also judged by the failures that it keeps, or one that drops nearly all would win.
            kept = [*self._first(scores, beam, usable), *self._first(scores + _WIDE * failed, beam, usable)]
            if not (beam := list(dict.fromkeys(kept))):
                break
            best = max(best, (self._score(beam[0]), beam[0]))
        for index in best[1]:
            others = [each for each in best[1] if each != index]
            other = int(usable[np.argmax(extended([others])[0])])
            for changed in (tuple(others), tuple(sorted({*others, other}))):
                best = max(best, (self._score(changed), changed))
        return best[1]

    def _first(self, scores: Array, beam: Sequence[tuple[int, ...]], usable: Array) -> list[tuple[int, ...]]:
        """Only one for each set of facts, since the many bounds of one fact would crowd the others out."""
        found: dict[tuple[str, ...], tuple[int, ...]] = {}
        for place in np.argsort(-scores, None)[: 30 * _BEAM]:
            chosen, index = beam[place // len(usable)], int(usable[place % len(usable)])
            if index not in chosen and len(found) < _BEAM:
                more = tuple(sorted((*chosen, index)))
                found.setdefault(tuple(sorted(self._all[each].fact for each in more)), more)
        return list(found.values())

    def _met(self, chosen: Sequence[int], holds: Array | None = None) -> Array:
        return np.asarray((self._holds if holds is None else holds)[list(chosen)].all(axis=0))

    def _score(self, chosen: Sequence[int]) -> float:
        met = self._met(chosen)
        return float(self._worth(self._failed[met].sum(), self._passed[met].sum()) - self._costs[list(chosen)].sum())

    def telling(self, rows: Sequence[Facts], inside: int, outside: int) -> list[int]:
        """Of cases that have not run, those on which other conditions, which fit as well so far, say otherwise."""
        holds, met = _Columns(rows).holding(self._all), self._met(self._chosen)
        now, weights = self._met(self._chosen, holds), self._costs**-6.0
        unseen = self._holds[:, met & (self._failed > 0)].all(axis=1)  # It may need these too.
        disputes, worth = [now & ~holds[unseen]], [weights[unseen]]
        is_near, is_clear = now.copy(), (self._failed >= 1) | (self._passed >= 1)
        for index in self._chosen:
            others = [each for each in self._chosen if each != index]
            near = self._met(others, holds)
            rivals = ((self._holds & self._met(others)) == met)[:, is_clear].all(axis=1)
            disputes += [near & (holds[rivals] != holds[index]), (near & ~now)[None]]
            worth += [3 * weights[rivals], np.array([5.0])]
            is_near |= near
            rival = self._search(without=self._all[index].fact)  # It may take several tests to do this one's work.
            if self._score(rival) > self._score(self._chosen) - _RIVALRY:
                differs = self._met(rival, holds) != now
                disputes, worth, is_near = [*disputes, differs[None]], [*worth, np.array([8.0])], is_near | differs
        disputed, left = np.concatenate(disputes).astype(float), np.concatenate(worth)
        room, picked = {True: inside, False: outside}, list[int]()
        while free := [row for row in np.flatnonzero(is_near) if room[bool(now[row])] and row not in picked]:
            row = int(free[int(np.argmax(left @ disputed[:, free]))])
            picked.append(row)
            room[bool(now[row])] -= 1
            left = left * (1 - 0.9 * disputed[:, row])
        return picked


def _round_between(low: float, high: float, *, is_whole: bool) -> float:
    """A bound lies between a pass and a failure. Where those are close, it is likely to be a round number."""
    for number in () if is_whole else (0.0, 1.0, -1.0):  # Kernels tell a slope or a factor by these.
        if low <= number < high and high - low <= _UNIT_NEAR:
            return number
    if not 0 < high - low <= _NEAR * abs(low):
        return low
    power = math.copysign(2.0 ** round(math.log2(abs(low))), low)
    for number in (power, *(float(f"{(low + high) / 2:.{digits}g}") for digits in (1, 2))):
        if low <= number < high + is_whole:
            return min(number, high - 1) if is_whole else number
    return low
