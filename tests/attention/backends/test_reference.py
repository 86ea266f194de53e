"""The reference against the definitions, worked out pair by pair."""

import math
from itertools import product

import pytest
import torch

from lattice_attn import lattice_attention, lattice_attention_with_weights
from lattice_attn.backends.reference import absmin
from lattice_attn.positions import RelativePositions, sinusoid
from tests.attention.cases import DEVICE, MASKS, dialogue, inputs_for, layout_of


@pytest.mark.parametrize(
    ("query", "key", "distance"),
    [
        ((6, 8), (3, 5), 1),
        ((3, 5), (6, 8), -1),
        ((3, 5), (3, 5), 0),
        ((4, 4), (3, 5), 1),
        ((3, 5), (4, 4), -1),
    ],
)
def test_absmin_gives_the_papers_values_and_breaks_ties_in_order(query, key, distance):
    assert absmin(*torch.tensor([*query, *key])) == distance


def sees(mask, query, key):
    (*_, sample, turn, is_role), (*_, key_sample, key_turn, key_is_role) = query, key
    link = {
        "hierarchical": is_role and key_is_role and abs(turn - key_turn) == 1,
        "adjacent": is_role and key_turn == turn - 1,
        "interlace": key_is_role and key_turn == turn - 1,
        "full": True,
    }[mask]
    return sample == key_sample and (turn == key_turn or link)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "limits", [{}, {"causal": True}, {"window": (3, 1), "max_distance": 2}], ids=str
)
@pytest.mark.parametrize("scale", [0.5, -0.3])
def test_reference_is_the_printed_equation(mask, limits, scale):
    rows = [*dialogue([3, 0, 2]).tolist(), *dialogue([2, 1], sample=1).tolist()]
    layout = layout_of(rows, mask=mask, **limits)
    (before, after), clip = limits.get("window", (99, 99)), limits.get("max_distance", 99)
    q, k, v, table, u, w, _ = inputs_for(layout, heads=1, dim=4, dtype=torch.float64)
    scores = torch.full((len(rows), len(rows)), -math.inf, dtype=torch.float64, device=DEVICE)
    for (i, query), (j, key) in product(enumerate(rows), repeat=2):
        is_later = "causal" in limits and key[1] > query[1]
        if sees(mask, query, key) and -before <= key[0] - query[0] <= after and not is_later:
            distance = min((a - b for a in query[:2] for b in key[:2]), key=abs)
            distance = max(-clip, min(distance, clip))
            scores[i, j] = (
                (q[i] + u) * k[j] + (q[i] + w) * table[layout.radius + distance]
            ).sum() * scale
    expected = (scores.softmax(1) @ v[:, 0])[:, None]
    torch.testing.assert_close(
        lattice_attention(q, k, v, table, layout, u, w, scale=scale, backend="reference"), expected
    )
    out, weights = lattice_attention_with_weights(q, k, v, table, layout, u, w, scale=scale)
    torch.testing.assert_close(weights[0], scores.softmax(1))
    torch.testing.assert_close(out, expected)


def test_sinusoid_is_interleaved():
    expected = [math.sin(-3), math.cos(-3), math.sin(-0.03), math.cos(-0.03)]
    assert sinusoid(torch.tensor(-3), 4).tolist() == pytest.approx(expected)


def test_fourpos_table_is_the_fusion_of_all_four_distances():
    spans = [(0, 0), (0, 2), (1, 5), (4, 5)]
    layout = layout_of([(*span, 0, 0, 0) for span in spans], position="fourpos")
    positions = RelativePositions(8, 2, "fourpos", DEVICE)
    table, widths = positions(layout), layout.widths.tolist()
    for query, key in product(spans, repeat=2):
        four = sinusoid(torch.tensor([a - b for a in query for b in key], device=DEVICE), 8)
        expected = positions.project(positions.fuse(four.flatten()).relu())
        classes = [widths.index(tail - head + 1) for head, tail in (query, key)]
        torch.testing.assert_close(
            table[*classes, layout.radius + query[0] - key[0]].flatten(), expected
        )
