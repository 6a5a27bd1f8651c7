"""The result of `profile` in the terminal: the answer, then the tables."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from nndump.analysis.timing.results import Regression, Timing
from nndump.core.wording import count, some
from nndump.report.profile.figures import amount, duration, percent
from nndump.report.profile.tables import change_table, group_table, layer_detail_table, layer_table, short, whole
from nndump.report.terminal import table, text

_FIGURES = {
    "idle_cycles": "idle cycles",
    "active_share": "NPU active",
    "mac_busy_share": "MAC unit busy",
    "mac_efficiency": "MAC efficiency",
    "bytes_moved": "bytes in the counted beats, at most",
    "bytes_per_second": "bytes/s, at most",
    "cpu_busy_share": "CPU busy",
}


def profile_text(timing: Timing, top: int = 0) -> RenderableType:
    """`top` limits each table to its slowest rows. With 0, all layers are shown in the order in which they ran."""
    lead = _regression(timing, timing.against, top) if timing.against else ()
    parts: list[RenderableType] = [*lead, _headline(timing), *(text(f"  {line}") for line in _findings(timing))]
    for each in _tables(timing, top):
        parts += [text(""), each]
    return Group(*parts)


def _headline(timing: Timing) -> Text:
    runs = timing.profile.runs
    if timing.total is None:
        return text(f"NO TIMES  {count(len(runs), 'run')} ({timing.profile.format})", "bold")
    basis = f"median of {timing.runs:,} runs" if timing.runs > 1 else "1 run"
    if averaged := timing.runs == 1 and runs[-1].totals.get("runs"):
        basis = f"mean of {count(averaged, 'run')}"
    if timing.total.low != timing.total.high:
        basis += f", {duration(timing.total.low, timing.unit)} to {duration(timing.total.high, timing.unit)}"
    scope = f" in {count(len(timing.layers), 'layer')}" if timing.layers else ""
    if len(timing.backends) == 1:
        scope += f" on {timing.backends[0].name}"
    headline = text(duration(timing.total.median, timing.unit) + scope, "bold")
    return headline + text(
        f"  {basis}{', incomplete' if timing.incomplete and timing.layers else ''} ({timing.profile.format})"
    )


def _findings(timing: Timing) -> Iterator[str]:
    unit = timing.unit
    if timing.layers and (slowest := timing.ranked[0]).time and slowest.share:
        name = "the wait for the GPU" if slowest.role == "wait" else short(slowest.label)
        if slowest.guid is None and sum(layer.label == slowest.label for layer in timing.layers) > 1:
            name += f" (layer {slowest.index})"
        yield f"Slowest: {name}, {duration(slowest.time.median, unit)} ({percent(slowest.share)})."
    if timing.total and 0 < timing.sum_of_medians < 0.9 * timing.total.median:
        typical = duration(timing.sum_of_medians, unit)
        yield f"The runs are noisy: the layers' medians add up to only {typical}, and their shares are of that."
    if timing.overhead:
        costs = (
            f"{group.name} {duration(group.time.median, unit)} ({percent(group.share) or '-'})"
            for group in timing.overhead
        )
        yield f"Around compute: {', '.join(costs)}."
    if timing.waiting and all(layer.role != "wait" for layer in timing.layers):
        kernels, waiting = duration(timing.kernel_time, unit), duration(timing.waiting, unit)
        yield f"Kernel time is {kernels}. Copies spend {waiting} waiting for the GPU, which is not counted again."
    yield from _delegation(timing)
    if timing.layers and timing.reported:
        yield f"The source's own total is {duration(timing.reported.median, unit)}."
    if timing.warmup is not None:
        yield f"The first run took {duration(timing.warmup, unit)}, and is set apart as the warm-up."
    if timing.macs:
        rates = {"macs_per_second": "MAC/s", "macs_per_cycle": "MAC/cycle"}
        speeds = "".join(
            f", {amount(timing.derived[key])} {name}" for key, name in rates.items() if key in timing.derived
        )
        counted = "" if timing.joined_by or not timing.layers else ", as the source counts them"
        yield f"{amount(timing.macs)} MACs and {amount(timing.ops) or 'unknown'} ops{counted}{speeds}."
    if timing.profile.runs and (speed := timing.profile.runs[-1].totals.get("images_per_second")):
        yield f"{speed:.4g} images a second."


def _delegation(timing: Timing) -> Iterator[str]:
    if not (delegation := timing.profile.details.get("delegation")) or not timing.layers:
        return
    on_cpu = [layer.type for layer in timing.layers if layer.backend == "CPU"]
    fallback = f"{count(len(on_cpu), 'node')} fell back to the CPU: {some(dict.fromkeys(on_cpu), 8)}"
    partitions = count(len(delegation["partitions"]), "delegate partition")
    yield f"{partitions}; {fallback if on_cpu else 'nothing fell back to the CPU'}."


def _tables(timing: Timing, top: int) -> Iterator[RenderableType]:
    if timing.layers:
        shown = timing.ranked[:top] if top else timing.layers
        rest = len(timing.layers) - len(shown)
        more = [text(f"and {count(rest, 'faster layer')}; --top 0 shows all, in the order of execution", "dim")]
        yield Group(layer_table(shown, timing), *(more if rest else ()))
    for title, groups in (("type", timing.types), ("backend", timing.backends), ("kernel", timing.kernels)):
        if len(groups) > 1 or (groups and title == "kernel"):
            yield group_table(title, groups[: top or None], timing)
    if details := layer_detail_table(timing):
        yield details
    if any("status" in run.details for run in timing.profile.runs):
        yield _inferences(timing)
    if timing.counters:
        yield table(("counter", ">median", "unit"), ((c.name, whole(c.value), c.unit) for c in timing.counters))
    if figures := [_figure(name, value) for name, value in timing.derived.items() if not name.startswith("macs_")]:
        yield table(("derived", ">value"), figures)


def _figure(name: str, value: float) -> tuple[str, str]:
    shown = percent(value) if name.endswith(("share", "efficiency")) else amount(value)
    return _FIGURES.get(name, name.replace("_", " ")), shown


def _inferences(timing: Timing) -> RenderableType:
    rows = []
    for number, run in enumerate(timing.profile.runs):
        status = run.details["status"] + (", timed out" if run.details.get("timed_out") else "")
        sizes = " + ".join(f"{size:,}" for size in run.details["ofm_sizes"])
        rows.append(
            (number, text(status, "red" if run.incomplete else ""), whole(run.reported), sizes, run.details["ofm_file"])
        )
    return table((">inference", "status", ">cycles", "OFM bytes", "OFM file"), rows)


def _regression(timing: Timing, regression: Regression, top: int) -> Iterator[RenderableType]:
    total = regression.total
    if regression.failed:
        word, style = "REGRESSED", "bold red"
    elif regression.incomplete:
        word, style = "INCOMPLETE", "bold yellow"
    elif regression.fail_over is not None:
        word, style = "PASSED", "bold green"
    else:
        word, style = "SLOWER" if total.difference > 0 else "FASTER" if total.difference else "SAME", "bold"
    before, after = (duration(value, timing.unit) for value in (total.before, total.after))
    limit = "" if regression.fail_over is None else f"; the limit is +{regression.fail_over:g}%"
    chance = ", within the spread of the runs" if total.within_spread and total.difference else ""
    baseline = regression.baseline.path or "the baseline"
    yield text(word, style) + text(
        f"  {total.percent or 0:+.1f}%: {after} against {before} in {baseline}{chance}{limit}"
    )
    changed = sorted((change for change in regression.layers if change.difference), key=lambda c: -abs(c.difference))
    if shown := sorted(changed[: top or None], key=lambda change: -change.difference):
        yield from (text(""), change_table(shown, timing))
    yield text("")
