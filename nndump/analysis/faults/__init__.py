"""The one catalogue of faults. The search runs them; the graph diff looks for those of weights in a stored model."""

from collections.abc import Sequence

from nndump.analysis.faults import arithmetic, parameters, weights
from nndump.analysis.faults.fault import Fault, Odds
from nndump.core import Graph, Layer

FAULTS = (*weights.FAULTS, *parameters.FAULTS, *arithmetic.FAULTS)
"""Functions that yield the ways in which one layer of a graph may be run wrongly."""


def faults_of(layers: Sequence[Layer], graph: Graph, odds: Odds) -> list[Fault]:
    """The faults of these layers that are no less likely than `odds`."""
    misread = [fault for layer in layers for fault in weights.misread_weights(layer, odds)]
    others = [fault for generate in FAULTS for layer in layers for fault in generate(layer, graph)]
    return misread + [fault for fault in others if fault.odds <= odds]
