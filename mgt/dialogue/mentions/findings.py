"""From a dialogue's mentions to its findings: each thing's final status, and how sure that is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.reading import SURE, Sighting
from mgt.records import UNLISTED, Dialogue, Evidence, Finding, is_doctors
from mgt.text.plain import origins

# These were chosen on CMDD's dev split, with an eye on CHIP and the invented dev exchanges.
MENTIONED = 0.5  # the least chance that a term is mentioned at all
UNLISTED_MENTIONED = 0.15  # the heads are too timid with words that they have not seen
SHARPNESS = 2.0  # mentions of one thing err together, so weak votes must not add up to a sure one
HESITANCE = 4.0  # the higher, the surer a mention must be to replace an earlier status
LEANING = {"absent": 1.5, "uncertain": 1.5}  # against the corpus's habit of calling things present
TINY = 1e-30


class Verdict(NamedTuple):
    term: str | None  # None if the list has no term for it
    status: str
    of_term: float
    of_status: float  # given that the thing is mentioned
    mentions: list[Sighting]


def verdicts_of(sightings: Iterable[Sighting], statuses: Sequence[str]) -> Iterator[Verdict]:
    """`scoring.fold` on chances: a later status replaces an earlier, and uncertain yields."""
    things = defaultdict(list)
    for sighting in sightings:
        things[sighting.term, sighting.thing].append(sighting)
    leaning = np.array([LEANING.get(status, 1.0) for status in statuses])
    definite = [index for index, status in enumerate(statuses) if status != "uncertain"]
    sides = [[i for i in definite if is_doctors(statuses[i]) == side] for side in (False, True)]
    for (term, _), mentions in things.items():
        given = np.array([sighting.statuses for sighting in mentions])
        chances = np.array([sighting.probability for sighting in mentions]) * (1 - given[:, 0])
        if (mentioned := 1 - float(np.prod(1 - chances))) < (
            MENTIONED if term else UNLISTED_MENTIONED
        ):
            continue
        votes = (given[:, 1:] * leaning) ** SHARPNESS + TINY
        votes /= votes.sum(1, keepdims=True)
        settled = 1 - np.prod(1 - chances * votes[:, definite].sum(1))
        final = np.full(len(statuses), mentioned - settled)
        for side in filter(None, sides):
            final[side] = _last_word(votes[:, side].tolist(), chances.tolist())
        final /= mentioned
        least, best = min(SURE, chances.max()), int(final.argmax())
        shown = list(compress(mentions, chances >= least))
        other_side = next((sides[1 - n] for n, side in enumerate(sides) if best in side), [])
        for index in (best, *(index for index in other_side if final[index] > SURE)):
            yield Verdict(term, statuses[index], mentioned, float(final[index]), shown)


def _last_word(votes: Sequence[Sequence[float]], chances: Sequence[float]) -> list[float]:
    """The chance that each of one side's statuses is the last that a mention gives."""
    final, settled = [0.0] * len(votes[0]), 0.0
    for shares, chance in zip(votes, chances, strict=True):
        definite = sum(shares)
        replaces = chance * definite * max(shares) ** HESITANCE
        final = [
            (1 - replaces) * old + replaces * new / definite
            for old, new in zip(final, shares, strict=True)
        ]
        settled += (1 - settled) * chance * definite
        scale = settled / (sum(final) or 1)
        final = [scale * share for share in final]
    return final


def confident(
    model: MentionModel, sightings: Iterable[Sighting], floor: float
) -> Iterator[tuple[Verdict, float]]:
    for verdict in verdicts_of(sightings, model.terms.labels.statuses):
        confidence = round(model.calibration.confidence(verdict.of_term, verdict.of_status), 4)
        if confidence >= floor:
            yield verdict, confidence


def findings_of(
    model: MentionModel, dialogue: Dialogue, sightings: Sequence[Sighting], floor: float
) -> list[Finding]:
    """`dialogue` is as the user wrote it, which is what the evidence slices."""
    origins_of = cache(origins)

    def evidence(sighting: Sighting) -> Evidence:
        text = dialogue.messages[sighting.message].text
        start, last = (origins_of(text)[place] for place in (sighting.start, sighting.end - 1))
        return Evidence(sighting.message, start, last + 1, text[start : last + 1])

    return [
        Finding(
            verdict.term or verdict.mentions[0].text,
            verdict.status,
            confidence,
            tuple(map(evidence, verdict.mentions)),
            model.terms.labels.categories.get(verdict.term) if verdict.term else UNLISTED,
        )
        for verdict, confidence in confident(model, sightings, floor)
    ]
