"""Arm NN's `Event Sequence` table, which pyarmnn's `event_log` returns."""

import re

from nndump.core.profile import Profile, Run, Span
from nndump.formats.profiles.armnn_workloads import is_workload, type_and_backend
from nndump.formats.profiles.source import DECIMAL, Format, Source

_ROW = re.compile(rf"({DECIMAL}) +({DECIMAL}) +({DECIMAL}) +\w+")
_UNBALANCED = "Cannot write profiling stats."


def _read(source: Source) -> Profile:
    inferences: list[tuple[Span, list[Span]]] = []
    whole = False
    for line in source.lines:
        if _UNBALANCED in line.text:
            raise source.error("Arm NN wrote no profile, since an event was still open; print it later.", line)
        # What follows the first table repeats it.
        if whole := line.text.startswith("Event Stats"):
            break
        # Names hold spaces and overflow their column, so the fields are taken from the right.
        name, *fields = line.text.strip().rsplit(maxsplit=4)
        if not (row := _ROW.fullmatch(" ".join(fields))):
            if line.ended and inferences and sum(bool(re.fullmatch(DECIMAL, field)) for field in fields) >= 2:
                source.leave_out(line)
            continue
        kind, backend = type_and_backend(name)
        span = Span(name, float(row[1]), kind, backend, start=float(row[2]))
        if name == "EnqueueWorkload":
            inferences.append((span, []))
        elif inferences and is_workload(name):
            inferences[-1][1].append(span)
    runs = [
        Run(
            tuple(layers),
            reported=root.value,
            warmup=index == 0 and len(inferences) > 1,
            incomplete=not whole and index == len(inferences) - 1,
            tree=Span("inference", root.value, start=root.start, children=tuple(layers)),
        )
        for index, (root, layers) in enumerate(inferences)
    ]
    on_gpu = any(layer.backend == "GpuAcc" for run in runs for layer in run.layers)
    note = "this table has no kernel times, so GPU workloads show only their queueing; use the JSON profile."
    # The header says ms, but the values have been microseconds since 18.11.
    return Profile(FORMAT.name, "us", tuple(runs), warnings=(note,) if on_gpu else ())


FORMAT = Format(
    "armnn-table", lambda source: "Event Sequence - Name" in source.text or _UNBALANCED in source.text, _read
)
