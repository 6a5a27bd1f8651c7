"""Reads pairs of tensors, a few at a time, and compares each by tolerance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from nndump.analysis.results import TensorResult, Verdict
from nndump.analysis.tensors.fingerprint import fingerprint
from nndump.analysis.tensors.judging import Judgement, judge, judge_copy
from nndump.analysis.tensors.tolerance import Tolerance
from nndump.core import FloatArray, NndumpError, Progress, StoredTensor, Tensor
from nndump.formats.threads import in_order

_ELEMENTS_AT_ONCE = 8_000_000  # On each side, over all threads; this is what bounds memory.
_SMALL = 20_000  # Below this many elements the work is Python's, and threads only contend.
_BLOCK = 2**18

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class TensorPair:
    name: str
    reference: StoredTensor | None
    candidate: StoredTensor | None
    tolerance: Tolerance
    network: int | None = None
    request: int | None = None
    is_input: bool = False

    @property
    def size(self) -> int:
        """In elements, or a guess for a file that does not say."""
        sizes = [side.info.size for side in (self.reference, self.candidate) if side and side.info.size is not None]
        return max(sizes, default=_ELEMENTS_AT_ONCE // 2)


@dataclass(frozen=True, eq=False)
class Outcome:
    """All that is kept of a pair once its values are dropped."""

    pair: TensorPair
    result: TensorResult
    warnings: tuple[str, ...] = ()
    reference_print: FloatArray = field(default_factory=lambda: np.zeros(0))
    candidate_print: FloatArray = field(default_factory=lambda: np.zeros(0))
    inferred: bool = False

    @property
    def differs(self) -> bool:
        return self.result.verdict is Verdict.DIFFERENT

    @property
    def passes(self) -> bool:
        return self.result.verdict in (Verdict.SAME, Verdict.NOISE)


def compare_all(pairs: Sequence[TensorPair], progress: Progress) -> list[Outcome]:
    outcomes = []
    for outcome in in_threads(compare, pairs, max((pair.size for pair in pairs), default=0)):
        outcomes.append(outcome)
        progress("Comparing tensors", len(outcomes), len(pairs))
    return outcomes


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], largest: int) -> Iterator[Result]:
    """Like `map`, with as many threads as tensors of `largest` elements leave room for."""
    threads = 1 if largest < _SMALL else min(len(items), _ELEMENTS_AT_ONCE // largest)
    return in_order((partial(work, item) for item in items), threads)


def compare(pair: TensorPair) -> Outcome:
    """A file that is absent or cannot be read gives `incomplete`."""
    if pair.reference is None or pair.candidate is None:
        side = "reference" if pair.reference is None else "candidate"
        return Outcome(pair, _result(pair, Judgement(Verdict.INCOMPLETE, note=f"the {side} has no such tensor")))
    try:
        reference = pair.reference.load()
        copy = _same_bytes(pair.reference, pair.candidate) and _read_alike(reference, pair.reference, pair.candidate)
        candidate = reference if copy else pair.candidate.load()
    except (NndumpError, OSError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)
        return Outcome(pair, _result(pair, Judgement(Verdict.INCOMPLETE, note="a file cannot be read")), (message,))
    bound = pair.tolerance.between(reference, candidate)
    judgement = judge_copy(reference, bound) if copy else judge(reference, candidate, bound, saturate=pair.is_input)
    result, reference_print = _result(pair, judgement, bound.rule), fingerprint(reference)
    candidate_print = reference_print if copy else fingerprint(candidate)
    warnings = reference.warnings + candidate.warnings
    return Outcome(pair, result, warnings, reference_print, candidate_print, reference.inferred and candidate.inferred)


def _result(pair: TensorPair, judgement: Judgement, rule: str = "") -> TensorResult:
    found = (judgement.verdict, judgement.metrics, judgement.note, rule)
    return TensorResult(pair.network, pair.request, pair.name, *found, pair.reference, pair.candidate)


def _same_bytes(one: StoredTensor, other: StoredTensor) -> bool:
    if not (one.whole_file and other.whole_file and one.path and other.path):
        return False
    if one.path.stat().st_size != other.path.stat().st_size:
        return False
    with one.path.open("rb") as first, other.path.open("rb") as second:
        while block := first.read(_BLOCK):
            if block != second.read(_BLOCK):
                return False
    return True


def _read_alike(tensor: Tensor, reference: StoredTensor, candidate: StoredTensor) -> bool:
    """Whether the same bytes mean the same real values on both sides. A side with no type has borrowed the other's."""
    declared = (candidate.info.dtype, candidate.info.quantization)
    agrees = declared in ((tensor.dtype, tensor.info.quantization), (None, None))
    return agrees and reference.info.shape == candidate.info.shape
