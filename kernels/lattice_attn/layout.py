"""Spans and a mask, checked and grouped once for a batch, and shared by every layer."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lattice_attn._planner import TILE
from lattice_attn.checks import check_choice, host_columns
from lattice_attn.masks import MASKS, Mask
from lattice_attn.plans import (
    BlockPlan,
    Notes,
    TilePlan,
    blocks_of,
    carried,
    carrier,
    columns_of,
    extended,
    group,
    grouping_of,
)
from lattice_attn.torch_private import let_export_save, uncompiled

POSITIONS = ("absmin", "fourpos")

Column = Tensor | NDArray[Any] | Sequence[Any]
Window = int | tuple[int | None, int | None] | None


class Capacity(NamedTuple):
    """Fixed sizes for every array of a layout, so that one graph serves many batches."""

    tokens: int
    radius: int
    widest: int
    widths: int
    split_tiles: int
    single_tiles: int
    members: int
    query_links: int
    key_links: int

    @classmethod
    def covering(
        cls, layouts: Iterable["Layout"], headroom: float = 1.0, tokens: int | None = None
    ) -> "Capacity":
        """The least capacity that holds each of `layouts`, with all sizes times `headroom`.

        `tokens` fixes that one size.
        """
        layouts = list(layouts)
        if not layouts:
            raise ValueError("layouts is empty")
        if headroom < 1:
            raise ValueError(f"headroom must be at least 1, got {headroom}")
        if tokens is None:
            most = max(layout.tokens for layout in layouts)
            tokens = math.ceil(most * headroom) if layouts[0].shape is None else most
        needs = zip(*(layout._needs(tokens) for layout in layouts), strict=True)
        return cls(*(math.ceil(max(need) * headroom) for need in needs))._replace(tokens=tokens)


@dataclass(eq=False, repr=False)
class Layout:
    """Which token sees which, and how far apart they are. Build one with a class method."""

    spans: Tensor
    """`[tokens, 4]` of int32, in the columns of `masks.Spans`."""
    widths: Tensor
    """The distinct span widths (`tail - head + 1`), ascending. They index a FourPos table."""
    sizes: Tensor
    """Carries `radius`, `widest` and any `shape`."""
    mask: Mask
    position: str
    has_padding: bool
    is_refillable: bool = False
    tiles: TilePlan | None = None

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
        *,
        causal: bool = False,
        window: Window = None,
        max_distance: int | None = None,
    ) -> "Layout":
        """One entry per packed token, in any order. Spans are inclusive.

        `turn` counts from 0 within each sample. The layout lies on the device of `head`.

        Args:
            causal: i sees j only if `tail_j <= tail_i`.
            window: `(before, after)`, or one number for both. i sees j only if
                `head_i - before <= head_j <= head_i + after`.
            max_distance: distances are clipped to it, so `radius` is at most this.
        """
        columns = host_columns(1, head=head, tail=tail, sample=sample, turn=turn, is_role=is_role)
        return cls._build(
            columns, Mask.of(mask, causal, window, max_distance), position, None, head
        )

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
        *,
        causal: bool = False,
        window: Window = None,
        max_distance: int | None = None,
    ) -> "Layout":
        """The same on `[batch, n]`, a sample a row. `padding_mask` is True at padding."""
        columns = host_columns(
            2, head=head, tail=tail, padding_mask=padding_mask, turn=turn, is_role=is_role
        )
        batch, n = columns["head"].shape
        columns["sample"] = np.arange(batch).repeat(n)
        return cls._build(
            columns, Mask.of(mask, causal, window, max_distance), position, (batch, n), head
        )

    @classmethod
    def sequence(
        cls,
        batch: int,
        n: int,
        padding_mask: Column | None = None,
        position: str = "absmin",
        *,
        causal: bool = False,
        window: Window = None,
        max_distance: int | None = None,
    ) -> "Layout":
        """Plain tokens, one position each: Transformer-XL's relative attention."""
        for name, size in (("batch", batch), ("n", n)):
            if not isinstance(size, int | np.integer) or size < 0:
                raise ValueError(f"{name} must be a whole number from 0 up, got {size!r}")
        if padding_mask is not None and (shape := tuple(np.shape(padding_mask))) != (batch, n):
            raise ValueError(f"padding_mask has shape {list(shape)} but must be [{batch}, {n}]")
        device = padding_mask.device if isinstance(padding_mask, Tensor) else None
        places = torch.arange(n, device=device).expand(batch, n)
        return cls.from_padded(
            places,
            places,
            padding_mask,
            position=position,
            causal=causal,
            window=window,
            max_distance=max_distance,
        )

    @classmethod
    def _build(
        cls,
        columns: dict[str, NDArray[Any]],
        mask: Mask,
        position: str,
        shape: tuple[int, int] | None,
        head: Column,
    ) -> "Layout":
        check_choice("position", position, POSITIONS)
        if mask.by_turn and "turn" in columns and "is_role" not in columns:
            raise ValueError(
                f"turn is given without is_role, and under {mask.describe()} turns see each other "
                'only through role tokens. Pass is_role, or mask="full". To keep the turns apart, '
                "pass an is_role that is False everywhere"
            )
        grouping = group(columns, mask, position == "fourpos")
        spans, widths = torch.from_numpy(grouping.spans), grouping.widths
        Notes(spans, grouping)
        sizes = carrier((grouping.radius, widths[-1], *(shape or ())))
        on_host = torch.from_numpy(np.array(widths, np.int64))
        layout = cls(spans, on_host, sizes, mask, position, "padding_mask" in columns)
        if isinstance(head, Tensor) and not head.is_cpu:
            return layout.to(head.device, non_blocking=head.is_cuda)
        return layout

    @property
    def tokens(self) -> int:
        """How many rows q, k and v have, padding included."""
        return self.spans.shape[0]

    @property
    def radius(self) -> int:
        """No visible pair has a greater distance."""
        return carried(self.sizes, 0)

    @property
    def widest(self) -> int:
        """No span is wider."""
        return carried(self.sizes, 1)

    @property
    def shape(self) -> tuple[int, int] | None:
        """`(batch, n)` for a padded layout, None for a packed one."""
        return (carried(self.sizes, 2), carried(self.sizes, 3)) if self.sizes.ndim > 3 else None

    @property
    def device(self) -> torch.device:
        return self.spans.device

    @property
    def padding(self) -> Tensor:
        """`[tokens]`, True at padding."""
        return self.spans[:, 2] < 0

    @property
    def capacity(self) -> Capacity:
        """The sizes that this layout has now."""
        return self._needs(self.tokens)

    def plan_for(self, backend: str) -> "Layout":
        """Make that backend's plan now, as in a data-loader worker, and not at its first call."""
        check_choice("backend", backend, ("triton", "torch"))
        if backend == "triton":
            self.tile_plan()
        else:
            blocks_of(self.spans, self.mask, self.position == "fourpos")
        return self

    def tile_plan(self) -> TilePlan:
        if self.tiles is None:
            self.tiles = self._planned_tiles()
        return self.tiles

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Layout":
        if torch.device(device).type == "cuda":
            self.tile_plan()  # a compiled graph could not make it
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Layout":
        self.tile_plan()
        return self._map(Tensor.pin_memory)

    def with_padding(self, padding_mask: Tensor) -> "Layout":
        """The same spans, less the tokens where `padding_mask` is True."""
        columns = columns_of(self.spans, padding_mask.flatten())
        return self._build(columns, self.mask, self.position, self.shape, self.spans)

    def without_padding(self) -> tuple["Layout", Tensor]:
        """A packed layout of the real tokens alone, and their numbers in this one."""
        on_host = torch.from_numpy(
            grouping_of(self.spans, self.mask, self.position == "fourpos").spans
        )
        kept = (on_host[:, 2] >= 0).nonzero()[:, 0]
        columns = columns_of(on_host[kept])
        del columns["padding_mask"]
        return self._build(columns, self.mask, self.position, None, self.spans), kept.to(
            self.device, non_blocking=self.spans.is_cuda
        )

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
        added = torch.arange(self.tokens, capacity.tokens, dtype=torch.int32, device=self.device)
        spare_widths = self.widths[-1:].expand(capacity.widths - len(self.widths))
        return replace(
            self,
            spans=extended(self.spans, capacity.tokens, blank_column=2),
            widths=torch.cat([self.widths, spare_widths]),
            sizes=carrier((capacity.radius, capacity.widest, *(self.shape or ())), self.device),
            has_padding=True,
            is_refillable=True,
            tiles=self.tile_plan().padded(added, *capacity[4:]),
        )

    def copy_(self, other: "Layout", non_blocking: bool = False) -> "Layout":
        """Refill this layout's memory with `other`, padded to this one's capacity."""
        if (other.mask, other.position, other.shape) != (self.mask, self.position, self.shape):
            raise ValueError(f"other is {other}, which cannot refill {self}")
        if not self.is_refillable:
            raise ValueError("only a layout from pad_to can be refilled")
        if other.capacity != self.capacity:
            other = other.pad_to(self.capacity)
        own, new = ((x.spans, x.widths, *x.tile_plan()[:-1]) for x in (self, other))
        for target, source in zip(own, new, strict=True):
            target.copy_(source, non_blocking=non_blocking)
        Notes(self.spans, None)
        return self

    def __repr__(self) -> str:
        size = f"shape={self.shape}" if self.shape else f"tokens={self.tokens}"
        return (
            f"Layout({size}, {self.mask.describe()}, position={self.position!r}, "
            f"radius={self.radius}, device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        sizes = tuple(size - 2 for size in self.sizes.shape[1:])
        return vars(self) | {"sizes": sizes, "blocks": Notes.on(self.spans).blocks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrated(state) if "plan" in state else dict(state)
        Notes(state["spans"], None, state.pop("blocks"))
        vars(self).update(state, sizes=carrier(state["sizes"], state["spans"].device))

    @uncompiled
    def _planned_tiles(self) -> TilePlan:
        plan = TilePlan.of(grouping_of(self.spans, self.mask, self.position == "fourpos"))
        return plan if self.spans.is_cpu else plan.map(lambda rows: rows.to(self.device))

    def _needs(self, tokens: int) -> Capacity:
        plan = self.tile_plan()
        single = len(plan.tiles) - plan.split + math.ceil((tokens - self.tokens) / TILE)
        lists = map(len, (plan.members, plan.query_links, plan.key_links))
        return Capacity(
            tokens, self.radius, self.widest, len(self.widths), plan.split, single, *lists
        )

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Layout":
        spans = change(self.spans)
        if spans is self.spans:
            return self
        Notes(spans, Notes.on(self.spans).grouping)
        return replace(
            self,
            spans=spans,
            widths=change(self.widths),
            sizes=carrier((self.radius, self.widest, *(self.shape or ())), spans.device),
            tiles=self.tiles and self.tiles.map(change),
        )


def check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")


class Plan(tuple[Tensor, ...]):
    """What a layout held when version 0.1.0 pickled it. The first tensor is the spans."""

    def __new__(cls, *tensors: Tensor) -> "Plan":
        return super().__new__(cls, tensors)


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    columns = columns_of(state["plan"][0])
    new = Layout._build(
        columns, MASKS[state["mask"]], state["position"], state["shape"], state["plan"][0]
    )
    sizes = state["radius"], new.widest, *(state["shape"] or ())
    kept = {name: state[name] for name in ("widths", "has_padding")}
    return new.__getstate__() | kept | {"sizes": sizes, "is_refillable": state["has_padding"]}


torch.export.register_dataclass(Layout, serialized_type_name="lattice_attn.Layout")
let_export_save(TilePlan)
let_export_save(Mask)
torch.serialization.add_safe_globals([Layout, Mask, TilePlan, BlockPlan, Plan])
