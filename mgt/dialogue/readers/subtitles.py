"""SRT and WebVTT, as the lines of a transcript."""

import html
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

log = logging.getLogger(__name__)

TIMING = re.compile(r"\s*(\d+:)?\d+:\d\d([.,]\d+)?\s*-->\s*(\d+:)?\d+:\d\d[^：\n]*\s*")
VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^<>]{1,80})>")
MARKUP = re.compile(
    r"</?(?:[biucv]|font|ruby|rt|lang|\d\d:[\d:.]+)(?:[.\s][^<>]{0,200})?>|\{\\an\d\}"
)
NO_SPEECH = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")


class Line(NamedTuple):
    number: int
    text: str
    opens_cue: bool | None = None  # None outside subtitles


def cue_lines(lines: Iterable[str], name: str) -> Iterator[Line]:
    """The text of the cues, with each voice tag turned into a speaker and a colon."""
    is_first, in_note, after_blank = False, False, True
    for number, (line, following) in enumerate(pairwise(map(str.strip, chain(lines, [""]))), 1):
        is_cue_name = TIMING.fullmatch(following) and (after_blank or line.isdigit())
        if after_blank and NO_SPEECH.match(line):
            in_note = True
            if line.startswith("NOTE"):
                log.warning("%s:%d: a note is not read", name, number)
        if TIMING.fullmatch(line):
            is_first, in_note = True, False
        elif not line:
            in_note = False
        elif not (in_note or is_cue_name):
            voiced = VOICE.sub(lambda voice: f"\n{voice[1].replace(':', ' ')}:", line)
            for text in filter(None, html.unescape(MARKUP.sub("", voiced)).split("\n")):
                yield Line(number, text, is_first)
                is_first = False
        after_blank = not line
