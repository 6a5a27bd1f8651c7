"""The steps of `debug` in order: locate, explain, reduce, work around, and hand the evidence to the pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from nndump.analysis import pipeline
from nndump.analysis.debugging.carrying import StateTest, not_initialised, state_reproducer
from nndump.analysis.debugging.concluding import as_carried, gathered, out_of_reach, unreproduced
from nndump.analysis.debugging.cutting import FailingPiece, PieceRunner
from nndump.analysis.debugging.default_inputs import DefaultInputs
from nndump.analysis.debugging.experiments import DeviceRunner, Outcome, Purpose
from nndump.analysis.debugging.explaining import explained
from nndump.analysis.debugging.knowledge import Status
from nndump.analysis.debugging.large_values import try_large_values
from nndump.analysis.debugging.locating import Locator
from nndump.analysis.debugging.open_sizes import editor_at, other_shapes
from nndump.analysis.debugging.reducing import MOST_RUNS, Reducer
from nndump.analysis.debugging.repeating import Patience, repeat_while_cheap
from nndump.analysis.debugging.results import Reproducer
from nndump.analysis.debugging.values import expected_outputs
from nndump.analysis.debugging.workarounds import Mender, Workaround, Writer, has_only
from nndump.analysis.evidence import Cause, Evidence, Finding
from nndump.analysis.locate.disputes import withdrawn
from nndump.analysis.record import Entry
from nndump.analysis.results import NetworkResult
from nndump.analysis.trials.state import THE_STATE
from nndump.core import Graph, Network, NndumpError, Request, Tensor
from nndump.core.wording import bracketed, numbered
from nndump.devices import Placement, Refusal, SetupError, Where, keeps_state
from nndump.devices.base import at_sizes_of
from nndump.formats.editor import Editor
from nndump.formats.models import entered_at, open_model, sized_model
from nndump.replay.state import has_state

Requests = Mapping[int, Sequence[Tensor]]

STOPPING = (NndumpError, OSError, MemoryError, KeyboardInterrupt)
_SECOND_INFERENCE = "it shows only from the second inference on one loaded model"


@dataclass(eq=False)
class Session:
    """One signature on one device. Once a fault is located, no failure of the device or of this machine loses it."""

    runner: DeviceRunner
    editor: Editor
    requests: Requests
    faults: list[FailingPiece] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    made_up: bool = False  # The user gave no inputs, and so chose no size.
    captured: Sequence[Request] = ()  # Those of the capture that gave the inputs.
    batch: Sequence[Tensor] = ()  # The inputs as one request, if they came as a stack that the model takes whole.
    signature: str | None = None  # The default of the editor's file.
    number: int = 0  # Its place among the model's.
    is_resized: bool = False  # The inputs have other sizes than the model stores.
    others: list["Session"] = field(default_factory=list)  # Of all the model's signatures that were examined.
    stopped: BaseException | None = None  # What ended the runs early. The device is not used after it.
    _locators: dict[int, Locator] = field(default_factory=dict)  # By request.
    _unjudged: list[tuple[Entry, str]] = field(default_factory=list)
    _in_order: Sequence[Outcome] = ()  # The requests on one loaded model.
    _is_warm: bool = False  # Its faults show only in a second inference.

    def locate(self, repeats: int = 0) -> None:
        with self.keeping_what_is_known():
            self._examine(repeats, Patience)
            self._try_other_sizes()
        order = list(self.editor.operators)
        self.faults.sort(key=lambda fault: order.index(fault.key))

    @contextmanager
    def keeping_what_is_known(self) -> Iterator[None]:
        self.runner.warm = self._is_warm
        try:
            yield
        except STOPPING as error:
            if not any(each.faults for each in (self, *self.others)):
                raise
            for each in (self, *self.others):
                each.stopped = each.stopped or error

    def _examine(self, repeats: int, patience: type[Patience] | None) -> None:
        self._locate_on_each_input(repeats)
        if self._looks_healthy:
            exposers = [locator.exposer for locator in self._locators.values()]
            repeat_while_cheap(exposers, patience(self.runner) if patience else None)
        if has_state(self.editor.graph):
            self._try_state()
        elif self._looks_healthy and keeps_state(self.runner.device) and not self._is_warm:
            self._try_second_inference()
        if self._looks_healthy and self.made_up:
            try_large_values(self._cutters[0])

    def _locate_on_each_input(self, repeats: int = 0) -> None:
        for number, inputs in self.requests.items():
            self._locators[number] = Locator(PieceRunner(self.runner, self.editor, inputs, self.faults))
            self._locators[number].locate(repeats)

    @property
    def _cutters(self) -> list[PieceRunner]:
        return [locator.cutter for locator in self._locators.values()]

    @property
    def placement(self) -> Placement:
        return self._cutters[0].whole.placement

    @property
    def _looks_healthy(self) -> bool:
        failed = any(cutter.whole.failed or cutter.varies for cutter in self._cutters)
        return not self.faults and not failed and self.placement.where is not Where.CPU

    @property
    def needs_mending(self) -> bool:
        return bool(self.faults) or any(locator.is_misstored for locator in self._locators.values())

    @property
    def has_run(self) -> bool:
        return bool(self._locators)

    def last_request(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Its inputs and outputs, for the next signature. A fault of the device is not handed on."""
        whole = self._cutters[-1].whole
        inputs, is_right = whole.observed.inputs, not whole.failed and not self.faults
        return inputs, whole.observed.outputs if is_right else expected_outputs(self.editor.graph, inputs)

    def _try_state(self) -> None:
        if not self._looks_healthy:
            for index, fault in enumerate(self.faults):
                if finding := not_initialised(self.runner, self.editor, fault):
                    self.faults[index] = replace(fault, finding=finding)
            if not any(fault.finding and fault.finding.cause is Cause.STATE for fault in self.faults):
                self._unjudged.append((Entry(THE_STATE), "it is tested only once a single request is right"))
            return
        test = StateTest(self._cutters[0], list(self.requests.values()))
        if why := test.run():
            self._unjudged.append((Entry(THE_STATE), why))
        elif not self.faults:
            self.notes.append(f"the state was carried through {len(test.whole)} requests on one loaded model.")
        self._in_order = test.whole

    def _try_second_inference(self) -> None:
        """A runner that loads the model for each run has made only first inferences so far."""
        cutter, self.runner.warm = self._cutters[0], True
        again = cutter.run_whole()
        self._is_warm = self.runner.warm = not again.equals(cutter.whole) and again.failed
        if self._is_warm:
            self._locate_on_each_input()
            self.faults[:] = [replace(fault, condition=_SECOND_INFERENCE) for fault in self.faults]
            if self._looks_healthy:
                self._unjudged.append((Entry("a second inference"), "it failed once, and not again"))

    def _try_other_sizes(self) -> None:
        """A kernel may take a size that is left to run time for the one that the file stores."""
        if not self._looks_healthy or not (others := other_shapes(open_model(self.editor.path)[None])):
            return
        if self.batch:
            self._try_size([tensor.shape for tensor in self.batch], self.batch)
        elif not self.made_up:
            self.notes.append("the model leaves sizes to run time, and was tried only at those of --input.")
        for shapes in others if self.made_up else ():
            if not self.is_resized:
                self._try_size(shapes, ())

    def _try_size(self, shapes: Sequence[tuple[int, ...]], inputs: Sequence[Tensor]) -> None:
        sized, path = f"inputs of {', '.join(map(bracketed, shapes))}", self.editor.path
        try:
            editor = editor_at(self.runner, path, sized_model(path, self.editor.graph, shapes, stacks=False))
            larger = Session(self.runner, editor, {1: inputs or DefaultInputs(editor.graph).request()})
            with larger.keeping_what_is_known():
                larger._locate_on_each_input()
        except SetupError as error:
            self._unjudged.append((Entry("the open sizes"), f"with {sized}, {str(error).rstrip('.')}"))
        except NndumpError as error:
            self.notes.append(f"the model leaves sizes to run time, but cannot take {sized}: {error}")
        else:
            self._weigh_size(larger, sized)

    def _weigh_size(self, larger: "Session", sized: str) -> None:
        """A size that the model or the device does not take harms nobody. One at which it goes wrong does."""
        (cutter,) = larger._cutters
        whole = cutter.whole
        result = None if larger.faults else pipeline.decided(gathered(self.runner, larger.editor, larger._locators, []))
        fails = not result or bool(result.findings)
        is_invalid = bool(whole.error) and (not fails or bool(cutter.known.having(Status.EXCUSED)))
        if is_invalid or isinstance(whole.error, Refusal) or whole.placement.where is Where.CPU:
            words = whole.error or whole.placement
            self.notes.append(f"the model leaves sizes to run time, and not all were judged: with {sized}, {words}.")
        elif fails:
            self.notes.append(f"the model passes at the sizes that it stores, and fails with {sized}.")
            self.editor, self.requests, self.faults = larger.editor, larger.requests, larger.faults
            self._locators, self.is_resized = larger._locators, True
            self.stopped = larger.stopped
        elif result:
            self._unjudged += [(Entry(f"{what}, with {sized}"), why) for what, why in result.unjudged]

    def explain(self) -> list[Finding]:
        """One for each of `faults`."""
        self.runner.begin(Purpose.REDUCE, "Explaining", len(self.faults))
        return [self._finding(fault) for fault in self.faults]

    def _finding(self, fault: FailingPiece) -> Finding:
        found = None
        with self.keeping_what_is_known():
            found = explained(self.editor, fault, None if self.stopped else self.runner)
        found = found or explained(self.editor, fault, None)
        if fault.condition and not any(cutter.whole.failed for cutter in self._cutters):
            found = replace(found, outputs=frozenset())  # Those that were measured are of other inputs.
        return replace(found, evidence=_with_condition(found.evidence, fault))

    def reduce(self, fault: FailingPiece, finding: Finding) -> Reproducer | None:
        self.runner.begin(Purpose.REDUCE, f"Reducing {numbered('operator', fault.positions)}", MOST_RUNS // 2)
        reducer = Reducer(self.runner, self.editor, fault)
        if not self.stopped and fault.in_order:
            return state_reproducer(self.runner, self.editor, fault)
        if not self.stopped:
            with self.keeping_what_is_known():
                reducer.reduce()
        found = reducer.reproducer(finding)
        return found and replace(found, evidence=_with_condition(found.evidence, fault))

    @cached_property
    def _mender(self) -> Mender:
        return Mender(self.runner, self.editor, self.requests.values())

    def first_rewrites(self) -> Mapping[int, Graph]:
        """Those with which each fault's own operators pass."""
        self.runner.begin(Purpose.WORKAROUND, "Trying rewrites", len(self.faults))
        with self.keeping_what_is_known():
            return {} if self.stopped else self._mender.first_choices(self.faults)
        return {}

    def work_around(self, write: Writer | None = None) -> Workaround | None:
        """The model with the faults avoided that can be. If there is none, the notes gain the reason."""
        if self.is_resized and (self.made_up or self.batch):
            self.notes.append("there is no workaround: give inputs of the size that you use with --input.")
            return None
        self.runner.begin(Purpose.WORKAROUND, "Trying rewrites", len(self.faults) + 3 * len(self.requests))
        found = None
        with self.keeping_what_is_known():
            found = None if self.stopped else self._mender.mend(self.faults, self.obstacle, write)
        if found and self.is_resized:
            self.notes.append("the workaround stores the sizes of --input, and was tried at no others.")
        return found

    def _edited(self, model: bytes) -> Editor:
        path = entered_at(self.runner.save(model, self.editor.suffix, "workaround"), self.signature)
        return editor_at(self.runner, path, at_sizes_of(path, self._cutters[0].inputs))

    def runs_as_before(self, model: bytes) -> bool:
        """For a model in which only other signatures were rewritten."""
        editor, before = self._edited(model), self._cutters[0].whole
        after = self.runner.run(editor.path, editor.graph, before.observed.inputs, patient=True)
        return after.equals(before) or not after.failed

    def obstacle(self, model: bytes, remaining: Sequence[FailingPiece]) -> str | None:
        """Why a rewritten model will not do. It is examined as the original was, and may keep `remaining` faults."""
        rewritten = self._edited(model)
        trial = Session(self.runner, rewritten, self.requests, made_up=self.made_up, _is_warm=self._is_warm)
        try:
            trial._examine(0, Patience if any(fault.unstable for fault in self.faults) else None)
        finally:
            self.runner.warm = self._is_warm
        before, after = self.placement, trial.placement
        # A device that crashes on the original does not say what it would have left to the CPU.
        worse = after.where is not before.where or len(after.on_cpu) > len(before.on_cpu)
        if after.where is Where.CPU or (after.fell_back and worse and not self._cutters[0].whole.error):
            return f"in the rewritten model, {after}"
        if trial.faults:
            passes = has_only(rewritten, trial.faults, self.editor, remaining)
        else:
            passes = trial._passes_as_workaround()
        return None if passes else "the rewrites pass alone, but the whole model with them does not"

    def _passes_as_workaround(self) -> bool:
        """It must pass, but for operators that cannot be judged alone, which may be in the original too."""
        waived = {position for cutter in self._cutters for position in cutter.known.waive_inseparable()}
        if pipeline.decided(gathered(self.runner, self.editor, self._locators, [])).verdict.exit_code:
            return False
        if waived:
            if not all(cutter.whole.passed for cutter in self._cutters):
                return False
            which = numbered("operator", waived)
            self.runner.note(f"the workaround's outputs pass, but its {which} could not be cut out and run alone.")
        return True

    def conclude(self, findings: Sequence[Finding]) -> NetworkResult:
        evidence = Evidence(candidate=Network(0, (), self.editor.graph), findings=tuple(findings))
        with self.keeping_what_is_known():
            evidence = gathered(self.runner, self.editor, self._locators, findings)
            if any(fault.in_order for fault in self.faults) and not self._in_order[0].error:
                evidence = as_carried(evidence, self.runner, self._in_order)
            self._unjudged += out_of_reach(self.editor, self._locators)
            if not evidence.findings:
                self._unjudged += self.unreproduced()
            elif not self.faults and (why := self._crash_of_another(evidence.findings)):
                evidence = withdrawn(evidence)
                self._unjudged.append((Entry("the model"), why))
        record = evidence.record.not_judged([*self._unjudged, *self._not_run()])
        network = evidence.candidate and replace(evidence.candidate, id=self.number, signature=self.signature)
        return pipeline.decided(replace(evidence, candidate=network, record=record))

    def unreproduced(self) -> list[tuple[Entry, str]]:
        return list(unreproduced(self.editor, self._locators, self.captured, self._in_order))

    def _crash_of_another(self, findings: Sequence[Finding]) -> str | None:
        """A runtime prepares every signature as it loads the model, so one that it fails on takes the others along."""
        crashing = (each for each in self.others if any(fault.outcome.error for fault in each.faults))
        if {finding.cause for finding in findings} <= {Cause.CRASH, Cause.DECLINED} and (other := next(crashing, None)):
            return f'each piece of it runs, but the file does not, which signature "{other.signature}" may account for'
        return None

    def _not_run(self) -> Iterator[tuple[Entry, str]]:
        for request in self.captured:
            if request.number is not None and request.number not in self.requests:
                yield Entry("request", request.number), "its inputs are missing or cannot be read"
        if self.stopped:
            cause = "it was interrupted" if isinstance(self.stopped, KeyboardInterrupt) else str(self.stopped)
            yield Entry("the rest"), f"debug stopped early: {cause.rstrip('.') or 'memory ran out'}"
            unreached = self.requests.keys() - self._locators.keys()
            yield from ((Entry("request", number), "it was not reached") for number in unreached)


def _with_condition(evidence: str, fault: FailingPiece) -> str:
    return evidence if fault.condition in evidence else f"{evidence}; {fault.condition}"
