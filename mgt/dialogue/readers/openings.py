"""The ways in which a line of a transcript says who speaks next."""

import re
from typing import Literal, NamedTuple

from mgt.dialogue.readers.speakers import TEXT, Speakers

_DATE = r"(?:\d{1,4}[/.-]\d{1,2}(?:[/.-]\d{1,4})?|(?:\d{4}年)?\d{1,2}月\d{1,2}日)"
_DAY = rf"(?:(?:{_DATE}|今天|昨天|(?:星期|周)\w)[,， T]{{0,2}}){{0,2}}"
_CLOCK = (
    r"(?:(?:[上中下]午|[早晚]上|凌晨) ?)?\d{1,2}:\d\d(?::\d\d)?(?:[.,]\d{1,6})?"
    r"(?:\s?[AaPp]\.?[Mm]\b\.?|Z|\+\d\d:\d\d)?"
)
_STAMP = rf"[\[(（【]?{_DAY}{_CLOCK}(?: ?(?:-|-->|~) ?{_CLOCK})?[\])）】]?"
_REMARK = r"(?:[(（][^()（）]{1,40}[)）]|<[^<>]{1,40}>)"
_NAME = r"(?P<name>[^:：﹕]{1,40}?)"
# A list marker or time may stand before the speaker, and a time or a remark in brackets after.
WITH_COLON = re.compile(
    rf"(?:(?P<number>\d{{1,9}})[.、)）]|[-*•>]\s)?\s*+(?P<stamp>{_STAMP}(?: -)?)?\s*+{_NAME}\s*+"
    rf"{_REMARK}?\s*+(?:{_STAMP})?\s*+[:：﹕](?:\*\*)?(?P<said>.*)",
    re.DOTALL,
)
WITHOUT_COLON = re.compile(
    rf"(?:{_STAMP})?\s*+(?:[\[【（(](?=[^\t]{{1,40}}?[\]】）)])|(?=[^\t]{{1,40}}\t))"
    rf"(?P<name>[^\t\]】）)]{{1,40}})[\t\]】）)]\s*+(?:{_STAMP}\t)?(?P<said>.*)",
    re.DOTALL,
)
HEADERS = (
    re.compile(rf"{_NAME}\s*+{_REMARK}?(?P<gap>[\s,，]*+)(?P<stamp>{_STAMP})[:：]?"),
    re.compile(rf"(?P<stamp>{_STAMP})(?P<gap>[\s-]*+){_NAME}\s*+{_REMARK}?"),
)
STAMP = re.compile(rf"[-—\s]*{_STAMP}[-—\s]*")
DATE = re.compile(rf"[-—\s]*(?=\d{{4}}\D|\S+\d{{4}}){_DAY}[-—\s]*")  # with a year, unlike 38.5
FULL_STAMP = re.compile(rf"{_DATE}|:\d\d:")
LONGEST_HEADER = 160
HAS_CLOCK, COLON = re.compile(r"\d:\d\d"), re.compile("[:：﹕]")  # these spare most lines the rest
SENTENCE = re.compile(r"[，。？！；?!]|[^\0-\x7f],")
PERSON = re.compile(
    r"医[生师]|大夫|护士|药师|主任|患[者儿]|病人|家[长属]|[父母]亲|妈|爸|女士|先生|用户|客服|[说讲]话人|发言人"
    r"|speaker|user|doctor|patient|nurse|\bdr\b",
    re.IGNORECASE,
)
HEADING = re.compile(
    r"标题|题目|主题|日期|时间|科室|编号|记录|对话|姓名|性别|年龄|(就诊|门诊|住院|问诊|病[历例案])号|消息"
    r"|title|date|time|subject|^id$|^name$|^age$",
    re.IGNORECASE,
)

Style = Literal["inline", "header", "bare"]  # before the text; with a time above it; alone above it


class Opening(NamedTuple):
    name: str
    said: str
    style: Style
    number: int | None = None  # in a numbered list


def opening_of(line: str, style: Style | None, speakers: Speakers) -> Opening | None:
    """`style` is that of the message above, if any. An unknown name will stop the run.

    Anything that could be a speaker is taken for one, since words given to the wrong one flip a
    status.
    """
    if len(line) <= LONGEST_HEADER and HAS_CLOCK.search(line):
        if STAMP.fullmatch(line):
            return None
        for header in filter(None, (pattern.fullmatch(line) for pattern in HEADERS)):
            name = header["name"]
            is_apart = header["gap"] and not SENTENCE.search(name)
            is_sure = style == "header" or FULL_STAMP.search(header["stamp"]) or PERSON.search(name)
            is_title = style is None and HEADING.search(name)
            if _is_speaker(name, bool(is_apart and is_sure and not is_title), speakers):
                return Opening(name, "", "header")
    if style in (None, "bare"):
        could_be = bool(style and len(line) <= 8 and PERSON.search(line) and line.isalnum())
        if _is_speaker(line, could_be, speakers):
            return Opening(line, "", "bare")
    if COLON.search(line, 0, LONGEST_HEADER) and (match := WITH_COLON.fullmatch(line)):
        name = match["name"]
        # Under a header, a message's own lines may hold colons.
        could_be = style in (None, "inline") or bool(PERSON.search(name) or match["stamp"])
        if _is_speaker(name, could_be and _looks_like_a_name(match, style), speakers):
            return Opening(name, match["said"], "inline", int(match["number"] or 0) or None)
    if match := WITHOUT_COLON.fullmatch(line):
        name = match["name"]
        could_be = bool(PERSON.search(name)) or ("\t" in line and style == "inline")
        if _is_speaker(name, could_be, speakers):
            return Opening(name, match["said"], "inline")
    return None


def _is_speaker(name: str, could_be: bool, speakers: Speakers) -> bool:
    meaning = speakers.meaning(name) or (speakers.others if could_be else TEXT)
    return meaning != TEXT


def _looks_like_a_name(match: re.Match[str], style: Style | None) -> bool:
    name, said = match["name"], match["said"]
    if SENTENCE.search(name) or said.startswith("//"):
        return False
    if name[-1].isdigit() and said[:1].isdigit():  # a time or a ratio, unless a numbered speaker
        stem = name.rstrip("0123456789")
        if len(name) - len(stem) <= 2 and not re.search(rf"({PERSON.pattern}|_) ?$", stem, re.I):
            return False
    is_title = not said.strip() or HEADING.search(name) or len(name) > 12
    return bool(style or PERSON.search(name) or not is_title) and not (
        style is None and HEADING.search(name)
    )
