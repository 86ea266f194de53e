"""From the readings of a dialogue's windows to its findings, with evidence and confidence."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.prediction.reading import Reading
from mgt.dialogue.scoring import fold
from mgt.records import Dialogue, Evidence, Finding, Label

Place = tuple[int, int, int]  # message, start, end

SURE, POSSIBLE = 0.4, 0.02  # chances that a span is a mention of a term


def findings_of(dialogue: Dialogue, readings: Sequence[Reading], labels: LabelSet) -> list[Finding]:
    final = fold(reading.labels for reading in readings)
    confidences: defaultdict[Label, list[float]] = defaultdict(list)
    for reading in readings:
        for label, confidence in reading.labels.items():
            confidences[label].append(confidence)
    places = _places(dialogue, readings, labels, {label.term for label in final})
    return [
        Finding(
            *label,
            round(fmean(confidences[label]), 4),
            tuple(
                Evidence(m, a, z, dialogue.messages[m].text[a:z]) for m, a, z in places[label.term]
            ),
            labels.categories.get(label.term),
        )
        for label in final
    ]


def _places(
    dialogue: Dialogue, readings: Sequence[Reading], labels: LabelSet, terms: set[str]
) -> dict[str, list[Place]]:
    """Each term's sure mentions; or else where its name stands; or else its likeliest."""
    chances: dict[str, dict[Place, float]] = {term: {} for term in terms}
    for sighting in {id(s): s for reading in readings for s in reading.sightings}.values():
        place = sighting.message, sighting.start, sighting.end
        for index in (sighting.terms * sighting.probability > POSSIBLE).nonzero()[0].tolist():
            if (known := chances.get(labels.terms[index])) is not None:
                chance = float(sighting.terms[index]) * sighting.probability
                known[place] = max(chance, known.get(place, 0.0))
    places = {}
    for term, known in chances.items():
        ranked = sorted(known, key=known.__getitem__, reverse=True)
        places[term] = _disjoint([place for place in ranked if known[place] >= SURE])
    if unplaced := {term for term in terms if not places[term]}:
        for number, message in enumerate(dialogue.messages):
            for start, end, term in labels.names_in(message.text):
                if term in unplaced and message.role != "ignored":
                    places[term].append((number, start, end))
        for term in unplaced:
            if not places[term] and chances[term]:
                places[term] = [max(chances[term], key=chances[term].__getitem__)]
    return places


def _disjoint(ranked: Sequence[Place]) -> list[Place]:
    kept: list[Place] = []
    taken: set[tuple[int, int]] = set()
    for message, start, end in ranked:
        characters = [(message, offset) for offset in range(start, end)]
        if taken.isdisjoint(characters):
            taken.update(characters)
            kept.append((message, start, end))
    return sorted(kept)
