"""Every place where a text has a word of a list."""

from collections.abc import Iterable
from typing import Any

from ahocorasick_rs import AhoCorasick

from mgt.errors import InputError
from mgt.text.lexicon import normalise


class WordMatcher:
    """Capitals and full-width forms match their plain ones."""

    def __init__(self, words: Iterable[str]) -> None:
        if isinstance(words, str):
            raise InputError("words is one string; pass a list, such as mgt.read_lexicon(path)")
        self.words = sorted({normalise(word.strip()) for word in words} - {""})
        self._automaton = AhoCorasick(self.words, store_patterns=False)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Every match, overlapping ones too, as inclusive `(head, tail)`, in order."""
        matches = self._automaton.find_matches_as_indexes(normalise(text), overlapping=True)
        return sorted((start, stop - 1) for _, start, stop in matches)

    def __reduce__(self) -> tuple[Any, ...]:
        return WordMatcher, (self.words,)  # the automaton does not pickle
