"""Phrases that messages all over nndump share."""

import re
from collections.abc import Iterable
from itertools import groupby


def count(number: int, noun: str) -> str:
    """`1 layer`, `2 layers`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def spans(numbers: Iterable[int]) -> list[str]:
    """`["1-3", "7"]`."""
    runs = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    members = ([number for _, number in run] for _, run in runs)
    return [f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in members]


def ranges(numbers: Iterable[int]) -> str:
    """`1-3, 7`."""
    return ", ".join(spans(numbers))


def some(names: Iterable[str], limit: int = 3) -> str:
    """`a, b, c and 4 more`."""
    listed = list(names)
    shown = ", ".join(listed[:limit])
    return f"{shown} and {len(listed) - limit:,} more" if len(listed) > limit else shown


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`request 2`, `requests 1-3`. A long list ends in how many there are."""
    distinct = set(numbers)
    listed = spans(distinct)
    rest = f", ... ({len(distinct):,} in all)" if listed[12:] else ""
    return f"{noun}{'s' * (len(distinct) > 1)} {', '.join(listed[:12])}{rest}"


def bracketed(numbers: Iterable[object]) -> str:
    """`[1,12,12,3]`, for a shape, an index or an order of axes."""
    return f"[{','.join(map(str, numbers))}]"


def shortened(name: str, most: int, gap: str = "...") -> str:
    """A name of at most this length. Scoped names differ at both ends, so the middle goes, but for a block's number."""
    if len(name) <= most:
        return name
    head = most // 2 - 1
    block = re.match(r"\S*?\.(\d{1,3}[./])(?=[A-Za-z_]\S*$)", name)
    if block and head < block.end() and block.start(1) < len(name) + head + len(gap) - most:
        return shortened(name[block.start(1) :], most, gap)
    return name[:head] + gap + name[head + len(gap) - most :]
