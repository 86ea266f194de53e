"""A dialogue as a lattice: for each turn a role token, its characters and its words."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lattice_attn import Layout
from mgt.records import Message
from mgt.text.segmenter import Segmenter

ROLE, CHARACTER, WORD = range(3)
# Attention within a turn is quadratic, so a longer speech goes on in a new turn.
TURN_CHARACTERS = 600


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
    """Consecutive messages of one speaker form a turn, unless `breaks` has the later's number.

    The role token takes the position before the turn's first character. Within a turn one empty
    position parts a message from the next.
    """
    segmenter = segmenter or Segmenter()
    tokens: list[str] = []
    rows: list[int] = []  # kind, head, tail, turn, message, offset
    at, turn, turn_start, speaker = 0, -1, 0, None
    for number, message in enumerate(messages):
        if number in breaks:
            speaker = None
        if message.role == "ignored":
            continue
        offset = 0
        at += message.role == speaker
        for word in _bounded(segmenter.cut(message.text)) or [""]:
            if message.role != speaker or at + len(word) - turn_start > TURN_CHARACTERS + 1:
                speaker, turn, turn_start = message.role, turn + 1, at
                tokens.append(speaker)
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
