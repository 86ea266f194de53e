"""The torch backend's unit of work: a few dense blocks of queries by keys, of one shape."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lattice_attn import dropout
from lattice_attn.call import Call
from lattice_attn.layout import Plan
from lattice_attn.reference import absmin

CPU_STEP_ELEMENTS = 1 << 19  # a step's tensors then stay in the cache
DEVICE_STEP_ELEMENTS = 1 << 25
KEPT_PAIRS = 256  # for each token, whose distances a layout keeps once they are worked out
SPARSE_WINDOW = 24  # with more table rows than this for each key, fetch one row for each pair
# The CPU compiles a bf16 product for each new shape, which only a large step repays.
CPU_BF16_PAIRS = 1 << 20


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

    def rows_of(self, table: Tensor) -> Tensor:
        """The part of a table, or of its gradient, that this bucket can reach."""
        rows = table[self.width_class] if table.ndim == 5 else table
        radius = table.shape[-3] // 2
        return rows[..., radius + self.lowest : radius + self.highest + 1, :, :]


class Side:
    """The queries or the keys of some blocks. A short block repeats its last token."""

    def __init__(self, plan: Plan, ranges: Tensor, size: int) -> None:
        lanes = torch.arange(size, device=ranges.device)
        start, count = ranges[:, :1], ranges[:, 1:]
        self.repeated = lanes >= count  # [blocks, size]
        places = (start + torch.minimum(lanes, count - 1)).flatten()
        self.tokens = plan.members[:, 0].index_select(0, places).long()

    def take(self, rows: Tensor) -> Tensor:
        """`[tokens, ...]` to `[blocks, size, ...]`."""
        return rows.index_select(0, self.tokens).unflatten(0, self.repeated.shape)

    def take_heads(self, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`[tokens, heads, dim]` to `[heads, blocks, size, dim]`."""
        taken = self.take(rows).permute(2, 0, 1, 3)
        return taken.new_empty(taken.shape, dtype=dtype).copy_(taken)

    def add_to(self, rows: Tensor, values: Tensor) -> None:
        rows.index_add_(0, self.tokens, _by_token(values, rows.dtype))

    def write_to(self, rows: Tensor, values: Tensor) -> None:
        rows[self.tokens] = values.flatten(1, 2).transpose(0, 1).to(rows.dtype)


class Geometry:
    """What a step takes from the layout alone, so that all layers and both passes can share it."""

    def __init__(self, plan: Plan, bucket: Bucket, blocks: Tensor) -> None:
        self.queries = Side(plan, blocks[:, :2], bucket.queries)
        self.keys = Side(plan, blocks[:, 2:], bucket.keys)
        self.hidden = torch.where(self.keys.repeated[:, None], -torch.inf, 0.0)
        q_head, q_tail = self.queries.take(plan.spans)[:, :, None, :2].movedim(-1, 0).contiguous()
        k_head, k_tail = self.keys.take(plan.spans)[:, None, :, :2].movedim(-1, 0).contiguous()
        if len(plan.width_class):
            offset = self.keys.take(plan.width_class).mT * (bucket.highest - bucket.lowest + 1)
            distance = q_head + (offset - k_head)
        else:
            distance = absmin(q_head, q_tail, k_head, k_tail)
        self.column = distance.sub_(bucket.lowest).long()  # each pair's row of the window


class Geometries:
    """Those of one layout, kept for as long as it lives, up to a size linear in its tokens."""

    _by_spans = WeakTensorKeyDictionary()

    def __init__(self, version: int, room: int) -> None:
        self._version, self._room = version, room
        self._kept: dict[tuple[int, int], Geometry] = {}

    @classmethod
    def of(cls, plan: Plan) -> "Geometries":
        spans = plan.spans
        if spans.is_inference():  # it has no version to show that it was refilled
            return cls(0, 0)
        known = cls._by_spans.get(spans)
        if known is None or known._version != spans._version:
            known = cls._by_spans[spans] = cls(spans._version, KEPT_PAIRS * len(spans))
        return known

    def get(self, plan: Plan, bucket: Bucket, start: int, stop: int) -> Geometry:
        if (geometry := self._kept.get((start, stop))) is None:
            geometry = Geometry(plan, bucket, plan.blocks[start:stop])
            if geometry.column.numel() <= self._room:
                self._room -= geometry.column.numel()
                self._kept[start, stop] = geometry
        return geometry


