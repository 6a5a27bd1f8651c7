"""The console of Ethos-U's Linux `inference_runner`: a status and counters for each inference, and no layers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nndump.core.profile import Counter, Profile, Run
from nndump.formats.profiles.ethosu_events import EVENTS, EVENTS_BEFORE_21_11, npu_name, pmu_counter
from nndump.formats.profiles.ethosu_tensors import split_bytes
from nndump.formats.profiles.source import Format, Source, cut_short

_NUMBER = r"(\d{1,20})"
_NUMBERS = r"\[((?:[ ,]{0,3}\b\d{1,20}\b){1,16}) ?\]"
_GOOD = ("ok", "success")
_STATUS = re.compile(r"Inference status: (ok|success|failed|error|running|rejected|aborted|aborting)$")
# The kernel's lines can break into these, and then the number that ends the line is not whole.
_MEASUREMENT = re.compile(rf"OFM size: {_NUMBER}$|OFM data:([ 0-9a-f]*)$|PMUs : {_NUMBERS}|Cycle counter: {_NUMBER}$")
_KERNEL_EVENTS = re.compile(rf"PMU events\. config={_NUMBERS}, count={_NUMBERS}")
_KERNEL_CYCLES = re.compile(rf"PMU cycle counter\. enable=([01]), count={_NUMBER}$")


@dataclass
class _Inference:
    status: str = "running"
    awaited: bool = False  # Later runners print the status before they wait and again after, and the second counts.
    timed_out: bool = False
    sizes: list[int] = field(default_factory=list)
    data: list[bytes] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    cycles: int | None = None
    cut: bool = False


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _inferences(source: Source, warnings: list[str]) -> list[_Inference]:
    found: list[_Inference] = []
    for line in source.lines:
        last = found[-1] if found else _Inference()
        if status := _STATUS.search(line.text):
            if last.awaited:
                last.status, last.awaited = status[1], False
            else:
                found.append(_Inference(status[1]))
        elif line.text.endswith("Wait for inference"):
            last.awaited = True
        elif "Inference timed out" in line.text:
            last.timed_out = True
        elif re.match(r"\s*(?:Error: |Failed to wait|Inference cancellation failed)", line.text):
            warnings.append(f"line {line.number}: {line.text.strip():.200}")
        elif not line.ended and re.search(r"OFM |Cycle c|PMUs(?!.*\])", line.text):
            last.cut = True
            warnings.append(cut_short(line))
        elif measurement := _MEASUREMENT.search(line.text):
            _take(last, *measurement.groups())
        elif re.search(r"Inference status:|OFM size:|PMUs :|Cycle counter:", line.text):
            source.leave_out(line)
    return found or list(_from_kernel(source))


def _take(inference: _Inference, size: str | None, data: str | None, counts: str | None, cycles: str | None) -> None:
    if size:
        inference.sizes.append(int(size))
    elif counts:
        inference.counts = _integers(counts)
    elif cycles:
        inference.cycles = int(cycles)
    elif data:
        # Where char is signed, 0x80 prints as ffffff80.
        values = bytes(int(word, 16) & 0xFF for word in data.split())
        if inference.sizes[len(inference.data) :] == [len(values)]:
            inference.data.append(values)


def _from_kernel(source: Source) -> Iterator[_Inference]:
    """The kernel repeats the runner's figures, so its lines count only in a log of its own."""
    inference = _Inference("unknown")
    for line in source.lines:
        if events := _KERNEL_EVENTS.search(line.text):
            inference = _Inference("unknown", counts=_integers(events[2]))
            yield inference
        elif (cycles := _KERNEL_CYCLES.search(line.text)) and line.ended and cycles[1] == "1":
            inference.cycles = int(cycles[2])
        elif not cycles and re.search(r"PMU events\.|PMU cycle counter\.", line.text):
            source.leave_out(line)


def _slots(text: str) -> dict[int, int]:
    """The event of each slot. A slot that was never set prints 0, which is no measurement."""
    slots = {int(slot): int(event) for slot, event in re.findall(r"-> Enabling (\d) with event (\d{1,3})\b", text)}
    if not slots and (kernel := _KERNEL_EVENTS.search(text)):
        slots = dict(enumerate(_integers(kernel[1])))
    return {slot: event for slot, event in sorted(slots.items()) if event}


