"""What `diff` and `check` return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from nndump.analysis.repeats import said_once
from nndump.core import FloatArray, Graph, Layer, Network, Request, StoredTensor


class Verdict(StrEnum):
    """From best to worst."""

    SAME = "same"
    NOISE = "noise"
    INCOMPLETE = "incomplete"
    DIFFERENT = "different"

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """With nothing to go on, `incomplete`: what was not compared never passes."""
        return max(verdicts, key=lambda verdict: verdict.severity, default=cls.INCOMPLETE)

    @property
    def severity(self) -> int:
        """A sort key, since verdicts themselves compare as text."""
        return list(Verdict).index(self)

    @property
    def exit_code(self) -> int:
        return {Verdict.DIFFERENT: 1, Verdict.INCOMPLETE: 2}.get(self, 0)


class Cause(StrEnum):
    INPUT = "input"
    OUTPUT_ORDER = "output_order"
    STALE = "stale"
    LAYOUT = "layout"
    CHANNEL_ORDER = "channel_order"
    GAIN = "gain"
    CHANNEL_GAIN = "channel_gain"
    OFFSET = "offset"
    CHANNEL_OFFSET = "channel_offset"
    NEGATED = "negated"
    CLAMP = "clamp"
    SHIFT = "shift"
    UNWRITTEN = "unwritten"
    NON_FINITE = "non_finite"
    WEIGHTS = "weights"
    WEIGHT_LAYOUT = "weight_layout"
    QUANTIZATION = "quantization"
    PARAMETERS = "parameters"
    WIRING = "wiring"
    MISSING_LAYER = "missing_layer"
    EXTRA_LAYER = "extra_layer"
    KERNEL = "kernel"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class LayerRef:
    """A layer, on either side or both."""

    type: str | None  # None for a Debug record with no network.
    name: str
    reference_guid: int | None = None
    candidate_guid: int | None = None
    reference: Layer | None = field(default=None, repr=False, compare=False)
    candidate: Layer | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, reference: Layer | None, candidate: Layer | None) -> "LayerRef":
        layer = candidate or reference
        assert layer is not None
        guids = (reference.guid if reference else None, candidate.guid if candidate else None)
        return cls(layer.type, layer.name, *guids, reference, candidate)

    @property
    def operator(self) -> int | None:
        """Its index in the .tflite: the candidate's, or else the reference's."""
        origins = (layer.operator for layer in (self.candidate, self.reference) if layer)
        return next((origin.position for origin in origins if origin), None)


@dataclass(frozen=True)
class Finding:
    """One origin of error, over all requests."""

    cause: Cause
    evidence: str  # A clause in lower case: "weight scales are in reverse channel order".
    layer: LayerRef | None = None
    network: int | None = None  # The candidate's id.
    requests: tuple[int | None, ...] = ()
    error_before: float | None = None  # The largest error, and the largest left with the cause undone, in `unit`.
    error_after: float | None = None
    unit: str = "real"  # Or "steps".
    inherited: int = 0  # Layers after it that only pass the error on.
    candidates: tuple["Finding", ...] = ()  # Explanations that fit equally well, when none can be blamed.


@dataclass(frozen=True)
class Metrics:
    """How two tensors differ, in real units, over the elements that both have."""

    compared: int
    missing: int = 0
    mismatches: int = 0  # Elements outside the tolerance or noise band that decided.
    max_abs_error: float = 0.0
    max_error_index: tuple[int, ...] | None = None
    max_error_steps: float | None = None
    rms_error: float = 0.0
    sqnr_db: float | None = None
    cosine: float | None = None
    reference_nan: int = 0
    candidate_nan: int = 0
    reference_inf: int = 0
    candidate_inf: int = 0
    top_k: tuple[int, int] | None = None  # (agreeing, k), for tensors that look like class scores.
    top_1_agrees: bool | None = None
    passing_atol: float | None = None  # The least atol that passes, at the rtol in force.


@dataclass(frozen=True)
class TensorResult:
    network: int | None
    request: int | None
    name: str
    verdict: Verdict
    metrics: Metrics | None = None  # None when nothing could be compared; `note` says why.
    note: str = ""
    rule: str = ""  # What decided: "CTS float32 (atol 1e-05, rtol 6e-07)" or "replay".
    reference: StoredTensor | None = field(default=None, repr=False, compare=False)
    candidate: StoredTensor | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class LayerResult:
    """One logged layer output of the candidate, in the request where it is worst. Errors are RMS, in real units."""

    layer: LayerRef
    slot: int
    request: int | None
    verdict: Verdict
    local_error: float | None  # Against a replay of this layer alone, from its logged inputs.
    accumulated_error: float | None  # Against the reference's value, or a replay from the network's inputs.
    band: float | None  # The most local error that rounding explains.
    signal: float | None  # The RMS of the expected values, to put the errors in proportion.
    step: float | None = None  # The quantization step, if there is one.
    values: Callable[[], tuple[FloatArray, FloatArray]] | None = field(default=None, repr=False, compare=False)
    """Reads (expected, actual) afresh: the two sides of the accumulated error."""


@dataclass(frozen=True)
class NetworkResult:
    """A pair of networks, or for `check` one network with no `reference`. Bare tensors have neither."""

    reference: Network | None = field(repr=False)
    candidate: Network | None = field(repr=False)
    verdict: Verdict
    rule: str
    tensors: tuple[TensorResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    layers: tuple[LayerResult, ...] = ()
    warnings: tuple[str, ...] = ()
    requests: tuple[tuple[Request, Request], ...] = field(default=(), repr=False)  # (reference, candidate)
    lacks_data: bool = False  # Something is missing or untrusted, so the verdict is at best `incomplete`.

    @property
    def graph(self) -> Graph | None:
        """The graph to draw: the candidate's, or else the reference's."""
        return next((side.graph for side in (self.candidate, self.reference) if side and side.graph), None)


@dataclass(frozen=True)
class Comparison:
    """The result of `diff` or `check`."""

    command: str
    reference: Path | None
    candidate: Path | None
    networks: tuple[NetworkResult, ...] = ()
    notes: tuple[str, ...] = ()  # Warnings of no one network.
    lacks_data: bool = False

    @property
    def verdict(self) -> Verdict:
        gaps = [Verdict.INCOMPLETE] if self.lacks_data else []
        return Verdict.worst([network.verdict for network in self.networks] + gaps)

    @property
    def tensors(self) -> tuple[TensorResult, ...]:
        return tuple(tensor for network in self.networks for tensor in network.tensors)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for network in self.networks for finding in network.findings)

    @property
    def warnings(self) -> tuple[str, ...]:
        sides = [side for network in self.networks for side in (network.reference, network.candidate) if side]
        return said_once(
            [*self.notes, *(text for network in self.networks for text in network.warnings)],
            [problem for side in sides for problem in side.problems],
            [finding.evidence for finding in self.findings],
        )
