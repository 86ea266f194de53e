"""From a dialogue's mentions to its findings: each thing's final status, and how sure that is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.reading import SURE, Sighting
from mgt.records import UNLISTED, Dialogue, Evidence, Finding, is_doctors
from mgt.text.plain import origins

# Mentions of one thing err together, so many weak votes for a status must not add up to a sure one.
SHARPNESS = 2.0
MENTIONED = 0.35  # the least chance that a thing is mentioned at all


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
    sides = np.array([[is_doctors(s) == side for s in statuses] for side in (False, True)])
    definite = sides & (np.array(statuses) != "uncertain")
    for (term, _), mentions in things.items():
        final, unmentioned, unsettled = np.zeros(len(statuses)), 1.0, 1.0
        chances = [s.probability * (1 - s.statuses[0]) for s in mentions]
        for sighting, chance in zip(mentions, chances, strict=True):
            votes = sighting.statuses[1:] ** SHARPNESS + 1e-30
            votes *= chance / votes.sum()
            settles = definite @ votes
            final = final * (1 - settles @ sides) + votes * definite.any(0)
            unmentioned, unsettled = unmentioned * (1 - chance), unsettled * (1 - settles.sum())
        if 1 - unmentioned < MENTIONED:
            continue
        final = np.where(definite.any(0), final, unsettled - unmentioned) / (1 - unmentioned)
        least = min(SURE, max(chances))
        shown = [s for s, chance in zip(mentions, chances, strict=True) if chance >= least]
        best = int(final.argmax())
        other_side = (final > SURE) & (definite.any(0) & ~sides[int(sides[1, best])])
        for index in (best, *np.flatnonzero(other_side & definite[:, best].any())):
            yield Verdict(term, statuses[index], 1 - unmentioned, float(final[index]), shown)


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
