"""Transcripts and chat exports: who speaks, and what was said, in one consultation or several."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

from mgt.dialogue.readers.conventions import Conventions, Outcome, check_size
from mgt.dialogue.readers.openings import LONGEST_HEADER, Style, opening_of
from mgt.dialogue.readers.parting import SETTLE, Break, Doubt, Said, parted
from mgt.dialogue.readers.speakers import TEXT
from mgt.dialogue.readers.subtitles import TIMING, Line, cue_lines
from mgt.errors import InputError
from mgt.io.escaping import encodable
from mgt.records import Dialogue, Message, Role

log = logging.getLogger(__name__)

RUN_ON = re.compile(r"(?<=[\s。？！?!])(?=(?:医生|大夫|患者|病人|家长|家属|护士)[:：])")
INVISIBLE = " \t\u3000\xa0\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"


class _Consultation:
    """Its lines, gathered until it ends or has a problem."""

    def __init__(self, name: str, conventions: Conventions) -> None:
        self._name, self._conventions = name, conventions
        self.breaks_above: list[Break] = []
        self.title: list[Line] = []
        self.spoken: list[tuple[Role, Style, list[str]]] = []
        self._characters = 0

    def add(self, event: Said | Doubt) -> None:
        if isinstance(event, Doubt):
            raise InputError(f"{self._name}:{event.number}: {event.advice}")
        line, opening = event
        place = f"{self._name}:{line.number}"
        said = opening.said.strip() if opening else line.text
        self._characters += len(said) or not opening
        check_size(place, self._characters, len(self.spoken) + len(self.title))
        if opening:
            hint = f". If it is part of the text, use '{opening.name}={TEXT}'"
            role = self._conventions.speakers.role(opening.name, place, hint)
            self.spoken.append((role, opening.style, [said]))
        elif not said:
            return
        elif not self.spoken:
            self.title.append(line)
        elif line.opens_cue is not None and said.startswith("-"):
            raise InputError(f"{place}: a dash marks a new speaker, but not who. Write 患者：…")
        elif line.opens_cue and any(self.spoken[-1][2]):
            self.spoken.append((self.spoken[-1][0], "inline", [said]))
        else:
            self.spoken[-1][2].append(said)

    def outcome(self, identifier: str, borders: Iterable[list[Break]]) -> Outcome:
        """`borders` are the breaks between it and its neighbours."""
        for breaks in borders:
            is_one_sided = len({role for role, _, _ in self.spoken}) < 2
            if is_one_sided and not any(each.is_sure for each in breaks):
                return InputError(
                    f"{self._name}:{breaks[0].number}: this line may end a consultation, but that "
                    f"would leave one with a single speaker. {SETTLE}"
                )
        self.report_title()
        messages = (
            Message(role, encodable(_unwrap(lines) if style == "inline" else _stack(lines)))
            for role, style, lines in self.spoken
        )
        return Dialogue(identifier, tuple(messages))

    def report_title(self) -> None:
        if self.title:
            message = "%s: the text above line %d is taken as a title and not read"
            log.warning(message, self._name, self.title[-1].number + 1)


def read_transcript(
    lines: Iterable[str],
    name: str,
    identifier: str,
    conventions: Conventions,
    plain_text: bool = False,
) -> Iterator[Outcome]:
    """With `plain_text`, one line with no speaker is what a patient says."""
    current, ended = _Consultation(name, conventions), None
    begun, has_failed = 0, False

    def finish(part: _Consultation, following: _Consultation | None) -> Outcome:
        heading = next((each.heading for each in part.breaks_above if each.heading), begun)
        borders = [part.breaks_above] * (begun > 1) + (
            [following.breaks_above] if following else []
        )
        return part.outcome(f"{identifier}-{heading}" if borders else identifier, borders)

    for event in parted(_cut_at_speakers(_numbered(lines, name), name, conventions), conventions):
        if isinstance(event, Break):
            if current.spoken or has_failed:
                begun += 1
                ended = None if has_failed else current
                current, has_failed = _Consultation(name, conventions), False
            current.breaks_above.append(event)
            check_size(f"{name}:{event.number}", 0, len(current.breaks_above))
        elif not has_failed:
            if ended and (isinstance(event, Doubt) or event.opening):
                yield finish(ended, current)
                ended = None
            try:
                current.add(event)
            except InputError as error:
                has_failed = True
                yield error
    if ended:
        yield finish(ended, None)
    if has_failed:
        return
    if current.spoken:
        begun += 1
        yield finish(current, None)
    elif begun:
        current.report_title()
    elif plain_text and len(current.title) <= 1:
        said = (Message("patient", encodable(line.text)) for line in current.title)
        yield Dialogue(identifier, tuple(said))
    else:
        raise InputError(
            f"{name}: no line starts with a speaker and a colon, as in 医生：… or 患者：…"
        )


def _numbered(lines: Iterable[str], name: str) -> Iterator[Line]:
    def bounded(number: int, text: str) -> str:
        check_size(f"{name}:{number}", len(text) - LONGEST_HEADER, 0)
        return text

    lines = map(bounded, count(1), lines)
    top = list(islice(lines, 5))
    if any(line.startswith("WEBVTT") or TIMING.fullmatch(line) for line in top):
        return cue_lines(chain(top, lines), name)
    return (Line(number, text) for number, text in enumerate(chain(top, lines), 1))


def _cut_at_speakers(lines: Iterable[Line], name: str, conventions: Conventions) -> Iterator[Line]:
    """The lines without their margins, each cut where another speaker starts within it."""
    for line in lines:
        if line.text.startswith("\f"):
            yield Line(line.number, "\f")
        text, said = line.text.strip().strip(INVISIBLE), 0
        if RUN_ON.search(text) and (opening := opening_of(text, "inline", conventions.speakers)):
            said = len(text) - len(opening.said)
        first, *more = RUN_ON.split(text[said:])
        if more:
            log.warning("%s:%d: a new speaker is taken to start within the line", name, line.number)
        for part in (text[:said] + first, *more):
            yield Line(line.number, part.strip(), line.opens_cue)


def _stack(lines: list[str]) -> str:
    """Under a header, a line end is the writer's own."""
    return "\n".join(filter(None, lines))


def _unwrap(lines: list[str]) -> str:
    """Chinese wraps anywhere; only between Latin words did the line end stand for a space."""
    parts = [""]
    for line in filter(None, lines):
        seam = parts[-1][-1:] + line[0]
        parts.append(" " + line if len(seam) == 2 and seam.isascii() and seam.isalpha() else line)
    return "".join(parts)
