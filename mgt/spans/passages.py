"""Cutting a report's tokens into passages that fit an encoder."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from mgt.errors import InputError
from mgt.nn.batching import under_budget
from mgt.spans.subwords import Subwords

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SENTENCE_END = re.compile(r"[.!?]\s|[\n。！？]")
# A mention may run over a wrapped line, or the full stop of "E. coli" or "Ca. Mama", but not these.
FIRM_END = re.compile(r"[。！？]|\n[^\S\n]*\n|(?<=[^\s.]{5})[.!?]\s+(?=[A-ZÀ-Ý¿¡])")


def sentences_of(
    text: str, subwords: Subwords, unbroken: Sequence[tuple[int, int]], ends: re.Pattern[str]
) -> list[tuple[int, int]]:
    """Token ranges, joined where a span of `unbroken` would be cut."""
    cuts = subwords.breaks(match.end() for match in ends.finditer(text))
    cuts -= {cut for first, last in unbroken for cut in range(first + 1, last + 1)}
    return list(pairwise(sorted({0, *cuts, len(subwords.ids)})))


class Stretch(NamedTuple):
    """The tokens `start:stop`. It reports the spans whose middle lies from `low` up to `high`."""

    start: int
    stop: int
    low: float
    high: float


def stretches(sentences: Sequence[tuple[int, int]], room: int, overlap: int) -> Iterator[Stretch]:
    """As many whole sentences as fit. The parts of a longer one overlap."""
    for run in under_budget(sentences, lambda sentence: sentence[1] - sentence[0], room):
        first, end = run[0][0], run[-1][1]
        for start, stop in overlapping(first, end, room, overlap):
            low, high = start + overlap / 2 * (start > first), stop - overlap / 2 * (stop < end)
            yield Stretch(start, stop, low, high)


def overlapping(start: int, stop: int, room: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `room` tokens. Any run of `overlap` tokens lies whole in one of them."""
    while stop - start > room:
        yield start, start + room
        start += room - overlap
    if start < stop:
        yield start, stop


@dataclass(frozen=True)
class Frame:
    """The tokens that an encoder expects around a passage: its markers, and any question."""

    before: list[int]
    after: list[int]
    before_types: list[int]
    passage_type: int

    @classmethod
    def of(cls, question: str | None, tokenizer: "Tokenizer") -> "Frame":
        is_pair = question is not None
        whole = tokenizer.encode(question, "a") if is_pair else tokenizer.encode("a")
        inside = [index for index, text in enumerate(whole.sequence_ids) if text == is_pair]
        first, last = inside[0], inside[-1]
        return cls(
            whole.ids[:first], whole.ids[last + 1 :], whole.type_ids[:first], whole.type_ids[first]
        )

    def room(self, passage_tokens: int, mention_tokens: int) -> int:
        """How many tokens of text fit."""
        room = passage_tokens - len(self.before) - len(self.after)
        if room <= mention_tokens:
            raise InputError(
                f"passage_tokens={passage_tokens} leaves {room} tokens for the text; "
                f"it must leave more than mention_tokens={mention_tokens}"
            )
        return room
