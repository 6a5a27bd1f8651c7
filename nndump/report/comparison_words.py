"""A verdict and its findings in plain sentences."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from nndump.analysis.inheritance import operation
from nndump.analysis.results import (
    Cause,
    Comparison,
    Finding,
    LayerRef,
    LayerResult,
    NetworkResult,
    Role,
    TensorResult,
    Verdict,
)
from nndump.core import Layer, layer_names
from nndump.core.model_file import is_named
from nndump.core.wording import count, numbered, shortened, some, spans
from nndump.ops import traits

_MOST_CANDIDATES = 5
_SHORTEST_NAME = 12


def subject(result: NetworkResult) -> str:
    """`network 1 (the reference's 0), requests 1-3`."""
    parts = []
    if result.candidate:
        renamed = result.reference and result.reference.id != result.candidate.id
        theirs = f" (the reference's {result.reference.id})" if result.reference and renamed else ""
        driver = f" ({result.candidate.driver})" if result.candidate.driver else ""
        parts.append(f"network {result.candidate.id}{driver}{theirs}")
        parts += [result.candidate.label] if is_named(result.candidate.signature) else []
    elif names := list(dict.fromkeys(tensor.name for tensor in result.tensors)):
        parts.append(names[0] if len(names) == 1 else count(len(names), "layer" if result.layers else "tensor"))
    parts.append(request_words((tensor.request for tensor in result.tensors), result))
    return ", ".join(filter(None, parts))


def request_words(numbers: Iterable[int | None], result: NetworkResult) -> str:
    known = {number for number in numbers if number is not None}
    noun = ("request" if result.candidate else "iteration") + "s" * (len(known) > 1)
    return f"{noun} {some(spans(known), 6)}" if known else ""


def layer_name(ref: LayerRef) -> str:
    """`Convolution2d #29 "stem"`."""
    if ref.candidate and ref.candidate.operator is None and ref.operator is not None:
        return f"{ref.candidate.label}, operator {ref.operator} of the .tflite"
    if ref.candidate:
        return ref.candidate.label
    if ref.reference:
        return f"the reference's {ref.reference.label}"
    guid = ref.reference_guid if ref.candidate_guid is None else ref.candidate_guid
    parts = [
        ref.type or "layer",
        "" if guid is None else f"#{guid}",
        f'"{layer_names.short_name(ref.name)}"' if ref.name else "",
    ]
    return " ".join(filter(None, parts))


def cell_name(ref: LayerRef, slot: int, most: int) -> str:
    """For a table: at most this long, if cutting the layer's own name will do. Its type and number stay whole."""
    kind, quote, name = layer_name(ref).removeprefix("layer ").partition('"')
    suffix = f" slot {slot}" if slot else ""
    return kind + quote + shortened(name, max(most - len(kind + quote + suffix), _SHORTEST_NAME)) + suffix


def _traits(layer: Layer | None) -> str:
    """What tells an unnamed layer from its neighbours: ` (1x1, 8 channels, CpuRef)`."""
    if layer is None:
        return ""
    kernel, words = layer.weights.get("weights"), [layer.params.get("function") or layer.params.get("operation")]
    if kernel and len(kernel.shape) == 4:
        channels = kernel.shape[traits(layer).channel_axis]
        words += [f"{kernel.shape[1]}x{kernel.shape[2]}", count(channels, "channel")]
    elif layer.outputs:
        words.append(layer.outputs[0].shape_text)
    listed = ", ".join(filter(None, [*words, layer.backend]))
    return f" ({listed})" if listed else ""


def blamed(finding: Finding) -> LayerRef | None:
    """The layer to name. Outputs in another order are the fault of no one of them."""
    return None if finding.cause is Cause.OUTPUT_ORDER else finding.layer


def statement(finding: Finding) -> str:
    """Where, and what."""
    evidence = finding.evidence.rstrip(".")
    if layer := blamed(finding):
        sentence = f"{layer_name(layer)}{_traits(layer.candidate or layer.reference)}: {evidence}"
    else:
        sentence = f"the inputs already differ: {evidence}" if finding.cause is Cause.INPUT else evidence
    return f"{capitalized(sentence)}."


def details(finding: Finding, result: NetworkResult, *, verbose: bool) -> Iterator[str]:
    """The proof and the reach of a finding, a sentence at a time."""
    yield from _proof(finding)
    yield from _reach(finding, result)
    yield from _namesake(finding, result)
    everywhere = {tensor.request for tensor in result.tensors} - {0} <= set(finding.requests)
    if not everywhere and (which := request_words(finding.requests, result)):
        yield f"Seen in {which}."
    shown = finding.candidates if verbose else finding.candidates[:_MOST_CANDIDATES]
    yield from (f"- {statement(other)}" for other in shown)
    if len(shown) < len(finding.candidates):
        yield f"- and {len(finding.candidates) - len(shown):,} more, which --verbose lists."


