"""Sentences without the tensor values and weights that they quote, for `--no-values`.

A number with a fraction goes unless it is known to be no value, so a new sentence errs on the side of privacy.
A whole number is nearly always a count, an index or a zero point, and goes only after words that introduce a value.
"""

import re
from dataclasses import replace

from nndump.analysis.results import Cause, Finding

_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_NUMBERS = rf"{_NUMBER}(?:(?:, not |, | to | and ){_NUMBER})*"

_INTRODUCES_A_VALUE = (
    r"around|values below|reach(?:es)?|to at (?:least|most)|to between|holds? only|values of",
    r"(?:weight|bias|constant|value)(?: at \[[\d, ]*\])? is|\] is",
)
_VALUES = re.compile(rf"\b({'|'.join(_INTRODUCES_A_VALUE)}) ({_NUMBERS})")

_NO_VALUE = (
    r'"[^"]*"|\S*[/\\_]\S*',  # Names and paths.
    rf"(?:scales? (?:is|are|of)|scaled by|steps of|output holds|clipped to|limit of|[ar]tol|beta|bound of) {_NUMBERS}",
    r"\b(?:before|since|release|Arm NN) \d\d\.\d\d\b",
    rf"{_NUMBER}(?: (?:output )?steps?| times| dB| s\b|%)",
)
_FRACTIONS = re.compile(rf"({'|'.join(_NO_VALUE)})|(?<![\w.])[-+]?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)(?!\w)")


def without_values(words: str) -> str:
    return _FRACTIONS.sub(lambda match: match[1] or "…", _without_named_values(words))


def _without_named_values(words: str) -> str:
    return _VALUES.sub(lambda match: f"{match[1]} {re.sub(_NUMBER, '…', match[2])}", words)


def finding_without_values(finding: Finding) -> Finding:
    """A layer's parameters are on the page anyway."""
    blank = _without_named_values if finding.cause is Cause.PARAMETERS else without_values
    candidates = tuple(map(finding_without_values, finding.candidates))
    return replace(finding, evidence=blank(finding.evidence), candidates=candidates)
