"""What a mention model knows of terms and statuses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mgt.dialogue.labels import LabelSet
from mgt.records import UNLISTED
from mgt.text.plain import name_key

Names = Mapping[str, Sequence[str]]  # each term's other names

UNRELATED = "(unrelated)"  # the status of another person's symptom, which is never reported


@dataclass(frozen=True)
class Terms:
    """The heads' first classes are `UNLISTED` and `UNRELATED`, and the labels' own follow."""

    labels: LabelSet = field(default_factory=LabelSet)
    learned: dict[str, str] = field(default_factory=dict)  # frequent mentions, with their terms
    replaced: list[str] = field(default_factory=list)  # terms that fine-tuning gave another name

    @cached_property
    def term_ids(self) -> dict[str, int]:
        return {term: index for index, term in enumerate([UNLISTED, *self.labels.terms])}

    @cached_property
    def status_ids(self) -> dict[str, int]:
        return {status: index for index, status in enumerate([UNRELATED, *self.labels.statuses])}

    @property
    def listed(self) -> Names:
        """The terms that the model reports unless it is given others."""
        return self.with_names(term for term in self.labels.terms if term not in self.replaced)

    @cached_property
    def kinds(self) -> dict[str, str]:
        return kinds_in(self.listed)

    def synonyms(self, term: str) -> list[str]:
        """The term and its other names, without those of its kinds."""
        return [term, *(n for n in self.labels.aliases.get(term, ()) if self.kinds.get(n) != term)]

    def with_names(self, terms: Iterable[str]) -> dict[str, Sequence[str]]:
        return {term: self.labels.aliases.get(term, ()) for term in terms}


def kinds_in(names: Names) -> dict[str, str]:
    """Each term that is among another's names, as 高热 is among those of 发热, with that one."""
    terms = {name_key(term): term for term in names}
    pairs = ((terms.get(name_key(name)), term) for term in names for name in names[term])
    return {kind: term for kind, term in pairs if kind and kind != term}


def term_by_name(names: Names) -> dict[str, str]:
    """A term's own name comes before another's alias, and a later term's alias before an older."""
    by_alias = {name_key(name): term for term, others in names.items() for name in others}
    return by_alias | {name_key(term): term for term in names}
