"""Heads that find spans in any encoder's output and label each one in several parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from mgt.nn.batching import Movable, Room
from mgt.nn.layers import Linear

UNLABELLED = -100
CANDIDATE_FLOOR = 0.03  # a less likely start or end is never paired
PAIRS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class SpanTargets(Movable):
    """Gold spans over sequences laid end to end, with every index worked out on the host."""

    edges: Tensor  # [tokens, 2]: is a start, is an end
    pairs: Tensor  # [pairs, 2]: first and last token, one of which is gold
    is_span: Tensor  # [pairs]
    spans: Tensor  # [spans, 2]
    inside: Tensor  # [tokens in spans, 2]: span, token
    parts: Tensor  # [spans, parts]

    @classmethod
    def build(
        cls,
        lengths: Sequence[int],
        labelled: Sequence[Sequence[int]],
        parts: int,
        longest: int,
        to_find: NDArray[np.bool_] | None = None,
    ) -> "SpanTargets":
        """`labelled` has a row per span: its first token, its last, then a class for each part.

        The heads learn to label them all, and to find those that `to_find` marks, if it is given.
        """
        table = np.array(labelled, np.int64).reshape(-1, 2 + parts)
        first, last = (table if to_find is None else table[to_find])[:, :2].T
        sequence = np.repeat(np.arange(len(lengths)), lengths)
        total = len(sequence)
        edges = np.zeros((total, 2), np.float32)
        edges[first, 0] = edges[last, 1] = 1

        steps = np.arange(longest)
        starts = np.r_[first.repeat(longest), (last[:, None] - steps).ravel()]
        ends = np.r_[(first[:, None] + steps).ravel(), last.repeat(longest)]
        valid = (starts >= 0) & (ends < total)
        starts, ends = starts[valid], ends[valid]
        keys = np.unique((starts * total + ends)[sequence[starts] == sequence[ends]])
        spans = torch.from_numpy(table[:, :2].copy())
        return cls(
            torch.from_numpy(edges),
            torch.from_numpy(np.stack(np.divmod(keys, max(total, 1)), 1)),
            torch.from_numpy(np.isin(keys, first * total + last).astype(np.float32)),
            spans,
            tokens_inside(spans),
            torch.from_numpy(table[:, 2:].copy()),
        )

    def padded(self, room: Room) -> "SpanTargets":
        spans = room.rows("spans", self.spans)
        inside = room.rows("tokens in spans", self.inside)
        inside[len(self.inside) :, 0] = len(spans) - 1
        return SpanTargets(
            room.rows("characters", self.edges, UNLABELLED),
            room.rows("pairs", self.pairs),
            room.rows("pairs", self.is_span, UNLABELLED),
            spans,
            inside,
            room.rows("spans", self.parts, UNLABELLED),
        )


class FoundSpans(NamedTuple):
    spans: Tensor  # [spans, 2]: first and last token
    probability: Tensor  # [spans]
    parts: list[Tensor]  # log-probabilities, each [spans, classes]


class SpanHeads(nn.Module):
    """Start and end scores, a learned score that pairs them, and a classifier for each part."""

    def __init__(
        self, hidden: int, width: int, classes: Sequence[int], longest: int, per_token: bool
    ) -> None:
        super().__init__()
        self.classes, self.longest, self.per_token = list(classes), longest, per_token
        self.edge_hidden = Linear(hidden, width)
        self.edge = nn.Linear(width, 2)
        self.pair_start, self.pair_end = nn.Linear(hidden, width), nn.Linear(hidden, width)
        self.pair_length = nn.Embedding(longest, width)
        self.pair = nn.Linear(width, 1)
        self.part_hidden = nn.Linear(hidden if per_token else 3 * hidden, 2 * width)
        self.parts = nn.ModuleList(nn.Linear(2 * width, count) for count in classes)
        nn.init.constant_(self.edge.bias, -4.0)  # few tokens start or end a span
        nn.init.normal_(self.pair_length.weight, std=0.02)

    def losses(self, states: Tensor, targets: SpanTargets) -> tuple[Tensor, Tensor]:
        """Summed losses of finding the spans, and of labelling them. `states`: [tokens, hidden]."""
        edges = self._edge_logits(states)
        pairs = self._pair_logits(states, edges, targets.pairs)
        finding = _binary_loss(edges, targets.edges) + _binary_loss(pairs, targets.is_span)
        labelling = finding.new_zeros(())
        for index, scores in enumerate(self._part_scores(states, targets.spans, targets.inside)):
            labelling += F.nll_loss(scores, targets.parts[:, index], reduction="sum")
        return finding, labelling

    def find(self, states: Tensor, sequence: Tensor, threshold: float) -> FoundSpans:
        """The spans at least as likely as `threshold`. None crosses a change of `sequence`."""
        edges = self._edge_logits(states)
        chance = edges.sigmoid()
        first = (chance[:, 0] > CANDIDATE_FLOOR).nonzero()
        last = first + torch.arange(self.longest, device=states.device)
        within = last.clamp(max=len(states) - 1)
        valid = (last == within) & (sequence[within] == sequence[first])
        valid &= chance[within, 1] > CANDIDATE_FLOOR
        pairs = torch.stack([first.expand_as(last)[valid], last[valid]], 1)
        paired = torch.cat(
            [self._pair_logits(states, edges, p) for p in pairs.split(PAIRS_AT_ONCE)]
        )
        # The pair score is learned given that one edge is right, so weigh it by that chance.
        probability = paired.sigmoid() * chance[pairs[:, 0], 0].maximum(chance[pairs[:, 1], 1])
        kept = probability >= threshold
        spans = pairs[kept]
        return FoundSpans(spans, probability[kept], self.label(states, spans))

    def label(self, states: Tensor, spans: Tensor) -> list[Tensor]:
        """For each part, the log-probabilities of its classes: `[spans, classes]`."""
        return self._part_scores(states, spans, tokens_inside(spans))

    def _edge_logits(self, states: Tensor) -> Tensor:
        return self.edge(F.gelu(self.edge_hidden(states))).float()

    def _pair_logits(self, states: Tensor, edges: Tensor, pairs: Tensor) -> Tensor:
        first, last = pairs.unbind(1)
        if len(pairs) > len(states):  # as in training, where each gold edge has many partners
            start = self.pair_start(states).index_select(0, first)
            end = self.pair_end(states).index_select(0, last)
        else:
            start = self.pair_start(states.index_select(0, first))
            end = self.pair_end(states.index_select(0, last))
        joint = F.gelu(start + end + start * end + self.pair_length(last - first))
        own = edges[:, 0].index_select(0, first) + edges[:, 1].index_select(0, last)
        return self.pair(joint)[:, 0].float() + own / 2

    def _part_scores(self, states: Tensor, spans: Tensor, inside: Tensor) -> list[Tensor]:
        owner, token = inside.unbind(1)
        length = spans[:, 1:] - spans[:, :1] + 1

        def mean(values: Tensor) -> Tensor:
            return (
                values.new_zeros(len(spans), values.shape[1]).index_add(0, owner, values) / length
            )

        features = states.index_select(0, token).float()
        if not self.per_token:
            ends = [states.index_select(0, column) for column in spans.unbind(1)]
            features = torch.cat([*ends, mean(features)], 1)
        features = F.gelu(self.part_hidden(features))
        scores = [part(features).float().log_softmax(1) for part in self.parts]
        return [mean(score) for score in scores] if self.per_token else scores


def _binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    counted = (targets != UNLABELLED).float()
    return F.binary_cross_entropy_with_logits(logits, targets, counted, reduction="sum")


def tokens_inside(spans: Tensor) -> Tensor:
    """A row for each token of each span: the number of the span, and the token."""
    length = spans[:, 1] - spans[:, 0] + 1
    owner = torch.repeat_interleave(length)
    step = torch.arange(len(owner), device=spans.device) - (length.cumsum(0) - length)[owner]
    return torch.stack([owner, spans[owner, 0] + step], 1)
