"""Tries known faults on each layer of a segment, to find the one that reproduces the device's values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nndump.analysis import thresholds
from nndump.analysis.evidence import FaultId
from nndump.analysis.faults import faults_of
from nndump.analysis.faults.fault import Fault, Odds
from nndump.analysis.locate.trial import Trial
from nndump.core import DataType, FloatArray, Port, Progress, TensorInfo, no_progress
from nndump.core.ops import sum_length
from nndump.replay.rounding import rms

# In multiply-adds, of which a desktop core replays about 10 billion a second.
_ELEMENT, _LAYER = 200, 1_000_000
_DEFAULT_WORK = 1.5e12
_FEWEST, _MOST = 300, 2000

_SHORTLIST = 12  # Screened on one request, this many go on to the others.
_FITTED = 4  # And this many have their number fitted.
_NON_FINITE = 1e12


@dataclass(frozen=True)
class Budget:
    """How much searching to do. Work is counted, not timed, so that every machine gives the same answer."""

    faults: int | None = None  # The most faults to try on one segment; by default, by the segment's size.
    progress: Progress = no_progress

    def faults_for(self, trial: Trial) -> int:
        return min(max(int(_DEFAULT_WORK / _work(trial)), _FEWEST), _MOST) if self.faults is None else self.faults


def worth_a_search(trial: Trial) -> bool:
    """Whether an error inside the band is large enough that a small fault may hide in it."""
    cheap = _work(trial) * len(trial.layers) < thresholds.CHEAP_SEARCH
    least = thresholds.HIDDEN_IF_CHEAP if cheap else thresholds.HIDDEN_IF_COSTLY
    return any(
        _is_coarse(trial.info(port)) and rms(error) > least * trial.band.typical(index)
        for index, (port, error) in enumerate(zip(trial.targets, trial.own_errors, strict=True))
    )


def _is_coarse(info: TensorInfo) -> bool:
    return bool(info.quantization) or info.dtype is DataType.FLOAT16


def _work(trial: Trial) -> int:
    values, work = trial.baseline.values, 1
    for layer in trial.layers:
        if layer.inputs and Port(layer.id) in values:
            terms = sum_length(layer, [values[port] for port in layer.inputs])
            work += _LAYER + values[Port(layer.id)].size * (terms + _ELEMENT)
    return work


@dataclass(frozen=True, eq=False)
class Guess:
    """Some faults, and how far the device is from a backend that makes them. Errors are in units of the noise."""

    faults: tuple[Fault, ...]
    energy: float  # The sum of squared errors.
    spread: float  # How many elements carry that sum.
    surprise: float  # How unlikely, as a log, a guess is to remove every error of a quantized tensor by chance.


@dataclass(frozen=True)
class Searched:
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
            self._scales[port] = first.band.typical(index) + thresholds.FLOOR_SHARE * floor or 1.0
            grains.append((floor / self._scales[port]) ** 2 or 1.0)
        self._grain = thresholds.EXACT_GRAIN * min(grains)

    def run(self, *, outside_band: bool) -> Searched:
        graph = self.trials[0].segment.graph
        layers = [layer for layer in self.trials[0].layers if Port(layer.id) in self.trials[0].baseline.values]
        known = faults_of(layers, graph, Odds.REMOTE if self.trials[0].segment.sole_layer else Odds.RARE)
        common = [(fault,) for fault in known if fault.odds is Odds.COMMON]
        healthy = self._guess((), self.trials)
        assert healthy is not None

        guesses = self._round(common)
        if outside_band and not (self._fits(guesses) and self._beyond_chance(healthy, guesses[0], thresholds.SURE)):
            guesses = _ranked(
                guesses + self._round([*_everywhere(known), *((m,) for m in known if m.odds is not Odds.COMMON)])
            )
        if (
            outside_band
            and not self._fits(guesses)
            and guesses
            and self._evidence(healthy, guesses[0]) > thresholds.RIVAL
        ):
            # The best guess helps but leaves something, which may be a second fault.
            healthy, taken = guesses[0], {fault.layer.id for fault in guesses[0].faults}
            guesses = self._round([(*healthy.faults, *more) for more in common if more[0].layer.id not in taken])
        if not self._fits(guesses):
            return Searched(tried=self._tried, untried=self._untried)
        sure = self._beyond_chance(
            healthy, guesses[0], thresholds.SURE if outside_band else thresholds.SURE_INSIDE_BAND
        )
        rivals = tuple(guess for guess in guesses if self._evidence(guess, guesses[0]) < thresholds.RIVAL)
        return Searched(rivals, sure, self._tried, self._untried)

    def _round(self, options: Sequence[tuple[Fault, ...]]) -> list[Guess]:
        """The best of these options, judged on every request."""
        screened, reserve = [], min(self.budget // 10, 20 * _FITTED)
        for done, faults in enumerate(options):
            if self._tried >= self.budget - reserve:
                self._untried += len(options) - done
                break
            self.progress("Trying known mistakes", done, len(options))
            if guess := self._screen(faults):
                screened.append(guess)
        screened = _ranked(screened)
        starts = {(last.layer.id, last.kind): guess for guess in screened[::-1] if (last := guess.faults[-1]).nudge}
        fitted = [self._fit(guess) for guess in _ranked(starts.values())[:_FITTED]]
        shortlist = {_identity(guess): guess for guess in _ranked(fitted + screened)[:_SHORTLIST]}
        return _ranked(filter(None, (self._guess(guess.faults, self.trials) for guess in shortlist.values())))

    def _screen(self, faults: tuple[Fault, ...]) -> Guess | None:
        guess = self._guess(faults, self.trials[:1])
        self._tried += guess is not None
        return guess

    def _fit(self, best: Guess) -> Guess:
        """Move the last fault's number for as long as the error falls."""
        step = 8
        while step and self._tried < self.budget:
            *others, last = best.faults
            moved = [last.nudge(sign * step) for sign in (1, -1) if last.nudge]
            nearby = filter(None, (self._screen((*others, fault)) for fault in moved if fault))
            better = _ranked([best, *nearby])[0]
            best, step = better, step // 2 if better is best else step
        return best

    def _guess(self, faults: tuple[Fault, ...], trials: Sequence[Trial]) -> Guess | None:
        """None if the faults change nothing."""
        predictions = [trial.predict(faults) for trial in trials]
        if faults and not any(predictions):
            return None
        energy = fourth = surprise = 0.0
        for trial, predicted in zip(trials, predictions, strict=True):
            for port, error in zip(trial.targets, trial.errors(predicted or trial.expected), strict=True):
                squares = np.square(np.minimum(error / self._scales.get(port, 1.0), _NON_FINITE))
                energy, fourth = energy + float(squares.sum()), fourth + float(np.vdot(squares, squares))
                if step := trial.info(port).step:
                    surprise += float(np.log1p(2 * error / step).sum())
        return Guess(faults, energy, energy**2 / fourth if fourth else 1.0, surprise)

    def _evidence(self, worse: Guess, better: Guess) -> float:
        """The log-likelihood ratio, for normal errors of unknown size, or for an exact match."""
        ratio = (worse.energy + self._grain) / (better.energy + self._grain)
        normal = min(worse.spread, thresholds.MOST_INDEPENDENT) / 2 * math.log(ratio)
        return normal if better.energy else max(normal, worse.surprise)

    def _beyond_chance(self, before: Guess, best: Guess, margin: float) -> bool:
        chances = self._tried * (thresholds.FITTED_VALUES if best.faults[-1].nudge else 1)
        return self._evidence(before, best) >= math.log(chances) + margin

    def _fits(self, ranked: Sequence[Guess]) -> bool:
        """Whether the best guess leaves only noise, in every request."""
        for trial in self.trials if ranked else ():
            expected: Sequence[FloatArray] = trial.predict(ranked[0].faults) or trial.expected
            band = trial.band_around(expected, ranked[0].faults)
            if max(band.excess(trial.errors(expected), thresholds.FIT_MARGIN)) > 1:
                return False
        return bool(ranked)


def _ranked(guesses: Iterable[Guess]) -> list[Guess]:
    return sorted(guesses, key=lambda guess: guess.energy)


def _identity(guess: Guess) -> tuple[tuple[int, FaultId], ...]:
    return tuple((fault.layer.id, fault.id) for fault in guess.faults)


def _everywhere(faults: Iterable[Fault]) -> Iterator[tuple[Fault, ...]]:
    """Each fault in every layer of a type at once, since one broken kernel serves them all."""
    groups: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    for fault in faults:
        groups[fault.layer.type, fault.kind].append(fault)
    return (tuple(group) for group in groups.values() if len({m.layer.id for m in group}) == len(group) > 1)
