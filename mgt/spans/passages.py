"""Reports as subword tokens, cut into passages that fit an encoder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mgt.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SENTENCE_END = re.compile(r"[.!?]\s|[\n。！？]")


@dataclass(frozen=True)
class Subwords:
    """A text's token ids, and the slice of the text under each."""

    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, text: str, tokenizer: "Tokenizer") -> "Subwords":
        encoding = tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return cls(np.array(encoding.ids, np.int64), starts, ends)

    def covering(self, start: int, end: int) -> tuple[int, int]:
        """The first and last token over `text[start:end]`."""
        return int(self.ends.searchsorted(start, "right")), int(self.starts.searchsorted(end)) - 1

    def sentences(self, text: str, unbroken: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Token ranges of the sentences, joined where a span of `unbroken` would be cut."""
        cuts = set(self.ends.searchsorted([m.end() for m in SENTENCE_END.finditer(text)], "right"))
        cuts -= {cut for first, last in unbroken for cut in range(first + 1, last + 1)}
        return list(pairwise(sorted({0, *map(int, cuts), len(self.ids)})))


@dataclass(frozen=True)
class Frame:
    """The tokens that an encoder expects around a passage: its markers and the question."""

    before: list[int]
    after: list[int]
    before_types: list[int]
    passage_type: int

    @classmethod
    def of(cls, question: str, tokenizer: "Tokenizer") -> "Frame":
        pair = tokenizer.encode(question, "a")
        inside = [index for index, sequence in enumerate(pair.sequence_ids) if sequence == 1]
        first, last = inside[0], inside[-1]
        return cls(
            pair.ids[:first], pair.ids[last + 1 :], pair.type_ids[:first], pair.type_ids[first]
        )

    def room(self, passage_tokens: int, mention_tokens: int) -> int:
        """How many tokens of text fit beside the question."""
        room = passage_tokens - len(self.before) - len(self.after)
        if room <= mention_tokens:
            raise InputError(
                f"passage_tokens={passage_tokens} leaves {room} tokens beside the question; "
                f"it must leave more than mention_tokens={mention_tokens}"
            )
        return room


def overlapping(start: int, stop: int, room: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `room` tokens. Any run of `overlap` tokens lies whole in one of them."""
    while stop - start > room:
        yield start, start + room
        start += room - overlap
    if start < stop:
        yield start, stop
