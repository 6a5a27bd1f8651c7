"""What a new driver mended and broke: one run's bugs against an earlier run's."""

from collections.abc import Sequence
from dataclasses import replace

from nndump.analysis.conform.lab import Status, Trial
from nndump.analysis.conform.results import Bug
from nndump.analysis.results import Cause


def _accounts_for(bug: Bug, trial: Trial) -> bool:
    is_alike = (bug.cause is Cause.CRASH) == (trial.status is not Status.WRONG) or bug.cause is Cause.UNSTABLE
    return is_alike and any(map(bug.hits, trial.subjects))


def with_novelty(bug: Bug, earlier: Sequence[Bug], trials: Sequence[Trial]) -> Bug:
    """A bug is also new if it has grown: some case fails that no earlier condition foretold."""
    if not bug.units:
        return replace(bug, new=all(old.conditions != bug.conditions for old in earlier))
    own = (trial for trial in trials if trial.failed and _accounts_for(bug, trial))
    return replace(bug, new=any(not any(_accounts_for(old, trial) for old in earlier) for trial in own))


def is_mended(old: Bug, trials: Sequence[Trial], bugs: Sequence[Bug]) -> bool | None:
    """None if no case that meets its condition ran on the device. `bugs` are this run's."""
    inside = [trial for trial in trials if trial.subjects and old.hits(trial.subjects[0])]
    # A case of two operators may fail by the other one's bug.
    failures = [
        trial
        for trial in inside
        if trial.failed and not any(bug.hits(other) for bug in bugs for other in trial.subjects[1:])
    ]
    if any(trial.recipe == old.example for trial in failures):
        return False
    if any(trial.recipe == old.example and trial.status is Status.PASSED for trial in inside):
        others = [bug for bug in bugs if not _is_inside(bug, old, trials)]
        return all(any(_accounts_for(bug, trial) for bug in others) for trial in failures)
    return False if failures else any(trial.status is Status.PASSED for trial in inside) or None


def _is_inside(bug: Bug, old: Bug, trials: Sequence[Trial]) -> bool:
    """Whether it is what is left of the earlier one, and not another bug that shares some cases with it."""
    return all(_accounts_for(old, trial) for trial in trials if trial.failed and _accounts_for(bug, trial))
