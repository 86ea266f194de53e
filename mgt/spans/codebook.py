"""The valid codes, their parts, and the names that they are known by."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from mgt.errors import InputError
from mgt.nn.linking import NameIndex, plain_name
from mgt.records import Report
from mgt.spans.privacy import widespread

UNSPECIFIED = re.compile(r",\s*(?:NOS|SAI)\b")  # a report has "sarcoma" for "Sarcoma, NOS"


class Codebook:
    """`names` maps each valid code to its names; `pattern` has a group for each part of a code."""

    def __init__(self, names: Mapping[str, Sequence[str]], pattern: str) -> None:
        self.names = {code: list(known) for code, known in names.items()}
        self.codes = list(names)
        self._pattern = re.compile(pattern)
        columns = list(zip(*map(self._split, self.codes), strict=True))
        self._classes = [{v: i for i, v in enumerate(sorted(set(column)))} for column in columns]
        self._parts = [
            torch.tensor([classes[value] for value in column])
            for classes, column in zip(self._classes, columns, strict=True)
        ]

    @classmethod
    def build(
        cls,
        valid: Mapping[str, Sequence[str]],
        reports: Sequence[Report],
        pattern: str,
        min_reports: int,
    ) -> "Codebook":
        """A mention's text becomes a name of its code if `min_reports` different reports have it.

        Without `valid`, the mentions' codes are the valid ones.
        """
        examples = [(m.text, m.code) for report in reports for m in report.mentions if m.code]
        common = widespread(reports, lambda mention: [plain_name(mention.text)], min_reports)
        names = {code: list(known) for code, known in valid.items()}
        votes = Counter(
            (plain_name(text), code) for text, code in examples if not valid or code in valid
        )
        for (text, code), _ in votes.most_common():
            known = names.setdefault(code, [])
            if text in common:
                common.remove(text)  # it names its commonest code alone
                known.append(text)
        return cls(names, pattern)

    def with_names(self, more: Mapping[str, Collection[str]]) -> "Codebook":
        """Those under a key that is no valid code are passed over."""
        names = {code: known + sorted(more.get(code, ())) for code, known in self.names.items()}
        return Codebook(names, self._pattern.pattern)

    @property
    def sizes(self) -> list[int]:
        return [len(classes) for classes in self._classes]

    def classes_of(self, code: str | None, unknown: int) -> list[int]:
        """The class of each part of `code`, with `unknown` where no valid code has that part."""
        if code is None or not self._pattern.fullmatch(code):
            return [unknown] * len(self._classes)
        parts = zip(self._classes, self._split(code), strict=True)
        return [classes.get(value, unknown) for classes, value in parts]

    def best(self, text: str, parts: Sequence[Tensor], name_weight: float) -> str | None:
        """The valid code that best fits the parts' log-probabilities and the mention's spelling."""
        if not self.codes:
            return None
        score = sum(part[column] for part, column in zip(parts, self._parts, strict=True))
        likeness = torch.from_numpy(self._index.likeness(text))
        return self.codes[int((score + name_weight * likeness).argmax())]

    @cached_property
    def _index(self) -> NameIndex:
        """It gives rare codes, which the heads barely see, a chance."""
        return NameIndex(list(self.names.values()))

    def _split(self, code: str) -> tuple[str, ...]:
        if match := self._pattern.fullmatch(code):
            return match.groups("")
        raise InputError(
            f"code {code!r} does not fit the setting code_pattern={self._pattern.pattern}; "
            "for codes of one part use --set 'code_pattern=(.+)'"
        )
