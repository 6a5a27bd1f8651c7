"""Assertions for test suites."""

from typing import Any

from nndump.analysis.results import Comparison
from nndump.api.diffing import Side, diff
from nndump.report.plain_text import plain_report

__all__ = ["assert_same"]


def assert_same(reference: Side, candidate: Side, **options: Any) -> Comparison:
    """Fail with the findings unless the verdict is `same` or `noise`. The arguments are those of `nndump.diff`."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    comparison = diff(reference, candidate, **options)
    if comparison.verdict.exit_code:
        raise AssertionError(plain_report(comparison))
    return comparison
