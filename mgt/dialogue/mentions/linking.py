"""From a mention to a term of any list, or to none."""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mgt.dialogue.mentions.terms import Names, Terms, kinds_in, term_by_name
from mgt.nn.linking import NameIndex
from mgt.text.lexicon import normalise, splits_word
from mgt.text.matching import WordMatcher
from mgt.text.plain import name_key
from mgt.text.segmenter import Segmenter
from mgt.text.vocabulary import NUMERIC

NAME_WEIGHT = 6.0  # of the likeness of spelling, beside the heads' log-probabilities
DOUBT = 0.15  # the likeness that counts for "no term of the model"
NEARLY_THE_SAME = 0.5  # the likeness that links to a term which the heads do not know
TELLING = 3  # so many characters seldom meet by chance
LONGEST_WORD = 6


class Linker:
    """Links to the terms of `names`, with the help of all that the model knows of its own."""

    def __init__(self, known: Terms, names: Names) -> None:
        self._known, self._terms = known.labels.terms, list(names)
        self._arguments = known, names
        self._by_name = term_by_name(names)
        own = known.with_names(self._known)
        self._known_by_name = term_by_name(own)
        synonyms = [list(map(name_key, known.synonyms(term))) for term in own]
        self._same = {
            term: next((self._by_name[name] for name in keys if name in self._by_name), None)
            for term, keys in zip(own, synonyms, strict=True)
        }
        unlisted = {kind: term for kind, term in known.kinds.items() if not self._same[kind]}
        self.broader = {kind: self._same[term] for kind, term in unlisted.items()} | kinds_in(names)
        """The listed term that a thing is a kind of."""
        for name, term in known.learned.items():
            synonyms[known.term_ids[term] - 1].append(name)
        self._characters = [set("".join(own)) for own in synonyms]
        self._learned = known.learned
        self._all = WordMatcher([*self._known_by_name, *self._learned, *self._by_name])
        self._listed = WordMatcher(self._by_name)
        self._known_likeness = lru_cache(1 << 12)(NameIndex(synonyms).likeness)
        self._nearest = lru_cache(1 << 12)(self._spelled_like)
        self._index = NameIndex([list(map(name_key, (t, *names[t]))) for t in names])

    def __reduce__(self) -> tuple[Any, ...]:
        return Linker, self._arguments  # the caches do not pickle

    def unlearned_names(self, text: str) -> list[tuple[int, int]]:
        """Where `text` has a listed name that the heads were never taught to find."""
        key, places, covered = normalise(text), [], 0
        for start, last in sorted(self._all.spans(key), key=lambda span: (span[0], -span[1])):
            name, end = key[start : last + 1], last + 1
            if start < covered or splits_word(key, start) or splits_word(key, end):
                continue
            if name not in self._learned:
                if len(name) < TELLING and not _stands_apart(key, start, end, in_compound=True):
                    continue
                if name in self._by_name or self._same[self._known_by_name[name]]:
                    places.append((start, end))
            covered = end
        return places

    def link(self, mention: str, scores: NDArray[np.float32]) -> tuple[str | None, str]:
        """The listed term if any; and what it has in common with other mentions of its thing.

        `scores` are the heads' log-probabilities, first of none of the model's terms.
        """
        key = normalise(mention)
        if (term := self._by_name.get(key)) is not None:
            return term, term
        if (known := self._known_by_name.get(key)) is None:
            best = int((scores + NAME_WEIGHT * np.r_[DOUBT, self._known_likeness(key)]).argmax())
            # A reading such as 38.5 is spelled like none of its term's names. Words always are.
            if best and (NUMERIC.search(key) or not self._characters[best - 1].isdisjoint(key)):
                known = self._known[best - 1]
        term = (known and self._same[known]) or self._nearest(key)
        return term, term or known or key

    def _spelled_like(self, key: str) -> str | None:
        """The term whose name is a word of the mention or its end, or is nearly the whole of it."""
        for start, end in sorted(self._listed.spans(key), key=lambda span: (-span[1], span[0])):
            name = key[start : end + 1]
            # A compound is a kind of its last part. The heads know the compounds of their names.
            in_compound = end + 1 == len(key) and name not in self._learned
            if _stands_apart(key, start, end + 1, in_compound):
                return self._by_name[name]
        likeness = self._index.likeness(key)
        if likeness.max(initial=0) < NEARLY_THE_SAME:
            return None
        return self._terms[int(likeness.argmax())]


def _stands_apart(text: str, start: int, end: int, in_compound: bool) -> bool:
    """Whether a name is whole words, or may lie within one. 上感 in 晚上感觉 does neither."""
    first = max(start - LONGEST_WORD, 0)
    words = Segmenter().cut(text[first : end + LONGEST_WORD])
    edges = set(accumulate(map(len, words), initial=first))
    within_one = end - start > 1 and edges.isdisjoint(range(start + 1, end))
    return {start, end} <= edges or (in_compound and within_one)
