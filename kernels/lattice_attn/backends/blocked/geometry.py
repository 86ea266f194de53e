"""What the torch backend takes from a layout alone: each block's tokens, mask and distances."""

import copy
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lattice_attn.backends.contract import Call
from lattice_attn.backends.reference import absmin
from lattice_attn.masks import Spans
from lattice_attn.plans import BlockPlan, Notes, blocks_of

HIDDEN = -1e30  # finite, since all of a token's links may be hidden
LOOKUPS = 4  # a table of distances pays when each entry is read so often
KEPT_PAIRS = 256  # for each token, whose distances a layout keeps once they are worked out


class Bucket(NamedTuple):
    """The record of csrc/blocks.h."""

    start: int
    stop: int
    queries: int
    keys: int
    lowest: int
    highest: int
    width_class: int
    crossing: int

    @property
    def distances(self) -> int:
        return self.highest - self.lowest + 1

    @property
    def is_part(self) -> bool:
        """Whether its queries are only some of a turn's."""
        return not self.crossing and self.queries < self.keys

    def rows_of(self, table: Tensor) -> Tensor:
        """The part of a table, or of its gradient, that this bucket can reach."""
        rows = table[self.width_class] if table.ndim == 5 else table
        radius = table.shape[-3] // 2
        return rows[..., radius + self.lowest : radius + self.highest + 1, :, :]


class HeadRows(NamedTuple):
    """`[tokens, heads, ...]` as a row for each head, so that one gather also puts heads first."""

    rows: Tensor
    heads: int
    per_token: int  # more than `heads` in a slice of fused QKV

    @classmethod
    def of(cls, x: Tensor) -> "HeadRows":
        tokens, heads, dim = x.shape[0], x.shape[1], x.shape[-1]
        if x.is_contiguous() or x.stride()[1:] != (dim, 1) or x.stride(0) % dim:
            return cls(x.flatten(0, 1), heads, heads)
        per_token = x.stride(0) // dim
        rows = (tokens - 1) * per_token + heads
        return cls(x.as_strided((rows, dim), (dim, 1)), heads, per_token)


class Side:
    """The queries or the keys of some blocks. A short block repeats its last token."""

    def __init__(self, plan: BlockPlan, ranges: Tensor, size: int) -> None:
        lanes = torch.arange(size, device=ranges.device)
        start, count = ranges[:, :1], ranges[:, 1:]
        self.repeated = lanes >= count  # [blocks, size]
        places = start + torch.minimum(lanes, count - 1).clamp_(min=0)
        self._tokens = plan.members[:, 0].index_select(0, places.flatten()).long()
        self._indices: dict[tuple[range, int], Tensor] = {}
        self._heads: range | None = None

    def of_heads(self, heads: range) -> "Side":
        """The same tokens, with only these heads read and written."""
        side = copy.copy(self)
        side._heads = heads
        return side

    def facts(self, by_token: Tensor) -> Tensor:
        """`[tokens, fields]` to `[fields, blocks, size]`."""
        return by_token.index_select(0, self._tokens).T.contiguous().view(-1, *self.repeated.shape)

    def take(self, x: HeadRows) -> Tensor:
        """`[heads * blocks, size, ...]`, in new memory."""
        taken = x.rows.index_select(0, self._index(x))
        return taken.view(-1, self.repeated.shape[1], *taken.shape[1:])

    def once(self, values: Tensor) -> Tensor:
        """Zero the repeats in `[heads * blocks, size, n]`, so that each token counts once."""
        values.view(-1, *self.repeated.shape, values.shape[2]).mul_(self._real.to(values.dtype))
        return values

    @cached_property
    def _real(self) -> Tensor:
        return torch.where(self.repeated[..., None], 0.0, 1.0)

    def add_to(self, x: HeadRows, values: Tensor) -> None:
        x.rows.index_add_(0, self._index(x), values.flatten(0, 1).to(x.rows.dtype))

    def write_to(self, x: HeadRows, values: Tensor) -> None:
        x.rows.index_copy_(0, self._index(x), values.flatten(0, 1))

    def _index(self, x: HeadRows) -> Tensor:
        own = self._heads or range(x.heads)
        if (index := self._indices.get(key := (own, x.per_token))) is None:
            heads = torch.arange(own.start, own.stop, device=self._tokens.device)[:, None]
            index = self._indices[key] = heads.add(self._tokens, alpha=x.per_token).flatten()
        return index


