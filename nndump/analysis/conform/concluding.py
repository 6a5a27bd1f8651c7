"""From rules to bugs: each gets its cause and its rewrites from `debug`'s steps, and those of one bug are merged."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

from nndump.analysis.conform.conditions import Condition
from nndump.analysis.conform.facts import subject, working_layers
from nndump.analysis.conform.lab import Lab, Status, Trial
from nndump.analysis.conform.learning import Learner
from nndump.analysis.conform.recipes import SUMS, choices_of, family_of
from nndump.analysis.conform.results import Bug, Rewrite
from nndump.analysis.conform.rules import Rule, needed
from nndump.analysis.debugging.cutting import FailingPiece
from nndump.analysis.debugging.explaining import explained
from nndump.analysis.debugging.reducing import Reducer
from nndump.analysis.debugging.results import Reproducer
from nndump.analysis.debugging.workarounds import Mender
from nndump.analysis.evidence import Cause, Finding, is_explained
from nndump.devices import SetupError
from nndump.formats.editor import CannotEdit, Editor

_REWRITE_RUNS, _SHRINKING_RUNS = 14, 10
_REWRITTEN_CASES = 3
_MOST_TITLE_WORDS = 5


@dataclass(frozen=True)
class Explained:
    rule: Rule
    finding: Finding
    rewrites: tuple[Rewrite, ...] = ()
    unreduced: Reproducer | None = None


def _failing(lab: Lab, trial: Trial, *, unstable: bool, search: bool) -> tuple[Editor, FailingPiece] | None:
    """The case as `debug` has a fault that it has located."""
    made = lab.made(trial.recipe)
    editor = lab.runner.edit(lab.runner.save(made.model, lab.form.suffix, "case"))
    own = editor.position_of(editor.graph[made.layer.id])
    with suppress(CannotEdit):
        piece = editor.piece(editor.operators)
        given = {layer.id: tensor for layer, tensor in zip(made.graph.inputs, made.source.inputs, strict=True)}
        for _ in range(3 if unstable else 1):
            (outcome,) = lab.runner.run_pieces(editor, [piece], lambda port: given[port.layer], search=search)
            if outcome.failed:
                return editor, FailingPiece(piece.positions, outcome, outcome.observed.inputs, own, unstable)
    return None


def as_known(rule: Rule, earlier: Iterable[Explained | None]) -> Explained | None:
    """If its tests alone show it to be of a bug that has its cause and a rewrite, those are not sought again."""
    unknown = Explained(rule, Finding(Cause.UNKNOWN, ""))
    is_hopeless = not rule.condition.tests  # The type may not work at all.
    same = (each for each in earlier if each and (each.rewrites or is_hopeless) and _is_one_bug(each, unknown))
    return next((replace(each, rule=rule) for each in same), None)


def explain(learner: Learner, rule: Rule) -> Explained:
    lab = learner.lab
    found = _failing(lab, rule.example, unstable=rule.unstable, search=True)
    if not found:
        return Explained(rule, Finding(Cause.UNSTABLE, "it fails in some runs, and not in others"))
    editor, fault = found
    finding, unreduced = _cause(lab, editor, fault), None
    with suppress(CannotEdit):
        unreduced = Reducer(lab.runner, editor, fault).reproducer(finding)
    others = _others(learner, rule)
    rewrites = _rewrites(lab, rule, others, editor, fault)
    # A mistake may be told in one case and not in another.
    if not is_explained(finding) and others and (found := _failing(lab, others[0], unstable=False, search=True)):
        finding = second if (second := _cause(lab, *found)).fault else finding
    return Explained(rule, finding, rewrites, unreduced)


def _cause(lab: Lab, editor: Editor, fault: FailingPiece) -> Finding:
    finding = explained(editor, fault, lab.runner)
    return replace(finding, evidence=finding.evidence.partition("; it shows only when")[0])


def _others(learner: Learner, rule: Rule) -> list[Trial]:
    """Its plainest wrong cases besides its example, with one of each unit first."""
    failures = learner.evidence(rule).inside(rule.condition).failures if rule.symptom is Status.WRONG else ()
    own = (each for each in failures if len(each.subjects) == len(rule.example.subjects))
    others = [each for each in own if each.recipe.changed != rule.example.recipe.changed]
    others.sort(key=lambda each: (each.faint, len(each.recipe.changed)))
    unlike = {each.subjects[0].unit: each for each in reversed(others)}
    return list(dict.fromkeys([*reversed(unlike.values()), *others]))


def _rewrites(lab: Lab, rule: Rule, others: list[Trial], editor: Editor, fault: FailingPiece) -> tuple[Rewrite, ...]:
    """A form that suits its plainest case may not apply to every other."""
    found = list[Rewrite]()
    mender = Mender(lab.runner, editor)

    def search(editor: Editor, fault: FailingPiece) -> bool:
        mender.editor = editor
        with lab.runner.rationed(_REWRITE_RUNS):
            for each in mender.replacements(fault):
                if set(each.graphs) == {fault.key}:
                    found.append(Rewrite(each.name, each.words))
                    return True
        return False

    if search(editor, fault):
        for trial in others[: _REWRITTEN_CASES - 1]:
            if failing := _failing(lab, trial, unstable=rule.unstable, search=False):
                search(*failing)
    return tuple(dict.fromkeys(found))


def shrunk(lab: Lab, bug: Bug, first: Explained) -> Reproducer | None:
    """Its plainest case, made smaller while it fails and meets the condition. Each crash would take too long."""
    is_wrong = first.rule.symptom is Status.WRONG
    found = is_wrong and _failing(lab, first.rule.example, unstable=first.rule.unstable, search=False)
    if not found:
        return None
    reducer = Reducer(lab.runner, *found)
    try:
        with lab.runner.rationed(_SHRINKING_RUNS):
            reducer.reduce()
    except SetupError:  # A smaller model may be one that cannot be run at all, as with an empty output.
        lab.runner.check_device()
        return None
    with suppress(CannotEdit):
        small = reducer.reproducer(first.finding)
        is_whole = small and all(info.size for layer in small.graph for info in layer.outputs)
        if small and is_whole and any(bug.hits(subject(small.graph, layer)) for layer in working_layers(small.graph)):
            return small
    return None


def grouped(rules: Sequence[Explained]) -> list[list[Explained]]:
    """The rules of each bug, the best explained first."""
    groups = {id(each): [each] for each in rules}
    for one, other in combinations(rules, 2):
        own, theirs = groups[id(one)], groups[id(other)]
        if own is not theirs and _is_one_bug(one, other):
            own += theirs
            groups |= dict.fromkeys(map(id, theirs), own)
    distinct = {id(group): group for group in groups.values()}.values()
    return [sorted(group, key=lambda each: (not is_explained(each.finding), rules.index(each))) for group in distinct]


def _is_one_bug(one: Explained, other: Explained) -> bool:
    """They need a cause or a remedy in common. The less their operators are related, the more their tests must be."""
    first, second = one.rule.condition, other.rule.condition
    is_imitated = one.finding.fault and other.finding.fault  # Any other cause only describes the values.
    if one.rule.symptom is not other.rule.symptom or (is_imitated and one.finding.cause is not other.finding.cause):
        return False
    is_known = is_explained(one.finding) and is_explained(other.finding)
    same_cause = is_known and _gist(one.finding) == _gist(other.finding)
    same_remedy = not set(one.rewrites).isdisjoint(other.rewrites)
    if one.rule.by_chance or other.rule.by_chance:  # Its tests are only a sketch, and one kernel does all sums.
        if all(SUMS.keys() <= choices_of(each.rule.example.recipe.type).keys() for each in (one, other)):
            return same_cause or same_remedy
    elif not first.tests and not second.tests:  # A type that does not work at all.
        same_types = {unit.dtype for unit in first.units} == {unit.dtype for unit in second.units}
        return same_cause or (same_types and not is_known)
    same_tests = bool(first.tests) and set(first.tests) == set(second.tests)
    same_fact = not {test.fact for test in first.tests}.isdisjoint(test.fact for test in second.tests)
    if not {unit.title for unit in first.units}.isdisjoint(unit.title for unit in second.units):
        return same_tests or same_cause or (same_remedy and (same_fact or _needs(one) == _needs(other)))
    if not _families(first).isdisjoint(_families(second)):
        return same_fact and (same_cause or same_remedy)
    same_test = not set(first.tests).isdisjoint(second.tests)
    return same_test and same_cause and one.finding.cause is not Cause.SHAPE


def _families(condition: Condition) -> set[object]:
    return {family_of(unit.type) for unit in condition.units}


def _needs(found: Explained) -> set[str]:
    """The choices without which it does not show, but those that only say which kernel runs."""
    return set(needed(found.rule.example.recipe)) - {"int8_weights"}


def _gist(finding: Finding) -> object:
    """The same for one mistake at other sizes, and for one complaint of other operators."""
    return (
        finding.fault.kind
        if finding.fault
        else (finding.cause, re.sub(r"[-\d.]+|\b[A-Z][A-Z_\d]+\b", "", finding.evidence))
    )


def as_bug(learner: Learner, group: Sequence[Explained], taken: set[str]) -> Bug:
    """`taken` gains its name."""
    first, conditions = group[0], tuple(each.rule.condition for each in group)
    bug = Bug("", learner.lab.form.name, conditions, first.finding.cause, first.finding.evidence)
    units = set(bug.units)
    own = [each for each in learner.lab.done.values() if each.subjects and each.subjects[0].unit in units]
    inside = [each.status for each in own if bug.hits(each.subjects[0])]
    return replace(
        bug,
        name=_free_name(first.rule, taken),
        cases=inside.count(first.rule.symptom),
        exceptions=inside.count(Status.PASSED),
        counterparts=sum(each.status is Status.PASSED for each in own) - inside.count(Status.PASSED),
        rewrites=tuple(dict.fromkeys(rewrite for each in group for rewrite in each.rewrites)),
        example=first.rule.example.recipe,
        files=first.unreduced,
    )


def _free_name(rule: Rule, taken: set[str]) -> str:
    unit = rule.example.subjects[0].unit
    words = [word for test in rule.condition.tests for word in test.fact.split()] or [unit.dtype]
    stem = "_".join(list(dict.fromkeys([unit.function, *words]))[:_MOST_TITLE_WORDS])
    stem = re.sub(r"\W", "", stem, flags=re.ASCII).lower()
    name = next(each for each in (stem, *(f"{stem}_{k}" for k in range(2, len(taken) + 3))) if each not in taken)
    taken.add(name)
    return name