def _hardware(text: str) -> dict[str, Any]:
    exponent = re.search(r"macs_per_cc: ?(\d\d?)\s", text)
    macs = 2 ** int(exponent[1]) if exponent else None
    majors = {name: int(major) for name, major in re.findall(r"(product|architecture): ?\{ major=(\d\d?),", text)}
    return {"npu": npu_name(macs, majors.get("product"), majors.get("architecture")), "macs_per_cycle": macs}


def _event_names(text: str, npu: str | None, events: list[int], warnings: list[str]) -> tuple[str, ...]:
    if npu == "U85":
        warnings.append("Ethos-U85 numbers its PMU events differently, so they are shown by id.")
        return ()
    # The firmware decides, and the runner's own age is the only sign of it.
    old = "Poll. ret=" in text or ("Inference status: success" in text and "Capabilities:" not in text)
    names, others = (EVENTS_BEFORE_21_11, EVENTS) if old else (EVENTS, EVENTS_BEFORE_21_11)
    if not re.search(r"Wait for inference\s|PMUs : \[(?: \d+){8}", text):
        for event in events:
            if event < len(names) and names[event] != others[event]:
                when = "from 21.11" if old else "before 21.11"
                warnings.append(f"event {event} is read as {names[event]}; in firmware {when} it is {others[event]}.")
    return names


def _ofm_base(source: Source) -> str:
    """From the command line, if the capture has it. The files are looked for beside the log."""
    commands = (line.text for line in source.lines if "inference_runner" in line.text)
    named = re.search(r" (?:-o|--ofm) (\S{1,200})", "\n".join(commands))
    return named[1].rpartition("/")[2] if named else f"{source.path.stem}.ofm"


def _outputs(source: Source, name: str, inference: _Inference) -> dict[str, Any]:
    file = source.path.parent / name if name.isprintable() and len(name.encode()) < 250 else None
    details: dict[str, Any] = {"ofm_sizes": inference.sizes, "ofm_file": name if file and file.is_file() else None}
    if inference.data:
        details["ofm_hex"] = [data.hex() for data in inference.data]
        infos = source.model.bound_infos("Output") if source.model else ()
        if [info.nbytes for info in infos] == [len(data) for data in inference.data]:
            for tensor in split_bytes(b"".join(inference.data), infos):
                details.setdefault(f"ofm_{tensor.data.dtype.name}", []).extend(tensor.data.ravel().tolist())
    return details


def _read(source: Source) -> Profile:
    warnings: list[str] = []
    text = "".join(f"{line.text}\n" for line in source.lines if line.ended)
    inferences, slots, hardware = _inferences(source, warnings), _slots(text), _hardware(text)
    if not inferences and warnings:
        raise source.error(f"no inference finished; {warnings[0]}")
    names = _event_names(text, hardware["npu"], list(slots.values()), warnings)
    runs, base = [], _ofm_base(source)
    for number, inference in enumerate(inferences):
        counts = dict(enumerate(inference.counts))
        if slots:
            counters = [
                pmu_counter(slot, event, counts[slot], names) for slot, event in slots.items() if slot in counts
            ]
        else:
            counters = [Counter(f"slot {slot}", value, slot=slot) for slot, value in counts.items() if value]
        details = {"status": inference.status, **({"timed_out": True} if inference.timed_out else {})}
        runs.append(
            Run(
                counters=tuple(counters),
                reported=inference.cycles,
                incomplete=inference.cut or inference.status not in (*_GOOD, "unknown"),
                details=details | _outputs(source, f"{base}.{number}", inference),
            )
        )
    if not slots and any(run.counters for run in runs):
        warnings.append("the `Enabling` lines are missing, so the counters cannot be named; capture the whole output.")
    return Profile(FORMAT.name, "cycles", tuple(runs), hardware, tuple(warnings), cycles_of="NPU")


_SIGNS = re.compile(r"Inference status: |PMU events\. config=|Send [Pp]ing\s|Error: IFM size does not match")
FORMAT = Format("ethosu-runner", lambda source: bool(_SIGNS.search(source.text)), _read)
