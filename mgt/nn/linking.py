"""Linking a mention to what it is called, by its spelling."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class NameIndex:
    """TF-IDF over character trigrams. Each entry, such as a code, has any number of names."""

    def __init__(self, names_by_entry: Sequence[Sequence[str]]) -> None:
        self._entries = len(names_by_entry)
        self._owner = np.array([i for i, names in enumerate(names_by_entry) for _ in names], int)
        postings: dict[str, list[int]] = {}
        for row, name in enumerate(name for names in names_by_entry for name in names):
            for trigram in _trigrams(name):
                postings.setdefault(trigram, []).append(row)
        self._postings = {trigram: np.array(rows) for trigram, rows in postings.items()}
        self._squares = np.zeros(len(self._owner))
        for rows in self._postings.values():
            self._squares[rows] += self._weight(len(rows))

    def likeness(self, text: str) -> NDArray[np.float64]:
        """For each entry, the squared cosine between `text` and the nearest of its names."""
        shared, square = np.zeros(len(self._owner)), 0.0
        for trigram in _trigrams(text):
            rows = self._postings.get(trigram, self._owner[:0])
            weight = self._weight(len(rows))
            shared[rows] += weight
            square += weight
        best = np.zeros(self._entries)
        np.maximum.at(best, self._owner, shared**2 / np.maximum(self._squares * square, 1e-9))
        return best

    def _weight(self, names_with_it: int) -> float:
        return float(np.log((2 + len(self._owner)) / (1 + names_with_it)) ** 2)


def plain_name(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold())
    return " ".join("".join(c for c in letters if not unicodedata.combining(c)).split())


def _trigrams(text: str) -> list[str]:
    padded = f" {plain_name(text)} "
    return sorted({padded[i : i + 3] for i in range(len(padded) - 2)})
