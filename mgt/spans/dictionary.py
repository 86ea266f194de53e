"""The words that become tokens of the lattice: those of lists, and the training mentions."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mgt.records import Report
from mgt.spans.privacy import widespread
from mgt.spans.subwords import Subwords
from mgt.text.lexicon import normalise, read_entries, splits_word
from mgt.text.matching import WordMatcher
from mgt.text.segmenter import jieba_entries

JIEBA, MENTIONS = "jieba", "mentions"  # lexicons that are no file
FOLDS = 10

Tagged = Mapping[str, Collection[str]]  # words by their tag or code, which may be ""


class Dictionary:
    """`tags` are those that the model has an embedding for. The first is "", for all others."""

    def __init__(self, listed: Tagged, mentioned: Tagged, tags: Sequence[str] = ("",)) -> None:
        self.sources = [
            {tag: sorted(words) for tag, words in source.items()} for source in (listed, mentioned)
        ]
        self.tags = list(tags)
        numbers = {tag: number for number, tag in enumerate(tags)}
        self._marks: dict[str, tuple[tuple[int, int], ...]] = {}
        for source, tagged in enumerate(self.sources):
            for tag, words in tagged.items():
                mark = ((source, numbers.get(tag, 0)),)
                for word in map(normalise, words):
                    if mark[0] not in (known := self._marks.get(word, ())):
                        self._marks[word] = known + mark
        self._matcher = WordMatcher(self._marks)

    def describe(self) -> dict[str, Any]:
        return dict(zip(["listed", "mentioned", "tags"], [*self.sources, self.tags], strict=True))

    def extended(self, listed: Tagged) -> "Dictionary":
        return Dictionary(merged([self.sources[0], listed]), self.sources[1], self.tags)

    def words_in(self, text: str, subwords: Subwords) -> NDArray[np.int64]:
        """A row for each match: its first and last token, its source and its tag.

        A match counts if it starts and ends where tokens do, and not inside a Latin word.
        """
        plain, starts, ends = normalise(text), subwords.starts.tolist(), subwords.ends.tolist()
        starting = dict(zip(reversed(starts), reversed(range(len(starts))), strict=True))
        ending = dict(zip(ends, range(len(ends)), strict=True))
        rows = [
            (starting[head], ending[tail + 1], *mark)
            for head, tail in self._matcher.spans(text)
            if head in starting and tail + 1 in ending
            if not (splits_word(plain, head) or splits_word(plain, tail + 1))
            for mark in self._marks[plain[head : tail + 1]]
        ]
        return np.array(rows, np.int64).reshape(-1, 4)


class HeldOut:
    """For training. A report meets the mentions of the other folds only, as a new report would.

    Given its own, the model would learn that every mention is in the dictionary.
    """

    def __init__(
        self, listed: Tagged, reports: Sequence[Report], with_mentions: bool, min_reports: int
    ) -> None:
        def mentioned(without_fold: int | None) -> Tagged:
            rest = [r for r in reports if with_mentions and _fold(r) != without_fold]
            return _common_mentions(rest, min_reports)

        known, text = mentioned(None), "\n".join(report.text for report in reports)
        plain, words = normalise(text), WordMatcher(w for own in listed.values() for w in own)
        met = {plain[head : tail + 1] for head, tail in words.spans(text)}
        tags = {tag for tag, own in listed.items() if not met.isdisjoint(map(normalise, own))}
        self.whole = Dictionary(listed, known, sorted({"", *tags, *known}))
        self._listed = Dictionary(listed, {}, self.whole.tags) if known else self.whole
        self._folds = [Dictionary({}, mentioned(fold), self.whole.tags) for fold in range(FOLDS)]

    def words_in(self, report: Report, subwords: Subwords) -> NDArray[np.int64]:
        parts = self._listed, self._folds[_fold(report)]
        return np.concatenate([part.words_in(report.text, subwords) for part in parts])


def read_words(
    names: Iterable[str | Path], codes: Collection[str], encoding: str = "utf-8"
) -> dict[str, set[str]]:
    """The words of some lists. A number beside a word is its frequency, unless it is in `codes`."""
    tagged: dict[str, set[str]] = {}
    for name in names:
        if name == JIEBA:  # which lists nearly every character as a word too
            entries = [(word, [tag]) for word, tag in jieba_entries() if len(word) > 1]
        else:
            entries = read_entries(name, encoding)
        for word, cells in entries:
            code_is_first = word in codes and not any(cell in codes for cell in cells)
            if cells and code_is_first:
                tagged.setdefault(word, set()).update(filter(None, cells))
                continue
            tags = [c for c in cells if c in codes] or [c for c in cells if c and not _is_number(c)]
            tagged.setdefault(tags[0] if tags else "", set()).add(word)
    return tagged


def merged(lists: Iterable[Tagged]) -> dict[str, set[str]]:
    together: dict[str, set[str]] = {}
    for tagged in lists:
        for tag, words in tagged.items():
            together.setdefault(tag, set()).update(words)
    return together


def _is_number(cell: str) -> bool:
    return cell.replace(".", "", 1).replace(",", "").isdigit()


def _fold(report: Report) -> int:
    """By its text, so that a report and its copy are held out together."""
    return zlib.crc32(report.text.encode(errors="replace")) % FOLDS


def _common_mentions(reports: Sequence[Report], min_reports: int) -> dict[str, set[str]]:
    """Each with its commonest code, or else its commonest type."""
    distinct = {report.text: report.mentions for report in reports}.values()
    common = widespread(reports, lambda mention: [normalise(mention.text.strip())], min_reports)
    votes = Counter((normalise(m.text.strip()), m.code or m.type) for own in distinct for m in own)
    usual = dict(pair for pair, _ in reversed(votes.most_common()))
    return merged({tag: [word]} for word, tag in usual.items() if word in common)
