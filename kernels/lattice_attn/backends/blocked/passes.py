"""Lattice attention in plain PyTorch and linear memory, for the CPU and any other device.

A query with links first takes a softmax over those. Their log-sum-exp then joins the softmax of its
own turn as one more score, in a spare last lane, and the weight that it gets there is their share.
The backward pass works the weights out again, except those that fit a stash of fixed size.
"""

import math

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lattice_attn.backends.blocked.geometry import HeadRows
from lattice_attn.backends.blocked.steps import Step, Steps
from lattice_attn.backends.contract import Call, Inputs, Saved
from lattice_attn.torch_private import softmax_backward

STASHED_KEYS = 128  # for each token and head; real turns need about 90
LINKS = -1  # the spare lane

_held_steps = WeakTensorKeyDictionary()  # by a saved tensor, so they go when autograd drops it


def allocate(call: Call) -> Saved:
    """The output, the log-sum-exp of each row's links, and the stash."""
    q, (tokens, heads, _) = call.q, call.q.shape
    size = tokens * heads * STASHED_KEYS if call.for_backward else 0
    stash = q.new_empty(size, dtype=call.exact_dtype)
    return Saved(q.new_empty(q.shape), stash.new_empty(tokens, heads), stash)


class Stash:
    """Hands out the same places to the same steps, forward and backward."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self.used = memory, 0

    def place_for(self, step: Step) -> Tensor | None:
        start, stop = self.used, self.used + math.prod(step.shape)
        if stop > self._memory.shape[0]:
            return None
        self.used = stop
        return self._memory[start:stop].view(step.shape)


def forward(call: Call) -> Saved:
    saved, steps = allocate(call), Steps(call)
    out, lse = HeadRows.of(saved.out.zero_()), HeadRows.of(saved.by_row.fill_(-torch.inf))
    share, stash = HeadRows.of(torch.empty_like(saved.by_row)), Stash(saved.extra)
    linked = []
    with torch.autocast(call.q.device.type, enabled=False):
        for step in steps.across_turns():
            scores = step.scores()
            p = torch.softmax(scores, -1, out=stash.place_for(step))
            step.queries.write_to(lse, scores.logsumexp(-1))
            linked.append((step.queries, _mixed(step, p)))
        for step in steps.within_turns():
            p = torch.softmax(_own_scores(step, lse), -1, out=stash.place_for(step))
            if step.has_link_lane:
                step.queries.write_to(share, p[..., LINKS])
                step.v[:, LINKS] = 0
            # Adding to zeros is faster than writing.
            step.queries.add_to(out, step.queries.once(_mixed(step, p)))
        for queries, mixed in linked:
            queries.add_to(out, mixed.mul_(queries.once(queries.take(share)[..., None])))
    saved.extra[stash.used :].zero_()
    if steps.are_held:
        _held_steps[saved.by_row] = steps
    return saved


def backward(call: Call, saved: Saved, d_out: Tensor) -> Inputs:
    with torch.autocast(call.q.device.type, enabled=False):
        return Backward(call, saved, d_out).run()


def _mixed(step: Step, p: Tensor) -> Tensor:
    return step.dropped(p).to(step.dtype).bmm(step.v)


def _own_scores(step: Step, links_lse: HeadRows) -> Tensor:
    scores = step.scores()
    if step.has_link_lane:
        scores[..., LINKS] = step.queries.take(links_lse)
    return scores


class Backward:
    """Here the gradients of weights and scores are times the scale, as the products want them."""

    def __init__(self, call: Call, saved: Saved, d_out: Tensor) -> None:
        q, table, exact = call.q, call.table, call.exact_dtype
        self._call, self._stashed = call, saved.extra
        self._steps: Steps = _held_steps.get(saved.by_row) or Steps(call)
        # A key of a long turn adds up the shares of many blocks, and any other row those of a few.
        cut = call.mask.is_narrowed or any(bucket.is_part for bucket in self._steps.buckets)
        self._gradients = Inputs(
            q.new_zeros(q.shape),
            q.new_zeros(q.shape, dtype=exact if cut else q.dtype),
            q.new_zeros(q.shape, dtype=exact if cut else q.dtype),
            None if table is None else table.new_zeros(table.shape, dtype=exact),
            q.new_zeros(q.shape[1:], dtype=exact),
            q.new_zeros(q.shape[1:], dtype=exact),
        )
        self._dq, self._dk, self._dv = map(
            HeadRows.of, (self._gradients.q, self._gradients.k, self._gradients.v)
        )
        self._d_out, self._lse = HeadRows.of(d_out), HeadRows.of(saved.by_row)
        # For each row, what its link lane has: its weight, and the gradients of that and its score.
        if self._steps.has_links:
            lanes = saved.by_row.new_zeros(3, *saved.by_row.shape)
            self._share, self._d_share, self._d_lse = map(HeadRows.of, lanes)

    def run(self) -> Inputs:
        stash = Stash(self._stashed)
        for step in self._steps.across_turns():
            p = self._weights(step, stash)
            dp = self._d_weights(step, step.queries.take(self._d_out).to(step.dtype))
            step.queries.write_to(self._d_share, dp.mul_(p).sum(-1))
        for step in self._steps.within_turns():
            self._within_turn(step, self._weights(step, stash))
        stash = Stash(self._stashed)
        for step in self._steps.across_turns():
            self._across_turns(step, self._weights(step, stash))
        return self._gradients

    def _weights(self, step: Step, stash: Stash) -> Tensor:
        p = stash.place_for(step)
        return _own_scores(step, self._lse).softmax(-1) if p is None else p

    def _d_weights(self, step: Step, d_mixed: Tensor) -> Tensor:
        dp = d_mixed.new_empty(step.shape)
        dp.baddbmm_(d_mixed, step.v.mT, beta=0, alpha=self._call.scale)
        return step.dropped(dp.to(self._call.exact_dtype))

    def _within_turn(self, step: Step, p: Tensor) -> None:
        queries = step.queries
        d_mixed = queries.once(queries.take(self._d_out)).to(step.dtype)
        dp, d_values = self._d_weights(step, d_mixed), _d_values(step, p, d_mixed)
        if step.has_link_lane:
            dp[..., LINKS] = queries.once(queries.take(self._d_share)[..., None])[..., 0]
        d_scores = softmax_backward(dp, p, -1, p.dtype)
        if step.has_link_lane:
            queries.write_to(self._share, p[..., LINKS])
            queries.add_to(self._d_lse, d_scores[..., LINKS])
            d_scores[..., LINKS] = d_values[:, LINKS] = 0
        self._spend(step, d_scores, d_values)

    def _across_turns(self, step: Step, p: Tensor) -> None:
        queries = step.queries
        share, d_lse = (
            queries.once(queries.take(x)[..., None]) for x in (self._share, self._d_lse)
        )
        d_mixed = queries.take(self._d_out).to(step.dtype)
        d_scores = softmax_backward(self._d_weights(step, d_mixed), p, -1, p.dtype)
        self._spend(
            step, d_scores.mul_(share).addcmul_(p, d_lse), _d_values(step, p * share, d_mixed)
        )

    def _spend(self, step: Step, d_scores: Tensor, d_values: Tensor) -> None:
        *_, d_table, d_content_bias, d_position_bias = self._gradients
        assert d_content_bias is not None
        assert d_position_bias is not None
        d_scores = d_scores.to(step.dtype)
        step.keys.add_to(self._dv, d_values)
        step.keys.add_to(self._dk, d_scores.mT.bmm(step.content_q))
        d_query = d_scores.bmm(step.k)
        by_head = step.by_head(d_query)
        d_content_bias[step.heads].add_(by_head.sum(1))
        if d_table is not None:
            d_position_q = step.position_backward(d_scores, d_table)
            d_position_bias[step.heads].add_(d_position_q.sum(1))
            by_head += d_position_q
        step.queries.add_to(self._dq, d_query)


def _d_values(step: Step, p: Tensor, d_mixed: Tensor) -> Tensor:
    return step.dropped(p).to(step.dtype).mT.bmm(d_mixed)
