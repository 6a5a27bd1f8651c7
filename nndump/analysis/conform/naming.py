"""Bugs in reading a file: a case that passes is run again without names that its format lets a file leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nndump.analysis.conform.conditions import Condition, Test
from nndump.analysis.conform.lab import FAILURES, Lab, Status, Trial
from nndump.analysis.conform.results import Bug, Rewrite
from nndump.analysis.debugging.experiments import cause_of
from nndump.analysis.debugging.results import Reproducer
from nndump.analysis.evidence import Cause
from nndump.formats.editor import Editor

NAMED = Rewrite("named", "each tensor and subgraph has a name of its own")


def of_the_file(editor: Editor, bugs: Sequence[Bug]) -> tuple[Bug, ...]:
    """Those that a model meets whatever its operators."""
    met = {_condition(omission) for omission in editor.omissions}
    return tuple(bug for bug in bugs if not met.isdisjoint(bug.conditions))


def _condition(omission: str) -> Condition:
    return Condition(frozenset(), (Test(omission, "is", True),))


def try_without_names(lab: Lab, passed: Trial) -> Iterator[Bug]:
    """One for each omission that was judged, with no `cases` if it passes. To decline a file for it is a bug too."""
    made, runner = lab.made(passed.recipe), lab.runner
    copies = runner.edit(lab.saved(made.model)).with_omissions()
    for omission, model in ((name, each) for name, each in copies.items() if runner.is_valid(each, made.source.inputs)):
        bug = Bug(omission.replace(" ", "_"), lab.form.name, (_condition(omission),), Cause.UNKNOWN, "")
        bare = made._replace(model=model)
        for _ in range(2):
            outcome = lab.run(bare, patient=True)
            status = lab.status(bare, outcome, in_full=True)
            if status is Status.PASSED:
                yield bug
            if status not in (*FAILURES, Status.DECLINED):
                break
        else:
            error = outcome.error
            cause, evidence = (cause_of(error), str(error)) if error else (Cause.UNKNOWN, "the output is wrong")
            words, log = f"{evidence}; it passes once {NAMED.words}", error.log if error else ""
            expected, actual = tuple(made.expected), tuple(outcome.given)
            files = Reproducer(model, made.graph, made.source.inputs, expected, actual, words, True, log)
            yield replace(bug, cause=cause, evidence=evidence, cases=1, counterparts=1, rewrites=(NAMED,), files=files)
