"""A text as an encoder's tokens, cut further wherever a mention may start or end."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mgt.records import Report

if TYPE_CHECKING:
    from tokenizers import Tokenizer

UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese
ALONE = UNSPACED + re.escape(string.punctuation)
SEAM = re.compile(
    rf"(?<=\S)(?=[{ALONE}])|(?<=[{ALONE}])(?=\S)|(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)"
)
UNKNOWN_TOKENS = ("[UNK]", "<unk>")
WORD_STARTS = ("▁", "Ġ")  # how SentencePiece and byte-level vocabularies mark the space before one
CUT_SHARE = 0.02  # a token that mentions end inside of more rarely has met a slip of the mouse

Piece = tuple[int, int, int]  # id, start, end


@dataclass(frozen=True)
class Subwords:
    """A text's token ids, and the slice of the text under each."""

    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def covering(self, start: int, end: int) -> tuple[int, int]:
        """The first and last token over `text[start:end]`."""
        return int(self.ends.searchsorted(start, "right")), int(self.starts.searchsorted(end)) - 1

    def around(self, place: int) -> int | None:
        """The token that has characters on both sides of `place`."""
        after, before = self.covering(place, place)
        return after if after == before else None

    def breaks(self, places: Iterable[int]) -> set[int]:
        """For each of these places in the text, the number of the first token after it."""
        return set(self.ends.searchsorted(list(places), "right").tolist())


class Splitter:
    """The heads score tokens, so a mention is found exactly only if its edges lie between two.

    A token is therefore cut at each Chinese character and punctuation mark, between a letter and
    a digit, and where `cuts` says, which is by token id. An unknown token is spelled out. With
    None, nothing is cut.
    """

    def __init__(self, tokenizer: "Tokenizer", cuts: Mapping[int, Sequence[int]] | None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer, self.cuts = tokenizer, cuts
        self._unknown = set(map(tokenizer.token_to_id, UNKNOWN_TOKENS))
        self._going_on = getattr(tokenizer.model, "continuing_subword_prefix", None) or ""
        starts = (mark for mark in WORD_STARTS if tokenizer.token_to_id(mark) is not None)
        self._starting = "" if self._going_on else next(starts, "")

    @classmethod
    def learn(cls, tokenizer: "Tokenizer", reports: Iterable[Report]) -> "Splitter":
        """One that also cuts the tokens inside which these reports' mentions start or end."""
        plain, seen, edges = cls(tokenizer, {}), Counter[int](), Counter[tuple[int, int]]()
        for report in reports:
            subwords = plain.split(report.text)
            seen.update(subwords.ids.tolist())
            for place in edges_of(report):
                if (token := subwords.around(place)) is not None:
                    edges[int(subwords.ids[token]), place - int(subwords.starts[token])] += 1
        cuts: dict[int, list[int]] = {}
        for (token, offset), count in sorted(edges.items()):
            if count >= CUT_SHARE * seen[token]:
                cuts.setdefault(token, []).append(offset)
        return cls(tokenizer, cuts)

    def split(self, text: str, edges: Collection[int] = ()) -> Subwords:
        """`edges` are further places to cut at."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        tokens = [(id_, *span) for id_, span in zip(encoding.ids, encoding.offsets, strict=True)]
        if self.cuts is not None:
            tokens = [piece for token in tokens for piece in self._pieces(text, token, edges)]
        return Subwords(*np.array(tokens, np.int64).reshape(-1, 3).T.copy())

    def _pieces(self, text: str, token: Piece, edges: Collection[int]) -> Iterator[Piece]:
        id_, start, end = token
        while start < end and text[start].isspace():  # some tokens hold the space before a word
            start += 1
        assert self.cuts is not None
        if id_ in self._unknown:
            inside = set(range(end - start))
        else:
            inside = {*_seams(text[start:end]), *self.cuts.get(id_, ())}
            inside.update(place - start for place in range(start + 1, end) if place in edges)
        places = sorted(start + offset for offset in inside if 0 < offset < end - start)
        if not (places or id_ in self._unknown):
            yield id_, start, end
            return
        for first, stop in pairwise([start, *places, end]):
            yield from self._spelled(text, first, stop)

    def _spelled(self, text: str, start: int, end: int) -> Iterator[Piece]:
        """As one token if the vocabulary has it, in capitals or not, and else by characters."""
        piece = text[start:end]
        both = text[start - 1 : start + 1] if start else ""
        prefix = self._going_on if both.isascii() and both.isalnum() else ""
        prefixes = [self._starting, ""] if both[:1].isspace() else [prefix]
        for form, mark in product([piece, unicodedata.normalize("NFKC", piece).lower()], prefixes):
            if (id_ := self.tokenizer.token_to_id(mark + form)) is not None:
                yield id_, start, end
                return
        if len(piece) > 1:
            for place in range(start, end):
                yield from self._spelled(text, place, place + 1)
        else:
            for id_ in self.tokenizer.encode(piece, add_special_tokens=False).ids:
                yield id_, start, end


def edges_of(report: Report) -> set[int]:
    return {edge for mention in report.mentions for edge in (mention.start, mention.end)}


@lru_cache(1 << 16)
def _seams(token: str) -> tuple[int, ...]:
    return tuple(seam.start() for seam in SEAM.finditer(token))
