"""How much searching to do. Work is counted, not timed, so that every machine gives the same answer."""

from dataclasses import dataclass

from nndump.analysis.diagnosis.trial import Trial
from nndump.core import DataType, Port, Progress, TensorInfo, no_progress
from nndump.core.ops import sum_length
from nndump.replay.rounding import rms

# In multiply-adds, of which a desktop core replays about 10 billion a second.
_ELEMENT, _LAYER = 200, 1_000_000
_DEFAULT_WORK = 1.5e12
_FEWEST, _MOST = 300, 2000
_CHEAP = 3e10


@dataclass(frozen=True)
class Effort:
    budget: int | None = None  # The most mistakes to try on one segment; by default, by the segment's size.
    progress: Progress = no_progress

    def mistakes_for(self, trial: Trial) -> int:
        return min(max(int(_DEFAULT_WORK / _work(trial)), _FEWEST), _MOST) if self.budget is None else self.budget


def worth_a_search(trial: Trial) -> bool:
    """Whether an error inside the band is large enough that a small fault may hide in it."""
    cheap = _work(trial) * 5 * len(trial.layers) < _CHEAP
    return any(
        _is_coarse(trial.info(port)) and rms(error) > (0.4 if cheap else 1.2) * trial.band.typical(index)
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
