"""Packed inputs of the decoder.

Keys come in pages of 32 and queries in rows of a few. A window pays for its own pages and rows,
never for the longest window in its batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mgt.nn.batching import Movable, Room

PAGE = 32
ROW = 8
END = 0  # also starts every sequence
IGNORED = -100


@dataclass(frozen=True)
class MemoryPages(Movable):
    """The encoder states that each window's decoder reads."""

    windows: int
    turns: int  # in the longest
    read: Tensor  # [states]: their places among the encoder's tokens
    state: Tensor  # [pages, PAGE]: places in `read`
    turn: Tensor  # [pages, PAGE]: counted from the window's first
    blank: Tensor  # [pages, PAGE]
    window: Tensor  # [pages], ascending

    @classmethod
    def build(
        cls,
        read: NDArray[np.int64],
        ranges: NDArray[np.int64],
        turn: NDArray[np.int64],
        first_turns: NDArray[np.int64],
    ) -> "MemoryPages":
        start, stop = ranges.T
        window, number = _spread(-(-(stop - start) // PAGE))
        state = (start[window] + number * PAGE)[:, None] + np.arange(PAGE)
        blank = state >= stop[window, None]
        state = np.minimum(state, stop[window, None] - 1)
        turn = turn[state] - first_turns[window, None]
        arrays = map(torch.from_numpy, (read, state, turn, blank, window))
        return cls(len(ranges), int(turn.max(initial=0)) + 1, *arrays)

    def padded(self, room: Room) -> "MemoryPages":
        """For training, where no row of `Targets` reads the added pages."""
        pages = (room.rows("pages", x) for x in (self.state, self.turn, self.blank, self.window))
        sizes = room.size("windows", self.windows), room.size("turns", self.turns)
        return MemoryPages(*sizes, room.rows("states", self.read), *pages)


@dataclass(frozen=True)
class Targets(Movable):
    """Whole output sequences, in rows of ROW tokens."""

    inputs: Tensor  # [rows, ROW]
    answers: Tensor  # [rows, ROW]
    steps: Tensor  # [rows, ROW]: places in their sequences
    grid: Tensor  # [sequences, most rows]: each sequence's rows
    places: Tensor  # [rows]: each row's flat place in the grid
    item_row: Tensor  # [items]: every pairing of a row with a page of its window
    item_page: Tensor

    @classmethod
    def build(
        cls, sequences: Sequence[Sequence[int]], windows: NDArray[np.int64], memory: MemoryPages
    ) -> "Targets":
        """`windows` has the window that each sequence reads."""
        rows = np.array([len(sequence) // ROW + 1 for sequence in sequences], int)
        owner, number = _spread(rows)
        first_rows = rows.cumsum() - rows
        inputs, answers = np.full(len(owner) * ROW, END), np.full(len(owner) * ROW, IGNORED)
        for sequence, start in zip(sequences, (first_rows * ROW).tolist(), strict=True):
            inputs[start + 1 : start + 1 + len(sequence)] = sequence
            answers[start : start + len(sequence) + 1] = [*sequence, END]
        most = int(rows.max(initial=1))
        pages = np.bincount(memory.window.numpy(), minlength=memory.windows)
        item_row, page_number = _spread(pages[windows[owner]])
        arrays = (
            inputs.reshape(-1, ROW),
            answers.reshape(-1, ROW),
            number[:, None] * ROW + np.arange(ROW),
            first_rows[:, None] + np.minimum(np.arange(most), rows[:, None] - 1),
            owner * most + number,
            item_row,
            (pages.cumsum() - pages)[windows[owner[item_row]]] + page_number,
        )
        return cls(*map(torch.from_numpy, arrays))

    def padded(self, room: Room) -> "Targets":
        """The added rows have no answer, and the added items belong to the last of them."""
        inputs, own = room.rows("rows", self.inputs, END), self.grid.shape[1]
        most = room.size("rows of a sequence", own)
        return Targets(
            inputs,
            room.rows("rows", self.answers, IGNORED),
            room.rows("rows", self.steps),
            room.rows("sequences", self.grid[:, torch.arange(most).clamp(max=own - 1)]),
            room.rows("rows", self.places // own * most + self.places % own),
            room.rows("items", self.item_row, len(inputs) - 1),
            room.rows("items", self.item_page),
        )


def _spread(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For groups of these sizes, each member's group and its number within it."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]
