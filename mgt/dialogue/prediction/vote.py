"""One answer for a window, from the decoder's findings and the span heads' mentions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mgt.dialogue.labels import LabelSet
from mgt.records import Label, is_doctors

MAJORITY = 0.4  # of the weighted votes for a term, over all its statuses


@dataclass(frozen=True)
class Sighting:
    """A span of a message that the span heads take for a mention."""

    turn: int
    message: int
    start: int
    end: int
    probability: float
    terms: NDArray[np.float32]  # probabilities
    statuses: NDArray[np.float32]


def vote(
    decoded: Mapping[Label, float], sightings: Sequence[Sighting], labels: LabelSet, weight: float
) -> dict[Label, float]:
    """Labels with their shares of the vote, in order of first mention. The heads have `weight`."""
    chances: dict[str, list[NDArray[np.float32]]] = {}
    for sighting in sightings:
        index = int(sighting.terms.argmax())
        chance = sighting.probability * sighting.terms[index] * sighting.statuses
        chances.setdefault(labels.terms[index], []).append(chance)
    votes = {}
    for term, mentions in chances.items():
        by_status = np.array(mentions, np.float64)
        any_is_right = 1 - np.prod(1 - by_status.sum(1))
        votes[term] = weight * any_is_right * by_status.sum(0) / by_status.sum()
    for (term, status), chance in decoded.items():
        shares = votes.setdefault(term, np.zeros(len(labels.statuses)))
        shares[labels.status_ids[status]] += (1 - weight) * chance
    return {
        Label(term, labels.statuses[index]): min(float(shares[index]), 1.0)
        for term, shares in votes.items()
        if shares.sum() > MAJORITY
        for index in _one_for_each_side(shares, labels.statuses)
    }


def _one_for_each_side(shares: NDArray[np.float64], statuses: Sequence[str]) -> list[int]:
    """The likeliest status, and the other side's if that has a majority too."""
    best, *others = np.argsort(-shares, kind="stable").tolist()
    side = is_doctors(statuses[best])
    return [best, *(i for i in others if is_doctors(statuses[i]) != side and shares[i] > MAJORITY)]
