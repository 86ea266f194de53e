"""Lattice attention in plain PyTorch and linear memory, for the CPU and any other device.

The planner cuts the visible pairs into dense blocks and buckets those by shape. Each step below
takes a few blocks of one bucket. The backward pass works their scores out again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lattice_attn import dropout
from lattice_attn.call import Call, Gradients, Saved
from lattice_attn.reference import absmin

CPU_STEP_ELEMENTS = 1 << 19  # a step's tensors then stay in the cache
DEVICE_STEP_ELEMENTS = 1 << 25
SPARSE_WINDOW = 24  # with more table rows than this for each key, fetch one row for each pair


class Bucket(NamedTuple):
    start: int
    stop: int
    queries: int
    keys: int
    lowest: int
    highest: int
    width_class: int
    crossing: int


def residual_rows(call: Call) -> int:
    return call.q.shape[0] if call.q.dtype != call.exact_dtype else 0


class Side:
    """The queries or the keys of some blocks. A short block repeats its last token."""

    def __init__(self, call: Call, ranges: Tensor, size: int) -> None:
        lanes = torch.arange(size, device=ranges.device)
        start, count = ranges[:, :1], ranges[:, 1:]
        self.repeated = lanes >= count  # [blocks, size]
        places = (start + torch.minimum(lanes, count - 1)).flatten()
        self.tokens = call.plan.members[:, 0].index_select(0, places).long()
        self._dtype = call.exact_dtype

    def take(self, rows: Tensor) -> Tensor:
        """`[tokens, ...]` to `[blocks, size, ...]`."""
        return rows.index_select(0, self.tokens).unflatten(0, self.repeated.shape)

    def take_heads(self, rows: Tensor) -> Tensor:
        """`[tokens, heads, dim]` to `[heads, blocks, size, dim]`."""
        taken = self.take(rows).permute(2, 0, 1, 3)
        return taken.new_empty(taken.shape, dtype=self._dtype).copy_(taken)

    def add_to(self, rows: Tensor, values: Tensor) -> None:
        rows.index_add_(0, self.tokens, _by_token(values).contiguous())

    def write_to(self, rows: Tensor, values: Tensor) -> None:
        rows[self.tokens] = _by_token(values)


class Step:
    """Blocks of one bucket: their operands, and their scores `[heads, blocks, queries, keys]`."""

    def __init__(self, call: Call, bucket: Bucket, blocks: Tensor, window: Tensor | None) -> None:
        self.bucket, self.window = bucket, window
        self.queries = queries = Side(call, blocks[:, :2], bucket.queries)
        self.keys = keys = Side(call, blocks[:, 2:], bucket.keys)
        q = queries.take_heads(call.q).mul_(call.scale)
        self.content_q, self.position_q = (
            q if bias is None else q.add(bias[:, None, None], alpha=call.scale)
            for bias in (call.content_bias, call.position_bias)
        )
        self.k, self.v = keys.take_heads(call.k), keys.take_heads(call.v)
        if window is None:
            scores = self.content_q @ self.k.mT
        else:
            self.column = self._columns(call)
            scores = self._position_scores(window)
            scores.flatten(0, 1).baddbmm_(self.content_q.flatten(0, 1), self.k.flatten(0, 1).mT)
        self.scores = scores.add_(torch.where(keys.repeated[:, None], -torch.inf, 0.0))
        self.keep = None
        if call.noise is not None:
            query_noise = queries.take(call.noise)[..., 0].permute(2, 0, 1).contiguous()
            key_noise = keys.take(call.noise)[..., 1].permute(2, 0, 1).contiguous()
            self.keep = dropout.kept(query_noise, key_noise, call.dropout_p, scores.dtype)

    def _columns(self, call: Call) -> Tensor:
        """Each pair's row of the window: `[blocks, queries, keys]`."""
        q_head, q_tail = (
            self.queries.take(call.plan.spans)[:, :, None, :2].movedim(-1, 0).contiguous()
        )
        k_head, k_tail = self.keys.take(call.plan.spans)[:, None, :, :2].movedim(-1, 0).contiguous()
        lowest, highest = self.bucket.lowest, self.bucket.highest
        if len(call.plan.width_class):
            offset = self.keys.take(call.plan.width_class).mT * (highest - lowest + 1)
            return (q_head + (offset - lowest - k_head)).long()
        return absmin(q_head, q_tail, k_head, k_tail).sub_(lowest).long()

    def _position_scores(self, window: Tensor) -> Tensor:
        q = self.position_q
        if _is_sparse(self.bucket, window):
            return (q[..., None, :] * window[:, self.column]).sum(-1)
        by_row = (q.flatten(1, 2) @ window.mT).unflatten(1, q.shape[1:3])
        return by_row.gather(3, self.column.expand(len(q), -1, -1, -1))

    def position_backward(self, d_scores: Tensor, d_window: Tensor) -> Tensor:
        """Add to the window's gradient, and return that of the position query."""
        assert self.window is not None
        q = self.position_q
        if _is_sparse(self.bucket, self.window):
            d_rows = d_scores[..., None] * q[..., None, :]
            d_window.index_add_(1, self.column.flatten(), d_rows.flatten(1, 3))
            return (d_scores[..., None] * self.window[:, self.column]).sum(-2)
        by_row = d_scores.new_zeros(*q.shape[:3], self.window.shape[1])
        by_row = by_row.scatter_add_(3, self.column.expand_as(d_scores), d_scores).flatten(1, 2)
        d_window.baddbmm_(by_row.mT, q.flatten(1, 2))
        return (by_row @ self.window).view_as(q)


