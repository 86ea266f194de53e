"""A dialogue as a lattice: for each turn a role token, its characters and its words.

A turn is a speech, which is all that one speaker says before the other answers. Attention within a
turn is quadratic, so a speech of over TURN_CHARACTERS is cut, after a sentence if it can be, and
goes on in a new turn. Whatever counts turns takes them from here.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from lattice_attn import Layout
from mgt.records import Message, speech_starts
from mgt.text.segmenter import Segmenter

ROLE, CHARACTER, WORD = range(3)
TURN_CHARACTERS = 600
SENTENCE_END, CLAUSE_END = re.compile(r"[。！？!?\n]"), re.compile(r"[，；,;\s]")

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
    cuts: tuple[int, ...] = ()  # the turns in which a long speech goes on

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
        tokens = list(compress(self.tokens, kept))
        return replace(Lattice(tokens, *(column[kept] for column in columns)), cuts=self.cuts)


def build_lattice(
    messages: Sequence[Message],
    segmenter: Segmenter | None = None,
    breaks: Collection[int] = (),
    shortest_word: int = 1,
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
    words = [
        [] if m.role == "ignored" else _bounded(segmenter.cut(m.text)) or [""] for m in messages
    ]
    places = {place for run in pairwise(sorted(openings)) for place in _cuts(words, *run)}
    cuts = []
    for number, message in enumerate(messages):
        is_open = is_open and number not in openings
        if message.role == "ignored":
            continue
        offset = 0
        at += is_open
        for word in words[number]:
            if places and (number, offset) in places:
                is_open = False
                cuts.append(turn + 1)
            if not is_open or at + len(word) - turn_start > TURN_CHARACTERS + 1:
                is_open, turn, turn_start = True, turn + 1, at
                tokens.append(message.role)
                rows += ROLE, at, at, turn, number, offset
                at += 1
            if len(word) >= shortest_word:
                tokens.append(word)
                rows += WORD, at, at + len(word) - 1, turn, number, offset
            tokens += word
            for _ in word:
                rows += CHARACTER, at, at, turn, number, offset
                at, offset = at + 1, offset + 1
    lattice = Lattice(tokens, *np.array(rows, np.int64).reshape(-1, 6).T.copy())
    return replace(lattice, cuts=tuple(cuts))


def _cuts(words: Sequence[Sequence[str]], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The message and offset of each cut in the speech that `words[start:stop]` make up."""
    if sum(len(word) for own in words[start:stop] for word in own) <= TURN_CHARACTERS:
        return
    at = turn_start = 0
    seams: list[tuple[int, int, int, int]] = []  # how good, position, message, offset
    for number in range(start, min(stop, len(words))):
        offset, quality = 0, 2
        for word in words[number]:
            if at > turn_start:
                seams.append(
                    (quality * (at - turn_start > TURN_CHARACTERS // 2), at, number, offset)
                )
            while seams and at + len(word) - turn_start > TURN_CHARACTERS:
                _, turn_start, *place = max(seams)
                seams = [(0, *seam[1:]) for seam in seams if seam[1] > turn_start]
                yield place[0], place[1]
            at, offset = at + len(word), offset + len(word)
            quality = 2 if SENTENCE_END.match(word) else 1 if CLAUSE_END.match(word) else 0
        at += bool(words[number])


def _bounded(words: list[str]) -> list[str]:
    if max(map(len, words), default=0) <= TURN_CHARACTERS:
        return words
    return [w[i : i + TURN_CHARACTERS] for w in words for i in range(0, len(w), TURN_CHARACTERS)]
