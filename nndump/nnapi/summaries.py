"""The text in which the driver logs operands and models, in the HAL driver's style and the support library's."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from nndump.core import NndumpError
from nndump.nnapi.operand_types import FIRST_EXTENSION, Hal, OperandType
from nndump.nnapi.operands import Operand
from nndump.nnapi.operation_types import OperationType

Operation = OperationType | int | str
"""A plain number or name is one that NNAPI does not define."""

SECTIONS = ("inputs", "operations", "outputs")

_COUNTS = re.compile(
    ", ".join(rf"(?<!\d)(\d{{1,9}}) {noun}\(s\)" for noun in ("input", "operation", "output", "operand")), re.IGNORECASE
)
_SECTION = re.compile(rf"\s*({'|'.join(SECTIONS)}):", re.IGNORECASE | re.ASCII)
_CODE = r"(?:Extension Opera(?:nd|tion)Type \d{1,10}|Opera(?:nd|tion)Type\{\d{1,10}\}|0x[0-9a-f]{1,8}|[a-z]\w*)"
_OPERAND = re.compile(
    rf"\s*(?:\{{([\d,\s]{{0,200}})\}}|operand dimensions:\s*\[([\d\s]{{0,200}})\]\s*operand type:)\s*({_CODE})\s*,",
    re.IGNORECASE | re.ASCII,
)
_OPERATION = re.compile(rf"\s*({_CODE})\s*,", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class ModelSummary:
    """A model's main subgraph. In a summary that was cut off, a list is shorter than its count, or None."""

    input_count: int
    operation_count: int
    output_count: int
    operand_count: int
    inputs: tuple[Operand, ...] | None = None
    operations: tuple[Operation, ...] | None = None
    outputs: tuple[Operand, ...] | None = None
    fragment: str = ""  # The start of the item in which the text stopped.

    @classmethod
    def of(
        cls, inputs: Iterable[Operand], operations: Iterable[Operation], outputs: Iterable[Operand], operand_count: int
    ) -> "ModelSummary":
        """The summary of a whole model. Like the driver's, it keeps no scales or zero points."""
        sources, sinks = (tuple(Operand(each.type, each.dimensions) for each in side) for side in (inputs, outputs))
        steps = tuple(_member(OperationType, operation) for operation in operations)
        return cls(len(sources), len(steps), len(sinks), operand_count, sources, steps, sinks)

    @property
    def counts(self) -> dict[str, int]:
        numbers = (self.input_count, self.operation_count, self.output_count, self.operand_count)
        return dict(zip((*SECTIONS, "operands"), numbers, strict=True))

    @property
    def truncated(self) -> bool:
        return any(len(getattr(self, name) or ()) < self.counts[name] for name in SECTIONS)


def operand_summary(operand: Operand, *, hal: Hal = Hal.V1_3) -> str:
    """`{1, 4} TENSOR_FLOAT32`, or the support library's longer form."""
    name = _code_text(OperandType, operand.type, hal)
    if hal is Hal.SUPPORT_LIBRARY:
        return f"operand dimensions: [ {''.join(f'{size} ' for size in operand.dimensions)}] operand type: {name}"
    return f"{{{', '.join(map(str, operand.dimensions))}}} {name}"


def operation_name(operation: Operation, *, hal: Hal = Hal.V1_3) -> str:
    return _code_text(OperationType, operation, hal)


def model_summary(summary: ModelSummary, *, hal: Hal = Hal.V1_3) -> str:
    """The four lines that the driver logs, with their trailing commas and spaces."""
    lines = [", ".join(f"{number} {name[:-1]}(s)" for name, number in summary.counts.items()) + " "]
    for name in SECTIONS:
        describe: Callable[..., str] = operation_name if name == "operations" else operand_summary
        if (items := getattr(summary, name)) is not None:
            lines.append(f"{name.title()}: " + "".join(f"{describe(item, hal=hal)}, " for item in items))
    return "\n".join(lines) + summary.fragment + "\n"


def parse_model_summary(text: str) -> ModelSummary:
    """Read what `model_summary` writes, in either style, whole or cut off."""
    model = None
    for line in text.splitlines():
        model = (continued(model, line) or model) if model else started(line)
    if model is None:
        raise NndumpError("the text has no line such as `1 input(s), 2 operation(s), 1 output(s), 7 operand(s)`.")
    return model


def started(line: str) -> ModelSummary | None:
    """The summary that this line begins, if it begins one."""
    match = _COUNTS.search(line)
    return ModelSummary(int(match[1]), int(match[2]), int(match[3]), int(match[4])) if match else None


def continued(model: ModelSummary, line: str) -> ModelSummary | None:
    """The summary with the list on this line, if that is one that can come next."""
    match = _SECTION.match(line)
    if not match:
        return None
    name = match[1].lower()
    if any(getattr(model, later) is not None for later in SECTIONS[SECTIONS.index(name) :]):
        return None
    return _with_section(model, name, line[match.end() :])


def _with_section(model: ModelSummary, name: str, text: str) -> ModelSummary:
    pattern = _OPERATION if name == "operations" else _OPERAND
    items: list[Any] = []
    position = 0
    # Only an item with its comma is whole: CONV_2D could be the start of another name, and PAD is of PAD_V2.
    while len(items) < model.counts[name] and (match := pattern.match(text, position)):
        item = _parse_code(OperationType, match[1]) if name == "operations" else _parse_operand(match)
        if item is None:
            break
        items.append(item)
        position = match.end()
    fragment = text[position:].strip() if len(items) < model.counts[name] else ""
    section: dict[str, Any] = {name: tuple(items)}
    return replace(model, fragment=fragment or model.fragment, **section)


def _parse_operand(match: re.Match[str]) -> Operand | None:
    code = _parse_code(OperandType, match[3])
    dimensions = tuple(map(int, re.findall(r"\d+", match[1] or match[2] or "")))
    return None if isinstance(code, str) else Operand(code, dimensions)


def _parse_code(kind: type[IntEnum], text: str) -> int | str:
    if text.lower().startswith("0x"):
        return _member(kind, int(text, 16))
    number = re.search(r"[ {](\d+)", text)
    return _member(kind, int(number[1]) if number else text.upper())


def _member(kind: type[IntEnum], code: int | str) -> int | str:
    return next((member for member in kind if code in (member.value, member.name)), code)


def _code_text(kind: type[IntEnum], code: int | str, hal: Hal) -> str:
    code = _member(kind, code)
    if isinstance(code, IntEnum | str):
        return code if isinstance(code, str) else code.name
    if hal is not Hal.SUPPORT_LIBRARY:
        return hex(code)
    return f"Extension {kind.__name__} {code}" if code >= FIRST_EXTENSION else f"{kind.__name__}{{{code}}}"
