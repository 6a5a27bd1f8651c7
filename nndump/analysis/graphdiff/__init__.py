"""The network diff: which layers of two graphs correspond, and what changed between them."""

from nndump.analysis.graphdiff.alignment import Alignment, align
from nndump.analysis.graphdiff.changes import find_changes, undo

__all__ = ["Alignment", "align", "find_changes", "undo"]
