"""A dialogue in plain form as a lattice, and the stretches of it that an encoder reads at once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lattice_attn import Layout
from mgt.dialogue.mentions.settings import MentionSettings
from mgt.dialogue.model.samples import Encoded, EndToEnd, Stretch
from mgt.nn.batching import Movable, Room, filled
from mgt.records import Dialogue, Message
from mgt.text.lattice import CHARACTER, ROLE
from mgt.text.plain import origins, plain
from mgt.text.vocabulary import PATIENT

SEATS = 8  # who speaks, and whether a token opens its message, and whether it closes it


def in_plain_form(dialogue: Dialogue) -> Dialogue:
    """Its spans move with the text."""

    def converted(message: Message) -> Message:
        spans, text = message.spans, plain(message.text)
        if spans and text != message.text:
            places = origins(message.text)
            spans = tuple(
                replace(s, start=bisect_left(places, s.start), end=bisect_left(places, s.end))
                for s in spans
            )
        return Message(message.role, text, spans)

    return replace(dialogue, messages=tuple(map(converted, dialogue.messages)))


@dataclass(frozen=True, eq=False)
class Prepared(Encoded):
    dialogue: Dialogue  # in plain form

    @cached_property
    def characters(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.lattice.kind == CHARACTER)

    @cached_property
    def _message_starts(self) -> list[int]:
        """Among the characters."""
        numbers = np.arange(len(self.dialogue.messages) + 1)
        return self.lattice.message[self.characters].searchsorted(numbers).tolist()

    @cached_property
    def seats(self) -> NDArray[np.int64]:
        lattice = self.lattice
        lengths = np.array([len(message.text) for message in self.dialogue.messages], np.int64)
        is_patient = (self.ids[lattice.kind == ROLE] == PATIENT)[lattice.turn]
        closes = lattice.offset + lattice.tail - lattice.head + 1 == lengths[lattice.message]
        return 4 * is_patient + 2 * (lattice.offset == 0) + closes

    def edges_of(self, message: int, start: int, end: int) -> tuple[int, int]:
        """The tokens of the first and the last character of a message's `text[start:end]`."""
        first = self._message_starts[message]
        return int(self.characters[first + start]), int(self.characters[first + end - 1])


@dataclass(frozen=True, eq=False)
class Passage(Stretch):
    """The mentions that start in `core` are this passage's own. The rest is their context."""

    dialogue: Prepared
    span: tuple[int, int]
    core: tuple[int, int]

    @property
    def tokens(self) -> slice:
        return slice(*self.span)


def passages_of(dialogue: Prepared, longest: int, reach: int) -> list[Passage]:
    """As few as can be, of about one length, and none over `longest` positions."""
    head = dialogue.lattice.head
    if not len(head):
        return []
    positions, margin = int(head[-1]) + 1, min(reach, longest // 4)
    count = max(-(-(positions - 2 * margin) // (longest - 2 * margin)), 1)
    cuts = margin + np.arange(count + 1) * (positions - 2 * margin) // count
    cuts[0], cuts[-1] = 0, positions
    bounds = np.stack([cuts[:-1] - margin, cuts[1:] + margin, cuts[:-1], cuts[1:]], 1)
    return [Passage(dialogue, (a, z), (b, y)) for a, z, b, y in head.searchsorted(bounds).tolist()]


@dataclass(frozen=True)
class PassageInput(Movable):
    ids: Tensor  # [tokens]
    seats: Tensor
    nearby: Layout  # each token sees those within reach, whoever said them
    by_turn: Layout | None  # for the first layers

    def padded(self, room: Room) -> "PassageInput":
        ids, seats = (filled(x, room.tokens) for x in (self.ids, self.seats))
        by_turn = self.by_turn and room.layout("by turn", self.by_turn)
        return PassageInput(ids, seats, room.layout("nearby", self.nearby), by_turn)


@dataclass(frozen=True, eq=False)
class PackedPassages(EndToEnd):
    samples: Sequence[Passage]
    settings: MentionSettings

    def encoder_input(self, ids: NDArray[np.int64]) -> PassageInput:
        head, tail, turn = map(self.column, ("head", "tail", "turn"))
        firsts, reach = self.offsets[self.owner], self.settings.reach
        spans = head - head[firsts], tail - head[firsts], self.owner
        by_turn = None
        if self.settings.turn_layers:
            by_turn = Layout.from_spans(
                *spans, turn - turn[firsts], self.kind == ROLE, max_distance=reach
            )
        nearby = Layout.from_spans(*spans, mask="full", window=reach, max_distance=reach)
        seats = np.concatenate([p.dialogue.seats[p.tokens] for p in self.samples])
        return PassageInput(torch.from_numpy(ids), torch.from_numpy(seats), nearby, by_turn)
