"""Joining what several models find in one report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mgt.records import Mention

LEAST_VOTE = 0.05  # a model that finds a mention less likely counts as not finding it


def vote(ballots: Sequence[Sequence[Mention]], thresholds: Sequence[float]) -> list[Mention]:
    """The mentions that get half of the votes. `ballots` has each model's, unlikely ones too.

    A model's vote is its confidence, scaled so that its own threshold is one half.
    """
    votes: dict[tuple[int, int, str], list[Mention]] = defaultdict(list)
    for mentions, threshold in zip(ballots, thresholds, strict=True):
        for m in mentions:
            share = float(np.interp(m.confidence, [0, threshold, 1], [0, 0.5, 1]))
            votes[m.start, m.end, m.type].append(replace(m, confidence=share))
    joined = (_joined(own, len(ballots)) for own in votes.values())
    return [mention for mention in joined if mention.confidence >= 0.5]


def _joined(votes: Sequence[Mention], models: int) -> Mention:
    def support(code: str | None) -> float:
        return sum(m.confidence for m in votes if code and m.code == code)

    code = max((m.code for m in votes), key=support)
    return replace(votes[0], code=code, confidence=sum(m.confidence for m in votes) / models)
