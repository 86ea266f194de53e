"""What a model hands the training loop, and how its batches are shared out between processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from mgt.nn.batching import Item, under_budget

Seeded = tuple[Any, int]  # an example, and the seed of its random changes


def shuffled_steps(
    examples: Sequence[Item], size: Callable[[Item], int], budget: int, random: np.random.Generator
) -> list[list[Item]]:
    """An epoch's plan: the examples in a random order, grouped under a token budget."""
    shuffled = (examples[index] for index in random.permutation(len(examples)))
    return list(under_budget(shuffled, size, budget))


@dataclass(frozen=True)
class Stage:
    """Pre-training or training.

    `module(batch)` returns summed losses by name, and `batch.counts` what each is divided by.
    `plan` gives an epoch's examples, a list for each optimiser step. `evaluate` returns dev scores,
    of which the first chooses the model. `rates` overrides the learning rate by name prefix.
    """

    name: str
    module: nn.Module
    epochs: int
    learning_rate: float
    plan: Callable[[np.random.Generator], Sequence[Sequence[Any]]]
    collate: Callable[[Sequence[Seeded]], Any]
    evaluate: Callable[[], dict[str, float]] | None = None
    rates: dict[str, float] = field(default_factory=dict)


class EpochSteps(Dataset[tuple[list[Any], bool]]):
    """One process's micro-batches for each step of an epoch, and whether they count."""

    def __init__(
        self, stage: Stage, seed: Sequence[int], rank: int, processes: int, accumulate: int
    ) -> None:
        random = np.random.default_rng(seed)
        # Each example has its own seed, so the way that a step is split cannot change it.
        self._steps = [
            list(zip(examples, random.integers(2**63, size=len(examples)).tolist(), strict=True))
            for examples in stage.plan(random)
        ]
        self._collate = stage.collate
        self._rank, self._processes, self._accumulate = rank, processes, accumulate

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> tuple[list[Any], bool]:
        examples = self._steps[index]
        own = examples[self._rank :: self._processes]
        if not own:  # the other processes still wait for this one's gradient, so it sends zeros
            return [self._collate(examples[:1])], False
        pieces = min(self._accumulate, len(own))
        return [self._collate(own[piece::pieces]) for piece in range(pieces)], True
