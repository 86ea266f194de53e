"""Pre-training the lattice encoder as a masked language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from mgt.dialogue.model.decoder_inputs import IGNORED
from mgt.dialogue.model.encoder import Encoder
from mgt.dialogue.model.samples import EncoderInput, Stretch
from mgt.dialogue.settings import EncoderSettings
from mgt.nn.batching import Movable, Room
from mgt.text.lattice import CHARACTER, ROLE, WORD
from mgt.text.vocabulary import MASKED_CHARACTER, MASKED_WORD
from mgt.training.stage import Seeded, Stage, shuffled_steps

LOSS = "masked tokens"


@dataclass(frozen=True)
class MaskedBatch(Movable):
    encoder: EncoderInput
    masked: Tensor
    answers: Tensor
    counts: dict[str, int]

    @property
    def tokens(self) -> int:
        return len(self.encoder.ids)

    def padded(self, room: Room) -> "MaskedBatch":
        masked, answers = (
            room.rows("masked", self.masked),
            room.rows("masked", self.answers, IGNORED),
        )
        return MaskedBatch(self.encoder.padded(room), masked, answers, self.counts)


class MaskedLatticeModel(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        size, width = encoder.embedding.weight.shape
        self.encoder = encoder
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, batch: MaskedBatch) -> dict[str, Tensor]:
        states = self.transform(self.encoder(batch.encoder).index_select(0, batch.masked))
        logits = F.linear(states, self.encoder.embedding.weight, self.bias)
        return {LOSS: F.cross_entropy(logits.float(), batch.answers, reduction="sum")}


def pretraining(
    encoder: Any,
    settings: EncoderSettings,
    cut: Callable[[np.random.Generator], Sequence[Stretch]],
    pack: Callable[[Any, Any], Any],
) -> Stage:
    """`cut` gives an epoch's samples, and `pack` lays some of them out for the encoder."""
    examples = MaskedExamples(settings, cut, pack)
    epochs, rate = settings.pretrain_epochs, settings.pretrain_learning_rate
    return Stage(
        "pretrain", MaskedLatticeModel(encoder), epochs, rate, examples.plan, examples.collate
    )


@dataclass(frozen=True)
class MaskedExamples:
    settings: EncoderSettings
    cut: Callable[[np.random.Generator], Sequence[Stretch]]
    pack: Callable[[Any, Any], Any]

    def plan(self, random: np.random.Generator) -> list[list[Stretch]]:
        return shuffled_steps(
            self.cut(random), lambda s: s.size, self.settings.batch_tokens, random
        )

    def collate(self, seeded: Sequence[Seeded]) -> MaskedBatch:
        packed = self.pack([sample for sample, _ in seeded], self.settings)
        hidden = np.concatenate([self._hide(sample, seed) for sample, seed in seeded])
        ids = packed.ids()
        answers = torch.from_numpy(ids[hidden])
        ids[hidden] = np.where(packed.kind[hidden] == WORD, MASKED_WORD, MASKED_CHARACTER)
        masked = torch.from_numpy(np.flatnonzero(hidden))
        return MaskedBatch(packed.encoder_input(ids), masked, answers, {LOSS: len(masked)})

    def _hide(self, sample: Stretch, seed: int) -> NDArray[np.bool_]:
        """Some characters, and every word over one of them, which would give it away."""
        kind, head, tail = map(sample.column, ("kind", "head", "tail"))
        unit = CHARACTER if CHARACTER in kind else WORD
        chosen = (kind == unit) & (
            np.random.default_rng(seed).random(len(kind)) < self.settings.mask_rate
        )
        places = head[chosen]
        return (kind != ROLE) & (places.searchsorted(head) < places.searchsorted(tail, "right"))
