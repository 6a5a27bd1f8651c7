"""Compares a pair of networks by tolerance: their requests, inputs first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nndump.analysis.comparing.requests import find_causes
from nndump.analysis.comparing.tensors import Outcome, TensorPair, compare_all
from nndump.analysis.pairing.requests import RequestPairs, pair_requests
from nndump.analysis.results import Finding, NetworkResult, Verdict
from nndump.analysis.tensors.borrowing import borrow
from nndump.analysis.tensors.judging import NO_SCALE
from nndump.analysis.tensors.tolerance import Tolerance
from nndump.core import DataType, Network, Progress, Quantization, Request, TensorInfo
from nndump.core.wording import numbered, some

_SIGNED = TensorInfo(None, DataType.QASYMM_S8, Quantization.per_tensor(1.0))
_UNSIGNED = TensorInfo(None, DataType.QASYMM_U8, Quantization.per_tensor(1.0, 128))


def compare_networks(reference: Network, candidate: Network, tolerance: Tolerance, progress: Progress) -> NetworkResult:
    requests = pair_requests(reference.requests, candidate.requests)
    in_half = tolerance.relaxed or _uses_float16(reference) or _uses_float16(candidate)
    tolerances = replace(tolerance, relaxed=False), replace(tolerance, relaxed=in_half)
    pairs = [pair for sides in requests.pairs for pair in _tensor_pairs(candidate.id, *sides, *tolerances)]
    outcomes = compare_all(pairs, progress)
    if rewritten := _sign_was_rewritten(outcomes):
        # Zero bytes mean other values after the rewrite, so the warm-ups cannot be compared.
        outcomes = [outcome for outcome in outcomes if outcome.pair.request != 0]
        # An output of another type, such as an index, is equal as it is.
        again = iter(compare_all([_without_sign(one.pair, *rewritten) for one in outcomes if one.differs], progress))
        outcomes = [next(again) if outcome.differs else outcome for outcome in outcomes]
    warmup = {
        stored.name: stored for request in candidate.requests if request.warmup for stored in request.outputs.values()
    }
    result = summarize(outcomes, find_causes(outcomes, warmup))

    if result.verdict is Verdict.DIFFERENT:
        requests.pairs = [
            (_with_inputs(theirs, reference, ours), _with_inputs(ours, candidate, theirs))
            for theirs, ours in requests.pairs
        ]

    problems = reference.problems + candidate.problems
    gaps = list(_gaps(candidate.id, requests))
    if rewritten:
        gaps.append(
            (f"network {candidate.id}: the inputs are 128 apart, so int8 was taken to be rewritten as uint8.", False)
        )
    warnings = [problem.message for problem in problems] + [message for message, _ in gaps]
    lacks_data = result.lacks_data or any(problem.blocking for problem in problems) or any(bad for _, bad in gaps)
    return replace(
        result,
        reference=reference,
        candidate=candidate,
        verdict=Verdict.worst([result.verdict] + [Verdict.INCOMPLETE] * lacks_data),
        warnings=tuple(dict.fromkeys([*warnings, *result.warnings])),
        requests=tuple(requests.pairs),
        lacks_data=lacks_data,
    )


def _with_inputs(request: Request, network: Network, other: Request) -> Request:
    """Bare outputs, such as a framework's golden ones, take the other side's inputs, so that replay can judge them."""
    return request if request.inputs or network.graph else replace(request, inputs=other.inputs)


def summarize(outcomes: Sequence[Outcome], findings: Iterable[Finding]) -> NetworkResult:
    """The result of these tensors, of no network yet."""
    tensors = tuple(outcome.result for outcome in outcomes)
    verdicts = [tensor.verdict for tensor in tensors]
    deciding = [outcome for outcome in outcomes if not outcome.pair.is_input] or outcomes
    rule = some(dict.fromkeys(outcome.result.rule for outcome in deciding if outcome.result.rule))
    warnings = [warning for outcome in outcomes for warning in outcome.warnings]
    return NetworkResult(
        None,
        None,
        Verdict.worst(verdicts),
        rule,
        tensors,
        tuple(findings),
        warnings=tuple(dict.fromkeys([*warnings, *_remarks(outcomes)])),
        lacks_data=Verdict.INCOMPLETE in verdicts
        or any(tensor.metrics and tensor.metrics.missing for tensor in tensors),
    )


def _remarks(outcomes: Sequence[Outcome]) -> Iterator[str]:
    def names(chosen: Iterable[Outcome]) -> str:
        return some(dict.fromkeys(outcome.pair.name for outcome in chosen))

    hint = "a model gives it, or --dtype, --scale and --zero-point"
    if unscaled := names(outcome for outcome in outcomes if outcome.result.note == NO_SCALE):
        yield f"{unscaled}: {NO_SCALE}; {hint}."
    elif guessed := names(
        outcome for outcome in outcomes if outcome.inferred and outcome.result.verdict != Verdict.SAME
    ):
        yield f"{guessed}: the type was inferred; {hint}."
    passed = [(outcome, outcome.result.metrics) for outcome in outcomes if outcome.passes]
    if odd := names(outcome for outcome, metrics in passed if metrics and metrics.candidate_nan):
        yield f"{odd}: both sides hold NaN in the same places, which counts as equal here but fails the CTS."


def _sign_was_rewritten(outcomes: Sequence[Outcome]) -> tuple[TensorInfo, TensorInfo] | None:
    """Each side's type, if neither has a model and the inputs show that NNAPI turned one side's int8 into uint8."""
    inputs = [outcome for outcome in outcomes if outcome.pair.is_input and outcome.pair.request != 0]
    for outcome in inputs:
        metrics = outcome.result.metrics
        if not (outcome.inferred and metrics and metrics.max_abs_error == metrics.rms_error == 128):
            return None
    moves = {round(move) for outcome in inputs for move in outcome.candidate_print - outcome.reference_print}
    if moves == {128}:
        return _SIGNED, _UNSIGNED
    return (_UNSIGNED, _SIGNED) if moves == {-128} else None


def _without_sign(pair: TensorPair, reference: TensorInfo, candidate: TensorInfo) -> TensorPair:
    if pair.reference is None or pair.candidate is None:
        return pair
    return replace(pair, reference=borrow(pair.reference, reference), candidate=borrow(pair.candidate, candidate))


def _uses_float16(network: Network) -> bool:
    return any(
        layer.half or layer.type == "ConvertFp32ToFp16" or any(info.dtype is DataType.FLOAT16 for info in layer.outputs)
        for graph in (network.graph, network.optimized)
        for layer in graph or ()
    )


def _tensor_pairs(
    network: int, reference: Request, candidate: Request, for_inputs: Tolerance, for_outputs: Tolerance
) -> Iterator[TensorPair]:
    roles = [
        ("Input", reference.inputs, candidate.inputs, for_inputs),
        ("Output", reference.outputs, candidate.outputs, for_outputs),
    ]
    for role, expected, actual, tolerance in roles:
        # A side may keep no inputs at all, and what a warm-up lacks is not missed.
        optional = candidate.warmup or (role == "Input" and not (expected and actual))
        for index in sorted(expected.keys() & actual.keys() if optional else expected.keys() | actual.keys()):
            sides = (expected.get(index), actual.get(index))
            yield TensorPair(f"{role}{index}", *sides, tolerance, network, candidate.number, is_input=role == "Input")


def _gaps(network: int, requests: RequestPairs) -> Iterator[tuple[str, bool]]:
    """What was not compared, and whether that bars a pass."""
    for side, left in requests.unpaired.items():
        if not left:
            continue
        numbers = [request.number for request in left if request.number is not None]
        which = numbered("request", numbers) if numbers else "request"
        kept_one = requests.single and bool(requests.pairs)
        reason = "the other side keeps only one request" if kept_one else "the other side has no counterpart"
        yield f"network {network}: did not compare the {side}'s {which}; {reason}.", not kept_one
    if not requests.pairs:
        yield f"network {network}: there is no request to compare.", True
    elif not any(reference.outputs or candidate.outputs for reference, candidate in requests.pairs):
        yield f"network {network}: neither side has an output to compare.", True
    if any(bool(one.inputs) != bool(other.inputs) for one, other in requests.pairs):
        yield f"network {network}: only one side has inputs, so they were taken to be the same.", False
