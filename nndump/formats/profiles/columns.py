"""Tables whose columns are found by name, so that one that a spreadsheet saved reads as the original does."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal

from nndump.formats.log_lines import LogLine
from nndump.formats.profiles.source import DECIMAL, Source

_SEPARATORS = ",;\t|"
_LONGEST_LINE = 100_000  # Below the longest field that `csv` takes.
_GROUPED = r"-?[1-9]\d{{0,2}}(?:[{}]\d{{3}}){{1,6}}(?:[{}]\d+)?"
_GROUPED_COUNT = re.compile(r"[1-9]\d{0,2}(?:[.,]\d{3}){1,6}")
_EITHER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"-?\d+([.,])\d+(?:[eE][-+]?\d+)?")


def column_key(title: str) -> str:
    """`Op Cycles` is `opcycles`, whatever its case, spaces and quotes."""
    return re.sub(r"[^\w%]|_", "", title.lower())


@dataclass(frozen=True)
class Row:
    line: LogLine
    cells: dict[str, str]  # By column key. Of two columns with one title, the first.
    last: str  # The key of the cell that ends the line.

    def may_be_cut(self, *keys: str) -> bool:
        """Whether the file stops in one of these cells."""
        return not self.line.ended and self.last in keys and self.line.text[-1] not in '"|'


@dataclass(frozen=True)
class Columns:
    """A header. `free` is the column of text that its producer does not quote, and that may hold separators."""

    source: Source
    keys: tuple[str, ...]
    separator: str = ","
    free: str = ""

    @classmethod
    def of(cls, source: Source, text: str, required: Collection[str], free: str = "") -> "Columns | None":
        """The columns that `text` names, if the required ones are among them."""
        plain = column_key(text[:_LONGEST_LINE])
        if not all(key in plain for key in required):
            return None
        for separator in _SEPARATORS:
            keys = [column_key(cell) for cell in _split(text, separator)]
            # A logger's prefix is glued to the first title.
            absent = [key for key in required if key not in keys]
            if len(absent) == 1 and keys and keys[0].endswith(absent[0]):
                keys[0] = absent.pop()
            if not absent:
                return cls(source, tuple(_trimmed(keys)), separator, free)
        return None

    def row(self, line: LogLine) -> Row | None:
        """None if the line has too few cells, or too many."""
        cells = _split(line.text, self.separator)
        # Empty cells at the end of a line go with its trailing space if tabs separate them.
        if len(cells) < (2 if self.separator == "\t" and line.ended else len(self.keys)):
            return None
        cells = self._rejoined(_trimmed(cells))
        if len(cells) > len(self.keys) or not cells:
            return None
        padded = [cell.strip().strip('"').strip() for cell in cells] + [""] * (len(self.keys) - len(cells))
        return Row(line, dict(zip(self.keys[::-1], padded[::-1], strict=True)), self.keys[len(cells) - 1])

    def resembles_row(self, line: LogLine) -> bool:
        """Whether a line that was not understood has enough cells and figures to have been a row."""
        cells = _trimmed(_split(line.text, self.separator))
        figures = sum(bool(re.match(r'[\s"]*-?\d', cell)) for cell in cells)
        added_total = any(column_key(cell) in ("total", "sum") for cell in cells[:1])
        return len(cells) > 1 and not added_total and figures >= max(len(self.keys) // 4, 1)

    def number(self, row: Row, key: str) -> float | None:
        """The cell as a measurement, which is never negative. Whole numbers stay exact."""
        value = self.signed(row, key)
        return None if value is None or value < 0 else value

    def count(self, row: Row, key: str) -> float | None:
        """The same for a column of whole numbers, in which `12.345` and `12,345` can only be grouped."""
        cell = row.cells.get(key, "")
        return int(re.sub(r"\D", "", cell)) if _GROUPED_COUNT.fullmatch(cell) else self.number(row, key)

    def signed(self, row: Row, key: str) -> float | None:
        cell = row.cells.get(key, "").removesuffix("%").strip()
        if not re.fullmatch(r"-?\d+", cell):
            cell = self._with_point(cell, row.line)
        if not re.fullmatch(DECIMAL, cell):
            return None
        return int(cell) if re.fullmatch(r"-?\d+", cell) else float(cell)

    def _with_point(self, cell: str, line: LogLine) -> str:
        mark = self._decimal_mark()
        if not mark and "," in cell and _EITHER.fullmatch(cell):
            raise self.source.error(
                f"the comma in {cell} may mark decimals or thousands; save the numbers without grouping, "
                "and with a decimal point.",
                line,
            )
        mark, grouping = (",", ". '\u202f") if mark == "," else (".", ", '\u202f")
        if re.fullmatch(_GROUPED.format(grouping, mark), cell):
            cell = re.sub(f"[{grouping}]", "", cell)
        return cell.replace(",", ".")

    def _decimal_mark(self) -> str:
        """What the file's figures show it to be; empty if none does."""
        known = self.source.decimal_marks
        if self.separator not in known:
            cells = (cell.strip(' "%') for line in self.source.lines for cell in _split(line.text, self.separator))
            marks = [found[1] for cell in cells if (found := _FRACTION.fullmatch(cell)) and not _EITHER.fullmatch(cell)]
            known[self.separator] = max(".,", key=marks.count) if marks else ""
        return known[self.separator]

    def _rejoined(self, cells: list[str]) -> list[str]:
        """Put together what a separator split: first inside brackets, as in `Add (ND, QS8)`, then in free text."""
        surplus = len(cells) - len(self.keys)
        joined: list[list[str]] = []
        depth = 0
        for cell in cells:
            if surplus > 0 and depth > 0:
                joined[-1].append(cell)
                surplus -= 1
            else:
                joined.append([cell])
            depth += sum(map(cell.count, "([")) - sum(map(cell.count, ")]"))
        if surplus > 0 and self.free in self.keys:
            at = self.keys.index(self.free)
            joined[at : at + surplus + 1] = [[piece for pieces in joined[at : at + surplus + 1] for piece in pieces]]
        # A space shows that the piece followed a comma before the separator was changed.
        return [
            first + "".join(("," if piece[:1] == " " else self.separator) + piece for piece in rest)
            for first, *rest in joined
        ]


def tables(source: Source, required: Collection[str], free: str = "") -> Iterator[tuple[Columns, list[LogLine]]]:
    """Each header that has the required columns, with the lines up to the next."""
    found: list[tuple[Columns, list[LogLine]]] = []
    for line in source.lines:
        if columns := Columns.of(source, line.text, required, free):
            found.append((columns, []))
        elif found:
            found[-1][1].append(line)
    return iter(found)


def has_table(source: Source, required: Collection[str]) -> bool:
    """Cheap for a file that lacks the titles."""
    return all(key in source.squeezed for key in required) and any(tables(source, required))


def scaled(digits: str, power: int) -> float:
    """`digits` times a power of ten, in decimal, since 16.38 * 1000 is not 16380 in binary."""
    value = Decimal(digits).scaleb(power)
    return int(value) if value == value.to_integral_value() else float(value)


def _split(text: str, separator: str) -> list[str]:
    return next(csv.reader([text[:_LONGEST_LINE].replace("\r", "")], delimiter=separator), [])


def _trimmed(cells: list[str]) -> list[str]:
    """A spreadsheet pads every row to the widest."""
    filled = [at for at, cell in enumerate(cells) if cell.strip()]
    return cells[: filled[-1] + 1] if filled else []
