"""The names that fill a pattern's slots, and that replace the mentions of real dialogues."""

import random
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mgt.dialogue.mentions.terms import Terms, term_by_name
from mgt.records import UNLISTED
from mgt.text.lexicon import Lexicon
from mgt.text.plain import name_key

NAMES = Path(__file__).parent / "exchanges" / "names.toml"

ANY_TERM = "(any)"  # a mention whose term is not known, and so is not trained on
NO_MENTION = "(none)"  # a test or drug: it has a status if a user lists it, but is not looked for

# What each slot may hold: verbs, a body part with a complaint, nouns, diseases or tests.
CLASSES = {"V": "VVP", "N": "N", "D": "D", "T": "T", "P": "P", "S": "VVPN", "X": "VVPNND"}
CLASSES |= {"E": "VP", "A": "VP"}
NEAR_MISSES = 3000
DISEASE = re.compile(".*(病|炎|症|癌|瘤|征|感染)")
PLAIN_NAME = re.compile("[一-鿿]{2,10}")


class Subject(NamedTuple):
    """One thing that an exchange speaks of."""

    names: tuple[str, ...]
    kind: str = ""
    short: str = ""  # what an answer repeats of it, as 咳 of 咳嗽 or 疼 of 头疼
    term: str = ANY_TERM
    short_is_name: bool = False

    def say(self, slot: str, infix: str, draw: random.Random) -> tuple[str, str] | None:
        """Any words before the mention, and the mention. None if the slot cannot take it."""
        name = draw.choice(self.names)
        if self.kind not in CLASSES[slot] or (slot in "EA" and not self.short):
            return None
        part = name.removesuffix(self.short)
        if slot == "P":
            return "", part + infix + self.short
        if slot == "E":
            return ("", self.short) if self.short_is_name else (self.short, "")
        if slot == "A":
            return ("", f"{name}不{self.short}") if self.kind == "P" else (f"{name[0]}不", name)
        return "", name

    def clashes(self, others: Iterable["Subject"]) -> bool:
        """Whether a reader could take it for one of them."""
        return any(
            (self.term == other.term and self.term not in (UNLISTED, ANY_TERM, NO_MENTION))
            or (self.short and self.short == other.short)
            or any(a in b or b in a for a in self.names for b in other.names)
            for other in others
        )


class Subjects:
    def __init__(self, terms: Terms, more_names: Collection[str] = ()) -> None:
        self._term_by_name = terms.learned | term_by_name(terms.with_names(terms.labels.terms))
        self._listed = Lexicon(self._term_by_name)
        stored: Mapping[str, list[str]] = tomllib.loads(NAMES.read_text("utf-8"))
        self._groups = {
            kind: [list(self._group(kind, group)) for group in groups]
            for kind, groups in stored.items()
        }
        more = sorted(set(filter(PLAIN_NAME.fullmatch, map(name_key, more_names))))
        more += [
            name
            for name in self._term_by_name
            if PLAIN_NAME.fullmatch(name) and name not in terms.learned
        ]
        self._kinds = {
            n: s.kind for own in self._groups.values() for g in own for s in g for n in s.names
        }
        for kind in "ND":
            own = [
                n
                for n in more
                if n not in self._kinds and (kind == "D") == bool(DISEASE.fullmatch(n))
            ]
            if group := [
                Subject((name,), kind, "", self._term_of(name, is_sure=kind == "D")) for name in own
            ]:
                self._groups[kind] += [group] * (1 + (len(group) > 500))
        self._groups["N"] += filter(None, [list(self._near_misses())])

    def draw(self, slot: str, taken: Collection[Subject], draw: random.Random) -> Subject:
        while True:
            subject = draw.choice(draw.choice(self._groups[draw.choice(CLASSES[slot])]))
            if not subject.clashes(taken) or draw.random() < 0.01:  # which ends a hopeless search
                return subject

    def written(self, name: str) -> Subject:
        return Subject((name,), term=self._term_by_name.get(name_key(name), ANY_TERM))

    def slot_for(self, name: str) -> str | None:
        """The slot whose names could stand in its place. None if it is no name by itself."""
        if name in self._kinds:
            return self._kinds[name].replace("P", "V")
        return ("D" if DISEASE.fullmatch(name) else "S") if name in self._term_by_name else None

    def _group(self, kind: str, group: str) -> Iterable[Subject]:
        is_sure = not group.startswith("~")
        if kind == "P":
            parts, complaints = (side.split() for side in group.lstrip("~").split(":"))
            entries = [
                f"{part}{complaint}/{complaint}" for part in parts for complaint in complaints
            ]
        else:
            entries = group.lstrip("~").split()
        for entry in entries:
            written, _, short = entry.partition("/")
            names = tuple(written.split(","))
            term = NO_MENTION if kind == "T" else self._term_of(names[0], is_sure)
            term = ANY_TERM if term == UNLISTED and kind == "P" and not is_sure else term
            yield Subject(names, kind, short, term, self._term_by_name.get(short) == term)

    def _near_misses(self) -> Iterator[Subject]:
        """Known names with one character changed, as 中风 is to 抽风. They are no known term."""
        draw, others = random.Random(0), list(self._kinds)
        known = [name for name in self._term_by_name if PLAIN_NAME.fullmatch(name)]
        for name in draw.choices(known, k=NEAR_MISSES) if known else ():
            place, other = draw.randrange(len(name)), draw.choice(others)
            changed = name[:place] + other[place - len(name) :][0] + name[place + 1 :]
            if not any(self._listed.find(changed)) and changed not in self._kinds:
                yield Subject((changed,), "N", term=UNLISTED)

    def _term_of(self, name: str, is_sure: bool) -> str:
        """Unless `is_sure`, a name that holds a listed one may be another wording of it."""
        if (term := self._term_by_name.get(name_key(name))) is not None:
            return term
        return UNLISTED if is_sure or not any(self._listed.find(name)) else ANY_TERM
