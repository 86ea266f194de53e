"""Plain transcripts: a speaker, a colon, and what was said. A file holds one dialogue."""

import logging
import re
from collections.abc import Iterable, Iterator

from mgt.dialogue.readers.speakers import TEXT, Speakers
from mgt.errors import InputError
from mgt.records import Dialogue, Message, Role

log = logging.getLogger(__name__)

_STAMP = r"[\[(（【]?(?:[\d/.-]{5,10}[ T])?\d{1,2}:\d\d(?::\d\d)?[\])）】]?"
# A list marker or time may stand before the speaker, and a time or a remark in brackets after.
OPENING = re.compile(
    rf"(?:\d+[.、)）]|[-*•>]\s|{_STAMP})?\s*+([^:：]{{1,30}}?)\s*+"
    rf"(?:{_STAMP}|[(（][^()（）]{{1,20}}[)）])?"
    r"\s*+[:：﹕](?:\*\*)?(.*)",
    re.DOTALL,
)
RUN_ON = re.compile(r"(?<=[\s。？！?!])(?=(?:医生|大夫|患者|病人|家长)[:：])")
TITLED = re.compile(r"\w{1,12}(?:医生|大夫|医师|护士|患者|病人|家长|家属)")
# What could be a speaker's name, as against a sentence that happens to hold a colon.
NAME = re.compile(
    r"[\[【*]*(?:[^\W\d_a-zA-Z]{1,6}|[a-zA-Z.]+(?: [a-zA-Z.]+){0,2}) ?[\dA-Z]{0,2}[\]】*]*"
)
HEADING = re.compile(
    r"标题|题目|主题|日期|时间|科室|编号|记录|对话|title|date|time|subject|^id$", re.IGNORECASE
)


def read_transcript(
    lines: Iterable[str], name: str, identifier: str, speakers: Speakers
) -> Dialogue:
    spoken: list[tuple[Role, list[str]]] = []
    title = []
    for number, line in _openings(lines, name):
        opening = OPENING.fullmatch(line)
        if opening and _is_speaker(opening[1], opening[2], bool(spoken), speakers):
            hint = f". If it is part of the text, use '{opening[1]}={TEXT}'"
            role = speakers.role(opening[1], f"{name}:{number}", hint)
            spoken.append((role, [opening[2].strip()]))
        elif spoken:
            spoken[-1][1].append(line)
        else:
            title.append(number)
    if not spoken:
        raise InputError(
            f"{name}: no line starts with a speaker and a colon, as in 医生：… or 患者：…"
        )
    if title:
        log.warning(
            "%s: the text above line %d is taken as a title and not read", name, title[-1] + 1
        )
    return Dialogue(identifier, tuple(Message(role, _unwrap(parts)) for role, parts in spoken))


def _openings(lines: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each cut where another speaker starts within it."""
    for number, line in enumerate(map(str.strip, lines), 1):
        opening = OPENING.fullmatch(line)
        said = opening.start(2) if opening else 0
        first, *more = RUN_ON.split(line[said:])
        if more:
            log.warning("%s:%d: a new speaker is taken to start within the line", name, number)
        yield from ((number, part.strip()) for part in (line[:said] + first, *more) if part)


def _is_speaker(name: str, rest: str, has_begun: bool, speakers: Speakers) -> bool:
    if meaning := speakers.meaning(name):
        return meaning != TEXT
    is_clock_or_link = rest.startswith("//") or (name[-1].isdigit() and rest[:2].isdigit())
    is_heading = not has_begun and (not rest.strip() or HEADING.search(name))
    could_be = NAME.fullmatch(name) or TITLED.fullmatch(name)
    return bool(could_be) and not is_clock_or_link and not is_heading


def _unwrap(lines: list[str]) -> str:
    """Chinese wraps anywhere; only between Latin words did the line end stand for a space."""
    parts = [""]
    for line in filter(None, lines):
        seam = parts[-1][-1:] + line[0]
        parts.append(" " + line if len(seam) == 2 and seam.isascii() and seam.isalpha() else line)
    return "".join(parts)
