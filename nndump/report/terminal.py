"""What all terminal output shares. Presenters return rich renderables, and the CLI prints them."""

from collections.abc import Iterable

from rich.table import Table
from rich.text import Text


def printable(value: object) -> str:
    """Text from a user's file, with control characters spelled out so that it cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(value))


def text(value: object, style: str = "") -> Text:
    """A renderable in which brackets are not markup."""
    return Text(printable(value), style=style)


def table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A borderless table. A column whose title starts with `>` is aligned right; None is an empty cell."""
    result = Table(box=None, pad_edge=False, header_style="dim")
    for title in columns:
        result.add_column(text(title.lstrip(">")), justify="right" if title[:1] == ">" else "left", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text("" if cell is None else cell) for cell in row))
    return result
