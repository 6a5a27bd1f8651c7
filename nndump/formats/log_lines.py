"""The lines of a captured log, without what logcat, a serial terminal or a quoted reply put in front of them."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class LogLine(NamedTuple):
    number: int  # From 1.
    text: str  # The message, with its own indentation and no trailing space.
    ended: bool = True  # False where the file stops in this line, so its last number may be cut short.
    tag: str = ""  # This and the next two are known only under a logcat header.
    pid: int | None = None
    tid: int | None = None


_CLOCK = r"\d{1,2}:\d\d:\d\d(?:[.,:]\d+)?"
_STAMP = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d[ T])?{_CLOCK}(?:Z| ?[-+]\d\d:?\d\d)?"
_WHEN = rf"\s*(?:{_STAMP}|\d+\.\d{{3,9}})"  # `-v epoch` and `-v monotonic` print seconds.
_PID, _TID, _LEVEL = r"(?P<pid>\d{1,9})", r"(?P<tid>\d{1,9})", "[VDIWEFA]"
_TAG = r"(?P<tag>\S(?:(?!: ).){0,99}?)"
_LOGCAT = [
    re.compile(form)
    for form in (
        rf"{_WHEN} +(?:\w+:? +)?{_PID} +{_TID} {_LEVEL} {_TAG} {{0,30}}:(?: |$)",  # threadtime
        rf"(?:{_WHEN}:? +)?{_LEVEL}/{_TAG} {{0,30}}\( *{_PID}(?:: *{_TID})?\):(?: |$)",  # brief, time
        rf"(?:{_WHEN}:? +(?:{_PID}-{_TID}/\S+ +)?)?{_LEVEL}/{_TAG} {{0,30}}:(?: |$)",  # tag, older Android Studio
        rf"{_WHEN} +{_PID}-{_TID} +(?P<tag>\S+) +(?:\S+ +)?{_LEVEL}(?: {{1,2}}|$)",  # Android Studio
    )
]
_SERIAL = re.compile(
    rf"\[[^\[\]]{{0,30}}{_CLOCK}[^\[\]]{{0,20}}\] ?"  # minicom, Tera Term, tio, Zephyr
    r"|\[ *\d+\.\d+(?: +\d+\.\d+)?\] ?"  # the kernel, grabserial
    rf"|(?:[A-Z][a-z]{{2}} +\d+ )?{_STAMP}(?: ?-?>|:)?(?: |$)"  # Arduino, PlatformIO, ts, CI logs
)
_QUOTE = re.compile(r"(?: {0,3}> ?)+")
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x00")


def log_lines(text: str) -> Iterator[LogLine]:
    """Every line of `text`, as `read_text` returns it, that is not blank once its prefix is gone."""
    lines = _NOISE.sub("", text).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    for number, raw in enumerate(lines, 1):
        line = _without_prefix(number, raw.rstrip(), ended=number < len(lines))
        if line.text:
            yield line


def _without_prefix(number: int, text: str, ended: bool) -> LogLine:
    if quote := _QUOTE.match(text):
        text = text[quote.end() :]
    # A logcat header starts with a time itself, and may also follow a terminal's.
    for _ in range(2):
        for form in _LOGCAT:
            if header := form.match(text):
                pid, tid = (int(found) if (found := header.groupdict().get(key)) else None for key in ("pid", "tid"))
                return LogLine(number, text[header.end() :], ended, header["tag"], pid, tid)
        if not (stamp := _SERIAL.match(text)):
            break
        text = text[stamp.end() :]
    return LogLine(number, text, ended)
