"""Token ids. A vocabulary travels with its model, so it has no rare word, number or name."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from mgt.text.lattice import CHARACTER, ROLE, WORD, Lattice
from mgt.text.lexicon import normalise
from mgt.text.segmenter import proper_names

SPECIAL = ("doctor", "patient", "character", "word", "number", "masked character", "masked word")
DOCTOR, PATIENT, UNKNOWN_CHARACTER, UNKNOWN_WORD, NUMBER, MASKED_CHARACTER, MASKED_WORD = range(7)
NUMERIC = re.compile(r"\d|^[零〇一二两三四五六七八九十百千万]{2}")
# jieba tags some everyday words, such as 宝宝, as names. No real name is in this many dialogues.
COMMON_SHARE = 0.04


class Vocabulary:
    def __init__(self, entries: Sequence[Sequence[int | str]] = ()) -> None:
        """`entries` are (kind, text), in the order of their ids, which follow the special ones."""
        self.entries = [(int(kind), str(text)) for kind, text in entries]
        self._ids = {entry: index for index, entry in enumerate(self.entries, len(SPECIAL))}
        self._ids |= {(ROLE, "doctor"): DOCTOR, (ROLE, "patient"): PATIENT}

    def __len__(self) -> int:
        return len(SPECIAL) + len(self.entries)

    def extended(
        self,
        lattices: Sequence[Lattice],
        min_dialogues: int,
        terms: Collection[str],
        floor: int | None = None,
    ) -> "Vocabulary":
        """This vocabulary, then the tokens that are frequent and neither a number nor a name.

        A term's name and characters are the user's own, and need not be frequent. With `floor`,
        that count alone says what is frequent.
        """
        named = {*terms, *"".join(terms)} if floor is None else set()
        if floor is None:  # a dialogue that was exported five times is still one patient's
            lattices = list({"".join(lattice.tokens): lattice for lattice in lattices}.values())
        seen = Counter(
            entry
            for lattice in lattices
            for entry in set(
                zip(lattice.kind.tolist(), map(normalise, lattice.tokens), strict=True)
            )
        )
        common = max(COMMON_SHARE * len(lattices), min_dialogues)

        def is_safe(text: str, count: int) -> bool:
            is_name = len(text) > 1 and text in proper_names() and count < common
            is_term = text in terms and not text.isdigit()
            return is_term or not (NUMERIC.search(text) or is_name)

        added = [
            (kind, text)
            for (kind, text), count in seen.items()
            if (count >= (floor or min_dialogues) or text in named)
            and (kind, text) not in self._ids
            if kind == CHARACTER or is_safe(text, count)
        ]
        return Vocabulary([*self.entries, *sorted(added)])

    def ids(self, lattice: Lattice) -> NDArray[np.int64]:
        entries: Iterable[tuple[int, str]] = zip(lattice.kind.tolist(), lattice.tokens, strict=True)
        known = self._ids.get
        return np.array([known(entry) or self._unlisted(*entry) for entry in entries], np.int64)

    def unknown_ids(self) -> list[int]:
        """For each entry, the id that it had before it was one."""
        return [UNKNOWN_WORD if kind == WORD else UNKNOWN_CHARACTER for kind, _ in self.entries]

    def _unlisted(self, kind: int, text: str) -> int:
        if (found := self._ids.get((kind, normalise(text)))) is not None:
            return found
        if kind != WORD:
            return UNKNOWN_CHARACTER
        return NUMBER if NUMERIC.search(text) else UNKNOWN_WORD
