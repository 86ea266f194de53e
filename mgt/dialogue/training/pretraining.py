"""Pre-training the lattice encoder as a masked language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from mgt.dialogue.model.decoder_inputs import IGNORED
from mgt.dialogue.model.encoder import Encoder
from mgt.dialogue.model.samples import Encoded, EncoderInput, Packed, Sample
from mgt.dialogue.settings import DialogueSettings
from mgt.dialogue.windows import WINDOW_TURNS
from mgt.nn.batching import Movable, Room
from mgt.text.lattice import CHARACTER, ROLE, WORD
from mgt.text.vocabulary import MASKED_CHARACTER, MASKED_WORD
from mgt.training.stage import Seeded, shuffled_steps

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


class MaskedExamples:
    """An epoch reads each turn once: in its whole dialogue, or in a run of five turns."""

    def __init__(self, settings: DialogueSettings, dialogues: Sequence[Encoded]) -> None:
        self._settings, self._dialogues = settings, dialogues

    def plan(self, random: np.random.Generator) -> list[list[Sample]]:
        samples = []
        for dialogue in self._dialogues:
            turns = dialogue.lattice.turns
            cuts = {0, turns}
            if self._settings.context == "window":
                cuts.update(range(random.integers(WINDOW_TURNS), turns, WINDOW_TURNS))
            samples += [Sample(dialogue, run, []) for run in pairwise(sorted(cuts))]
        return shuffled_steps(samples, lambda s: s.size, self._settings.batch_tokens, random)

    def collate(self, seeded: Sequence[Seeded]) -> MaskedBatch:
        packed = Packed([sample for sample, _ in seeded], self._settings)
        hidden = np.concatenate([self._hide(sample, seed) for sample, seed in seeded])
        ids = packed.ids()
        answers = torch.from_numpy(ids[hidden])
        ids[hidden] = np.where(packed.kind[hidden] == WORD, MASKED_WORD, MASKED_CHARACTER)
        masked = torch.from_numpy(np.flatnonzero(hidden))
        return MaskedBatch(packed.encoder_input(ids), masked, answers, {LOSS: len(masked)})

    def _hide(self, sample: Sample, seed: int) -> NDArray[np.bool_]:
        """Some characters, and every word over one of them, which would give it away."""
        kind, head, tail = map(sample.column, ("kind", "head", "tail"))
        unit = WORD if self._settings.tokens == "words" else CHARACTER
        chosen = (kind == unit) & (
            np.random.default_rng(seed).random(len(kind)) < self._settings.mask_rate
        )
        places = head[chosen]
        return (kind != ROLE) & (places.searchsorted(head) < places.searchsorted(tail, "right"))
