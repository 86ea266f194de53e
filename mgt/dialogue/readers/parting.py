"""Where one consultation of a transcript ends and the next begins."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mgt.dialogue.readers.conventions import Conventions
from mgt.dialogue.readers.openings import DATE, LONGEST_HEADER, STAMP, Opening, Style, opening_of
from mgt.dialogue.readers.subtitles import Line

RULE = re.compile(r"(?:[-=*_~#—─━＝] ?){3,}+|\f")
_DIGITS = r"\d一二三四五六七八九十百"
CASE = re.compile(
    r"[-=*#—\s\[【]*+(?P<heading>"
    r"(?:病例|病历|案例|问诊|对话|会话|就诊|咨询|case|consultation|dialog(?:ue)?|visit|conversation)"
    rf"(?:记录)?\s*(?:no\.?|[#:：])?\s*(?:[a-z-]{{0,4}}[{_DIGITS}][{_DIGITS}-]*|[a-z]\b)"
    rf"|第[{_DIGITS}]+(?:例|[个位次段](?:病例|患者|病人|问诊|就诊|对话))"
    r"|(?:(?:就诊|门诊|住院|问诊|病[历例案]|患者|对话)(?:编号|号|id)|(?:patient|visit|case) ?id)"
    r"\s*[:：]\s*[\w-]+"
    r")(?:[-=*#—\s\]】:：]*|(?P<more>[:：(（\s].{1,40}))",
    re.IGNORECASE,
)
NO_SEPARATOR, BLANK = "none", "blank"
SETTLE = (
    "Give --separator with the start of the lines that part consultations, or --separator none "
    "if the file holds one"
)


class Said(NamedTuple):
    """A line of speech or of a title. `opening` is None unless it names a speaker."""

    line: Line
    opening: Opening | None


class Break(NamedTuple):
    """A line between consultations. A mere rule is not sure, since it may be decoration."""

    number: int
    heading: str = ""
    is_sure: bool = True


class Doubt(NamedTuple):
    number: int
    sign: str


def parted(lines: Iterable[Line], conventions: Conventions) -> Iterator[Said | Break | Doubt]:
    """What each line is. A time that stands alone between messages is dropped."""
    speakers, separator = conventions.speakers, conventions.separator
    style: Style | None = None
    title: str | None = None  # the shape of the file's first line, unless that is speech or a time
    time: Line | None = None  # text, unless a speaker follows
    has_text, list_number = False, 0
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
        if time and (text or is_break):
            if not opening or is_break:
                yield Said(time, None)
            elif separator is None and not STAMP.fullmatch(time.text):
                yield Doubt(time.number, "a date may start a new consultation")
            time = None
        if title is None and text and not (is_rule or case):
            title = "" if opening or is_time else _shape(text)
        if is_break:
            heading = re.split("[:：]", case["heading"])[-1].strip() if case else ""
            yield Break(line.number, heading, is_sure=not is_rule or separator is not None)
            style, has_text, list_number = None, False, 0
            opening = opening if is_spoken else None
        if is_rule or (case and not case["more"]):
            continue
        if is_time and style and (has_text or style == "bare"):
            time = line if has_text else None
            continue
        if opening:
            if opening.number == 1 < list_number and separator is None:
                yield Doubt(line.number, "the numbering starts again")
            style, has_text = opening.style, bool(opening.said.strip())
            list_number = opening.number or list_number
        else:
            has_text |= bool(text and style)
        yield Said(line, opening)


def _shape(title: str) -> str:
    """What stays the same when a title line comes again for another patient."""
    return re.sub(r"\d+|(?<=[:：]).*", "", title[:LONGEST_HEADER]) or "0"
