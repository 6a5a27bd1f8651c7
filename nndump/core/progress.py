"""How long work tells its caller where it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the task, the steps done and the steps in all."""


def no_progress(task: str, done: int, total: int) -> None:
    """The default for callers who do not watch."""


class Watcher(ABC):
    """A `Progress` with a person behind it, who may want the verdict more than its explanation."""

    wants_to_stop = False  # Once this is set, searches end without a result. The rest of the work is done.

    @abstractmethod
    def __call__(self, task: str, done: int, total: int) -> None: ...

    @abstractmethod
    def found_wrong(self) -> None:
        """The verdict will be `different`, and a search for the reason begins."""
