"""The result of `profile` in the terminal: the answer, then the tables."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from nndump.analysis.timing.results import Regression, Timing
from nndump.core.wording import count
from nndump.report.profile.findings import basis, change_in_words, derived_figures, findings, headline
from nndump.report.profile.tables import change_table, group_table, layer_detail_table, layer_table, whole
from nndump.report.terminal import table, text


def profile_text(timing: Timing, top: int = 0) -> RenderableType:
    """`top` limits each table to its slowest rows. With 0, all layers are shown in the order in which they ran."""
    lead = _regression(timing, timing.against, top) if timing.against else ()
    parts: list[RenderableType] = [*lead, _headline(timing), *(text(f"  {line}") for line in findings(timing))]
    for each in _tables(timing, top):
        parts += [text(""), each]
    return Group(*parts)


def _headline(timing: Timing) -> Text:
    if timing.total is None and timing.timed:
        return text(f"NO TIMES  {count(len(timing.profile.runs), 'run')} ({timing.profile.format})", "bold")
    return text(headline(timing), "bold") + text(f"  {basis(timing)} ({timing.profile.format})")


def _tables(timing: Timing, top: int) -> Iterator[RenderableType]:
    if timing.layers:
        shown = timing.ranked[:top] if top else timing.layers
        rest = len(timing.layers) - len(shown)
        lesser = count(rest, "faster layer" if timing.timed else "cheaper layer")
        more = [text(f"and {lesser}; --top 0 shows all, in the order of execution", "dim")]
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
    if figures := derived_figures(timing):
        yield table(("derived", ">value"), figures)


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
    elif timing.profile.estimated != regression.baseline.estimated:
        word, style = "ESTIMATE", "bold"
    elif not timing.timed:
        word, style = "MORE" if total.difference > 0 else "LESS" if total.difference else "SAME", "bold"
    else:
        word, style = "SLOWER" if total.difference > 0 else "FASTER" if total.difference else "SAME", "bold"
    yield text(word, style) + text(f"  {change_in_words(timing, regression)}")
    changed = sorted((change for change in regression.layers if change.difference), key=lambda c: -abs(c.difference))
    if shown := sorted(changed[: top or None], key=lambda change: -change.difference):
        yield from (text(""), change_table(shown, timing))
    yield text("")
