"""Finds the inferences in a log that prints one operator after another and marks no boundary."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from nndump.core.profile import Run, Span

_CONTROL_FLOW = ("WHILE", "IF", "CALL_ONCE")
_ALIKE = 0.2  # The most by which two runs of one network are taken to differ, as a part of their time.


def operator_span(tag: str, value: int | None) -> Span:
    """An operator as TFLite Micro's profilers report it. Control flow includes the operators that it calls."""
    details = {"unfinished": True} if value is None else {}
    return Span(tag, value, tag, "NPU" if tag == "ethos-u" else "CPU", encloses=tag in _CONTROL_FLOW, details=details)


def split_runs(spans: Sequence[Span], operators: Sequence[str] = (), *, cut: bool = False) -> list[Run]:
    """`operators` are the model's, if it is known. `cut` says that the log stops inside the record after `spans`."""
    if not spans:
        return []
    names = [span.name for span in spans]
    if (skipped := _offset_in_cycle(names, list(operators))) is not None:
        length = len(operators)
        starts = [max(start, 0) for start in range(-skipped, len(spans), length)]
    elif period := _run_length(spans, cut):
        starts, length = list(range(0, len(spans), period)), period
    else:
        starts, length = _uneven_starts(spans)
    pieces = [tuple(spans[start:end]) for start, end in pairwise([*starts, len(spans)])]
    alone = cut and len(pieces) == 1 and skipped is None
    return [Run(piece, incomplete=len(piece) != length or alone) for piece in pieces]


def without_reprints(runs: list[Run]) -> list[Run]:
    """Drop the runs that a profiler which was never cleared prints again, with exactly the same values."""
    values = [[(span.name, span.value) for span in run.layers] for run in runs]
    if all(run == values[0] for run in values):
        return runs  # A simulator takes the same time on every run.
    kept: list[int] = []
    position = 0
    while position < len(runs):
        again = min(len(kept), len(runs) - position)
        if all(_begins(values[kept[step]], values[position + step]) for step in range(again)):
            position += again
        if position < len(runs):
            kept.append(position)
            position += 1
    return [runs[index] for index in kept]


def repeats_after(spans: Sequence[Span], period: int) -> bool:
    """Whether the times alone look like runs of `period` operators."""
    return len(spans) > period and _distance(spans, period) < _ALIKE


def _begins(whole: Sequence[object], part: Sequence[object]) -> bool:
    return whole[: len(part)] == part


def _offset_in_cycle(names: list[str], cycle: list[str]) -> int | None:
    """How many operators ran before the capture began, if `names` is `cycle` over and over."""
    if not cycle or names[len(cycle) :] != names[: max(len(names) - len(cycle), 0)]:
        return None
    head, twice = names[: len(cycle)], cycle * 2
    return next((at for at in range(len(cycle)) if twice[at] == head[0] and twice[at : at + len(head)] == head), None)


def _shortest_period(names: list[str]) -> int:
    borders = [0] * len(names)
    for index in range(1, len(names)):
        border = borders[index - 1]
        while border and names[index] != names[border]:
            border = borders[border - 1]
        borders[index] = border + (names[index] == names[border])
    return len(names) - borders[-1]


def _distance(spans: Sequence[Span], period: int) -> float:
    """How much the times differ from those `period` operators earlier, from 0 to 1."""
    pairs = [(a.value or 0, b.value or 0) for a, b in zip(spans[:2000], spans[period : period + 2000], strict=False)]
    return sum(abs(a - b) for a, b in pairs) / (sum(max(a, b) for a, b in pairs) or 1)


def _run_length(spans: Sequence[Span], cut: bool) -> int | None:
    """The number of operators in a run, if the names repeat. Times tell a repeated run from a repeated block."""
    names = [span.name for span in spans]
    period = _shortest_period(names)
    if set(names) == {"ethos-u"}:
        return 1  # A network that is compiled whole.
    if period > len(spans) // 2:
        # A network may end as it begins, so less than one whole repeat needs more evidence.
        repeated = len(spans) - period
        telling = repeated > 1 or (repeated and names[0] != "ethos-u" and (spans[0].value or 0) > 1000)
        begun = _distance(spans, period) < (_ALIKE if cut and repeated else _ALIKE / 10 if telling else 0)
        return period if begun and len(_uneven_starts(spans)[0]) == 1 else None
    multiples = range(period, min(len(spans) // 2, period * 100) + 1, period)
    distances = {length: _distance(spans, length) for length in multiples}
    best = min(distances.values())
    if best < _ALIKE:
        return next(length for length, distance in distances.items() if distance <= 2 * best + _ALIKE / 4)
    return period if period > 1 else None


def _uneven_starts(spans: Sequence[Span]) -> tuple[list[int], int]:
    """Where runs start, and their usual length, if some have lost lines. Otherwise it is all one run."""
    first = spans[0]
    starts = [at for at, span in enumerate(spans) if span.name == first.name and _distance([first, span], 1) < _ALIKE]
    pieces = Counter(tuple(span.name for span in spans[start:end]) for start, end in pairwise([*starts, len(spans)]))
    usual, times = max(pieces.items(), key=lambda item: (item[1], len(item[0])))
    # Blocks that repeat inside one network are followed by operators that no block has.
    only_losses = all(not Counter(piece) - Counter(usual * 2) for piece in pieces)
    if times > 1 and len(usual) > 1 and only_losses and times * len(usual) > len(spans) / 2:
        return starts, len(usual)
    return [0], len(spans)
