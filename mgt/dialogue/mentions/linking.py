"""From a mention to a term of any list, or to none."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mgt.dialogue.mentions.terms import Names, Terms, term_by_name
from mgt.nn.linking import NameIndex
from mgt.text.lexicon import Lexicon, normalise
from mgt.text.plain import name_key
from mgt.text.segmenter import Segmenter

NAME_WEIGHT = 6.0  # of the likeness of spelling, beside the heads' log-probabilities
DOUBT = 0.15  # the likeness that counts for "no term of the model"
NEARLY_THE_SAME = 0.5  # the likeness that links to a term which the heads do not know


class Linker:
    """Links to the terms of `names`, with the help of all that the model knows of its own."""

    def __init__(self, known: Terms, names: Names) -> None:
        self._known, self._terms = known.labels.terms, list(names)
        self._by_name = term_by_name(names)
        own = known.with_names(self._known)
        synonyms = [list(map(name_key, (term, *others))) for term, others in own.items()]
        self._same = {
            term: next((self._by_name[name] for name in keys if name in self._by_name), None)
            for term, keys in zip(own, synonyms, strict=True)
        }
        for name, term in known.learned.items():
            synonyms[known.term_ids[term] - 1].append(name)
        self._learned, self._known_by_name = known.learned, term_by_name(own)
        self._lexicon = Lexicon([*self._known_by_name, *self._learned, *self._by_name])
        self._known_likeness = lru_cache(1 << 12)(NameIndex(synonyms).likeness)
        self._nearest = lru_cache(1 << 12)(self._spelled_like)
        self._index = NameIndex([list(map(name_key, (t, *names[t]))) for t in names])

    def unlearned_names(self, text: str) -> list[tuple[int, int]]:
        """Where `text` has a listed name that the heads were never taught to find."""
        key = normalise(text)
        return [
            (start, end)
            for start, end in self._lexicon.find(text)
            if key[start:end] not in self._learned
            and (key[start:end] in self._by_name or self._term_named(key[start:end]))
        ]

    def link(self, mention: str, scores: NDArray[np.float32]) -> tuple[str | None, str]:
        """The listed term if any; and what it has in common with other mentions of its thing.

        `scores` are the heads' log-probabilities, first of none of the model's terms.
        """
        key = normalise(mention)
        if (term := self._by_name.get(key)) is not None:
            return term, term
        if (known := self._known_by_name.get(key)) is None:
            best = int((scores + NAME_WEIGHT * np.r_[DOUBT, self._known_likeness(key)]).argmax())
            known = self._known[best - 1] if best else None
        term = (known and self._same[known]) or self._nearest(key)
        return term, term or known or key

    def _term_named(self, key: str) -> str | None:
        return self._same[self._known_by_name[key]]

    def _spelled_like(self, key: str) -> str | None:
        """The term whose name starts at a word of the mention, or is nearly the whole of it."""
        words = Segmenter().cut(key)
        starts = {0, *np.cumsum(list(map(len, words))).tolist()}
        for start, end in self._lexicon.find(key):
            if start in starts and end - start > 1 and key[start:end] in self._by_name:
                return self._by_name[key[start:end]]
        likeness = self._index.likeness(key)
        if likeness.max(initial=0) < NEARLY_THE_SAME:
            return None
        return self._terms[int(likeness.argmax())]
