"""A program that runs models in one runtime: pickled jobs on stdin, and a pickled reply to each on stdout.

Its first argument is a file with a class `Engine(**settings)`, whose `load(content, **how)` gives a model. That has
`placement`, and `run(inputs, keep)`. They import nothing of nndump's, so that they start fast, and exchange only
built-in types and arrays. Any further arguments are modules to import. It then serves from forks, each end a reply.
"""

import ctypes
import os
import pickle
import runpy
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import IO, Any


class Worker:
    def __init__(self, engine: Any) -> None:
        self._open = engine
        self._model: Any = None

    def start(self, settings: dict[str, Any]) -> dict[str, Any]:
        self._engine = self._open(**settings)
        return {}

    def load(self, content: bytes, how: dict[str, Any]) -> dict[str, Any]:
        self._model = None  # Two may not fit in memory.
        self._model = self._engine.load(content, **how)
        return dict(self._model.placement)

    def end(self) -> None:
        os._exit(0)

    def run(self, inputs: Sequence[Any], keep: Sequence[int]) -> dict[str, Any]:
        return dict(self._model.run(inputs, keep))


def _fork_again_and_again(replies: IO[bytes]) -> None:
    """Returns in a fresh process, and in another each time that one has ended. So imports are paid for once."""
    while sys.platform != "win32" and (child := os.fork()):
        pickle.dump({"ended": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}, replies)
        replies.flush()


def main(engine: str, *slow_imports: str) -> None:
    jobs, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a runtime prints goes to the log.
    warnings.simplefilter("ignore")  # LiteRT warns whenever it is asked to keep every tensor.
    sys.unraisablehook = lambda _: None  # Its destructor of a delegate that did not load raises, and hides the cause.
    for name in slow_imports:
        import_module(name)
    if slow_imports:
        _fork_again_and_again(replies)
    worker = Worker(runpy.run_path(engine)["Engine"])
    while jobs.peek(1):
        step, arguments = pickle.load(jobs)
        try:
            reply = getattr(worker, step)(*arguments)
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)  # What a runtime gave to printf belongs to this step.
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
