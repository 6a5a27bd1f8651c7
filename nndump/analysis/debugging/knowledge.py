"""What is known of each operator on one input. Every step of locating reads and writes this one table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from nndump.analysis.debugging.experiments import Outcome
from nndump.analysis.record import Entry


class Status(Enum):
    UNJUDGED = auto()
    RIGHT = auto()
    SUSPECT = auto()  # It looked wrong in an exposed model, and nothing has settled that.
    SHOWN_WRONGLY = auto()  # It looked wrong there, and is right in a model of its own.
    WRONG_IN_MODEL = auto()  # It is right alone, yet the layers after it computed from the wrong value.
    HARMLESS = auto()  # It overflows float16, and the model's outputs are right all the same.
    EXCUSED = auto()  # It fails, but that does not speak against the device, or not against this operator.
    WAIVED = auto()  # It cannot be judged apart from the model, whose outputs must speak for it.
    AT_FAULT = auto()


_OPEN = (Status.UNJUDGED, Status.SUSPECT, Status.WRONG_IN_MODEL, Status.EXCUSED)


@dataclass
class Row:
    status: Status = Status.UNJUDGED
    why: str = "it was not reached"  # Why it is not judged, while it is not.
    inseparable: bool = False  # The reason is only that it cannot be cut out, or does not run on the device then.
    sighting: Outcome | None = None  # The run of the last survey in which it looked wrong.


class Knowledge:
    def __init__(self, positions: Iterable[int]) -> None:
        self._rows = {position: Row() for position in positions}
        self.doubts: list[tuple[Entry, str]] = []  # What stands in the way of a pass, and is of no one operator.
        self.spoiled_as_output: set[int] = set()  # Operators that are right for their readers, and wrong at an end.

    def __getitem__(self, position: int) -> Row:
        return self._rows[position]

    def having(self, *statuses: Status) -> list[int]:
        return [position for position, row in self._rows.items() if row.status in statuses]

    def lacking(self, *statuses: Status) -> list[int]:
        return [position for position, row in self._rows.items() if row.status not in statuses]

    def settle(self, position: int, status: Status, why: str = "") -> None:
        self._rows[position].status, self._rows[position].why = status, why

    def saw_right(self, position: int) -> None:
        """To be right once does not undo having been wrong."""
        if self._rows[position].status is Status.UNJUDGED:
            self.settle(position, Status.RIGHT)

    def saw_wrong(self, position: int, outcome: Outcome) -> None:
        self._rows[position].sighting = outcome
        if self._rows[position].status in (Status.UNJUDGED, Status.RIGHT):
            self.settle(position, Status.SUSPECT, "it looked wrong in a run with every tensor exposed")

    def saw_nothing(self, positions: Iterable[int], why: str, *, inseparable: bool = False) -> None:
        for position in positions:
            if self._rows[position].status in (Status.UNJUDGED, Status.SUSPECT):
                self._rows[position].why, self._rows[position].inseparable = why, inseparable

    def waive_inseparable(self) -> list[int]:
        """Gives those that it waived. One that has looked wrong stays open."""
        for position in self.having(Status.UNJUDGED):
            if self._rows[position].inseparable:
                self.settle(position, Status.WAIVED)
        return self.having(Status.WAIVED)

    @property
    def sightings(self) -> dict[int, Outcome]:
        return {position: row.sighting for position, row in self._rows.items() if row.sighting}

    def forget_sightings(self) -> None:
        for row in self._rows.values():
            row.sighting = None

    def unjudged(self) -> Iterator[tuple[int, str]]:
        return ((position, self._rows[position].why) for position in self.having(*_OPEN))