class Geometry:
    """Some blocks of one bucket, filled up to `count` by copies of the last that have no query."""

    def __init__(
        self, call: Call, plan: BlockPlan, bucket: Bucket, blocks: Tensor, count: int
    ) -> None:
        if (given := len(blocks)) < count:
            blocks = torch.cat([blocks, blocks[-1:].expand(count - given, -1)])
            blocks[given:, 1] = 0
        self._width_class = plan.width_class
        self.queries = Side(plan, blocks[:, :2], bucket.queries)
        self.keys = Side(plan, blocks[:, 2:], bucket.keys)
        self.hidden = torch.where(self.keys.repeated[:, None], -torch.inf, 0.0)
        if call.mask.is_narrowed:
            self.hidden = self.hidden.where(call.mask.is_in_reach(*self._spans(call)), HIDDEN)
        self._columns: Tensor | None = None
        self.key_widths: int | None = None
        """How many of a FourPos table's key widths it needs. A device is not waited for to say."""
        if call.fourpos and call.spans.is_cpu:
            self.key_widths = int(self.keys.facts(plan.width_class).max()) + 1

    def columns(self, call: Call, bucket: Bucket) -> Tensor:
        """`[blocks * queries, keys]`: each pair's row in the bucket's window of the table."""
        if self._columns is None:
            self._columns = self._find_columns(call, bucket).flatten(0, 1).long()
        return self._columns

    def _spans(self, call: Call) -> tuple[Spans, Spans]:
        """`[blocks, queries, 1]` and `[blocks, 1, keys]`."""
        queries, keys = self.queries.facts(call.spans), self.keys.facts(call.spans)
        return Spans(*queries[:, :, :, None]), Spans(*keys[:, :, None])

    def _find_columns(self, call: Call, bucket: Bucket) -> Tensor:
        (q_head, q_tail, *_), (k_head, k_tail, *_) = self._spans(call)
        is_cut = call.mask.clips or call.mask.has_window  # the window then lacks some distances

        def column_of(distance: Tensor) -> Tensor:
            distance = distance.clamp_(bucket.lowest, bucket.highest) if is_cut else distance
            return distance.sub_(bucket.lowest)

        if call.fourpos:
            offset = self.keys.facts(self._width_class)[0, :, None] * bucket.distances
            return column_of(q_head - k_head).add_(offset)
        q_extent, k_extent = q_tail - q_head, k_tail - k_head
        if call.spans.is_cpu:  # elsewhere, reading the widest span would wait for the device
            widths = int(max(q_extent.max(), k_extent.max())) + 1
            if widths == 1:
                return column_of(q_head - k_head)
            if not is_cut and widths**2 * bucket.distances * LOOKUPS < q_head.numel() * bucket.keys:
                by_query = q_extent * (widths * bucket.distances) + (q_head - bucket.lowest)
                index = by_query + (k_extent * bucket.distances - k_head)
                return _all_columns(bucket, widths).index_select(0, index.view(-1)).view_as(index)
        return column_of(absmin(q_head, q_tail, k_head, k_tail))


def _all_columns(bucket: Bucket, widths: int) -> Tensor:
    """By query width, key width and head minus head, which are all that AbsMin depends on."""
    extent = torch.arange(widths, device="cpu")[:, None]
    head = torch.arange(bucket.lowest, bucket.highest + 1, device="cpu")
    return absmin(head, head + extent[:, None], 0 * head, extent).sub_(bucket.lowest).view(-1)


class Geometries:
    """Those of one layout, kept for as long as it lives, up to a size linear in its tokens."""

    def __init__(self, plan: BlockPlan, room: int) -> None:
        self._plan, self._room = plan, room
        self.buckets = list(map(Bucket._make, reversed(plan.buckets)))
        self._kept: dict[tuple[int, ...], Geometry] = {}

    @classmethod
    def of(cls, call: Call) -> "Geometries":
        notes = Notes.on(call.spans)
        if notes.geometries is None:
            plan = blocks_of(call.spans, call.mask, call.fourpos)
            notes.geometries = cls(plan, KEPT_PAIRS * len(call.spans))
        return notes.geometries

    def get(self, call: Call, bucket: Bucket, start: int, stop: int, count: int) -> Geometry:
        key = start, stop, count, bucket.queries, bucket.keys
        if (geometry := self._kept.get(key)) is None:
            geometry = Geometry(call, self._plan, bucket, self._plan.blocks[start:stop], count)
            if (pairs := count * bucket.queries * bucket.keys) <= self._room:
                self._room -= pairs
                self._kept[key] = geometry
        return geometry
