"""Where one consultation of a transcript ends and the next begins."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mgt.dialogue.readers.conventions import Conventions
from mgt.dialogue.readers.openings import DATE, LONGEST_HEADER, STAMP, Opening, Style, opening_of
from mgt.dialogue.readers.speakers import TEXT
from mgt.dialogue.readers.subtitles import Line

RULE = re.compile(r"(?:[-=*_~#—─━＝] ?){3,}+|\f")
_DIGITS = r"\d一二三四五六七八九十百"
CASE = re.compile(
    r"[-=*#—\s\[【]*+(?P<heading>"
    r"(?:病例|病历|案例|问诊|对话|会话|就诊|咨询|case|consultation|dialog(?:ue)?|visit|conversation)"
    rf"(?:记录)?\s*(?:no\.?|[#:：])?\s*(?:[a-z-]{{0,4}}[{_DIGITS}][{_DIGITS}-]*|[a-z]\b)"
    rf"|第[{_DIGITS}]+(?:例|位|[个位次段](?:病例|患者|病人|问诊|就诊|对话))"
    rf"|(?:患者|病人|patient) ?[{_DIGITS}]+(?=[\]】]?$)"
    r"|(?:(?:就诊|门诊|住院|问诊|病[历例案]|患者|对话)(?:编号|号|id)|(?:patient|visit|case) ?id)"
    r"\s*[:：]\s*[\w-]+"
    r")(?:[-=*#—\s\]】:：]*|(?P<more>[:：(（\s](?![次天个]).{1,40}))",
    re.IGNORECASE,
)
MAY_BE_A_HEADING = re.compile(r"#+ ?\w.{0,30}|【.{1,30}】|[\w ]{0,12}\d[.、]?")
GREETING = re.compile(r"[你您]好|哪[里儿]不舒服|怎么了|\b(hello|hi)\b", re.IGNORECASE)
NAME_WITHOUT_COLON = re.compile(r"(患者|医生)[ ；;]")
NO_SEPARATOR, BLANK = "none", "blank"
SETTLE = (
    "Give --separator with the start of the lines that part consultations, or --separator none "
    "if the file holds one"
)
BY_BLANK = "Give --separator blank if empty lines part consultations, or else --separator none"
NO_COLON = "a speaker's name has no colon. Add one, or give --speaker '*=text' if it is text"


class Said(NamedTuple):
    """A line of speech or of a title. `opening` is None unless it names a speaker."""

    line: Line
    opening: Opening | None


class Break(NamedTuple):
    """A line between consultations. A mere rule, or a heading that runs on, is not sure."""

    number: int
    heading: str = ""
    is_sure: bool = True


class Doubt(NamedTuple):
    number: int
    advice: str


class _Paragraphs:
    """An empty line after an exchange may be a pause, or the next patient."""

    def __init__(self, conventions: Conventions) -> None:
        self._flaws = conventions.flaws
        self._first: str | None = None
        self._messages = 0  # in this paragraph

    def add(self, number: int, said: str, opens_paragraph: bool) -> Iterator[Doubt]:
        if opens_paragraph and self._messages > 1:
            if (said and said == self._first) or GREETING.search(said, 0, 20):
                yield Doubt(
                    number, "a consultation seems to start after the empty line. " + BY_BLANK
                )
            self._flaws[f"empty lines between exchanges are taken for pauses. {BY_BLANK}"] += 1
        self._first = said if self._first is None else self._first
        self._messages = 1 if opens_paragraph else self._messages + 1


def parted(lines: Iterable[Line], conventions: Conventions) -> Iterator[Said | Break | Doubt]:
    """What each line is. A time that stands alone between messages is dropped."""
    speakers, separator = conventions.speakers, conventions.separator
    style: Style | None = None
    title: str | None = None  # the shape of the file's first line, unless that is speech or a time
    held: Line | None = None  # a time or a possible heading, which is text unless a speaker follows
    has_text, after_blank, list_number = False, False, 0
    paragraphs = _Paragraphs(conventions)
    for line in lines:
        text = line.text
        opening = opening_of(text, style, speakers) if text else None
        is_spoken = opening is not None and speakers.meaning(opening.name) is not None
        is_short = 0 < len(text) <= LONGEST_HEADER and not is_spoken
        case = CASE.fullmatch(text) if is_short else None
        is_rule = is_short and RULE.fullmatch(text) is not None
        is_time = is_short and bool(STAMP.fullmatch(text) or DATE.fullmatch(text))
        if separator is None:
            is_break = bool(case or is_rule or (is_short and _shape(text) == title))
        elif separator == BLANK:
            is_break = not text
        else:
            is_break = separator != NO_SEPARATOR and text.startswith(separator)
        if held and (text or is_break):
            yield from _settled(held, opening is not None and not is_break, conventions)
            held = None
        may_head = after_blank and style == "inline" and separator is None and is_short
        may_head = may_head and bool(MAY_BE_A_HEADING.fullmatch(text))
        opens_paragraph, after_blank = after_blank, not text
        if title is None and text and not (is_rule or case):
            title = "" if opening or is_time else _shape(text)
        if is_break:
            heading = re.split("[:：]", case["heading"])[-1].strip() if case else ""
            is_sure = separator is not None or not (is_rule or (case and case["more"]))
            yield Break(line.number, heading, is_sure)
            style, has_text, list_number = None, False, 0
            opening, paragraphs = opening if is_spoken else None, _Paragraphs(conventions)
        if is_rule or (case and not case["more"]):
            continue
        if style == "bare" and is_time and not has_text:
            continue
        if style and has_text and (is_time or (may_head and not opening)):
            held = line
            continue
        if opening:
            if opening.number == 1 < list_number and separator is None:
                yield Doubt(line.number, f"the numbering starts again. {SETTLE}")
            if opening.style == "inline" and separator is None:
                yield from paragraphs.add(line.number, opening.said.strip(), opens_paragraph)
            style, has_text = opening.style, bool(opening.said.strip())
            list_number = opening.number or list_number
        elif style == "inline" and NAME_WITHOUT_COLON.match(text) and speakers.others != TEXT:
            yield Doubt(line.number, NO_COLON)
        else:
            has_text |= bool(text and style)
        yield Said(line, opening)
    if held:
        yield Said(held, None)


def _settled(line: Line, before_speaker: bool, conventions: Conventions) -> Iterator[Said | Doubt]:
    if not before_speaker:
        yield Said(line, None)
    elif conventions.separator is None and not STAMP.fullmatch(line.text):
        yield Doubt(line.number, f"{line.text!r} may start a new consultation. {SETTLE}")
    else:
        conventions.flaws["lines hold only a time between messages, and are not read"] += 1


def _shape(title: str) -> str:
    """What stays the same when a title line comes again for another patient."""
    return re.sub(r"\d+|(?<=[:：]).*", "", title[:LONGEST_HEADER]) or "0"
