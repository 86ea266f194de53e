"""What readers yield and models return. Nothing after a reader knows the file's format.

A checkpoint holds a digest of its records' `repr`. A new field needs `repr=False`, or stored runs
would no longer resume.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Role = Literal["doctor", "patient", "ignored"]  # an ignored message only keeps its number

UNLISTED = "unlisted"  # the category of a finding that matches no term, and is in its own words


class Label(NamedTuple):
    """A term and its status."""

    term: str
    status: str


def is_doctors(status: str) -> bool:
    """Whether a status is the doctor's view, which can stand beside the patient's."""
    return status.startswith("doctor-")


@dataclass(frozen=True)
class Span:
    """A labelled slice `text[start:end]` of one message. Empty if the place is unknown."""

    start: int
    end: int
    label: Label


@dataclass(frozen=True)
class Message:
    """What one speaker wrote at one time. `spans` is None where nobody marked them."""

    role: Role
    text: str
    spans: tuple[Span, ...] | None = None


def speech_starts(messages: Sequence[Message]) -> list[int]:
    """The number of each message at which the speaker changes, and last that of all messages."""
    starts, speaker = [], None
    for number, message in enumerate(messages):
        if message.role not in (speaker, "ignored"):
            starts.append(number)
            speaker = message.role
    return [*starts, len(messages)]


@dataclass(frozen=True)
class Window:
    """The labels of `messages[start:stop]`."""

    start: int
    stop: int
    labels: tuple[Label, ...]


@dataclass(frozen=True)
class Dialogue:
    """A consultation, labelled by span, by window, as a whole, or not at all."""

    id: str
    messages: tuple[Message, ...]
    windows: tuple[Window, ...] | None = None
    labels: tuple[Label, ...] | None = None
    categories: tuple[tuple[str, str], ...] = ()  # (term, category)

    @property
    def has_spans(self) -> bool:
        return any(message.spans is not None for message in self.messages)


@dataclass(frozen=True)
class Evidence:
    """The slice `start:end` of message number `turn`, counted from 0."""

    turn: int
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Finding:
    """A term of a dialogue, with its final status."""

    term: str
    status: str
    confidence: float
    evidence: tuple[Evidence, ...] = ()
    category: str | None = None


@dataclass(frozen=True)
class Mention:
    """An entity at `text[start:end]` of a report, less any `gaps`, which only gold has."""

    start: int
    end: int
    text: str
    type: str
    code: str | None = None
    confidence: float = 1.0
    gaps: tuple[tuple[int, int], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Report:
    """A document and its mentions. `tokens` are the slices that a CoNLL file parted it into."""

    id: str
    text: str
    mentions: tuple[Mention, ...] = ()
    tokens: tuple[tuple[int, int], ...] = field(default=(), repr=False)
