"""Run as `python -m benchmarks.diagnosis` from the repository root."""

import argparse
import json
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks import backends
from benchmarks.diagnosis import held_out
from benchmarks.diagnosis.cases import Case
from benchmarks.diagnosis.faults import FAULTS
from benchmarks.diagnosis.real_runs import RealRun, given_runs, trained_runs
from benchmarks.diagnosis.scoring import COMMANDS, EXPECTED, Result, score
from benchmarks.diagnosis.tables import report, shortfall, targets_met

_SMALL_CASES = {
    "visible": len(FAULTS),
    "logged": len(FAULTS),
    "stock": 3 * len(FAULTS),
    "healthy": 60,
    "frozen_logged": held_out.COUNT,
    "frozen_stock": held_out.COUNT,
}
_LEFT_OUT = "left_out.txt"

Job = Case | RealRun | Path  # A case to draw, or a folder that holds one.


def parse_arguments(given: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.diagnosis",
        description=sys.modules[__package__].__doc__,
        epilog="Exits 1 if a target is missed.",
    )
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--only", action="append", metavar="PATTERN", help="only these cases, such as 'stock-*' or 'gross-ssd-*'")
    add("--command", action="append", choices=COMMANDS, help="what to score; may be repeated (check)")
    add("--times", type=int, default=1, help="this many times the usual number of small random networks (1)")
    add("--large", type=int, default=0, help="MobileNet-sized cases of each kind of fault, and healthy (0)")
    add("--models", type=Path, metavar="DIR", help="also run each .tflite in this folder, as cases named given*")
    add("--cases", action="append", type=Path, metavar="DIR", help=f"score DIR/*/{EXPECTED} in place of drawn cases")
    add("--keep", type=Path, metavar="DIR", help="keep the cases in DIR/seed-N, and use those that are already there")
    add("--no-score", action="store_true", help="only write the cases, for --keep")
    add("--reveal", action="store_true", help="list misses on frozen faults too; not for those who work on the search")
    add("--jobs", type=int, default=1)
    arguments = parser.parse_args(given)
    if min(arguments.jobs, arguments.times) < 1 or min(arguments.seed, arguments.large) < 0:
        parser.error("--jobs and --times count from 1, and --seed and --large from 0")
    if arguments.no_score and not arguments.keep:
        parser.error("--no-score needs --keep, or the cases would be lost")
    if arguments.models and not any(arguments.models.glob("*.tflite")):
        parser.error(f"{arguments.models} has no .tflite file")
    for folder in arguments.cases or ():
        if not any(folder.glob(f"*/{EXPECTED}")):
            parser.error(f"{folder} has no sub-folder with an {EXPECTED}")
    return arguments


def chosen_jobs(arguments: argparse.Namespace) -> list[Job]:
    """A case depends on its seed and name alone, not on which others are chosen."""
    seed, jobs = arguments.seed, []
    for folder in arguments.cases or ():
        jobs += sorted(file.parent.resolve() for file in folder.glob(f"*/{EXPECTED}"))
    if arguments.models or not arguments.cases:
        found = backends.available()
        if "gpu" not in found:
            print("LiteRT's GPU accelerator does not load here, so its cases are left out.", file=sys.stderr)
    if not arguments.cases:
        for kind, total in _SMALL_CASES.items():
            large = 0 if kind.startswith("frozen") else arguments.large
            jobs += [Case(seed, kind, True, number) for number in range(large)]
            jobs += [Case(seed, kind, False, number) for number in range(total * arguments.times)]
        jobs += trained_runs(seed, found)
    for model in sorted(arguments.models.glob("*.tflite")) if arguments.models else ():
        jobs += given_runs(seed, found, model)
    return [job for job in jobs if any(fnmatch(job.name, pattern) for pattern in arguments.only or ["*"])]


def written(case: Case | RealRun, root: Path, worker: backends.Worker) -> Path:
    """The case's folder, which has its answer or else the reason for having none. It appears only when complete."""
    folder = root / case.name
    if not folder.exists():
        with TemporaryDirectory(dir=root, prefix=".") as scratch:
            staged = Path(mkdtemp(dir=scratch))
            try:
                (staged / EXPECTED).write_text(json.dumps(worker.call(case.write, staged), indent=1))
            except backends.UnsupportedError as error:
                (staged / _LEFT_OUT).write_text(str(error))
            staged.rename(folder)
    return folder


def run_jobs(jobs: list[Job], root: Path, arguments: argparse.Namespace) -> tuple[list[Result], list[str]]:
    """The results, and for each case that could not be made, the reason."""
    results, left_out = [], []
    with backends.Worker() as worker:
        for job in jobs:
            folder = job if isinstance(job, Path) else written(job, root, worker)
            if (folder / _LEFT_OUT).exists():
                left_out.append((folder / _LEFT_OUT).read_text())
            elif not arguments.no_score:
                results += _scored(folder, worker, arguments)
    return results, left_out


def _scored(folder: Path, worker: backends.Worker, arguments: argparse.Namespace) -> list[Result]:
    results = []
    for command in arguments.command or ["check"]:
        try:
            result = worker.call(score, folder, command)
        except backends.CrashError:
            result = score(folder, command, run=False)
        if result:
            results.append(result)
            if line := shortfall(result, reveal=arguments.reveal):
                print(line, file=sys.stderr, flush=True)
    return results


def main(given: list[str] | None = None) -> int:
    arguments = parse_arguments(given)
    jobs = chosen_jobs(arguments)
    if not jobs:
        sys.exit(
            "No case matches --only. Names are like stock-small-7, trained-ssd-int8-gpu and gross-deep-int8-zeros."
        )
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as threads:
        root = (arguments.keep or Path(scratch)).resolve() / f"seed-{arguments.seed}"
        root.mkdir(parents=True, exist_ok=True)
        shares = [jobs[start :: arguments.jobs] for start in range(arguments.jobs)]
        # A lone share stays in this thread, where Ctrl-C stops it at once.
        spread = threads.map if arguments.jobs > 1 else map
        outcomes = list(spread(partial(run_jobs, root=root, arguments=arguments), shares))
    results = [result for scored, _ in outcomes for result in scored]
    by_command = {command: [result for result in results if result.command == command] for command in COMMANDS}
    for command, scored in by_command.items():
        if scored:
            print(report(command, scored), end="\n\n")
    for reason, number in Counter(reason for _, reasons in outcomes for reason in reasons).most_common():
        print(f"Left out, {number}: {reason}")
    print(f"Seed {arguments.seed}, {len(jobs)} cases, {sum(os.times()[:4]):.0f} s of CPU")
    return 0 if all(map(targets_met, by_command.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
