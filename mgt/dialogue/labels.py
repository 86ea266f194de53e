"""The terms and statuses that a model can write."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mgt.dialogue.statuses import standard_status
from mgt.records import Dialogue, Label
from mgt.text.lexicon import Lexicon, normalise


@dataclass(frozen=True)
class LabelSet:
    """The decoder's ids are 0 for the end (and the start), then the terms, then the statuses."""

    terms: list[str] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    categories: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    most_findings: int = 0  # in any one training target

    def extended(
        self, dialogues: Sequence[Dialogue], aliases: Mapping[str, Sequence[str]]
    ) -> "LabelSet":
        """These labels, in their places, and then the new ones of `dialogues`."""
        groups = [set(group) for dialogue in dialogues for group in _label_groups(dialogue)]
        labels = set().union(*groups)
        terms = [*self.terms, *sorted({label.term for label in labels} - set(self.terms))]
        used = {label.status for label in labels}
        # A model that says 阳性 hands what it knows of that to "present".
        renamed = {standard_status(old): old for old in self.statuses if old not in used}
        renaming = {renamed[new]: new for new in used - set(self.statuses) if new in renamed}
        statuses = [renaming.get(status, status) for status in self.statuses]
        return LabelSet(
            terms,
            [*statuses, *sorted(used - set(statuses))],
            self.categories | {t: c for dialogue in dialogues for t, c in dialogue.categories},
            self.aliases | {term: list(aliases[term]) for term in terms if aliases.get(term)},
            max([self.most_findings, *map(len, groups)]),
        )

    @cached_property
    def term_ids(self) -> dict[str, int]:
        return {term: index for index, term in enumerate(self.terms)}

    @cached_property
    def status_ids(self) -> dict[str, int]:
        return {status: index for index, status in enumerate(self.statuses)}

    def sequence(self, labels: Iterable[Label]) -> list[int]:
        """term, status, term, status, ..."""
        first_status = 1 + len(self.terms)
        return [
            token
            for term, status in labels
            for token in (1 + self.term_ids[term], first_status + self.status_ids[status])
        ]

    def names_in(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Start, end and term wherever `text` has a term's name or an alias of it."""
        for start, stop in self._names.find(text):
            yield start, stop, self._term_by_name[normalise(text[start:stop])]

    @cached_property
    def _term_by_name(self) -> dict[str, str]:
        by_alias = {normalise(name): term for term, names in self.aliases.items() for name in names}
        return by_alias | {normalise(term): term for term in self.terms}

    @cached_property
    def _names(self) -> Lexicon:
        return Lexicon(self._term_by_name)


def labels_of(dialogue: Dialogue) -> set[Label]:
    """All that it has, whether by span, by window or as a whole."""
    return set().union(*_label_groups(dialogue))


def _label_groups(dialogue: Dialogue) -> Iterator[Iterable[Label]]:
    yield from (window.labels for window in dialogue.windows or ())
    yield dialogue.labels or ()
    yield [span.label for message in dialogue.messages for span in message.spans or ()]