def places(findings: Sequence[Finding]) -> str:
    """`operators 3, 7`, for findings of `debug`."""
    named = (one.layer.operator if one.layer else None for one in findings)
    pairs = zip(findings, named, strict=True)
    return numbered("operator", (one.operators[-1] if number is None else number for one, number in pairs))


def same_bug(others: Sequence[Finding], *, verbose: bool) -> Iterator[str]:
    """The further findings of one bug."""
    if others:
        yield f"The same bug is in {places(others)}."
    if verbose:
        yield from (f"- {statement(other)}" for other in others)


def told_earlier(findings: Sequence[Finding], result: NetworkResult, comparison: Comparison) -> str:
    """All that there is to say of one bug's findings, if an earlier signature has that bug too."""
    before = takewhile(lambda network: network is not result, comparison.networks)
    bug = findings[0].bug
    earlier = next((other for network in before for other in network.findings if bug and other.bug == bug), None)
    return f'The bug of {places([earlier])} of "{earlier.signature}" is in {places(findings)} too.' if earlier else ""


def _proof(finding: Finding) -> Iterator[str]:
    before, alone, together = finding.error_before, finding.error_after, finding.error_after_all
    if before is None or not math.isfinite(before) or finding.cause in (Cause.NON_FINITE, Cause.OVERFLOW):
        return
    error, size = f"the largest error{_site(finding)}", amount(before, finding.unit)
    if together is not None and together < before:
        undone = "both faults" if finding.faults_in_error == 2 else f"all {finding.faults_in_error:,} faults"
        left = "" if alone is None else f" With only this one undone, it is {amount(alone, finding.unit)}."
        yield f"With {undone} undone, {error} falls from {size} to {figure(together)}.{left}"
    elif alone is not None and alone < before:
        yield f"With that undone, {error} falls from {size} to {figure(alone)}."
    else:
        yield f"{capitalized(error)} is {size}."


def _site(finding: Finding) -> str:
    """Which tensor a finding's figures are of. A layer's error is measured from its own inputs."""
    site = finding.error_in
    if site is None:
        return ""
    if site.name:
        return f" in {site.name}"
    if site.layer is None:
        return " in its output"
    output = f"output {site.slot}" if len(site.layer.outputs) > 1 else "the output"
    sides = (finding.layer.candidate, finding.layer.reference) if finding.layer else ()
    if operation(site.layer) in [operation(layer) for layer in sides if layer]:
        return f" that it adds to {output}" if len(site.layer.outputs) > 1 else " that it adds"
    return (
        f" that it adds to {output} of {site.layer.label}" if finding.layer else f" in {output} of {site.layer.label}"
    )


def _of_its_bug(finding: Finding, result: NetworkResult) -> list[LayerRef | None]:
    return [other.layer for other in result.findings if finding.bug and other.bug == finding.bug]


def _reach(finding: Finding, result: NetworkResult) -> Iterator[str]:
    later = [layer for layer in finding.later_faults if layer not in _of_its_bug(finding, result)]
    if later:
        own = "has a fault of its own" if len(later) == 1 else "have faults of their own"
        yield f"After it, {some(map(layer_name, later))} {own}."
    if not finding.inherited or result.of_models:
        return
    many = finding.inherited > 1
    layers = f"The {'other ' * bool(later)}{f'{finding.inherited:,} layers' if many else 'layer'} after it"
    if not result.layers:
        yield f"{layers} {'were' if many else 'was'} not measured."
    else:
        yield f"{layers} only {'inherit' if many else 'inherits'} {'error' if later else 'the error'}."


def _namesake(finding: Finding, result: NetworkResult) -> Iterator[str]:
    """Each side numbers its own layers, so the number of a missing one is often that of another in the candidate."""
    missing = finding.layer.reference if finding.layer and not finding.layer.candidate else None
    graph = result.candidate and result.candidate.graph
    if missing and missing.number is not None and any(layer.number == missing.number for layer in graph or ()):
        yield f"The candidate's #{missing.number} is another layer."


def short_name(finding: Finding) -> str:
    """Where an error comes from, for a table's cell: `#29`, `the missing layer` or `the input`."""
    ref = finding.layer
    if ref is None:
        return "the input"
    if finding.cause is Cause.MISSING_LAYER and not ref.candidate:
        return "the missing layer"
    layer = ref.candidate or ref.reference
    number = layer.number if layer else ref.candidate_guid
    return layer_name(ref) if number is None else f"#{number}"


def inheritance(origins: Iterable[Finding]) -> str:
    """`inherits from #29`."""
    return f"inherits from {some(dict.fromkeys(map(short_name, origins)))}"


