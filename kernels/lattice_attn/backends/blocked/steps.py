"""The torch backend's unit of work: a few dense blocks of queries by keys, of one shape."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lattice_attn.backends import dropout
from lattice_attn.backends.blocked import cpu
from lattice_attn.backends.blocked.geometry import (
    KEPT_PAIRS,
    Bucket,
    Geometries,
    Geometry,
    HeadRows,
)
from lattice_attn.backends.contract import Call

CPU_STEP_ELEMENTS = 1 << 20  # a step's tensors then stay in the cache
DEVICE_STEP_ELEMENTS = 1 << 25
HELD_ELEMENTS = 1 << 20  # with no more in q, the backward pass need not gather again
SPARSE_WINDOW = 24  # with more table rows than this for each key, fetch one row for each pair
CPU_BF16_PAIRS = 1 << 16  # a smaller bucket multiplies faster in fp32


class Rows(NamedTuple):
    q: HeadRows
    k: HeadRows
    v: HeadRows


class Steps:
    """The steps of one call."""

    def __init__(self, call: Call) -> None:
        if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                'backend "torch" shapes its calls to each layout, so a CUDA graph cannot hold it; '
                'use backend "triton"'
            )
        self.call, self._geometries = call, Geometries.of(call)
        self.inputs = Rows(*map(HeadRows.of, (call.q, call.k, call.v)))
        self.buckets = self._geometries.buckets
        self.has_links = any(bucket.crossing for bucket in self.buckets)
        pairs = sum((b.stop - b.start) * b.queries * b.keys for b in self.buckets)
        small = call.q.numel() <= HELD_ELEMENTS and pairs <= KEPT_PAIRS * call.q.shape[0]
        self.are_held = small and call.for_backward
        """Whether each step, with the operands that it has gathered, is handed out again."""
        self._held = {x: list(self._all(x)) for x in (False, True)} if self.are_held else {}

    def within_turns(self) -> Iterable["Step"]:
        """Short turns come first."""
        return self._held[False] if self.are_held else self._all(False)

    def across_turns(self) -> Iterable["Step"]:
        return self._held[True] if self.are_held else self._all(True)

    def _all(self, crossing: bool) -> Iterator["Step"]:
        return (step for b in self.buckets if b.crossing == crossing for step in self._of(b))

    def _of(self, bucket: Bucket) -> Iterator["Step"]:
        call, (_, heads, dim) = self.call, self.call.q.shape
        dtype = self._product_dtype(bucket)
        fit = cpu.on_ladder if call.q.is_cpu and dtype == torch.bfloat16 else int
        lanes = bucket.keys + (self.has_links and not bucket.crossing)  # one stands for the links
        bucket = bucket._replace(queries=fit(bucket.queries), keys=fit(lanes))
        window, width = None, max(bucket.keys, dim)
        if call.table is not None:
            window = bucket.rows_of(call.table).flatten(0, -3).transpose(0, 1)
            window = window.to(dtype, copy=self.are_held)  # a compiler may reuse the table's memory
            if (size := fit(window.shape[1])) > window.shape[1]:
                window = F.pad(window, (0, 0, 0, size - window.shape[1]))
            width = max(width, size)
            if _is_sparse(bucket, window):
                window, width = window.contiguous(), bucket.keys * dim
        budget = CPU_STEP_ELEMENTS if call.q.is_cpu else DEVICE_STEP_ELEMENTS
        # Where even one block is too large, as in a long turn, its heads are taken a few at a time.
        room = max(budget // max(bucket.queries * width, bucket.keys * dim), 1)
        most = fit(max(room // heads, 1))
        for start in range(bucket.start, bucket.stop, most):
            stop = min(start + most, bucket.stop)
            geometry = self._geometries.get(call, bucket, start, stop, fit(stop - start))
            reached = window
            if window is not None and geometry.key_widths:  # wide words are rare
                reached = window[:, : fit(geometry.key_widths * bucket.distances)]
            for first in range(0, heads, room):
                yield Step(
                    self, bucket, geometry, reached, dtype, range(first, min(first + room, heads))
                )

    def _product_dtype(self, bucket: Bucket) -> torch.dtype:
        q = self.call.q
        pairs = (bucket.stop - bucket.start) * q.shape[1] * bucket.queries * bucket.keys
        pays = q.is_cuda or (q.is_cpu and cpu.has_bf16() and pairs >= CPU_BF16_PAIRS)
        return q.dtype if q.dtype == torch.bfloat16 and pays else self.call.exact_dtype


class Step:
    """Operands are `[heads * blocks, size, dim]`, and are gathered when first asked for."""

    def __init__(
        self,
        source: Steps,
        bucket: Bucket,
        geometry: Geometry,
        window: Tensor | None,
        dtype: torch.dtype,
        heads: range,
    ) -> None:
        self._inputs, self._window, self._geometry = source.inputs, window, geometry
        self.call, self.bucket, self.dtype = source.call, bucket, dtype
        self.queries, self.keys = geometry.queries, geometry.keys
        self._heads, self.heads = len(heads), slice(heads.start, heads.stop)
        if len(heads) < source.inputs.q.heads:
            self.queries, self.keys = self.queries.of_heads(heads), self.keys.of_heads(heads)
            self._window = None if window is None else window[self.heads]
        self.has_link_lane = source.has_links and not bucket.crossing
        self.shape = (self._heads * geometry.hidden.shape[0], bucket.queries, bucket.keys)

    @cached_property
    def k(self) -> Tensor:
        return self.keys.take(self._inputs.k).to(self.dtype)

    @cached_property
    def v(self) -> Tensor:
        return self.keys.take(self._inputs.v).to(self.dtype)

    @property
    def content_q(self) -> Tensor:
        return self._biased_queries[0]

    @property
    def _position_q(self) -> Tensor:
        """By head."""
        return self._biased_queries[1]

    def by_head(self, x: Tensor) -> Tensor:
        """`[heads * blocks, size, n]` to `[heads, blocks * size, n]`."""
        return x.view(self._heads, -1, x.shape[-1])

    def scores(self) -> Tensor:
        """`[heads * blocks, queries, keys]`, vanishing at a repeated or hidden key."""
        scores, scale = self._position_scores(), self.call.scale
        scores = scores.baddbmm_(self.content_q, self.k.mT, beta=scale, alpha=scale)
        scores = scores.to(self.call.exact_dtype)
        scores.view(self._heads, -1, *self.shape[1:]).add_(self._geometry.hidden)
        return scores

    def dropped(self, by_pair: Tensor) -> Tensor:
        """Weights after dropout, or their gradient before it."""
        return by_pair if self.call.noise is None else by_pair * self._dropout_gains

    def position_backward(self, d_scores: Tensor, d_table: Tensor) -> Tensor:
        """Add to the table's gradient, and return that of the position query, by head."""
        q, window, d_scores = self._position_q, self._window, self.by_head(d_scores)
        assert window is not None
        if _is_sparse(self.bucket, window):
            by_pair = (d_scores[..., None] * q[:, :, None]).flatten(0, 2).to(d_table.dtype)
            d_window = d_table.new_zeros(window.shape)
            d_window.flatten(0, 1).index_add_(0, self._window_index, by_pair)
            d_query = self._pair_rows().mul_(d_scores[..., None]).sum(2)
        else:
            by_row = q.new_zeros(*q.shape[:2], window.shape[1])
            by_row.scatter_add_(2, self._columns(), d_scores)
            d_window, d_query = by_row.mT.bmm(q), by_row.bmm(window)
        rows = self.bucket.rows_of(d_table)[: self._geometry.key_widths, ..., self.heads, :]
        rows += d_window[:, : rows.shape[:-2].numel()].transpose(0, 1).view_as(rows)
        return d_query

    def _position_scores(self) -> Tensor:
        if (window := self._window) is None:
            return self.k.new_zeros(self.shape)
        if _is_sparse(self.bucket, window):
            return self._pair_rows().mul_(self._position_q[:, :, None]).sum(3).view(self.shape)
        return self._position_q.bmm(window.mT).gather(2, self._columns()).view(self.shape)

    def _columns(self) -> Tensor:
        return self._geometry.columns(self.call, self.bucket).expand(self._heads, -1, -1)

    @cached_property
    def _window_index(self) -> Tensor:
        assert self._window is not None
        heads = torch.arange(self._heads, device=self._window.device)[:, None, None]
        return self._columns().add(heads, alpha=self._window.shape[1]).view(-1)

    def _pair_rows(self) -> Tensor:
        """`[heads, blocks * queries, keys, dim]`."""
        assert self._window is not None
        rows = self._window.flatten(0, 1).index_select(0, self._window_index)
        return rows.view(self._heads, -1, self.bucket.keys, rows.shape[1])

    @cached_property
    def _dropout_gains(self) -> Tensor:
        call = self.call
        assert call.noise is not None
        noise = HeadRows.of(call.noise)
        query_noise = self.queries.take(noise)[..., 0]
        key_noise = self.keys.take(noise)[..., 1].contiguous()
        kept = dropout.kept(query_noise, key_noise, call.dropout_p, call.exact_dtype)
        return kept.mul_(dropout.gain(call.dropout_p))

    @cached_property
    def _biased_queries(self) -> tuple[Tensor, Tensor]:
        q = self.queries.take(self._inputs.q).to(self.dtype)
        position_q = by_head = self.by_head(q)
        content, position = self.call.content_bias, self.call.position_bias
        if self._window is not None:  # in its own memory, as the content bias is added in place
            position_q = by_head + (0 if position is None else position[self.heads, None].to(q))
        if content is not None:
            by_head += content[self.heads, None].to(q)
        return q, position_q


def _is_sparse(bucket: Bucket, window: Tensor) -> bool:
    return window.shape[1] > SPARSE_WINDOW * bucket.keys
