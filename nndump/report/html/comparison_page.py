"""The page of `diff` and `check`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nndump.analysis.results import Cause, Comparison, Finding, Verdict
from nndump.analysis.timing.results import Timing
from nndump.report.comparison_words import blamed, cell_name, details, layer_name, statement
from nndump.report.html.network_bench import NetworkBench, by_severity
from nndump.report.html.parts import Cell, Claim, Listing, Page, Section, Target, filled
from nndump.report.html.timing_parts import add_times, timing_section
from nndump.report.html.values import add_details
from nndump.report.html.views import tensor_figures
from nndump.report.next_step import next_step
from nndump.report.plain_text import headline
from nndump.report.quantization_loss import COLUMNS, LEGEND, loss_cells, loss_scope, loss_summary

_STRUCTURAL = (Cause.PARAMETERS, Cause.WIRING, Cause.LAYOUT, Cause.WEIGHT_LAYOUT, Cause.SHIFT, Cause.STALE)
# The first group is kept: an index, a shape, a guid or a position.
_NUMBER = re.compile(
    r"(\[[\d, ]*\]|#\d+|\b(?:channel|axis|request|layer|index) \d+)|(?<![\w.])[-+]?\d(?:[\d,.]*\d)?(?:e[-+]?\d+)?(?!\w)"
)
_FIGURES = ("Largest error", "Mismatches", "SQNR", "Cosine", "Top k", "Not finite", "Missing")


def comparison_page(
    comparison: Comparison, timings: Mapping[int, Timing], warnings: Sequence[str], *, values: bool
) -> Page:
    """`timings` are keyed by position in `comparison.networks`, and `warnings` are added to the comparison's."""
    networks = [NetworkBench(index, network, values) for index, network in enumerate(comparison.networks)]
    unreadable = add_details([wanted for network in networks for wanted in network.wanted])
    findings = [
        _claim(finding if values else _without_values(finding), each, len(networks) > 1)
        for each in networks
        for finding in each.network.findings
    ]
    sections = [_tensors(networks)] if comparison.tensors else []
    sections += filter(None, map(_quantization_loss, networks))
    for index, timing in timings.items():
        each = networks[index]
        title = f"Profile of {each.name.lower()}" if len(networks) > 1 else "Profile"
        keys = add_times(each.items, timing, each.network.graph)
        sections.append(timing_section(timing, f"profile-{index}", title, index, keys))
    verdicts = [network.verdict for network in comparison.networks]
    decided = [network for network in comparison.networks if network.verdict in (Verdict.NOISE, Verdict.DIFFERENT)]
    rules = dict.fromkeys(network.rule for network in decided if network.rule)
    return Page(
        comparison.command,
        filled(("reference", comparison.reference), ("candidate", comparison.candidate)),
        comparison.verdict,
        comparison.verdict,
        headline(comparison),
        "error",
        findings,
        [*(f"Decided by {rule.rstrip('.')}." for rule in rules), *(next_step(comparison) or ())],
        [each.bench() for each in networks] if any(each.items for each in networks) else [],
        verdicts.index(Verdict.worst(verdicts)) if verdicts else 0,
        sections,
        list(dict.fromkeys([*comparison.warnings, *warnings, *unreadable])),
    )


def _without_values(finding: Finding) -> Finding:
    """Evidence may quote an element, as in `bias at [2] is 0, not 0.001`."""
    evidence = (
        finding.evidence
        if finding.cause in _STRUCTURAL
        else _NUMBER.sub(lambda match: match[1] or "…", finding.evidence)
    )
    return replace(finding, evidence=evidence, candidates=tuple(map(_without_values, finding.candidates)))


def _claim(finding: Finding, network: NetworkBench, several: bool) -> Claim:
    words, link = statement(finding), None
    if layer := blamed(finding):
        split = len(layer_name(layer))
        link, words = Cell(words[:split], Target(network.index, network.item(layer)["key"])), words[split:]
    proof = details(replace(finding, candidates=()), network.network, verbose=False)
    return Claim(
        link,
        words,
        finding.cause,
        " ".join([*proof, *([f"In {network.name.lower()}."] if several else [])]),
        [_claim(other, network, several=False) for other in finding.candidates],
    )


def _quantization_loss(bench: NetworkBench) -> Section | None:
    if not (loss := bench.network.quantization_loss):
        return None
    rows: list[list[str | Cell]] = [
        [Cell(cell_name(row.layer, row.slot, 80), Target(bench.index, bench.item(row.layer)["key"])), *loss_cells(row)]
        for row in loss.layers
    ]
    listing = Listing.of(loss_summary(loss), COLUMNS, rows)
    listing = replace(listing, note=f"{LEGEND} {listing.note}".strip())
    return Section(f"quantization-{bench.index}", "Quantization loss", loss_scope(loss), [listing])


def _tensors(networks: Sequence[NetworkBench]) -> Section:
    tensors = [(each, tensor) for each in networks for tensor in each.network.tensors]
    rows: list[list[str | Cell]] = [
        [
            Cell(tensor.name, each.targets.get(id(tensor))),
            "" if tensor.network is None or len(networks) < 2 else str(tensor.network),
            "" if tensor.request is None else str(tensor.request),
            Cell(tensor.verdict, verdict=tensor.verdict),
            *(tensor_figures(tensor).get(name, "") for name in _FIGURES),
            tensor.note,
        ]
        for each, tensor in sorted(tensors, key=lambda pair: by_severity(pair[1]))
    ]
    columns = ("Tensor", "Network", "Request", "Verdict", *(f">{name}" for name in _FIGURES), "Note")
    return Section("tensors", "Tensors", "the worst first, in real units", [Listing.of("", columns, rows)])