def layer_status(row: LayerResult) -> str:
    """A layer's verdict is about its own error. This also tells a layer that holds others' error from a clean one."""
    has_own_fault = row.verdict is Verdict.DIFFERENT and row.local_error is not None
    if row.inherits_from and not has_own_fault:
        return inheritance(row.inherits_from)
    if row.verdict is Verdict.SAME and row.local_error is not None and (row.accumulated_error or 0) > row.local_error:
        return "computes exactly"
    return row.verdict


def tensor_notes(row: TensorResult) -> Iterator[str]:
    """What a tensor's figures do not show, as clauses."""
    if row.note:
        yield row.note
    if row.clipped:
        yield "values outside the quantized range were clipped to it before they were compared"
    if not (metrics := row.metrics):
        return
    if metrics.missing and not row.note:
        yield f"{metrics.missing:,} of {metrics.missing + metrics.compared:,} values are missing"
    theirs = _non_finite(metrics.reference_nan, metrics.reference_inf)
    ours = _non_finite(metrics.candidate_nan, metrics.candidate_inf)
    sides = {"on both sides": ours} if ours == theirs else {"in the reference": theirs, "in the candidate": ours}
    yield from (f"{side}, {words}" for side, words in sides.items() if words)
    if metrics.top_1_agrees is False:
        yield "the top class differs"


def _non_finite(nan: int, inf: int) -> str:
    return " and ".join(f"{number:,} {kind}" for number, kind in ((nan, "NaN"), (inf, "infinite")) if number)


def decided_by(result: NetworkResult) -> str:
    """Empty where no rule decided."""
    if not result.rule or result.verdict not in (Verdict.NOISE, Verdict.DIFFERENT):
        return ""
    would_pass = f" It would pass with --atol {_rounded_up(result.passing_atol)}." if result.passing_atol else ""
    return f"Decided by {result.rule.rstrip('.')}.{would_pass}"


def _rounded_up(value: float) -> str:
    return next(words for factor in (1, 1.001, 1.004, 1.011) if float(words := figure(value * factor)) >= value)


def capitalized(words: str) -> str:
    """A composite's name, such as odml.rms_norm, stays as the model has it."""
    is_a_name = "." in words.partition(" ")[0].rstrip(".")
    return words if is_a_name else words[:1].upper() + words[1:]


def reassurance(result: NetworkResult) -> str:
    """What to say when there is no finding."""
    verdicts = Counter(tensor.verdict for tensor in result.tensors)
    compared = verdicts[Verdict.SAME] + verdicts[Verdict.NOISE]
    if not result.verdict.exit_code and (spoiled := _not_finite(result)):
        measured = (row.metrics for row in result.tensors if row.metrics)
        if result.reference and any(one.reference_nan + one.reference_inf for one in measured):
            return f"The two sides agree, but both have NaN or infinity in {spoiled}."
        return f"The outputs follow from the network, but there is NaN or infinity in {spoiled}."
    if result.verdict is Verdict.SAME:
        what = {1: "The values are", 2: "Both tensors are"}.get(compared, f"All {compared:,} tensors are")
        if result.candidate and not result.reference:
            model = result.candidate.model_path
            replay = f"a replay of {model.name}" if model else "a replay of the network"
            return f"{what} equal to {replay}, to the digits that the files keep."
        return f"{what} equal, to the digits that the files keep."
    if result.verdict is Verdict.NOISE:
        if result.replayed:
            return "The differences are no more than rounding explains."
        return "The differences are within the tolerance."
    if result.verdict is Verdict.DIFFERENT:
        return f"{verdicts[Verdict.DIFFERENT]:,} of {count(len(result.tensors), 'tensor')} exceed the tolerance."
    if result.disputed:
        return "The values differ from replay, but replay is itself in doubt, so the device is not accused."
    if doubts := [tensor for tensor in result.tensors if tensor.doubtful]:
        names = some(dict.fromkeys(tensor.name for tensor in doubts))
        return f"In {names}, {doubts[0].note}. These files cannot show whether that is rounding or a fault."
    partly = any(tensor.metrics and tensor.metrics.compared for tensor in result.tensors)
    found = "No difference was found in what could be compared" if partly else "Nothing could be compared"
    if gaps := verdicts[Verdict.INCOMPLETE]:
        return f"{found}; {gaps:,} of {count(len(result.tensors), 'tensor')} {'lacks' if gaps == 1 else 'lack'} data."
    return f"{found}."


def _not_finite(result: NetworkResult) -> str:
    """The outputs of a network that hold NaN or infinity."""
    rows = [row for row in result.tensors if row.role is Role.OUTPUT]
    spoiled = (row.name for row in rows if row.metrics and row.metrics.candidate_nan + row.metrics.candidate_inf)
    return some(dict.fromkeys(spoiled))


def figure(value: float | None) -> str:
    """Three significant digits, and whole numbers whole."""
    if value is None:
        return ""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def amount(value: float, unit: str) -> str:
    return figure(value) if unit == "real" else f"{figure(value)} {'step' if value == 1 else 'steps'}"
