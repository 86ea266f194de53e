"""What every reader shares: the user's options, the limits, and the notes on what is not read."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from mgt.dialogue.readers.fields import Columns
from mgt.dialogue.readers.speakers import Speakers
from mgt.errors import InputError
from mgt.io.folders import listed
from mgt.records import Dialogue

log = logging.getLogger(__name__)

MAX_DIALOGUE_CHARACTERS = 2_000_000
MAX_MESSAGES = 300_000

# A reader yields the error in a bad dialogue's place, so that the next one can still be read.
Outcome = Dialogue | InputError


class Conventions:
    def __init__(
        self,
        speakers: Mapping[str, str] | None = None,
        columns: Mapping[str, str] | None = None,
        separator: str | None = None,
    ) -> None:
        if separator is not None and not separator.strip():
            raise InputError("the separator is empty; for an empty line, give `blank`")
        self.speakers, self.columns = Speakers(speakers), Columns(columns)
        self.separator = separator
        self.flaws = Counter[str]()
        self._reported: set[tuple[str, str]] = set()

    def not_read(self, place: str, kind: str, names: Iterable[object]) -> None:
        """Name each in a warning, the first time that it is met."""
        if new := [str(name) for name in names if (kind, str(name)) not in self._reported]:
            self._reported.update((kind, name) for name in new)
            log.warning("%s: %s not read: %s", place, kind, listed(new))


def sound(outcome: Outcome) -> Dialogue:
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def the_only(outcomes: Iterable[Outcome], place: str) -> Dialogue:
    found = list(map(sound, outcomes))
    if len(found) != 1:
        raise InputError(
            f"{place}: holds {len(found)} dialogues where one is expected "
            f"({listed([dialogue.id for dialogue in found])}). Pass several to extract_many, or "
            "read them from a file"
        )
    return found[0]


def check_size(place: str, characters: int, messages: int) -> None:
    if characters > MAX_DIALOGUE_CHARACTERS or messages > MAX_MESSAGES:
        raise InputError(
            f"{place}: over the limit of {MAX_DIALOGUE_CHARACTERS:,} characters or "
            f"{MAX_MESSAGES:,} messages in a dialogue; if it is many dialogues, give each an id, "
            "a heading or a file"
        )


def within_limit(dialogue: Dialogue, place: str) -> Dialogue:
    size = sum(len(message.text) + 1 for message in dialogue.messages)
    check_size(place, size, len(dialogue.messages))
    return dialogue
