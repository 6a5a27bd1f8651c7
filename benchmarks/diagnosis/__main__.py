"""Run as `python -m benchmarks.diagnosis` from the repository root."""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.diagnosis.cases import KINDS, Case
from benchmarks.diagnosis.scoring import COMMANDS, run_case
from benchmarks.diagnosis.tables import report, shortfalls


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.diagnosis", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=66, help="small faulty cases of each of the three kinds (66)")
    parser.add_argument("--healthy", type=int, default=200, help="small healthy cases (200)")
    parser.add_argument("--large", type=int, default=3, help="MobileNet-sized cases of each kind, and healthy (3)")
    parser.add_argument("--only", action="append", metavar="PATTERN", help="only these cases, such as 'stock-small-*'")
    parser.add_argument("--command", choices=COMMANDS, help="run only this command")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave each case's files in this new directory")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists; name a new directory")
    return arguments


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    """The large ones first, so that no core waits for one at the end. A case does not depend on the counts."""
    cases = [Case(arguments.seed, kind, True, number) for kind in KINDS for number in range(arguments.large)]
    for kind in KINDS:
        total = arguments.healthy if kind == "healthy" else arguments.faults
        cases += [Case(arguments.seed, kind, False, number) for number in range(total)]
    return [case for case in cases if any(fnmatch(case.name, pattern) for pattern in arguments.only or ["*"])]


def main() -> None:
    arguments, start = parse_arguments(), time.perf_counter()
    cases = chosen_cases(arguments)
    run = partial(run_case, keep=arguments.keep, commands=(arguments.command,) if arguments.command else COMMANDS)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each worker has one core.
    results = []
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for outcome in pool.map(run, cases):
            results += outcome
            for line in shortfalls(outcome):
                print(line, file=sys.stderr, flush=True)
    print(report(results))
    print(f"Seed {arguments.seed}, {len(cases)} cases, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
