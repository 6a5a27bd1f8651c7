"""What all terminal output shares. Presenters return rich renderables, and the CLI prints them."""

from collections.abc import Iterable, Sequence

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


def filled_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    """A table without the columns that have nothing in them."""
    used = [at for at in range(len(columns)) if any(row[at] not in (None, "") for row in rows)]
    return table([columns[at] for at in used], ([row[at] for at in used] for row in rows))


def labelled(rows: Iterable[tuple[object, object]], style: str = "dim") -> Table:
    """Values beside their labels, with no header. `style` is for the labels that are not styled already."""
    result = table(
        ("", ""), ((label if isinstance(label, Text) else text(label, style), value) for label, value in rows)
    )
    result.show_header = False
    return result
