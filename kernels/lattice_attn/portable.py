"""Lattice attention in plain PyTorch and linear memory, for the CPU and any other device.

A query takes one softmax within its turn and, if it has links, another across turns. The two
results mix by the difference of their log-sum-exps, the gate. The backward pass works the weights
out again, except those that fit a stash of fixed size for each token.
"""

import math

import torch
from torch import Tensor

from lattice_attn import dropout
from lattice_attn.blocks import Step, steps
from lattice_attn.call import Call, Gradients, Saved

STASHED_KEYS = 128  # for each token and head; real turns need about 90


def allocate(call: Call) -> Saved:
    """The output, the gates and the stash."""
    q, (tokens, heads, _) = call.q, call.q.shape
    stash = q.new_empty(tokens * heads * STASHED_KEYS * call.for_backward, dtype=call.exact_dtype)
    return Saved(q.new_empty(q.shape), stash.new_empty(tokens, heads), stash)


class Stash:
    """Hands out the same places to the same steps, forward and backward."""

    def __init__(self, memory: Tensor) -> None:
        self.free = memory

    def place_for(self, step: Step) -> Tensor | None:
        size = math.prod(step.shape)
        if size > len(self.free):
            return None
        place, self.free = self.free[:size], self.free[size:]
        return place.view(step.shape)


def forward(call: Call) -> Saved:
    with torch.autocast(call.q.device.type, enabled=False):
        return _forward(call)


def backward(call: Call, saved: Saved, d_out: Tensor) -> Gradients:
    with torch.autocast(call.q.device.type, enabled=False):
        return _backward(call, saved, d_out)


def _forward(call: Call) -> Saved:
    saved = allocate(call)
    out, gate = saved.out.zero_(), saved.by_row.fill_(-torch.inf)[..., None]
    has_links = any(call.plan.buckets[:, -1].tolist())
    own_lse, stash = torch.empty_like(gate), Stash(saved.extra)
    for step in steps(call, crossing=False):
        mixed, lse = _attend(step, stash.place_for(step), has_links)
        step.queries.write_to(out, mixed)
        if lse is not None:
            step.queries.write_to(own_lse, lse)
    stash.free.zero_()
    for step in steps(call, crossing=True):
        mixed, lse = _attend(step, None, True)
        assert lse is not None
        queries = step.queries
        lead = lse - queries.take_heads(own_lse)
        queries.write_to(gate, lead)
        own = queries.take_heads(out, lead.dtype)
        queries.write_to(out, own.lerp_(mixed.to(lead.dtype), lead.sigmoid()))
    return saved


def _attend(step: Step, place: Tensor | None, need_lse: bool) -> tuple[Tensor, Tensor | None]:
    scores = step.scores()
    p = torch.softmax(scores, -1, out=place)
    lse = scores.amax(-1, True) - p.amax(-1, True).log() if need_lse else None
    if (kept := step.kept()) is not None:
        p = kept.mul_(p).mul_(dropout.gain(step.call.dropout_p))
    return p.to(step.dtype) @ step.v, lse


def _backward(call: Call, saved: Saved, d_out: Tensor) -> Gradients:
    q, table, exact = call.q, call.table, call.exact_dtype
    dq, dk, dv = (q.new_zeros(q.shape, dtype=exact) for _ in range(3))
    d_table = None if table is None else table.new_zeros(table.shape, dtype=exact)
    d_content_bias, d_position_bias = (q.new_zeros(q.shape[1:], dtype=exact) for _ in range(2))
    gate, stash = saved.by_row[..., None], Stash(saved.extra)
    delta = torch.zeros_like(gate)  # each row's sum of p * dp, over both of its softmaxes

    def through_values(step: Step, p: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The weights, their share of each output row, p * dp, and the values' gradient."""
        p = step.scores().softmax(-1) if p is None else p
        lead = step.queries.take_heads(gate)
        share = (lead if step.bucket.crossing else -lead).sigmoid()
        share *= ~step.queries.repeated[..., None]  # a repeated query counts once
        weights = p * (share * dropout.gain(call.dropout_p))
        if (kept := step.kept()) is not None:
            weights *= kept
        d_mixed = step.queries.take_heads(d_out, step.dtype)
        d_values = weights.to(step.dtype).mT @ d_mixed
        return p, share, (d_mixed @ step.v.mT).to(exact).mul_(weights), d_values

    def spend(step: Step, stashed: Tensor | None) -> None:
        p, share, p_dp, d_values = through_values(step, stashed)
        if not step.bucket.crossing:
            step.queries.add_to(delta, p_dp.sum(-1, True))
        d_scores = p_dp.addcmul_(p, share * step.queries.take_heads(delta), value=-1)
        d_scores = d_scores.mul_(call.scale).to(step.dtype)
        step.keys.add_to(dv, d_values)
        step.keys.add_to(dk, d_scores.mT @ step.content_q)
        d_query = (d_scores @ step.k).to(exact)
        d_content_bias.add_(d_query.sum((1, 2)))
        if d_table is not None:
            d_position_q = step.position_backward(d_scores, d_table).to(exact)
            d_position_bias.add_(d_position_q.sum((1, 2)))
            d_query += d_position_q
        step.queries.add_to(dq, d_query)

    for step in steps(call, crossing=True):
        step.queries.add_to(delta, through_values(step, None)[2].sum(-1, True))
    for step in steps(call, crossing=False):
        spend(step, stash.place_for(step))
    for step in steps(call, crossing=True):
        spend(step, None)
    return Gradients(dq, dk, dv, d_table, d_content_bias, d_position_bias)
