"""How a default `conform` run does on a real runtime, next to the sweep in ../shared/tools.

Each reproducer is run again by plain calls of the runtime, and held to LiteRT's reference kernels. `avoid` is scored
on the sweep's models, which another generator wrote, and on the models of the runtime's known bugs.
"""

import argparse
import json
import os
import resource
import runpy
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import nndump
from benchmarks.measuring import row
from benchmarks.real_bugs import RUNTIMES, SHARED, Runtime, fails_again, titled
from tests.devices.runners import swiftshader

_SWEEP = SHARED / "tools/sweep.py"
_TYPES = {"opencv": "float32", "tflm": "float32,int8,int16"}  # That the sweep can give them.
_TIMES_THE_SWEEP, _MEGABYTES = 5, 1500


def _seconds(command: Sequence[object]) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, "-B", *map(str, command)], stdout=subprocess.DEVNULL, check=False)
    return time.monotonic() - start


def _program(runtime: Runtime) -> str:
    return shlex.join([sys.executable, "-B", *map(str, runtime.program)])


def _sweep(name: str, output: Path) -> float:
    backend = name if name == "gpu" else f"serve:{_program(RUNTIMES[name])} --serve"
    return _seconds([_SWEEP, backend, "--all", "-o", output, *(["--types", _TYPES[name]] if name in _TYPES else [])])


def _flagged(swept: Path, bugs: Path) -> Counter[tuple[str, bool]]:
    """How each of the sweep's models ended, and whether `avoid` flags it."""
    sweep, tally = runpy.run_path(str(_SWEEP)), Counter[tuple[str, bool]]()
    ends = {json.dumps(key): status for *key, status, _ in json.loads(swept.read_text())["cases"]}
    for key in sweep["plan"]():
        if (status := ends.get(json.dumps(key))) in ("pass", "wrong", "crash"):
            (model := swept.with_name("model.tflite")).write_bytes(sweep["Case"](*key).content)
            tally["healthy" if status == "pass" else "failing", bool(nndump.avoid(model, bugs).findings)] += 1
            model.unlink()
    return tally


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.conform", description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("-o", type=Path, help="keep conform's folder there; one that exists is only scored")
    args = parser.parse_args()
    if not _SWEEP.exists():
        print(f"Skipped: it needs {_SWEEP}.")
        return 0
    os.environ.update(swiftshader())
    runtime, met = RUNTIMES[args.runtime], []
    with TemporaryDirectory() as folder:
        output, swept = args.o or Path(folder, "out"), Path(folder, "sweep.json")
        base = _sweep(args.runtime, swept)
        if not output.exists():
            device = runtime.device or f"exec:{_program(runtime)}"
            own = _seconds(["-m", "nndump", "conform", "--device", device, "--format", "tflite", "-o", output])
            target = (f"{_TIMES_THE_SWEEP}x", own <= _TIMES_THE_SWEEP * base) if args.runtime == "gpu" else ()
            met.append(row("Seconds", f"{own:.0f}, {own / base:.1f}x the sweep's {base:.0f}", *target))
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
            met.append(row("Peak memory of one process", f"{peak} MB", f"{_MEGABYTES} MB", peak < _MEGABYTES))
        listed = json.loads((output / "bugs.json").read_text())
        row(titled(runtime), f"{len(listed['bugs'])} entries, {listed['cases']} cases, {listed['runs']} runs")
        bugs = listed["bugs"]
        unseen = [
            bug["name"] for bug in bugs if not (bug["reproducer"] and fails_again(runtime, output / bug["reproducer"]))
        ]
        met.append(row("Reproducers that do not fail again", ", ".join(unseen) or "none", "none", not unseen))
        known = sorted(SHARED.glob(f"data/real_bugs/{args.runtime}_*/*.tflite"))
        missed = [f"{path.parent.name}/{path.name}" for path in known if not nndump.avoid(path, output).findings]
        met.append(
            row(f"Of {len(known)} models with known bugs, not flagged", ", ".join(missed) or "none", "none", not missed)
        )
        tally = _flagged(swept, output)
        for kind in ("failing", "healthy"):
            row(
                f"The sweep's {kind} models, flagged",
                f"{tally[kind, True]} of {tally[kind, True] + tally[kind, False]}",
            )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
