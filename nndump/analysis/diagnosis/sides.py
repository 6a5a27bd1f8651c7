"""Names layers on both sides of a diff, and sets one side's findings against the other's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nndump.analysis.diagnosis.findings import is_explained
from nndump.analysis.networks import align
from nndump.analysis.networks.alignment import Alignment
from nndump.analysis.results import Cause, Finding, LayerRef
from nndump.core import Graph, Layer


@dataclass(frozen=True)
class Sides:
    reference: Graph
    candidate: Graph
    alignment: Alignment
    partners: dict[int, int]  # Candidate layer id -> reference layer id.

    @classmethod
    def of(cls, reference: Graph | None, candidate: Graph | None) -> "Sides | None":
        if not reference or not candidate:
            return None
        alignment = align(reference, candidate)
        return cls(reference, candidate, alignment, {ours: theirs for theirs, ours in alignment.pairs.items()})

    def name(self, layer: Layer | None) -> LayerRef:
        """A layer of the candidate, with its partner."""
        partner = self.partners.get(layer.id) if layer else None
        return LayerRef.of(None if partner is None else self.reference[partner], layer)

    def of_candidate(self, finding: Finding) -> Finding:
        layer = finding.layer and self.name(finding.layer.candidate)
        return replace(finding, layer=layer, candidates=tuple(map(self.of_candidate, finding.candidates)))

    def of_reference(self, finding: Finding) -> Finding:
        """A finding from inspecting the reference, which names its layer as if it were a candidate's."""
        layer = None
        if finding.layer and (own := finding.layer.candidate):
            partner = self.alignment.pairs.get(own.id)
            layer = LayerRef.of(own, None if partner is None else self.candidate[partner])
        return replace(finding, layer=layer, candidates=tuple(map(self.of_reference, finding.candidates)))

    def reconcile(
        self, theirs: Sequence[Finding], ours: Sequence[Finding], *, borrowed: bool
    ) -> tuple[list[Finding], list[Finding]]:
        """The faults of one side alone, and those that both have, which make no difference between them.

        With `borrowed`, the reference was judged by the candidate's network, and what does not fit is that network's.
        """
        references, candidates = map(self.of_reference, theirs), [self.of_candidate(finding) for finding in ours]
        alone, shared = [], []
        for finding in references:
            twin = next((other for other in candidates if _identity(other) == _identity(finding)), None)
            if twin:
                shared.append(twin)
                candidates.remove(twin)
            elif not borrowed or (is_explained(finding) and not finding.layer):
                alone.append(replace(finding, evidence=f"in the reference, {finding.evidence}"))
            elif is_explained(finding):
                evidence = f"the network is not the reference's, which behaves as if {finding.evidence}"
                alone.append(replace(finding, evidence=evidence))
            elif not ours:
                evidence = "the candidate follows from its network, but the reference's values do not"
                alone.append(replace(finding, cause=Cause.UNKNOWN, evidence=evidence))
        return candidates + alone, shared


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.layer and (finding.layer.reference, finding.layer.candidate), finding.evidence
