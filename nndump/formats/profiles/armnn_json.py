"""The event trees in Arm NN's profile. It only looks like JSON: keys repeat, labels are not escaped, logs intrude."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nndump.core import limits
from nndump.core.profile import PER_SECOND
from nndump.formats.profiles.source import DECIMAL, Source

SECTION = re.compile(r'"((?:optimize|loaded_network|inference)_measurements(?:_#\d{1,9})?)"\s*:\s*\{')
_TOKEN = re.compile(
    # A label that has its line to itself may hold anything, quotes included.
    r'^"(?P<label>(?:(?!_#\d+"\s*:).)*_#\d{1,9})"\s*:(?=\s*\{$)'
    r'|"(?P<key>[^"\n]*)"\s*:|"(?P<text>[^"\n]*)"|(?P<mark>[{}\[\]])|(?P<word>[^\s,"{}\[\]]+)',
    re.MULTILINE,
)
_JSON_LINE = re.compile(rf'["{{}}]|[\[\]],?$|\],|(?:{DECIMAL}|-?nan|-?inf)\s*(?:[,\]]|$)')
_NUMBER_LIKE = re.compile(r"\s*\S{0,40}\d\S{0,40}")


@dataclass
class Event:
    """An event or a measurement. Values are in microseconds, one for each inference."""

    key: str
    guid: int | None = None
    values: list[float | None] | None = None  # None for an event, and for a measurement that was cut short.
    members: list["Event"] = field(default_factory=list)
    closed: bool = False

    @property
    def name(self) -> str:
        return re.sub(r"_#\d+$", "", self.key)


def plain_text(source: Source) -> str:
    """The file without log prefixes, and without the quoting that a paste into a string or a cell adds."""
    text = "\n".join(line.text.lstrip() for line in source.lines)
    in_values = False
    for line in source.lines:
        if in_values and line.ended and _NUMBER_LIKE.fullmatch(line.text) and not _JSON_LINE.match(line.text.lstrip()):
            source.leave_out(line)
        in_values = line.text.endswith('"raw": [') or (in_values and "]" not in line.text)
    if '\\"inference_measurements' in text:
        text = re.sub(r'\\([nrt"\\])', lambda found: {"n": "\n", "r": "", "t": ""}.get(found[1], found[1]), text)
    elif '""inference_measurements' in text:
        text = text.replace('""', '"')
    elif "\u201cinference_measurements" in text:
        text = text.replace("\u201c", '"').replace("\u201d", '"')
    return text


def sections(source: Source, text: str) -> list[Event]:
    """Every top-level event of every profile in `text`, in order."""
    text = "\n".join(line for line in text.split("\n") if _JSON_LINE.match(line) or SECTION.search(line))
    starts = list(SECTION.finditer(text))
    ends = [found.start() for found in starts[1:]] + [len(text)]
    return [
        _event(source, found[1], _TOKEN.finditer(text, found.end(), end), 0)
        for found, end in zip(starts, ends, strict=False)
    ]


def _event(source: Source, key: str, tokens: Iterator[re.Match[str]], depth: int) -> Event:
    """The members that follow an opening brace, up to the closing one or the end of the file."""
    if depth > limits.MAX_NESTING:
        raise source.error(f"events nest deeper than {limits.MAX_NESTING}, at {key:.80}; the file is damaged.")
    event, member, unit = Event(key), "", ""
    raw: list[float | None] | None = None
    for token in tokens:
        kind = token.lastgroup or ""
        value = token[kind]
        if kind in ("label", "key"):
            member = value
        elif kind == "mark" and value == "{":
            event.members.append(_event(source, member, tokens, depth + 1))
        elif kind == "mark" and value == "}":
            event.closed = True
            break
        elif kind == "mark" and value == "[" and member == "raw":
            raw = _numbers(tokens)
        elif member == "GUID" and re.fullmatch(r"[0-9]{1,20}", value):
            event.guid = int(value)
        elif member == "unit" and kind == "text":
            unit = value
    if unit and raw is not None:
        if unit not in PER_SECOND:
            raise source.error(f"{key:.80} is in the unknown unit {unit!r:.20}; Arm NN writes ns, us or ms.")
        scale = PER_SECOND["us"] / PER_SECOND[unit]
        event.values = [None if number is None else round(number * scale, 6) for number in raw]
    return event


def _numbers(tokens: Iterator[re.Match[str]]) -> list[float | None] | None:
    numbers: list[float | None] = []
    for token in tokens:
        if (number := token["word"] or token["text"]) is None:
            return numbers if token[0] == "]" else None
        readable = re.fullmatch(DECIMAL, number) and not number.startswith("-")
        numbers.append(float(number) if readable else None)
    return None
