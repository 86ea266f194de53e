"""Building a `Layout` and one backend's plan, which runs on one core."""

from functools import partial

import numpy as np
import pytest

from benchmarks import lattices
from benchmarks.measuring import sized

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
    spans = lattices.dialogues(sized(tokens, tokens, 512), corpus)
    spans = spans._make(column[ORDERS[order](spans)] for column in spans)

    def plan(backend):
        spans.layout(mask, position).plan_for(backend)

    workload = f"{tokens:,} tokens, {mask}, {position}, {order}"
    works = {name: partial(plan, name) for name in ("triton", "torch")}
    measure(workload, works, memory=False, not_peers=works)
