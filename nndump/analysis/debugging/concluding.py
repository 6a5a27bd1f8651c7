"""From what locating found on every input to the evidence for a verdict, with the record of what was not judged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nndump.analysis import pipeline
from nndump.analysis.debugging.accusing import objection
from nndump.analysis.debugging.cutting import PieceRunner
from nndump.analysis.debugging.experiments import DeviceRunner, Outcome, cause_of, held
from nndump.analysis.debugging.explaining import VARIES
from nndump.analysis.debugging.exposing import WRITES_STATE
from nndump.analysis.debugging.knowledge import Status
from nndump.analysis.debugging.locating import Locator
from nndump.analysis.debugging.values import expected_in_order, identical
from nndump.analysis.evidence import (
    Agreement,
    Cause,
    Evidence,
    Finding,
    Measured,
    MeasuredLayer,
    TensorKey,
    culprit,
    is_explained,
    remark,
    right_beside_wrong,
)
from nndump.analysis.locate.disputes import withdrawn
from nndump.analysis.record import Entry, Record
from nndump.analysis.search.explain import with_reach
from nndump.analysis.search.search import Budget
from nndump.analysis.tensors.metrics import measure
from nndump.analysis.trials.state import THE_STATE
from nndump.core import Network, NndumpError, Request
from nndump.core.capture import CARRIED
from nndump.core.wording import numbered
from nndump.devices import Where
from nndump.formats.editor import Editor
from nndump.ops.work import shortfall
from nndump.replay.state import has_state

Locators = Mapping[int, Locator]  # By request.
Reasons = Iterator[tuple[Entry, str]]

_MIXUPS = (Cause.OUTPUT_ORDER, Cause.STALE)


def gathered(runner: DeviceRunner, editor: Editor, locators: Locators, findings: Sequence[Finding]) -> Evidence:
    """As `check` would judge the outputs beside the layer values, with the findings that the device confirmed."""
    graph, cutters = editor.graph, [locator.cutter for locator in locators.values()]
    observed = [replace(locator.observed, number=number) for number, locator in locators.items()]
    evidence = runner.judge.evidence(graph, observed, search=False)
    if not findings and evidence.findings and not any(cutter.whole.failed for cutter in cutters):
        # The values were gathered from several models, and need not follow from each other.
        evidence = runner.judge.evidence(graph, [replace(each, layers={}) for each in observed], search=False)
    record = _with_operators(evidence.record, editor, cutters)
    if not findings and (excuse := _excuse(cutters)):
        evidence = withdrawn(evidence)
        record = record.not_judged([(Entry("the model"), excuse)])
    elif not findings:
        findings = [with_reach(finding, graph) for finding in _unlocated(evidence, locators)]
    # Beside a finding, the remarks are of the search that was left out here.
    gaps = [gap for gap in evidence.gaps if gap.blocking or not findings]
    gaps = [gap for gap in gaps if gap.blocking or gap.what != THE_STATE]  # These runs each began afresh, by design.
    gaps += map(remark, _remarks(runner, cutters))
    blamed = {editor.position_of(layer) for layer in map(culprit, findings) if layer} - {None}
    right = set(editor.operators).intersection(*(cutter.known.having(Status.RIGHT) for cutter in cutters))
    positions = (row.layer.candidate and editor.position_of(row.layer.candidate) for row in evidence.layers)
    layers = tuple(
        _cleared(row) if findings and position in right - blamed else replace(row, blamed=position in blamed)
        for row, position in zip(evidence.layers, positions, strict=True)
    )
    spared = right_beside_wrong(list(_unedited_outputs(locators)))
    findings = [replace(finding, spared=spared) for finding in findings]
    return replace(evidence, findings=tuple(findings), gaps=tuple(gaps), layers=layers, record=record)


def _cleared(row: MeasuredLayer) -> MeasuredLayer:
    """For an operator that was right on the inputs that it had. Those shown beside it may be from another run."""
    row = replace(row, blamed=False, by_request=tuple(map(_cleared, row.by_request)))
    return replace(row, agreement=Agreement(unequal=True), local_error=None) if row.agreement.exceeds else row


def _unedited_outputs(locators: Locators) -> Iterator[tuple[TensorKey, Measured]]:
    """As they were judged from the model's inputs alone. Beside layer values, even a wrong one follows from those."""
    for number, locator in locators.items():
        if not (whole := locator.cutter.whole).error:
            yield from ((key._replace(request=number), one) for key, one in whole.evidence.by_replay.items())


def as_carried(evidence: Evidence, runner: DeviceRunner, in_order: Sequence[Outcome]) -> Evidence:
    """With the outputs of the requests on one loaded model, against those of a state that is carried."""
    graph, observed = in_order[0].graph, [outcome.observed for outcome in in_order]
    judged = replace(runner.judge, state=CARRIED).evidence(graph, observed, search=False)
    expected, outputs = expected_in_order(graph, [each.inputs for each in observed]), dict(judged.by_replay)
    for key, measured in outputs.items():
        # Replay follows a device that loses its state, which leaves no error in the figures.
        if key.request and key.position is not None and measured.agreement.exceeds and expected[key.request - 1]:
            right, given = expected[key.request - 1][key.position], observed[key.request - 1].outputs[key.position]
            if right.shape == given.shape:
                metrics = measure(right.real, given.real, right.info.step or 0.0, right.info.step)
                outputs[key] = replace(measured, metrics=metrics, reference=held("Output", right), note="")
    return replace(evidence, candidate=judged.candidate, by_replay=outputs)


