"""What the speed benchmarks share: their arguments, their timing, and their rows of output."""

import argparse
import time
from collections.abc import Callable, Sequence

Work = Callable[[], object]
Clock = Callable[[], float]


def argument_parser(module: str, description: str | None, *, repeat: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{module}",
        description=description,
        epilog="Exits 1 if a target is missed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--repeat", type=int, default=repeat, help=f"tries, of which the best counts ({repeat})")
    return parser


def best_seconds(contestants: Sequence[Work], repeat: int, clock: Clock = time.perf_counter) -> list[float]:
    """Each one's best time. They take turns, so that a busy moment of the machine does not fall on one alone."""
    rounds = [[_seconds(work, clock) for work in contestants] for _ in range(repeat)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _seconds(work: Work, clock: Clock) -> float:
    start = clock()
    work()
    return clock() - start


def row(work: str, figure: str, target: str = "", met: bool = True) -> bool:
    """Print one measurement, and pass on whether it met its target."""
    outcome = f"target {target}{'' if met else ': MISSED'}" if target else ""
    print(f"{work:<56}{figure:<44}{outcome}".rstrip(), flush=True)
    return met


def markdown(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
