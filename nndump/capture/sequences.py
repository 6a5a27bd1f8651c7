"""Pairs two sequences without reordering either, and says where there is a choice."""

import numpy as np
import numpy.typing as npt


def align_in_order(fits: npt.ArrayLike) -> dict[int, list[int]]:
    """Make as many pairs as order allows, where `fits[row][column]` says which may pair.

    Gives the rows that every best alignment pairs, each with all the columns that it takes in any of them.
    """
    allowed = np.asarray(fits, bool)
    if not allowed.size:
        return {}
    before = _most_pairs(allowed)
    after = _most_pairs(allowed[::-1, ::-1])[::-1, ::-1]
    best = before[-1, -1]
    return {
        row: np.flatnonzero(allowed[row] & (before[row, :-1] + 1 + after[row + 1, 1:] == best)).tolist()
        for row in range(len(allowed))
        if (before[row] + after[row + 1]).max() < best
    }


def certain_pairs(fits: npt.ArrayLike) -> dict[int, int]:
    """The rows for which `align_in_order` leaves one column."""
    return {row: columns[0] for row, columns in align_in_order(fits).items() if len(columns) == 1}


def _most_pairs(allowed: npt.NDArray[np.bool_]) -> npt.NDArray[np.int32]:
    """At [r, c], the most pairs among the first r rows and c columns."""
    table = np.zeros((allowed.shape[0] + 1, allowed.shape[1] + 1), np.int32)
    for row, columns in enumerate(allowed):
        table[row + 1, 1:] = np.maximum.accumulate(np.maximum(table[row, 1:], table[row, :-1] + columns))
    return table
