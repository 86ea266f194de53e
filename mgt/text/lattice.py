"""A dialogue as a lattice: for each turn a role token, its characters and its words.

A turn is a speech, which is all that one speaker says before the other answers. Attention within a
turn is quadratic, so a speech of over TURN_CHARACTERS goes on in a new turn. Whatever counts turns
takes them from here.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lattice_attn import Layout
from mgt.records import Message, speech_starts
from mgt.text.segmenter import Segmenter

ROLE, CHARACTER, WORD = range(3)
TURN_CHARACTERS = 600

Turns = tuple[int, int]  # the first turn, and one past the last


@dataclass(frozen=True)
class Lattice:
    """An entry per token, in the order of the text. `head` and `tail` are inclusive positions."""

    tokens: list[str]  # the text under each; "doctor" or "patient" for a role token
    kind: NDArray[np.int64]  # ROLE, CHARACTER or WORD
    head: NDArray[np.int64]
    tail: NDArray[np.int64]
    turn: NDArray[np.int64]
    message: NDArray[np.int64]  # the user's message, counted from 0
    offset: NDArray[np.int64]  # where the token starts in that message

    @property
    def turns(self) -> int:
        return int(self.turn[-1]) + 1 if self.tokens else 0

    @cached_property
    def turn_starts(self) -> list[int]:
        """Each turn's first token, and last the number of tokens."""
        return [*np.flatnonzero(self.kind == ROLE).tolist(), len(self.tokens)]

    def turns_of(self, start: int, stop: int) -> Turns:
        """The turns that begin in `messages[start:stop]`."""
        return bisect_left(self._beginnings, (start,)), bisect_left(self._beginnings, (stop,))

    def turn_at(self, message: int, offset: int) -> int:
        """The turn that holds this place of a message, or -1 before the first."""
        return bisect_right(self._beginnings, (message, offset)) - 1

    @cached_property
    def _beginnings(self) -> list[tuple[int, ...]]:
        roles = self.turn_starts[:-1]
        return list(zip(self.message[roles].tolist(), self.offset[roles].tolist(), strict=True))

    def layout(self, mask: str = "hierarchical", position: str = "absmin") -> Layout:
        return Layout.from_spans(
            self.head, self.tail, None, self.turn, self.kind == ROLE, mask, position
        )

    def without(self, kind: int) -> "Lattice":
        kept = self.kind != kind
        columns = self.kind, self.head, self.tail, self.turn, self.message, self.offset
        return Lattice(list(compress(self.tokens, kept)), *(column[kept] for column in columns))


def build_lattice(
    messages: Sequence[Message], segmenter: Segmenter | None = None, breaks: Collection[int] = ()
) -> Lattice:
    """A new turn also starts at each message whose number is in `breaks`.

    The role token takes the position before the turn's first character. Within a turn one empty
    position parts a message from the next.
    """
    segmenter = segmenter or Segmenter()
    tokens: list[str] = []
    rows: list[int] = []  # kind, head, tail, turn, message, offset
    at, turn, turn_start, is_open = 0, -1, 0, False
    openings = {*speech_starts(messages), *breaks}
    for number, message in enumerate(messages):
        is_open = is_open and number not in openings
        if message.role == "ignored":
            continue
        offset = 0
        at += is_open
        for word in _bounded(segmenter.cut(message.text)) or [""]:
            if not is_open or at + len(word) - turn_start > TURN_CHARACTERS + 1:
                is_open, turn, turn_start = True, turn + 1, at
                tokens.append(message.role)
                rows += ROLE, at, at, turn, number, offset
                at += 1
            if word:
                tokens += word, *word
                rows += WORD, at, at + len(word) - 1, turn, number, offset
            for _ in word:
                rows += CHARACTER, at, at, turn, number, offset
                at, offset = at + 1, offset + 1
    return Lattice(tokens, *np.array(rows, np.int64).reshape(-1, 6).T.copy())


def _bounded(words: list[str]) -> list[str]:
    if max(map(len, words), default=0) <= TURN_CHARACTERS:
        return words
    return [w[i : i + TURN_CHARACTERS] for w in words for i in range(0, len(w), TURN_CHARACTERS)]
