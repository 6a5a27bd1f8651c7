"""Drops the warnings that say again what has been said."""

from collections.abc import Iterable, Sequence

from nndump.core import Problem


def said_once(warnings: Iterable[str], problems: Sequence[Problem], evidence: Sequence[str]) -> tuple[str, ...]:
    """A warning reads `subject: statement.`, and whatever opens a damaged file comes upon the damage anew."""
    reported = {problem.message for problem in problems}
    damaged = {str(path) for problem in problems if problem.blocking for path in (problem.path, *problem.other_paths)}

    distinct = dict.fromkeys(warnings)

    def is_news(warning: str) -> bool:
        plain = warning.removeprefix("in the reference, ")
        subject, _, statement = plain.removesuffix(".").partition(": ")
        if plain != warning and plain in distinct:
            return False
        return subject not in damaged and not any(text.endswith(f"; {statement}") for text in evidence)

    return tuple(warning for warning in distinct if warning in reported or is_news(warning))
