"""The results of `conform` and `avoid`, in words and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nndump.analysis.conform.bug_file import KIND, NAME, bug_json
from nndump.analysis.conform.conditions import either
from nndump.analysis.conform.results import Avoidance, Bug, Conformance, Hit, Support, type_order
from nndump.analysis.debugging.results import Diagnosis
from nndump.core.wording import count, some
from nndump.report.comparison_json import finding_json
from nndump.report.privacy import Privacy

if TYPE_CHECKING:
    from rich.console import RenderableType

_TALLIES = {
    "passed": "passed",
    "failed": "failed",
    "declined": "declined",
    "on_cpu": "on the CPU",
    "undecided": "undecided",
}
_STYLES = {0: "bold green", 1: "bold red", 2: "bold yellow"}
_MOST_NAMED = 6


def privacy_of(result: Conformance) -> Privacy:
    given = Diagnosis("conform", None, None, device=result.device, device_options=result.device_options)
    return Privacy.of(replace(given, secrets=result.secrets, emulator=result.emulator))


def conformance_json(result: Conformance, privacy: Privacy | None = None) -> dict[str, object]:
    """With `privacy`, as a file that goes to others: its paths start from its own folder."""
    if privacy:
        result = replace(
            result,
            device=privacy.device,
            bugs=tuple(_private(bug, privacy) for bug in result.bugs),
            warnings=tuple(map(privacy.scrub, result.warnings)),
            unjudged=tuple(each._replace(why=privacy.scrub(each.why)) for each in result.unjudged),
        )
    return {
        "kind": KIND,
        "verdict": result.verdict,
        "device": result.device,
        "complete": not result.stopped,
        "seed": result.seed,
        "runs": result.runs,
        "cases": result.cases,
        "bugs": [bug_json(bug) for bug in result.bugs],
        "mended": [bug_json(bug) for bug in result.mended],
        "untested": [bug_json(bug) for bug in result.untested],
        "support": [
            {**row.unit._asdict(), "format": row.format, **{name: getattr(row, name) for name in _TALLIES}}
            for row in result.support
        ],
        "unjudged": [each._asdict() for each in result.unjudged],
        "warnings": result.warnings,
    }


def _private(bug: Bug, privacy: Privacy) -> Bug:
    return replace(bug, evidence=privacy.scrub(bug.evidence), reproducer=bug.reproducer and Path(bug.reproducer.name))


def headline(result: Conformance) -> str:
    found = count(len(result.bugs), "bug") if result.bugs else "no bug"
    if result.against:
        found += f" ({sum(bool(bug.new) for bug in result.bugs)} new, {len(result.mended)} mended)"
    return f"{result.device}: {found} in {count(result.cases, 'case')}"


def subject_of(bug: Bug, result: Conformance) -> str:
    """`Convolution2d in int8`."""
    form = f", as {bug.format}" if len({row.format for row in result.support}) > 1 else ""
    if len(bug.operators) <= _MOST_NAMED:
        return f"{bug.title}{form}"
    return f"{some(bug.operators, _MOST_NAMED)} in {either(bug.types, 'and')}{form}"


def sentence(bug: Bug) -> str:
    """What follows its subject."""
    condition = bug.condition
    if 4 * bug.exceptions > bug.cases:
        condition = "in some cases" if condition == "always" else f"{condition}, in some cases"
    return f"{condition}: {bug.evidence.rstrip('.')}."


def proof(bug: Bug) -> str:
    words = f"{count(bug.cases, 'such case')} failed"
    words += f" and {bug.exceptions:,} passed" if bug.exceptions else ""
    words += f"; {count(bug.counterparts, 'other')} passed." if bug.counterparts else "."
    return words + (f" Rewrite: {bug.rewrites[0].words}." if bug.rewrites else " No rewrite was found.")


def tally(rows: Sequence[Support]) -> str:
    sums = {words: sum(getattr(row, name) for row in rows) for name, words in _TALLIES.items()}
    return ", ".join(f"{number:,} {words}" for words, number in sums.items() if number)


def support_grid(result: Conformance) -> tuple[list[str], dict[str, list[Support | None]]]:
    """The types, and for each operator its row in each of them."""
    dtypes = sorted({row.unit.dtype for row in result.support}, key=type_order)
    has_several = len({row.format for row in result.support}) > 1
    grid: dict[str, list[Support | None]] = {}
    for row in result.support:
        title = f"{row.unit.title} ({row.format})" if has_several else row.unit.title
        grid.setdefault(title, [None] * len(dtypes))[dtypes.index(row.unit.dtype)] = row
    return dtypes, grid


def summary_rows(result: Conformance) -> Iterator[tuple[str, str]]:
    for label, bugs in (("Mended", result.mended), ("Not retested", result.untested)):
        yield from ((label, f"{subject_of(bug, result)}, {sentence(bug)}") for bug in bugs)
    yield "Cases", f"{tally(result.support) or 'none'}; {count(result.runs, 'run')} of the device."
    yield from (("Not judged", str(each)) for each in result.unjudged)
    if result.output:
        yield "Files", f"{result.output / NAME}, and beside it a reproducer of each bug and the device's own errors."


def next_step(result: Conformance) -> tuple[str, str] | None:
    if result.output and result.bugs and not result.stopped:
        return "See whether they touch your model:", f"nndump avoid MODEL --bugs {result.output / NAME}"
    return None


def conformance_text(result: Conformance, *, verbose: bool) -> "RenderableType":
    from rich.console import Group

    from nndump.report.terminal import labelled, table, text

    verdict = result.verdict
    parts: list[RenderableType] = [text(verdict.upper(), _STYLES[verdict.exit_code]) + text(f"  {headline(result)}")]
    for bug in result.bugs:
        mark = "" if bug.new is None else "New: " if bug.new else "Known: "
        parts.append(text(f"  {mark}{subject_of(bug, result)}", "bold") + text(f", {sentence(bug)}"))
        parts.append(text(f"    {proof(bug)}" + (f" See {bug.reproducer}." if bug.reproducer else ""), "dim"))
    rows = list(summary_rows(result))
    if result.stopped and result.output:
        rows.append(("Next", "The same command resumes the run."))
    elif step := next_step(result):
        rows.append(("Next", " ".join(step)))
    elif result.bugs:
        rows.append(("Next", "Add -o DIR for reproducers, and for the bugs.json that `nndump avoid` takes."))
    parts += ["", labelled(rows)]
    if verbose:
        dtypes, grid = support_grid(result)
        cells = ([title, *(row and tally([row]) for row in own)] for title, own in grid.items())
        parts += ["", table(["Operator", *dtypes], cells)]
    return Group(*parts)


def avoidance_json(result: Avoidance) -> dict[str, object]:
    return {
        "device": result.device,
        "operators": result.operators,
        "findings": [
            {
                **finding_json(hit.finding),
                "bugs": [bug.name for bug in hit.bugs],
                "rewrite": hit.rewrite and hit.rewrite.words,
            }
            for hit in result.hits
        ],
        "remaining": result.remaining,
        "workaround": result.workaround,
        "warnings": result.warnings,
    }


def avoidance_text(result: Avoidance) -> "RenderableType":
    from rich.console import Group

    from nndump.report.comparison_words import layer_name
    from nndump.report.terminal import labelled, text

    badge, words = avoidance_headline(result)
    parts: list[RenderableType] = [text(badge.upper(), _STYLES[result.exit_code]) + text(f"  {words}")]
    for hit in result.hits:
        finding = hit.finding
        assert finding.layer is not None
        where = f" in {finding.signature}" if len({each.finding.signature for each in result.hits}) > 1 else ""
        parts.append(text(f"  {layer_name(finding.layer)}{where}", "bold") + text(f": {finding.evidence.rstrip('.')}."))
        parts += [text(f"    {words}", "dim") for words in hit_details(hit, result)]
    return Group(*parts, "", labelled(avoidance_rows(result)))


def avoidance_headline(result: Avoidance) -> tuple[str, str]:
    """A word or two, and the sentence that follows them."""
    badge = "affected" if result.remaining else "rewritten" if result.hits else "none found"
    share = f"{len(result.hits) or 'none'} of {count(result.operators, 'operator')}"
    return badge, f"{share} would meet a known bug of {result.device}"


def hit_details(hit: Hit, result: Avoidance) -> Iterator[str]:
    if others := [bug.name for bug in hit.bugs[1:]]:
        yield f"It also meets that of {either(others, 'and')}."
    if result.was_to_write:
        yield f"Now {hit.rewrite.words}." if hit.rewrite else "No confirmed rewrite applies."


def avoidance_rows(result: Avoidance) -> list[tuple[str, str]]:
    rows = [("Not shown", "Whether the model is right: the device may have other bugs. `nndump debug` runs it there.")]
    if result.workaround:
        left = f"{count(result.remaining, 'operator')} in it still would" if result.remaining else "none in it would"
        rows.insert(
            0, ("Wrote", f"{result.workaround}; {left}." if result.hits else f"{result.workaround}, unchanged.")
        )
    elif result.was_to_write:
        rows.insert(0, ("Wrote", "Nothing, since no operator could be rewritten."))
    elif any(bug.rewrites for hit in result.hits for bug in hit.bugs):
        rows.append(("Next", "Add -o FILE to write the model with the rewrites that were confirmed on the device."))
    return rows