def _with_operators(record: Record, editor: Editor, cutters: Sequence[PieceRunner]) -> Record:
    for cutter in cutters:
        # What only writes state is judged with the state, or not at all.
        left = [(position, why) for position, why in cutter.known.unjudged() if why != WRITES_STATE]
        record = record.not_judged((_entry(editor, position), why) for position, why in left)
        record = record.not_judged(cutter.known.doubts)
    return record


def _entry(editor: Editor, position: int) -> Entry:
    return Entry("operator" if editor.main_layer(position).operator else "layer", position)


def _excuse(cutters: Sequence[PieceRunner]) -> str | None:
    """Why the unedited model's failure does not speak against the device, if no operator was accused of it."""
    failed = [cutter for cutter in cutters if cutter.whole.failed]
    if not failed or any(cutter.varies for cutter in cutters):
        return None
    cutter, seen = failed[0], failed[0].whole.observed
    if excused := cutter.known.having(Status.EXCUSED):
        return f"it fails on the device, which {numbered('operator', excused)} may account for"
    return objection(cutter.runner, cutter.editor.path, cutter.editor.graph, seen.inputs, cutter.whole.given)


def _unlocated(evidence: Evidence, locators: Locators) -> list[Finding]:
    """If the model fails, and no piece of it does."""
    cutters = [locator.cutter for locator in locators.values()]
    for copied in filter(None, (locator.miscopied for locator in locators.values())):
        seen = copied.result.findings[0]
        cause, how = (seen.cause, f": {seen.evidence}") if is_explained(seen) else (Cause.UNKNOWN, "")
        return [Finding(cause, f"tensors are spoiled on their way in or out, even by a mere copy{how}")]
    if mixups := [finding for finding in evidence.findings if finding.cause in _MIXUPS]:
        return mixups
    for whole in (locator.cutter.whole for locator in locators.values() if locator.is_misstored):
        copy = "but not in a copy that is written anew, with a name of its own for each tensor and subgraph"
        if whole.error:
            return [
                Finding(cause_of(whole.error), f"{whole.error}; that is so in this file, {copy}", log=whole.error.log)
            ]
        return [Finding(Cause.UNKNOWN, f"the output is wrong in this file, {copy}")]
    for cutter in cutters:
        if error := cutter.whole.error:
            if cause_of(error) is Cause.CRASH:
                cutter.runner.check_device()
            where = "though not in every run" if cutter.varies else "but on no piece of it"
            return [Finding(cause_of(error), f"{error}, {where}", log=error.log)]
        if cutter.varies:
            return [Finding(Cause.UNSTABLE, f"{VARIES}; --repeat may catch the layer")]
    if evidence.findings or any(cutter.whole.wrong for cutter in cutters):
        return [Finding(Cause.UNKNOWN, "the output is wrong, but no piece of the model was seen to fail")]
    return []


def _remarks(runner: DeviceRunner, cutters: Sequence[PieceRunner]) -> Iterator[str]:
    if (placement := cutters[0].whole.placement).where is Where.PARTLY:
        yield f"{placement}; what ran there says nothing about {runner.device.name}."
    words = {
        Status.SHOWN_WRONGLY: "looked wrong with every tensor exposed, but not otherwise",
        Status.HARMLESS: "gave infinity for values that float16 cannot hold, which did the outputs no harm",
    }
    for status, what in words.items():
        if positions := {position for cutter in cutters for position in cutter.known.having(status)}:
            yield f"{numbered('operator', positions)} {what}."


def out_of_reach(editor: Editor, locators: Locators) -> Reasons:
    """The parts of the model that no run of it tested."""
    for locator in locators.values():
        if why := shortfall(locator.cutter.whole.placement, editor.graph):
            yield Entry("the accelerator"), why


def unreproduced(
    editor: Editor, locators: Locators, captured: Sequence[Request], in_order: Sequence[Outcome] = ()
) -> Reasons:
    """The captured outputs that are wrong, or may be, where the device now gives others.

    `in_order` are the runs of the same requests on one loaded model.
    """
    left = [
        request
        for request in captured
        if (locator := locators.get(1 if request.number is None else request.number))
        and request.outputs
        and not request.warmup
        and not locator.cutter.whole.failed
        and not _is_reproduced(request, locator.cutter.whole)
    ]
    if not has_state(editor.graph):
        groups = [[replace(request, number=request.number or 1)] for request in left]
    elif left and in_order and not all(map(_is_reproduced, captured, in_order)):
        groups = [[replace(request, number=request.number or 1) for request in captured if not request.warmup]]
    else:
        groups = []
    for requests in groups:
        # They need not be this device's, so they are allowed the rounding of any backend.
        network = Network(0, tuple(replace(request, layers={}) for request in requests), editor.graph)
        judged, held = pipeline.examine(network, None, Budget(0)), {each.number: each.outputs for each in requests}
        agreements = [one.agreement for key, one in judged.by_replay.items() if key.position in held[key.request]]
        if judged.findings or any(agreement.exceeds for agreement in agreements):
            why = "they are wrong, and the device did not give them again; check how the application runs it"
        elif any(agreement.doubtful or agreement.partial for agreement in agreements):
            why = "the device did not give them again, and replay cannot tell whether they are right"
        else:
            continue
        yield from ((Entry("the captured outputs of request", request.number), why) for request in requests)


def _is_reproduced(request: Request, outcome: Outcome) -> bool:
    outputs = dict(enumerate(outcome.observed.outputs))
    try:
        captured = [stored.load() for stored in request.outputs.values()]
    except NndumpError:
        return False
    return identical(captured, [outputs.get(index) for index in request.outputs])
