"""The encoder states that overlapping windows have in common.

Sliding windows hold each turn five times. Under a turn mask, each layer passes information on by
only one turn. So after the first layers most of those copies are still equal, and only one of them
needs its projections.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mgt.dialogue.model.encoder import Encoder, EncoderLayer
from mgt.dialogue.model.samples import Packed
from mgt.nn.batching import Movable
from mgt.text.lattice import ROLE


@dataclass(frozen=True)
class Distinct(Movable):
    """The different states among a batch's tokens, between two layers."""

    tokens: Tensor  # [states]: a token that has each
    state: Tensor  # [tokens]

    @classmethod
    def by(cls, keys: NDArray[np.int64]) -> "Distinct":
        return cls(*map(torch.from_numpy, np.unique(keys, True, True)[1:]))


def distinct_states(packed: Packed) -> list[Distinct]:
    """One for the embeddings, and one after each layer. It holds only without dropout."""
    settings, samples, owner = packed.settings, packed.samples, packed.owner
    token = np.arange(len(owner))
    everywhere = Distinct(*[torch.from_numpy(token)] * 2)
    if settings.position == "absolute":
        return [everywhere] * (settings.encoder_layers + 1)
    numbers: dict[int, int] = {}
    dialogue = np.array([numbers.setdefault(id(s.dialogue), len(numbers)) for s in samples])
    starts = np.array([sample.tokens.start for sample in samples]) - packed.offsets[:-1]
    place = token + starts[owner]
    source = dialogue[owner] * (place.max() + 1) + place
    first, stop = np.array([sample.turns for sample in samples])[owner].T
    turn = packed.column("turn")
    levels = [Distinct.by(packed.ids())]
    for depth, mask in enumerate(settings.layer_masks, 1):
        if "full" in settings.layer_masks[:depth]:
            levels.append(everywhere)
            continue
        # How many turns away the window's edges can be felt. Most tokens hear only through roles.
        reach = depth - ((packed.kind != ROLE) & (mask != "interlace"))
        before, after = np.minimum(turn - first, reach), np.minimum(stop - 1 - turn, reach)
        levels.append(Distinct.by((source * (depth + 1) + before) * (depth + 1) + after))
    return levels


def encode_without_repeats(encoder: Encoder, packed: Packed, device: torch.device) -> Tensor:
    """What `encoder` gives outside training. Only the attention sees every token."""
    batch = packed.encoder_input(packed.ids()).to(device)
    levels = [level.to(device) for level in distinct_states(packed)]
    x = encoder.embed(batch.ids[levels[0].tokens], batch.places[levels[0].tokens])
    for layer, layout, (given, wanted) in zip(
        encoder.layers, encoder.layouts(batch), pairwise(levels), strict=True
    ):
        assert isinstance(layer, EncoderLayer)
        mixed, _ = layer.attention.mix(layer.project(x).index_select(0, given.state), layout)
        x = x.index_select(0, given.state[wanted.tokens])
        x = layer.finish(x, mixed.index_select(0, wanted.tokens))
    return x.index_select(0, levels[-1].state)
