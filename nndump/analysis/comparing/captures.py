"""Compares two captures by tolerance, whatever each holds: networks, tensor files or layer values."""

from dataclasses import dataclass, field, replace

from nndump.analysis.comparing.loose import compare_loose, compare_pair
from nndump.analysis.comparing.networks import compare_networks
from nndump.analysis.pairing.folders import as_networks, names_inputs_and_outputs
from nndump.analysis.pairing.loose import Loose
from nndump.analysis.pairing.networks import pair_networks
from nndump.analysis.results import Cause, Comparison, NetworkResult, Verdict
from nndump.analysis.tensors.tolerance import Tolerance
from nndump.core import Capture, Network, Problem, Progress, StoredTensor
from nndump.core.wording import count, numbered, some


@dataclass
class _Side:
    name: str
    networks: list[Network]
    files: list[StoredTensor]
    records: list[StoredTensor]
    problems: list[Problem] = field(default_factory=list)
    from_driver: bool = False

    @classmethod
    def of(cls, name: str, capture: Capture) -> "_Side":
        files = [stored for stored in capture.loose if not Loose(stored).is_record]
        records = [stored for stored in capture.loose if Loose(stored).is_record]
        return cls(name, list(capture.networks), files, records, list(capture.problems), bool(capture.networks))


def compare_captures(reference: Capture, candidate: Capture, tolerance: Tolerance, progress: Progress) -> Comparison:
    sides = one, other = _Side.of("reference", reference), _Side.of("candidate", candidate)
    if _is_one_tensor(reference) and _is_one_tensor(candidate):
        results = [compare_pair(reference.loose[0], candidate.loose[0], tolerance, progress)]
    else:
        _read_folders_as_networks(one, other)
        tolerance = replace(tolerance, relaxed=any(map(_converts_to_half, one.records + other.records)))
        results = _compare_networks(one, other, tolerance, progress)
        results = _with_loose(results, one, other, tolerance, progress)
    problems = [problem for side in sides for problem in side.problems]
    if not results and not any(problem.blocking for problem in problems):
        problems.append(Problem(f"{reference.path} and {candidate.path} have nothing in common to compare."))
    notes = tuple(problem.message for problem in problems)
    lacks_data = any(problem.blocking for problem in problems)
    return Comparison("diff", reference.path, candidate.path, tuple(results), notes, lacks_data)


def _is_one_tensor(capture: Capture) -> bool:
    return len(capture.loose) == 1 and capture.loose[0].path in (None, capture.path)


def _converts_to_half(record: StoredTensor) -> bool:
    """A log's conversion layers show float16 as a DOT's do."""
    return Loose(record).is_plumbing and "fp16" in record.name


def _read_folders_as_networks(one: _Side, other: _Side) -> None:
    if not one.networks and not other.networks and not one.records and not other.records:
        named = [side for side in (one, other) if names_inputs_and_outputs(side.files)]
        for side in named if len(named) == 2 else ():
            side.networks, side.files = as_networks(side.files, [])
    for side, facing in ((one, other), (other, one)):
        if not side.networks and facing.from_driver:
            # `convert` puts layer values in a folder, which an .npz keeps only in the names.
            bound = [stored for stored in side.files if not stored.name.startswith("layers/")]
            side.networks, side.files = as_networks(bound, facing.networks)


def _compare_networks(one: _Side, other: _Side, tolerance: Tolerance, progress: Progress) -> list[NetworkResult]:
    pairs = pair_networks(one.networks, other.networks)
    # A model that neither side ever ran computed nothing that could be wrong.
    pairs = [pair for pair in pairs if any(map(_ran, pair))] or pairs
    paired = {network for pair in pairs for network in pair}
    for side in (one, other):
        left = [network for network in side.networks if network not in paired]
        side.problems += [problem for network in left for problem in network.problems]
        if busy := [network.id for network in left if _ran(network)]:
            message = f"did not compare the {side.name}'s {numbered('network', busy)}, for lack of a counterpart."
            side.problems.append(Problem(message))
        if idle := [network.id for network in left if not _ran(network)]:
            side.problems.append(
                Problem(f"the {side.name}'s {numbered('network', idle)} had no requests.", blocking=False)
            )
    if len(pairs) == 1 and one.from_driver != other.from_driver:  # A folder has no id to speak of.
        (first, second), known = pairs[0], pairs[0][other.from_driver].id
        pairs = [(replace(first, id=known), replace(second, id=known))]
    return [compare_networks(*pair, tolerance, progress) for pair in pairs]


def _ran(network: Network) -> bool:
    return any(not request.warmup for request in network.requests)


def _with_loose(
    results: list[NetworkResult], one: _Side, other: _Side, tolerance: Tolerance, progress: Progress
) -> list[NetworkResult]:
    # Beside a driver's own files, tensor files are stray. So are layer values that its graph had no place for.
    expected, actual = (
        (side.records if not any(network.graph for network in side.networks) else [])
        + ([] if side.from_driver or (side.records and side is other) else side.files)
        for side in (one, other)
    )
    if not expected or not actual:
        for side, left in ((one, expected), (other, actual)):
            if left:
                names = some(dict.fromkeys(Loose(stored).label for stored in left))
                stray = side.from_driver and bool(results)
                advice = " To hold layer values against a network, pass them with --layers."
                advice = advice if side.records and not stray else ""
                message = f"did not compare {count(len(left), 'tensor')} of the {side.name}: {names}.{advice}"
                side.problems.append(Problem(message, blocking=not stray))
        return results
    loose = compare_loose(expected, actual, tolerance, progress)
    if len(results) == 1 and loose.layers and not results[0].graph:
        return [_with_layers(results[0], loose)]
    return [*results, loose]


def _with_layers(result: NetworkResult, logged: NetworkResult) -> NetworkResult:
    """A pair of networks with no graph, and the layer values that lie beside them."""
    findings = result.findings
    if logged.findings and not any(finding.cause is Cause.INPUT for finding in findings):
        # The outputs only inherit what the layers show. A log does not say which request an iteration was.
        network = result.candidate.id if result.candidate else None
        origins = [replace(finding, network=network, requests=()) for finding in logged.findings]
        findings = (*origins, *(finding for finding in findings if finding.cause is Cause.OUTPUT_ORDER))
    return replace(
        result,
        verdict=Verdict.worst([result.verdict, logged.verdict]),
        findings=findings,
        layers=tuple(replace(row, request=None) for row in logged.layers),
        warnings=result.warnings + logged.warnings,
        lacks_data=result.lacks_data or logged.lacks_data,
    )
