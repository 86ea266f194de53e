"""What each backend reads of a layout. csrc/ makes a plan when its backend first asks for it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lattice_attn._planner import TILE, Grouping
from lattice_attn.checks import host_columns
from lattice_attn.masks import Mask
from lattice_attn.torch_private import version_of


def carrier(sizes: tuple[int, ...], device: torch.device | str = "cpu") -> Tensor:
    """An empty tensor with `sizes` in its shape, which `carried` reads back.

    torch.compile lets a shape vary, where it would compile again for each value of an integer. It
    treats sizes under 2 as constants, hence the offset.
    """
    shape = [0, *(size + 2 for size in sizes)]
    return torch.empty_strided(shape, [0] * len(shape), dtype=torch.int32, device=device)


def carried(sizes: Tensor, index: int) -> int:
    return sizes.shape[1 + index] - 2


class TilePlan(NamedTuple):
    """The `triton` backend's: rows of int32, whose records are in csrc/tiles.h and links.h."""

    tiles: Tensor
    slots: Tensor
    query_links: Tensor
    key_links: Tensor
    members: Tensor  # lists of tokens, into which links point
    width_class: Tensor  # [tokens, 1] under FourPos
    sizes: Tensor  # carries `split`

    @classmethod
    def of(cls, grouping: Grouping) -> "TilePlan":
        made = grouping.tiles()
        return cls._make(
            [*(torch.from_numpy(made[n]) for n in cls._fields[:-1]), carrier((made["split"],))]
        )

    @property
    def split(self) -> int:
        """How many of the first tiles are parts of longer turns."""
        return carried(self.sizes, 0)

    def map(self, change: Callable[[Tensor], Tensor]) -> "TilePlan":
        rows = [change(x) for x in self[:-1]]
        return TilePlan._make([*rows, carrier((self.split,), rows[0].device)])

    def padded(
        self, added: Tensor, split: int, single: int, members: int, query_links: int, key_links: int
    ) -> "TilePlan":
        """With so many of each record, and the tokens `added` in tiles that have no partner."""
        own = self.split
        single_slots = torch.cat([self.slots[own * TILE :], torch.stack([added, added * 0], 1)])
        links = [extended(self.query_links, query_links, 0), extended(self.key_links, key_links, 0)]
        for side in links:  # a link's slot matters only among the split tiles, which stay in place
            side[:, 1].masked_fill_(side[:, 1] >= own * TILE, 2**31 - 1)
        slots = (
            extended(self.slots[: own * TILE], split * TILE, 0),
            extended(single_slots, single * TILE, 0),
        )
        classes = len(self.width_class)
        return TilePlan(
            torch.cat([extended(self.tiles[:own], split), extended(self.tiles[own:], single)]),
            torch.cat(slots),
            links[0],
            links[1],
            extended(self.members, members),
            extended(self.width_class, classes and classes + len(added)),
            carrier((split,), added.device),
        )


class BlockPlan(NamedTuple):
    """The `torch` backend's, whose records csrc/blocks.h declares."""

    blocks: Tensor
    members: Tensor
    width_class: Tensor
    buckets: list[list[int]]  # the host reads these to shape its calls


class Notes:
    """What has been worked out for one tensor of spans, kept for as long as that lives.

    A layout cannot hold it, since a compiled graph hands its operator the tensor alone.
    """

    _by_spans = WeakTensorKeyDictionary()

    def __init__(
        self, spans: Tensor, grouping: Grouping | None, blocks: BlockPlan | None = None
    ) -> None:
        self.grouping, self.blocks, self._version = grouping, blocks, version_of(spans)
        self.geometries: Any = None  # the torch backend's own
        self._by_spans[spans] = self

    @classmethod
    def on(cls, spans: Tensor) -> "Notes":
        known: Notes | None = cls._by_spans.get(spans)
        return known if known and known._version == version_of(spans) else cls(spans, None)


def group(columns: Mapping[str, NDArray[Any]], mask: Mask, fourpos: bool) -> Grouping:
    head, tail, sample, turn, is_role, padding = map(
        columns.get, ("head", "tail", "sample", "turn", "is_role", "padding_mask")
    )
    return Grouping(head, tail, sample, turn, is_role, padding, mask, fourpos)


def columns_of(spans: Tensor, padding: Tensor | None = None) -> dict[str, NDArray[Any]]:
    """The columns that give `spans` again, with more padding if wanted."""
    head, tail, sample, turn_role = spans.unbind(1)
    padding = sample < 0 if padding is None else padding | (sample < 0)
    return host_columns(
        1,
        head=head,
        tail=tail,
        sample=sample,
        turn=turn_role // 2,
        is_role=turn_role % 2,
        padding_mask=padding,
    )


def grouping_of(spans: Tensor, mask: Mask, fourpos: bool) -> Grouping:
    notes = Notes.on(spans)
    notes.grouping = notes.grouping or group(columns_of(spans), mask, fourpos)
    return notes.grouping


def blocks_of(spans: Tensor, mask: Mask, fourpos: bool) -> BlockPlan:
    notes = Notes.on(spans)
    if notes.blocks is None:
        made = grouping_of(spans, mask, fourpos).blocks()
        blocks, members, width_class = (
            torch.from_numpy(made[name]).to(spans.device, non_blocking=spans.is_cuda)
            for name in BlockPlan._fields[:-1]
        )
        notes.blocks = BlockPlan(blocks, members, width_class, made["buckets"].tolist())
    return notes.blocks


def extended(rows: Tensor, count: int, blank_column: int | None = None) -> Tensor:
    """Add rows of zeros, with -1 in the column that marks a record as blank."""
    added = rows.new_zeros(count - len(rows), rows.shape[1])
    if blank_column is not None:
        added[:, blank_column] = -1
    return torch.cat([rows, added])