class Step:
    """Operands are `[heads, blocks, size, dim]`, and scores `[heads, blocks, queries, keys]`."""

    def __init__(
        self,
        call: Call,
        bucket: Bucket,
        geometry: Geometry,
        window: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self.call, self.bucket, self.window, self.dtype = call, bucket, window, dtype
        self.queries, self.keys = geometry.queries, geometry.keys
        self._column, self._hidden = geometry.column, geometry.hidden
        q = self.queries.take_heads(call.q, dtype)
        self.content_q, self.position_q = (
            q if bias is None else q + bias[:, None, None].to(dtype)
            for bias in (call.content_bias, call.position_bias)
        )
        self.k, self.v = self.keys.take_heads(call.k, dtype), self.keys.take_heads(call.v, dtype)
        self.shape = (*q.shape[:3], bucket.keys)

    def scores(self) -> Tensor:
        q, window, scale = self.position_q, self.window, self.call.scale
        if window is None:
            scores = q.new_zeros(self.shape)
        elif _is_sparse(self.bucket, window):
            scores = (q[..., None, :] * window[:, self._column]).sum(-1)
        else:
            by_row = (q.flatten(1, 2) @ window.mT).unflatten(1, q.shape[1:3])
            scores = by_row.gather(3, self._column.expand(self.shape))
        scores.flatten(0, 1).baddbmm_(
            self.content_q.flatten(0, 1), self.k.flatten(0, 1).mT, beta=scale, alpha=scale
        )
        return scores.to(self.call.exact_dtype).add_(self._hidden)

    def kept(self) -> Tensor | None:
        """1 where a pair survives dropout, 0 elsewhere."""
        if (noise := self.call.noise) is None:
            return None
        query_noise = self.queries.take(noise)[..., 0].permute(2, 0, 1).contiguous()
        key_noise = self.keys.take(noise)[..., 1].permute(2, 0, 1).contiguous()
        return dropout.kept(query_noise, key_noise, self.call.dropout_p, self.call.exact_dtype)

    def position_backward(self, d_scores: Tensor, d_table: Tensor) -> Tensor:
        """Add to the table's gradient, and return that of the position query."""
        q, window = self.position_q, self.window
        assert window is not None
        if _is_sparse(self.bucket, window):
            by_pair = (d_scores[..., None] * q[..., None, :]).flatten(1, 3).to(d_table.dtype)
            d_window = d_table.new_zeros(window.shape).index_add_(
                1, self._column.flatten(), by_pair
            )
            d_query = (d_scores[..., None] * window[:, self._column]).sum(-2)
        else:
            by_row = d_scores.new_zeros(*q.shape[:3], window.shape[1])
            by_row = by_row.scatter_add_(3, self._column.expand(self.shape), d_scores).flatten(1, 2)
            d_window, d_query = by_row.mT @ q.flatten(1, 2), (by_row @ window).view_as(q)
        rows = self.bucket.rows_of(d_table)
        rows += d_window.transpose(0, 1).view_as(rows)
        return d_query


def steps(call: Call, crossing: bool) -> Iterator[Step]:
    """The steps within turns, or those across them. Short turns come first."""
    q, (_, heads, dim) = call.q, call.q.shape
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            'backend "torch" shapes its calls to each layout, so a CUDA graph cannot hold it; '
            'use backend "triton"'
        )
    geometries = Geometries.of(call.plan)
    budget = CPU_STEP_ELEMENTS if q.is_cpu else DEVICE_STEP_ELEMENTS
    for bucket in map(Bucket._make, reversed(call.plan.buckets.tolist())):
        if bucket.start == bucket.stop or bucket.crossing != crossing:
            continue
        dtype = _product_dtype(
            call, (bucket.stop - bucket.start) * heads * bucket.queries * bucket.keys
        )
        window, width = None, max(bucket.keys, dim)
        if call.table is not None:
            window = (
                bucket.rows_of(call.table).flatten(0, -3).transpose(0, 1).to(dtype).contiguous()
            )
            width = bucket.keys * dim if _is_sparse(bucket, window) else max(width, window.shape[1])
        per_block = heads * max(bucket.queries * width, bucket.keys * dim)
        count = max(budget // per_block, 1)
        for start in range(bucket.start, bucket.stop, count):
            geometry = geometries.get(call.plan, bucket, start, min(start + count, bucket.stop))
            yield Step(call, bucket, geometry, window, dtype)


def _product_dtype(call: Call, pairs: int) -> torch.dtype:
    pays = call.q.is_cuda or (call.q.is_cpu and cpu_has_bf16() and pairs >= CPU_BF16_PAIRS)
    return torch.bfloat16 if call.q.dtype == torch.bfloat16 and pays else call.exact_dtype


@cache
def cpu_has_bf16() -> bool:
    """Whether the processor multiplies in bfloat16 itself."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _is_sparse(bucket: Bucket, window: Tensor) -> bool:
    return window.shape[1] > SPARSE_WINDOW * bucket.keys


def _by_token(values: Tensor, dtype: torch.dtype) -> Tensor:
    moved = values.flatten(1, 2).transpose(0, 1)
    return moved.new_empty(moved.shape, dtype=dtype).copy_(moved)
