"""Plain transcripts: a speaker, a colon, and what was said. A file holds one dialogue."""

import logging
import re
from collections.abc import Iterable

from mgt.corpora.speakers import TEXT, Speakers
from mgt.errors import InputError
from mgt.records import Dialogue, Message, Role

log = logging.getLogger(__name__)

OPENING = re.compile(r"(?:\d+[.、)）]\s*)?([^:：]{1,30}?)\s*[:：﹕](.*)", re.DOTALL)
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
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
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


def _is_speaker(name: str, rest: str, has_begun: bool, speakers: Speakers) -> bool:
    if meaning := speakers.meaning(name):
        return meaning != TEXT
    is_clock_or_link = rest.startswith("//") or (name[-1].isdigit() and rest[:2].isdigit())
    is_heading = not has_begun and (not rest.strip() or HEADING.search(name))
    return bool(NAME.fullmatch(name)) and not is_clock_or_link and not is_heading


def _unwrap(lines: list[str]) -> str:
    """Chinese wraps anywhere; only between Latin words did the line end stand for a space."""
    parts = [""]
    for line in filter(None, lines):
        seam = parts[-1][-1:] + line[0]
        parts.append(" " + line if len(seam) == 2 and seam.isascii() and seam.isalpha() else line)
    return "".join(parts)
