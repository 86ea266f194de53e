"""Building a `Layout`, which runs on one core."""

import numpy as np
import pytest

from benchmarks import lattices

ORDERS = {
    "in text order": lambda spans: np.arange(len(spans.head)),
    "words after characters": lambda spans: np.lexsort(
        (spans.tail > spans.head, spans.turn, spans.sample)
    ),
    "shuffled": lambda spans: np.random.default_rng(0).permutation(len(spans.head)),
}
CASES = [
    (512, "hierarchical", "absmin", "in text order"),
    (26_214, "hierarchical", "absmin", "in text order"),
    *((262_144, "hierarchical", "absmin", order) for order in ORDERS),
    (262_144, "interlace", "absmin", "in text order"),
    (262_144, "hierarchical", "fourpos", "in text order"),
]


@pytest.mark.parametrize(("tokens", "mask", "position", "order"), CASES)
def test_layout(tokens, mask, position, order, corpus, measure):
    spans = lattices.dialogues(tokens, corpus)
    spans = spans._make(column[ORDERS[order](spans)] for column in spans)
    workload = f"{tokens:,} tokens, {mask}, {position}, {order}"
    measure(workload, {"ours": lambda: spans.layout(mask, position)}, memory=False)
