"""A profile against a baseline."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher

from nndump.analysis.timing.npu import like_with_like
from nndump.analysis.timing.results import Change, LayerTime, Regression, Spread, Timing
from nndump.core import NndumpError
from nndump.core.profile import PER_SECOND


def compare(timing: Timing, baseline: Timing, fail_over: float | None) -> Timing:
    """`timing` with its changes since `baseline`, in its own unit."""
    now, then, notes = like_with_like(timing, baseline)
    for side in (now, then):
        if side.total is None or not side.total.high:
            raise NndumpError(f"{side.profile.path or 'the profile'}: holds no time to compare.")
    scale = _scale(now, then)
    # Without layers on one side, only the totals are alike: those that the sources report, if both do.
    bare = not (now.layers and then.layers)
    reported = bare and now.reported and then.reported
    before, after = (side.reported if reported else side.total for side in (then, now))
    total = _change("total", before, after, scale)
    changes = [] if bare else [_change(label, old, new, scale) for label, old, new in _pairs(then.layers, now.layers)]
    regression = Regression(
        baseline.profile,
        total,
        tuple(sorted(changes, key=lambda change: -change.difference)),
        fail_over,
        failed=fail_over is not None and (total.percent or 0) > fail_over,
        incomplete=timing.incomplete or baseline.incomplete,
        npu_only=now is not timing or then is not baseline,
    )
    return replace(
        timing, against=regression, warnings=tuple(dict.fromkeys(timing.warnings + baseline.warnings + notes))
    )


def same_network(one: Timing, other: Timing) -> bool:
    """Whether both compute the same types and shapes, whatever copies and conversions lie between them."""
    first, second = (
        Counter((row.type, row.shape) for row in side.layers if row.role == "compute") for side in (one, other)
    )
    return first == second


def _scale(timing: Timing, baseline: Timing) -> float:
    now, then = timing.profile, baseline.profile
    if timing.unit != baseline.unit and not (timing.unit in PER_SECOND and baseline.unit in PER_SECOND):
        advice = "pass --clock to turn both into time" if timing.timed and baseline.timed else "compare like with like"
        raise NndumpError(f"{now.path} is in {timing.unit} and {then.path} in {baseline.unit}; {advice}.")
    if timing.unit == "cycles" and {now.cycles_of, then.cycles_of} == {"accelerator", "CPU"}:
        raise NndumpError(
            f"{now.path} counts {now.cycles_of} cycles and {then.path} {then.cycles_of} cycles; compare like with like."
        )
    return PER_SECOND.get(timing.unit, 1) / PER_SECOND.get(baseline.unit, 1)


def _pairs(
    before: tuple[LayerTime, ...], after: tuple[LayerTime, ...]
) -> Iterator[tuple[str, Spread | None, Spread | None]]:
    """By order and type, since ids and a workload's name change with the run and the backend."""
    old, new = ([layer for layer in side if layer.time and layer.role != "enclosing"] for side in (before, after))
    same_names = {layer.name for layer in old} == {layer.name for layer in new}
    with_shapes = all(any(layer.shape for layer in side) for side in (old, new))
    old_keys, new_keys = (
        [
            (layer.name if same_names else layer.type or layer.name, layer.shape if with_shapes else None)
            for layer in side
        ]
        for side in (old, new)
    )
    if old_keys == new_keys:
        blocks = [("equal", 0, len(old), 0, len(new))]
    else:
        blocks = list(SequenceMatcher(None, old_keys, new_keys, autojunk=len(old) > 2000).get_opcodes())
    for kind, old_start, old_end, new_start, new_end in blocks:
        gone, come = old[old_start:old_end], new[new_start:new_end]
        if kind == "equal":
            yield from ((_label(now), then.time, now.time) for then, now in zip(gone, come, strict=True))
        else:
            yield from ((_label(layer), layer.time, None) for layer in gone)
            yield from ((_label(layer), None, layer.time) for layer in come)


def _label(layer: LayerTime) -> str:
    return layer.label if layer.guid is not None else f"{layer.label} (layer {layer.index})"


def _change(label: str, old: Spread | None, new: Spread | None, scale: float) -> Change:
    before, after = old.median * scale if old else None, new.median if new else None
    difference = round((after or 0) - (before or 0), 12)
    percent = round(100 * difference / before, 9) if before and after is not None else None
    overlap = bool(old and new and old.low * scale <= new.high and new.low <= old.high * scale)
    return Change(label, before, after, difference, percent, overlap)
