"""From the model's own chances to the share of such findings that are right."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SUREST = 0.999
FLATTEST = 0.1  # a likelier finding is never less sure
CAUTION = 3.0  # pulls towards where a fit starts, so that a few dev dialogues cannot swing it


class Calibration(NamedTuple):
    """A logistic regression on two chances: that the term is mentioned, and that of its status."""

    bias: float = -1.0
    of_term: float = 0.4
    of_status: float = 0.4

    def confidence(self, term: float, status: float) -> float:
        score = self.bias + self.of_term * _log_odds(term) + self.of_status * _log_odds(status)
        return 1 / (1 + math.exp(-score))

    def fit(self, outcomes: Sequence[tuple[float, float, bool]]) -> "Calibration":
        """Each outcome has the two chances, and whether the finding was right."""
        x = np.array([(1, _log_odds(t), _log_odds(s)) for t, s, _ in outcomes]).reshape(-1, 3)
        right, prior = np.array([outcome[2] for outcome in outcomes], float), np.array(self)
        # A fixed bound on the curvature makes every step an improvement.
        step, weights = np.linalg.inv(x.T @ x / 4 + CAUTION * np.eye(3)), prior.copy()
        for _ in range(200):
            errors = right - 1 / (1 + np.exp(-x @ weights))
            weights += step @ (x.T @ errors - CAUTION * (weights - prior))
            weights[1:] = weights[1:].clip(min=FLATTEST)
        return Calibration(*weights.round(4).tolist())


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1 - SUREST), SUREST)
    return math.log(chance / (1 - chance))
