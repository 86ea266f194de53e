"""Words: the lexicon's terms first, and jieba's between them."""

import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any

from mgt.text.lexicon import Lexicon


class Segmenter:
    """Holds only its lexicon, so it pickles, and any number of them share one jieba dictionary."""

    def __init__(self, lexicon: Iterable[str] = ()) -> None:
        self.lexicon = Lexicon(lexicon)

    def cut(self, text: str) -> list[str]:
        """The words of `text`, which join to give it back."""
        words: list[str] = []
        done = 0
        for start, stop in [*self.lexicon.find(text), (len(text), len(text))]:
            if done < start:
                words += self._between_terms(text[done:start])
            if start < stop:
                words.append(text[start:stop])
            done = stop
        return words

    def _between_terms(self, text: str) -> Iterable[str]:
        # jieba's HMM guesses words that no dictionary has, and so no vocabulary either.
        return _jieba().cut(text, HMM=False)


class LexiconSegmenter(Segmenter):
    """Its only words are the lexicon's terms."""

    def _between_terms(self, text: str) -> Iterable[str]:
        return text


@cache
def proper_names() -> frozenset[str]:
    """The words that jieba's dictionary tags as the name of a person or place."""
    return frozenset(word for word, tag in jieba_entries() if tag.startswith(("nr", "ns")))


def jieba_entries() -> list[tuple[str, str]]:
    """The words of jieba's dictionary, each with its part of speech."""
    with _jieba().get_dict_file() as file:
        return [(word, tag) for word, _, tag in map(str.split, file.read().decode().splitlines())]


@cache
def _jieba() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # jieba imports pkg_resources, and has loose escapes
        import jieba
    # Filling the tokenizer here skips `initialize`, which logs, and trusts a cache file in the
    # shared temporary folder.
    tokenizer = jieba.Tokenizer()
    tokenizer.FREQ, tokenizer.total = tokenizer.gen_pfdict(tokenizer.get_dict_file())
    tokenizer.initialized = True
    return tokenizer
