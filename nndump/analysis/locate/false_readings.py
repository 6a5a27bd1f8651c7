"""Finds layer values that the device did not compute with.

A runtime reuses a tensor's memory once its readers have run, and a GPU may never write an exposed tensor out. Such a
value is wrong, and so seems the layer that read it; but that layer's output is right for the right input.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from nndump.analysis import thresholds
from nndump.analysis.locate.segments import ObservedTensor
from nndump.analysis.locate.trial import Observation, Trial
from nndump.core import Port
from nndump.core.ops import moves_only
from nndump.replay.rounding import rms


def false_readings(seen: Observation, wrong: Collection[Port]) -> set[Port]:
    """`wrong` are the logged tensors that do not follow from the logged ones before them."""
    mended: dict[Port, ObservedTensor] = {}  # What a tensor should hold, where it or one before it is in doubt.
    behind: dict[Port, set[Port]] = {}  # The readings that were set aside to get that.
    false: set[Port] = set()
    for trial in _trials(seen, wrong):
        doubted = {port: mended[port] for port in trial.given if port in mended}
        failed = any(port in wrong or port not in seen.logged for port in trial.targets) and bool(trial.wrong)
        # A layer that computed from a reading vouches for it. A copy does not: it may share the memory.
        if not failed and not (doubted and all(map(moves_only, trial.layers))):
            continue
        again = replace(trial, given={**trial.given, **doubted})
        aside = {port for source in doubted for port in behind[source]}
        if failed and doubted and _is_far_nearer(again, trial):
            false |= aside
            continue
        for port, values in zip(again.targets, again.expected, strict=True):
            mended[port], behind[port] = ObservedTensor(values), aside | {port}
    return false


def _trials(seen: Observation, wrong: Collection[Port]) -> Iterator[Trial]:
    """From the first wrong layer to the outputs."""
    after = seen.graph.downstream(*(port.layer for port in wrong))
    yield from (seen.layer_trial(segment) for segment in seen.layer_segments() if segment.targets[0].layer in after)
    if last := seen.trial_from_log:
        yield last


def _is_far_nearer(again: Trial, trial: Trial) -> bool:
    """The right input is only as near to the device's as rounding leaves it, so the band of one layer is too tight."""
    if again.targets != trial.targets:
        return False
    if not again.wrong:
        return True
    errors = zip(again.own_errors, trial.own_errors, again.expected, strict=True)
    return all(
        rms(left) <= min(rms(error) / thresholds.FALSE_READING, thresholds.LARGE_SHARE * rms(expected))
        for left, error, expected in errors
    )
