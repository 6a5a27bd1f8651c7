"""What all pairing shares: choosing one counterpart for each item from scores."""

from collections.abc import Iterable
from typing import Any

CHOICES = 8  # The best counterparts kept for each item, so that sorting them is not quadratic.


def best_pairs(scores: Iterable[tuple[Any, int, int]]) -> dict[int, int]:
    """From (score, row, column), each row's column. The highest score is served first, and the earlier of equals."""
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for _, row, column in sorted(scores, key=lambda entry: entry[0], reverse=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return pairs
