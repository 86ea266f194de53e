"""Spans and a mask, planned once per batch and shared by every layer."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lattice_attn import _planner
from lattice_attn.checks import check_choice, host_columns

TILE = _planner.TILE
MASKS = ("hierarchical", "adjacent", "interlace", "full")  # in the order of csrc/segments.h
POSITIONS = ("absmin", "fourpos")

Column = Tensor | NDArray[Any] | Sequence[Any]


class Plan(NamedTuple):
    """What the backends read: rows of int32, whose records are declared in csrc/."""

    spans: Tensor  # [tokens, 4]: head, tail, sample or -1 for padding, 2 * turn + is_role
    width_class: Tensor  # [tokens, 1] under FourPos
    members: Tensor  # lists of tokens, into which links and blocks point
    tiles: Tensor
    slots: Tensor
    query_links: Tensor
    key_links: Tensor
    blocks: Tensor
    buckets: Tensor  # stays on the host, which reads it to shape the torch backend's calls


class Capacity(NamedTuple):
    """Fixed sizes for every array of a layout, so that one graph serves many batches."""

    tokens: int
    radius: int
    widths: int
    split_tiles: int
    single_tiles: int
    members: int
    query_links: int
    key_links: int
    blocks: int
    buckets: int

    @classmethod
    def covering(cls, layouts: Iterable["Layout"], headroom: float = 1.0) -> "Capacity":
        """The least capacity that holds each of `layouts`, with all sizes times `headroom`."""
        layouts = list(layouts)
        if not layouts:
            raise ValueError("layouts is empty")
        if headroom < 1:
            raise ValueError(f"headroom must be at least 1, got {headroom}")
        tokens = max(layout.tokens for layout in layouts)
        if layouts[0].shape is None:
            tokens = math.ceil(tokens * headroom)
        needs = zip(*(layout._needs(tokens) for layout in layouts), strict=True)
        return cls(*(math.ceil(max(need) * headroom) for need in needs))._replace(tokens=tokens)


@dataclass(eq=False, repr=False)
class Layout:
    """Which token sees which, and how far apart they are. Build one with a class method."""

    plan: Plan
    widths: Tensor
    """The distinct span widths (`tail - head + 1`), ascending. They index a FourPos table."""
    radius: int
    """No visible pair is further apart."""
    split: int
    mask: str
    position: str
    shape: tuple[int, int] | None
    """`(batch, n)` for a padded layout, None for a packed one."""
    has_padding: bool

    @classmethod
    def from_spans(
        cls,
        head: Column,
        tail: Column,
        sample: Column | None = None,
        turn: Column | None = None,
        is_role: Column | None = None,
        mask: str = "hierarchical",
        position: str = "absmin",
    ) -> "Layout":
        """One entry per packed token, in any order. Spans are inclusive.

        `turn` counts from 0 within each sample. The layout lies on the device of `head`.
        """
        columns = host_columns(1, head=head, tail=tail, sample=sample, turn=turn, is_role=is_role)
        return cls._build(columns, mask, position, None, head)

    @classmethod
    def from_padded(
        cls,
        head: Column,
        tail: Column,
        padding_mask: Column | None = None,
        turn: Column | None = None,
        is_role: Column | None = None,
        mask: str = "hierarchical",
        position: str = "absmin",
    ) -> "Layout":
        """The same on `[batch, n]`, a sample a row. `padding_mask` is True at padding."""
        columns = host_columns(
            2, head=head, tail=tail, padding_mask=padding_mask, turn=turn, is_role=is_role
        )
        batch, n = columns["head"].shape
        columns["sample"] = np.arange(batch).repeat(n)
        return cls._build(columns, mask, position, (batch, n), head)

    @classmethod
    def sequence(
        cls, batch: int, n: int, padding_mask: Column | None = None, position: str = "absmin"
    ) -> "Layout":
        """Plain tokens, one position each: Transformer-XL's relative attention."""
        for name, size in (("batch", batch), ("n", n)):
            if not isinstance(size, int | np.integer) or size < 0:
                raise ValueError(f"{name} must be a whole number from 0 up, got {size!r}")
        if padding_mask is not None and (shape := tuple(np.shape(padding_mask))) != (batch, n):
            raise ValueError(f"padding_mask has shape {list(shape)} but must be [{batch}, {n}]")
        device = padding_mask.device if isinstance(padding_mask, Tensor) else None
        places = torch.arange(n, device=device).expand(batch, n)
        return cls.from_padded(places, places, padding_mask, position=position)

    @classmethod
    def _build(
        cls,
        columns: dict[str, NDArray[Any]],
        mask: str,
        position: str,
        shape: tuple[int, int] | None,
        head: Column,
    ) -> "Layout":
        check_choice("mask", mask, MASKS)
        check_choice("position", position, POSITIONS)
        get = columns.get
        planned = _planner.plan(
            get("head"),
            get("tail"),
            get("sample"),
            get("turn"),
            get("is_role"),
            get("padding_mask"),
            MASKS.index(mask),
            position == "fourpos",
        )
        layout = cls(
            Plan(*(torch.from_numpy(planned[name]) for name in Plan._fields)),
            torch.from_numpy(planned["widths"][:, 0].astype(np.int64)),
            planned["radius"],
            planned["split"],
            mask,
            position,
            shape,
            "padding_mask" in columns,
        )
        if isinstance(head, Tensor) and not head.is_cpu:
            return layout.to(head.device, non_blocking=head.is_cuda)
        return layout

    @property
    def tokens(self) -> int:
        """How many rows q, k and v have, padding included."""
        return self.plan.spans.shape[0]

    @property
    def device(self) -> torch.device:
        return self.plan.spans.device

    @property
    def padding(self) -> Tensor:
        """`[tokens]`, True at padding."""
        return self.plan.spans[:, 2] < 0

    @property
    def capacity(self) -> Capacity:
        """The sizes that this layout has now."""
        return self._needs(self.tokens)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Layout":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Layout":
        return self._map(Tensor.pin_memory)

    def with_padding(self, padding_mask: Tensor) -> "Layout":
        """The same spans planned again, less the tokens where `padding_mask` is True."""
        spans = self.plan.spans
        columns = host_columns(
            1,
            head=spans[:, 0],
            tail=spans[:, 1],
            sample=spans[:, 2],
            turn=spans[:, 3] // 2,
            is_role=spans[:, 3] % 2,
            padding_mask=padding_mask.flatten() | self.padding,
        )
        return self._build(columns, self.mask, self.position, self.shape, spans)

    def pad_to(self, capacity: Capacity) -> "Layout":
        """A copy with exactly these sizes. Added tokens are padding, and follow the real ones."""
        needs = self._needs(max(capacity.tokens, self.tokens))
        for name, need, room in zip(Capacity._fields, needs, capacity, strict=True):
            if need > room:
                raise ValueError(f"capacity.{name} is {room} but this layout needs {need}")
        if self.shape is not None and capacity.tokens != self.tokens:
            raise ValueError(
                f"capacity.tokens is {capacity.tokens} but this padded layout has {self.tokens}; "
                "pad every batch to one [batch, n] first"
            )
        plan, split, device = self.plan, self.split, self.device
        extra = torch.arange(self.tokens, capacity.tokens, dtype=torch.int32, device=device)
        single_slots = torch.cat([plan.slots[split * TILE :], torch.stack([extra, extra * 0], 1)])
        # A link's slot matters only among the split tiles, and those keep their places.
        links = [links.clone() for links in (plan.query_links, plan.key_links)]
        for side in links:
            side[:, 1].masked_fill_(side[:, 1] >= split * TILE, 2**31 - 1)
        padded = Plan(
            _extend(plan.spans, capacity.tokens, blank_column=2),
            _extend(plan.width_class, capacity.tokens if self.position == "fourpos" else 0),
            _extend(plan.members, capacity.members),
            torch.cat(
                [
                    _extend(plan.tiles[:split], capacity.split_tiles),
                    _extend(plan.tiles[split:], capacity.single_tiles),
                ]
            ),
            torch.cat(
                [
                    _extend(
                        plan.slots[: split * TILE], capacity.split_tiles * TILE, blank_column=0
                    ),
                    _extend(single_slots, capacity.single_tiles * TILE, blank_column=0),
                ]
            ),
            _extend(links[0], capacity.query_links, blank_column=0),
            _extend(links[1], capacity.key_links, blank_column=0),
            _extend(plan.blocks, capacity.blocks),
            _extend(plan.buckets, capacity.buckets),
        )
        spare_widths = self.widths[-1:].expand(capacity.widths - len(self.widths))
        return replace(
            self,
            plan=padded,
            widths=torch.cat([self.widths, spare_widths]),
            radius=capacity.radius,
            split=capacity.split_tiles,
            has_padding=True,
        )

    def copy_(self, other: "Layout", non_blocking: bool = False) -> "Layout":
        """Refill this layout's memory with `other`, padded to this one's capacity."""
        for name in ("mask", "position", "shape"):
            if getattr(other, name) != getattr(self, name):
                raise ValueError(
                    f"other has {name} {getattr(other, name)!r} but this layout has "
                    f"{getattr(self, name)!r}"
                )
        if not self.has_padding:
            raise ValueError("only a layout from pad_to can be refilled")
        if other.capacity != self.capacity:
            other = other.pad_to(self.capacity)
        for own, new in zip((*self.plan, self.widths), (*other.plan, other.widths), strict=True):
            own.copy_(new, non_blocking=non_blocking)
        return self

    def __repr__(self) -> str:
        size = f"shape={self.shape}" if self.shape else f"tokens={self.tokens}"
        return (
            f"Layout({size}, mask={self.mask!r}, position={self.position!r}, "
            f"radius={self.radius}, device='{self.device}')"
        )

    def _needs(self, tokens: int) -> Capacity:
        plan = self.plan
        single = len(plan.tiles) - self.split + math.ceil((tokens - self.tokens) / TILE)
        lists = plan.members, plan.query_links, plan.key_links, plan.blocks, plan.buckets
        return Capacity(tokens, self.radius, len(self.widths), self.split, single, *map(len, lists))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Layout":
        plan = Plan(*[*map(change, self.plan[:-1]), self.plan.buckets])
        return replace(self, plan=plan, widths=change(self.widths))


def _extend(rows: Tensor, count: int, blank_column: int | None = None) -> Tensor:
    """Add rows of zeros, with -1 in the column that marks a record as blank."""
    added = rows.new_zeros(count - len(rows), rows.shape[1])
    if blank_column is not None:
        added[:, blank_column] = -1
    return torch.cat([rows, added])


torch.export.register_dataclass(Layout, serialized_type_name="lattice_attn.Layout")
torch.utils._pytree._register_namedtuple(Plan, serialized_type_name="lattice_attn.Plan")
torch.serialization.add_safe_globals([Layout, Plan])