def forward(call: Call) -> Saved:
    q = call.q
    out = q.new_zeros(q.shape, dtype=call.exact_dtype)
    lse = out.new_zeros(*q.shape[:2], 1)
    for bucket, window in _buckets(call):
        for step in _steps(call, bucket, window):
            queries, peak = step.queries, step.scores.amax(-1, keepdim=True)
            if bucket.crossing:
                earlier_lse = queries.take_heads(lse)
                peak = torch.maximum(peak, earlier_lse)
            p = step.scores.sub_(peak).exp_()
            total = p.sum(-1, keepdim=True)
            if step.keep is not None:
                p *= step.keep
            mixed = p @ step.v
            if bucket.crossing:
                earlier = (earlier_lse - peak).exp_()
                total += earlier
                mixed.addcmul_(earlier, queries.take_heads(out))
            queries.write_to(out, mixed.div_(total))
            queries.write_to(lse, total.log_().add_(peak))
    if call.noise is not None:
        out *= dropout.gain(call.dropout_p)
    rounded, rows = out.to(q.dtype), residual_rows(call)
    return Saved(rounded, lse[..., 0], out[:rows].sub_(rounded[:rows]).to(q.dtype, copy=True))


def backward(call: Call, saved: Saved, d_out: Tensor) -> Gradients:
    q, table, exact = call.q, call.table, call.exact_dtype
    dq, dk, dv = (q.new_zeros(q.shape, dtype=exact) for _ in range(3))
    d_table = None if table is None else table.new_zeros(table.shape, dtype=exact)
    d_biases = q.new_zeros(2, *q.shape[1:], dtype=exact)
    out = saved.out.to(exact).add_(saved.residual) if len(saved.residual) else saved.out
    delta, lse = (out * d_out).sum(-1, keepdim=True), saved.lse[..., None]
    gain = dropout.gain(call.dropout_p)
    for bucket, window in _buckets(call):
        d_window = None if window is None else torch.zeros_like(window)
        for step in _steps(call, bucket, window):
            queries, keys = step.queries, step.keys
            counts = (~queries.repeated[..., None]).to(exact)  # a repeated query counts once
            d_mixed = queries.take_heads(d_out).mul_(counts * gain)
            p = step.scores.sub_(queries.take_heads(lse)).exp_()
            d_p = d_mixed @ step.v.mT
            if step.keep is not None:
                d_p *= step.keep
            keys.add_to(dv, (p if step.keep is None else step.keep.mul_(p)).mT @ d_mixed)
            d_scores = d_p.sub_(queries.take_heads(delta).mul_(counts)).mul_(p)
            keys.add_to(dk, d_scores.mT @ step.content_q)
            d_query = d_scores @ step.k
            d_biases[0] += d_query.sum((1, 2))
            if d_window is not None:
                d_position_q = step.position_backward(d_scores, d_window)
                d_biases[1] += d_position_q.sum((1, 2))
                d_query += d_position_q
            queries.add_to(dq, d_query.mul_(call.scale))
        if d_table is not None and d_window is not None:
            rows = _window_rows(d_table, bucket)
            rows += d_window.transpose(0, 1).view_as(rows)
    return Gradients(dq, dk, dv, d_table, *(d_bias * call.scale for d_bias in d_biases))


def _buckets(call: Call) -> Iterator[tuple[Bucket, Tensor | None]]:
    """Each bucket, and the rows of the table that it reads: `[heads, rows, dim]`."""
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            'backend "torch" shapes its calls to each layout, so a CUDA graph cannot hold it; '
            'use backend "triton"'
        )
    for bucket in map(Bucket._make, call.plan.buckets.tolist()):
        if bucket.start == bucket.stop:
            continue
        if call.table is None:
            yield bucket, None
        else:
            rows = _window_rows(call.table, bucket).flatten(0, -3)
            yield bucket, rows.transpose(0, 1).to(call.exact_dtype).contiguous()


def _steps(call: Call, bucket: Bucket, window: Tensor | None) -> Iterator[Step]:
    _, heads, dim = call.q.shape
    width = max(bucket.keys, dim)
    if window is not None:
        width = bucket.keys * dim if _is_sparse(bucket, window) else max(width, window.shape[1])
    per_block = heads * max(bucket.queries * width, bucket.keys * dim)
    budget = CPU_STEP_ELEMENTS if call.q.is_cpu else DEVICE_STEP_ELEMENTS
    for blocks in call.plan.blocks[bucket.start : bucket.stop].split(max(budget // per_block, 1)):
        yield Step(call, bucket, blocks, window)


def _window_rows(table: Tensor, bucket: Bucket) -> Tensor:
    rows = table[bucket.width_class] if table.ndim == 5 else table
    radius = table.shape[-3] // 2
    return rows[..., radius + bucket.lowest : radius + bucket.highest + 1, :, :]


def _is_sparse(bucket: Bucket, window: Tensor) -> bool:
    return window.shape[1] > SPARSE_WINDOW * bucket.keys


def _by_token(values: Tensor) -> Tensor:
    return values.flatten(1, 2).transpose(0, 1)
