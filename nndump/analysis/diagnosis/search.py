"""Tries known mistakes on each layer of a segment, to find the one that reproduces the device's values."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nndump.analysis.diagnosis import arithmetic_mistakes, parameter_mistakes, weight_mistakes
from nndump.analysis.diagnosis.mistake import Mistake
from nndump.analysis.diagnosis.trial import Trial
from nndump.core import FloatArray, Port, Progress
from nndump.replay.rounding import rms

MISTAKES = (*weight_mistakes.MISTAKES, *parameter_mistakes.MISTAKES, *arithmetic_mistakes.MISTAKES)

_SHORTLIST = 12  # Screened on one request, this many go on to the others.
_FITTED = 4  # And this many have their number fitted.
_MOST_INDEPENDENT = 20.0  # Errors of neighbouring elements are correlated, so more of them are no more evidence.
_RIVAL = 2.5  # The log-likelihood ratio below which two explanations cannot be told apart.
_SURE, _SURE_INSIDE_BAND = 1.0, 6.0  # What a blame needs beyond the log of the number of things tried.
_VALUES = 10  # A number that is fitted has about this many more chances to match.
_FIT_MARGIN = 1.25  # Among hundreds of guesses some land near the band by chance, so a fit must land well inside.
_NON_FINITE = 1e12


@dataclass(frozen=True, eq=False)
class Guess:
    """Some mistakes, and how far the device is from a backend that makes them. Errors are in units of the noise."""

    mistakes: tuple[Mistake, ...]
    energy: float  # The sum of squared errors.
    spread: float  # How many elements carry that sum.
    surprise: float  # How unlikely, as a log, a guess is to remove every error of a quantized tensor by chance.


@dataclass(frozen=True)
class Outcome:
    fits: tuple[Guess, ...] = ()  # Best first. More than one means that the data cannot tell them apart.
    sure: bool = False  # They explain too much for chance.
    tried: int = 0
    untried: int = 0


@dataclass
class Search:
    """A search over the same segment in a few requests, the most telling first."""

    trials: Sequence[Trial]
    budget: int
    progress: Progress
    _tried: int = field(default=0, init=False)
    _untried: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        first = self.trials[0]
        self._scales: dict[Port, float] = {}
        grains = []
        for index, port in enumerate(first.targets):
            floor = rms(np.atleast_1d(first.band.floors[index]))
            self._scales[port] = first.band.typical(index) + 0.1 * floor or 1.0
            grains.append((floor / self._scales[port]) ** 2 or 1.0)
        # An exact match is not infinitely better than one that is a step off in one element.
        self._grain = 0.5 * min(grains)

    def run(self, *, outside_band: bool) -> Outcome:
        graph = self.trials[0].segment.graph
        layers = [layer for layer in self.trials[0].layers if Port(layer.id) in self.trials[0].baseline.values]
        known = [mistake for find in MISTAKES for layer in layers for mistake in find(layer, graph)]
        common = [(mistake,) for mistake in known if not mistake.rare]
        healthy = self._guess((), self.trials)
        assert healthy is not None

        guesses = self._round(common)
        if outside_band and not (self._fits(guesses) and self._beyond_chance(healthy, guesses[0], _SURE)):
            guesses = _ranked(guesses + self._round([*_everywhere(known), *((m,) for m in known if m.rare)]))
        if outside_band and not self._fits(guesses) and guesses and self._evidence(healthy, guesses[0]) > _RIVAL:
            # The best guess helps but leaves something, which may be a second fault.
            healthy, taken = guesses[0], {mistake.layer.id for mistake in guesses[0].mistakes}
            guesses = self._round([(*healthy.mistakes, *more) for more in common if more[0].layer.id not in taken])
        if not self._fits(guesses):
            return Outcome(tried=self._tried, untried=self._untried)
        sure = self._beyond_chance(healthy, guesses[0], _SURE if outside_band else _SURE_INSIDE_BAND)
        rivals = tuple(guess for guess in guesses if self._evidence(guess, guesses[0]) < _RIVAL)
        return Outcome(rivals, sure, self._tried, self._untried)

    def _round(self, options: Sequence[tuple[Mistake, ...]]) -> list[Guess]:
        """The best of these options, judged on every request."""
        screened, reserve = [], min(self.budget // 10, 20 * _FITTED)
        for done, mistakes in enumerate(options):
            if self._tried >= self.budget - reserve:
                self._untried += len(options) - done
                break
            self.progress("Trying known mistakes", done, len(options))
            if guess := self._screen(mistakes):
                screened.append(guess)
        screened = _ranked(screened)
        starts = {(last.layer.id, _kind(last)): guess for guess in screened[::-1] if (last := guess.mistakes[-1]).nudge}
        fitted = [self._fit(guess) for guess in _ranked(starts.values())[:_FITTED]]
        shortlist = {_identity(guess): guess for guess in _ranked(fitted + screened)[:_SHORTLIST]}
        return _ranked(filter(None, (self._guess(guess.mistakes, self.trials) for guess in shortlist.values())))

    def _screen(self, mistakes: tuple[Mistake, ...]) -> Guess | None:
        guess = self._guess(mistakes, self.trials[:1])
        self._tried += guess is not None
        return guess

    def _fit(self, best: Guess) -> Guess:
        """Move the last mistake's number for as long as the error falls."""
        step = 8
        while step and self._tried < self.budget:
            *others, last = best.mistakes
            moved = [last.nudge(sign * step) for sign in (1, -1) if last.nudge]
            nearby = filter(None, (self._screen((*others, mistake)) for mistake in moved if mistake))
            better = _ranked([best, *nearby])[0]
            best, step = better, step // 2 if better is best else step
        return best

    def _guess(self, mistakes: tuple[Mistake, ...], trials: Sequence[Trial]) -> Guess | None:
        """None if the mistakes change nothing."""
        predictions = [trial.predict(mistakes) for trial in trials]
        if mistakes and not any(predictions):
            return None
        energy = fourth = surprise = 0.0
        for trial, predicted in zip(trials, predictions, strict=True):
            for port, error in zip(trial.targets, trial.errors(predicted or trial.expected), strict=True):
                squares = np.square(np.minimum(error / self._scales.get(port, 1.0), _NON_FINITE))
                energy, fourth = energy + float(squares.sum()), fourth + float(np.vdot(squares, squares))
                if step := trial.info(port).step:
                    surprise += float(np.log1p(2 * error / step).sum())
        return Guess(mistakes, energy, energy**2 / fourth if fourth else 1.0, surprise)

    def _evidence(self, worse: Guess, better: Guess) -> float:
        """The log-likelihood ratio, for normal errors of unknown size, or for an exact match."""
        ratio = (worse.energy + self._grain) / (better.energy + self._grain)
        normal = min(worse.spread, _MOST_INDEPENDENT) / 2 * math.log(ratio)
        return normal if better.energy else max(normal, worse.surprise)

    def _beyond_chance(self, before: Guess, best: Guess, margin: float) -> bool:
        chances = self._tried * (_VALUES if best.mistakes[-1].nudge else 1)
        return self._evidence(before, best) >= math.log(chances) + margin

    def _fits(self, ranked: Sequence[Guess]) -> bool:
        """Whether the best guess leaves only noise, in every request."""
        for trial in self.trials if ranked else ():
            expected: Sequence[FloatArray] = trial.predict(ranked[0].mistakes) or trial.expected
            band = trial.band_around(expected, ranked[0].mistakes)
            if max(band.excess(trial.errors(expected), _FIT_MARGIN)) > 1:
                return False
        return bool(ranked)


def _ranked(guesses: Iterable[Guess]) -> list[Guess]:
    return sorted(guesses, key=lambda guess: guess.energy)


def _kind(mistake: Mistake) -> str:
    """What is wrong, without the numbers."""
    return re.sub(r"-?\d+", "", mistake.evidence) + mistake.variant


def _identity(guess: Guess) -> tuple[tuple[int, str, str], ...]:
    return tuple((mistake.layer.id, mistake.evidence, mistake.variant) for mistake in guess.mistakes)


def _everywhere(mistakes: Iterable[Mistake]) -> Iterator[tuple[Mistake, ...]]:
    """Each mistake in every layer of a type at once, since one broken kernel serves them all."""
    groups: dict[tuple[str, str], list[Mistake]] = defaultdict(list)
    for mistake in mistakes:
        groups[mistake.layer.type, _kind(mistake)].append(mistake)
    return (tuple(group) for group in groups.values() if len({m.layer.id for m in group}) == len(group) > 1)
