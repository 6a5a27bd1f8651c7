"""A logcat's model summaries, for `show`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding

from nndump.core.wording import count
from nndump.formats.logcat import DriverLog, LoggedModel
from nndump.nnapi import ModelSummary, Operand, operand_summary
from nndump.nnapi.summaries import operation_name
from nndump.report.terminal import labelled, text

_LISTED = 12


def summaries_json(log: DriverLog) -> dict[str, object]:
    return {
        "summary_count": log.summary_count,
        "models": [_model_json(model) for model in log.models],
        "execution_times_us": log.execution_times_us,
        "rejections": [vars(rejection) for rejection in log.rejections],
        "warnings": log.warnings,
    }


def _model_json(model: LoggedModel) -> dict[str, object]:
    summary = model.summary
    return {
        "counts": summary.counts,
        "inputs": _operands_json(summary.inputs),
        "operations": None if summary.operations is None else list(map(operation_name, summary.operations)),
        "outputs": _operands_json(summary.outputs),
        "truncated": summary.truncated,
        "trailing_fragment": summary.fragment or None,
        "conversions": model.conversions,
        "executions": model.executions,
        "line": model.lines[0],
    }


def _operands_json(operands: Sequence[Operand] | None) -> list[dict[str, object]] | None:
    return None if operands is None else [{"shape": each.dimensions, "type": each.type_name} for each in operands]


def summaries_text(log: DriverLog) -> RenderableType:
    return Group(*_parts(log))


def _parts(log: DriverLog) -> Iterator[RenderableType]:
    yield text(f"{count(len(log.models), 'model')}, logged {count(log.summary_count, 'time')}", "bold")
    for number, model in enumerate(log.models, 1):
        uses = f"{count(model.conversions, 'conversion')}, {count(model.executions, 'execution')}"
        yield text("")
        yield text(f"Model {number}", "bold") + text(f"  line {model.lines[0]}, {uses}")
        yield Padding.indent(labelled(_rows(model.summary), style=""), 2)
    if times := log.execution_times_us:
        more = f", and {len(times) - _LISTED:,} more" if len(times) > _LISTED else ""
        yield text("")
        yield text("Execution times (us)  ", "bold") + text(", ".join(map(str, times[:_LISTED])) + more)
    if log.rejections:
        yield text("")
        yield text("Rejected by the driver", "bold")
        for each in log.rejections:
            yield text(f"  {each.converter}: {each.reason} ({count(each.times, 'time')})")


def _rows(summary: ModelSummary) -> Iterator[tuple[str, object]]:
    names = [operation_name(operation) for operation in summary.operations or ()]
    tally = [f"{name} x{number}" if number > 1 else name for name, number in Counter(names).most_common()]
    lists = (
        ("inputs", summary.inputs, [operand_summary(operand) for operand in summary.inputs or ()]),
        ("operations", summary.operations, [", ".join(names if len(names) <= _LISTED else tally)] if names else []),
        ("outputs", summary.outputs, [operand_summary(operand) for operand in summary.outputs or ()]),
    )
    for name, items, lines in lists:
        lost = summary.counts[name] - len(items or ())
        cells = [*lines, *([text(f"{lost:,} cut off", "yellow")] if lost else [])] or [""]
        for index, cell in enumerate(cells):
            yield "" if index else count(summary.counts[name], name[:-1]), cell
    yield count(summary.operand_count, "operand"), ""
