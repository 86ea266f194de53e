"""From encoded dialogues to packed batches, on the host and with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lattice_attn import Layout
from mgt.dialogue.model.decoder_inputs import MemoryPages
from mgt.dialogue.settings import DialogueSettings
from mgt.nn.batching import Movable, Room, filled
from mgt.text.lattice import CHARACTER, ROLE, WORD, Lattice, Turns


@dataclass(frozen=True, eq=False)
class Encoded:
    """A dialogue, segmented and looked up once. Windows are slices of it."""

    lattice: Lattice
    ids: NDArray[np.int64]

    def tokens_of(self, turns: Turns) -> slice:
        starts = self.lattice.turn_starts
        return slice(starts[turns[0]], starts[turns[1]])


class Stretch:
    """Consecutive tokens of a dialogue, which an encoder reads together."""

    dialogue: Encoded

    @property
    def tokens(self) -> slice:
        raise NotImplementedError

    @property
    def size(self) -> int:
        tokens = self.tokens
        return tokens.stop - tokens.start

    def column(self, name: str) -> NDArray[np.int64]:
        return getattr(self.dialogue.lattice, name)[self.tokens]


@dataclass(frozen=True, eq=False)
class Sample(Stretch):
    """Whole turns, and the runs of them that the decoder reads."""

    dialogue: Encoded
    turns: Turns
    windows: Sequence[Turns]

    @property
    def tokens(self) -> slice:
        return self.dialogue.tokens_of(self.turns)


@dataclass(frozen=True)
class EncoderInput(Movable):
    ids: Tensor  # [tokens]
    places: Tensor  # each token's number in its sample, for absolute positions
    layout: Layout
    last_layout: Layout | None  # where the last layer has another mask

    def padded(self, room: Room) -> "EncoderInput":
        ids, places = (filled(x, room.tokens) for x in (self.ids, self.places))
        last = self.last_layout and room.layout("last layout", self.last_layout)
        return EncoderInput(ids, places, room.layout("layout", self.layout), last)


class EndToEnd:
    """Stretches in one row of tokens."""

    samples: Sequence[Stretch]

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(sample.size for sample in self.samples)])

    @cached_property
    def kind(self) -> NDArray[np.int64]:
        return self.column("kind")

    @cached_property
    def owner(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.samples)), np.diff(self.offsets))

    @cached_property
    def characters(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.kind == CHARACTER)

    def column(self, name: str) -> NDArray[np.int64]:
        return np.concatenate([sample.column(name) for sample in self.samples])

    def ids(self) -> NDArray[np.int64]:
        return np.concatenate([sample.dialogue.ids[sample.tokens] for sample in self.samples])

    def messages(self) -> NDArray[np.int64]:
        """A number for each token that rises with every new message or sample."""
        return self.owner.astype(np.int64) << 32 | self.column("message")


@dataclass(frozen=True, eq=False)
class Packed(EndToEnd):
    samples: Sequence[Sample]
    settings: DialogueSettings

    def encoder_input(self, ids: NDArray[np.int64]) -> EncoderInput:
        spans = self.column("head"), self.column("tail"), self.owner, self.column("turn")
        position = "fourpos" if self.settings.position == "fourpos" else "absmin"
        layouts = [
            Layout.from_spans(*spans, self.kind == ROLE, mask, position)
            for mask in dict.fromkeys(self.settings.layer_masks)
        ]
        places = torch.from_numpy(np.arange(len(ids)) - self.offsets[self.owner])
        last = layouts[1] if len(layouts) > 1 else None
        return EncoderInput(torch.from_numpy(ids), places, layouts[0], last)

    def memory(self) -> MemoryPages:
        """What the decoder reads for each window: its role tokens and words, or else characters."""
        unread = CHARACTER if self.settings.tokens != "characters" else WORD
        read = np.flatnonzero(self.kind != unread)
        bounds, first_turns = [], []
        for sample, offset in zip(self.samples, self.offsets.tolist(), strict=False):
            shift = offset - sample.tokens.start
            for window in sample.windows:
                tokens = sample.dialogue.tokens_of(window)
                bounds.append((tokens.start + shift, tokens.stop + shift))
                first_turns.append(window[0])
        ranges = read.searchsorted(np.array(bounds, np.int64).reshape(-1, 2))
        return MemoryPages.build(
            read, ranges, self.column("turn")[read], np.array(first_turns, int)
        )
