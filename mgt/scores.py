"""Precision, recall and F1."""

from typing import TypedDict


class Scores(TypedDict):
    precision: float
    recall: float
    f1: float


def from_counts(hits: int, predicted: int, gold: int) -> Scores:
    """Predicting nothing scores 1 where there is nothing to find, and 0 elsewhere."""
    if not predicted or not gold:
        both_empty = float(predicted == gold)
        return Scores(precision=both_empty, recall=both_empty, f1=both_empty)
    return Scores(precision=hits / predicted, recall=hits / gold, f1=2 * hits / (predicted + gold))
