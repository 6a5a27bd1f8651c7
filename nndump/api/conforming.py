"""`conform`: a device's bugs, and what it supports, from generated models."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from nndump import __version__
from nndump.analysis.conform import concluding
from nndump.analysis.conform.bug_file import NAME, read_bugs
from nndump.analysis.conform.comparing import is_mended, with_novelty
from nndump.analysis.conform.lab import Lab, Made, RationedRunner
from nndump.analysis.conform.quantizing import TYPES
from nndump.analysis.conform.recipes import Recipe, built
from nndump.analysis.conform.results import Bug, Conformance
from nndump.analysis.conform.session import Scope, Session
from nndump.analysis.debugging.experiments import Judge, Outcome
from nndump.analysis.record import Unjudged
from nndump.api.conform_folder import ERRORS, ConformFolder, checksum, sole_use_of
from nndump.backends.measured import Measurements, backend_named, read_measurements
from nndump.capture.archive import on_disk
from nndump.core import NndumpError, Progress, no_progress
from nndump.core.wording import count
from nndump.devices import Device, formats_of, open_device
from nndump.devices.processes import uninterrupted
from nndump.devices.reference import reference_for
from nndump.formats.models import Format, all_formats, format_named, format_of, open_model
from nndump.ops import OPS
from nndump.report.conformance import conformance_json, privacy_of
from nndump.report.reproducer import reproducer_files
from nndump.report.strict_json import dumps

Names = str | Iterable[str] | None
_STOPS = (NndumpError, OSError, MemoryError, KeyboardInterrupt)


def conform(
    device: str | Device,
    output: str | PathLike[str] | None = None,
    *,
    only: Names = None,
    types: Names = None,
    format: str | None = None,
    like: str | PathLike[str] | None = None,
    against: str | PathLike[str] | None = None,
    device_options: Mapping[str, object] | None = None,
    backend: str | None = None,
    seed: int = 0,
    effort: float = 1.0,
    pack: int | None = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> Conformance:
    """Run small generated models on a device, and report its distinct bugs and what it supports.

    `only` takes layer types and `types` data types, in a list or with commas. `like` tests the operators of that model
    alone. `against` is an earlier bugs.json, whose bugs then do not count. `effort` multiplies the cases beyond the
    pairwise ones, and `pack` says how many go into one model, which is otherwise measured.

    `output` gets bugs.json, the reproducers and errors.json. Once a case is judged, Ctrl-C or a lost device raises
    nothing: see `stopped`. The same call then resumes.
    """
    if seed < 0 or not 0 <= effort <= 100 or (pack is not None and pack < 1):
        raise NndumpError("seed must not be negative, effort must be from 0 to 100, and pack must be at least 1.")
    kinds = _chosen(only, [name for name, op in OPS.items() if op.cases], "layer type that has cases")
    model = open_model(on_disk(Path(like))) if like else None
    graphs = [model[name].graph for name in model.signatures] if model else []
    earlier = read_bugs(Path(against)).bugs if against else ()
    scope = Scope(kinds, _chosen(types, list(TYPES), "data type"), graphs, earlier, seed, effort, pack)
    directory, options = Path(output) if output else None, {k: str(v) for k, v in (device_options or {}).items()}
    with ExitStack() as stack:
        staging = directory and stack.enter_context(sole_use_of(directory))
        opened = stack.enter_context(open_device(device, device_options))
        judge = Judge(backend_named(backend) or opened.backend, None)
        forms = _formats(opened, format, format_of(model.path) if model else None)
        identity = (__version__, opened.name, sorted(options.items()), judge, kinds, scope.dtypes, like, seed, effort)
        folder = ConformFolder(directory, repr(identity), force) if directory else None
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nndump-")))
        measured = _measured_so_far(opened, folder)
        journal: MutableMapping[str, str] = folder.journal if folder else {}
        sessions = []
        for form in forms:
            if reference := reference_for(scratch / f"model{form.suffix}"):
                stack.callback(reference.close)
            runner = RationedRunner(opened, judge, scratch, no_progress, reference)
            sessions.append(Session(Lab(runner, form, journal, partial(_measure, measured)), scope, progress))
        bugs, stopped = _run(sessions, progress, shrink=bool(folder))
        result = Conformance(
            opened.name,
            tuple(bugs),
            tuple(row for session in sessions for row in session.support()),
            sum(session.lab.runner.runs.total() for session in sessions),
            seed,
            tuple(_unjudged(sessions, stopped)),
            tuple(_warnings(sessions, folder)),
            stopped=stopped,
            device_options=options,
            secrets=tuple(getattr(opened, "secrets", ())),
            emulator=getattr(opened, "emulator", ""),
        )
        if against:
            result = _compared(result, Path(against), earlier, sessions)
        if folder and staging:
            result = _published(result, folder, staging, measured)
        with suppress(*((NndumpError, OSError) if stopped else ())):  # A device that has gone cannot be tidied up.
            stack.close()
    return result


def _chosen(given: Names, known: Sequence[str], noun: str) -> list[str]:
    if given is None:
        return list(known)
    words = [word.strip() for word in (given.split(",") if isinstance(given, str) else given)]
    by_case = {name.lower(): name for name in known}
    for word in filter(None, words) if any(words) else [""]:
        if word.lower() not in by_case:
            raise NndumpError(f"{word!r} is no {noun}; choose from {', '.join(sorted(known))}.")
    return [name for name in known if name.lower() in map(str.lower, words)]


def _formats(device: Device, asked: str | None, of_model: Format | None) -> list[Format]:
    """Each that the device says it takes. One that does not say gets the usual one."""
    taken = [form for form in formats_of(device) if form.write]
    if not asked and not (of_model and of_model in taken):
        installed = [form for form in taken if _is_installed(form)] or taken
        return installed if getattr(device, "formats", None) else installed[:1]
    wanted = format_named(f".{asked.lstrip('.')}") if asked else of_model
    if wanted is None or wanted not in taken:
        names = " or ".join(form.suffix[1:] for form in taken)
        raise NndumpError(f"{device.name}: cannot be tested with {asked} models; give --format {names}.")
    return [wanted]


def _is_installed(form: Format) -> bool:
    assert form.write is not None
    try:
        form.write(built(Recipe("Addition", "float32"))[0].graph)
    except NndumpError:
        return False
    return True


def _measured_so_far(device: Device, folder: ConformFolder | None) -> Measurements:
    if folder and folder.journal.resumed and not folder.has_finished_run and (folder.directory / ERRORS).exists():
        return read_measurements(folder.directory / ERRORS)
    return Measurements(device.name)


def _measure(measured: Measurements, made: Made, outcome: Outcome) -> None:
    graph, layer = made.graph, made.layer
    if len(graph.outputs) == 1 and graph.outputs[0].inputs[0].layer == layer.id and len(made.subjects) == 1:
        given = {each.id: tensor for each, tensor in zip(graph.inputs, made.source.inputs, strict=True)}
        inputs = [given.get(port.layer) or graph[port.layer].weights.get("value") for port in layer.inputs]
        if all(inputs):
            measured.add(layer, [each.real for each in inputs if each], outcome.observed.outputs[0].real)


def _run(sessions: Sequence[Session], progress: Progress, *, shrink: bool) -> tuple[list[Bug], BaseException | None]:
    stopped = None
    try:
        for session in sessions:
            session.run()
    except _STOPS as error:
        if not any(row.passed or row.failed for session in sessions for row in session.support()):
            raise
        stopped = error
    names = set[str]()
    found = [(session, *each) for session in sessions for each in session.bugs(names)]
    bugs = [bug for _, bug, _ in found]
    try:
        for index, (session, bug, first) in enumerate(found if shrink and not stopped else ()):
            progress("Shrinking reproducers", index, len(found))
            bugs[index] = replace(bug, files=(first and concluding.shrunk(session.lab, bug, first)) or bug.files)
    except _STOPS as error:
        stopped = error
    return bugs, stopped


def _unjudged(sessions: Sequence[Session], stopped: BaseException | None) -> Iterator[Unjudged]:
    if stopped:
        cause = "it was interrupted" if isinstance(stopped, KeyboardInterrupt) else str(stopped).rstrip(".")
        yield Unjudged("the rest", f"conform stopped early: {cause or 'memory ran out'}")
    if failures := sum(len(session.learner.unexplained()) for session in sessions):
        yield Unjudged(count(failures, "failing case"), "conform stopped before it had reduced them to bugs")
    rows = [row for session in sessions for row in session.support()]
    if not any(row.passed or row.failed for row in rows):
        why = "no valid case has such an operator and type"
        if rows:
            why = "each was declined, ran on the CPU, or had an error that cannot be told from rounding"
        yield Unjudged("the cases", why)


def _warnings(sessions: Sequence[Session], folder: ConformFolder | None) -> Iterator[str]:
    if folder and folder.journal.resumed:
        yield f"{count(folder.journal.resumed, 'case')} ran before the interruption; --force starts again."
    for session in sessions:
        if not session.lab.runner.reference:
            yield f"no reference runtime for {session.lab.form.name} is installed, so only replay checks the cases."
        yield from session.lab.runner.notes


def _compared(result: Conformance, path: Path, earlier: Sequence[Bug], sessions: Sequence[Session]) -> Conformance:
    trials = {session.lab.form.name: list(session.lab.done.values()) for session in sessions}

    def of_format(bugs: Iterable[Bug], other: Bug) -> list[Bug]:
        return [bug for bug in bugs if bug.format == other.format]

    bugs = tuple(with_novelty(bug, of_format(earlier, bug), trials[bug.format]) for bug in result.bugs)
    of_files = {bug.conditions: not bug.cases for session in sessions for bug in session.of_files}
    fates = [
        (old, of_files.get(old.conditions, is_mended(old, trials.get(old.format, []), of_format(bugs, old))))
        for old in earlier
    ]
    mended, untested = (tuple(old for old, own in fates if own is fate) for fate in (True, None))
    return replace(result, bugs=bugs, against=path, mended=mended, untested=untested)


def _published(result: Conformance, folder: ConformFolder, staging: Path, measured: Measurements) -> Conformance:
    if result.stopped and folder.has_finished_run:
        note = f"{folder.directory}: the files of an earlier run stay until this one is resumed, without --force."
        return replace(result, warnings=(*result.warnings, note))
    privacy, files, bugs = privacy_of(result), dict[str, bytes](), []
    suffixes = {form.name: form.suffix for form in all_formats()}
    for bug in result.bugs:
        place = folder.place(bug.name) if bug.files else None
        if place and bug.files:
            own = reproducer_files(replace(bug.files, synthetic=True), suffixes[bug.format], privacy)
            files |= {f"{place.name}/{name}": content for name, content in own.items()}
        bugs.append(replace(bug, reproducer=place))
    written = replace(result, bugs=tuple(bugs), output=folder.directory)
    listed = conformance_json(written, privacy) | {"files": {name: checksum(each) for name, each in files.items()}}
    measured.device = privacy.device
    files |= {ERRORS: measured.as_json().encode(), NAME: f"{dumps(listed)}\n".encode()}
    try:
        with uninterrupted():
            folder.publish(staging, files, complete=not result.stopped)
    except KeyboardInterrupt as interrupt:  # It was held back until the files were in place.
        return replace(written, stopped=interrupt)
    except NndumpError as error:
        return replace(result, write_error=error)
    return written
