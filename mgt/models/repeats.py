"""The encoder states that overlapping windows have in common.

Sliding windows hold each turn five times. A layer under a turn mask carries news one turn further,
so in early layers most of those copies are equal, and only one needs its projections.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mgt.models.batch import Movable
from mgt.models.samples import Packed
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
