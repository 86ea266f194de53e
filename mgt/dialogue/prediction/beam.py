"""Batched beam search under the grammar: term, status, ..., end, with no pair twice."""

import math
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mgt.dialogue.model.decoder import Decoder, Memory, SelfAttend
from mgt.dialogue.model.decoder_inputs import END


class Decoded(NamedTuple):
    term: int
    status: int
    probability: float


class Stepper(Protocol):
    """The decoder's state after each prefix of the windows that are still being searched."""

    def states(self, prefixes: Tensor) -> Tensor:
        """`[windows, beams, length]` to `[windows, beams, width]`."""

    def follow(self, windows: Tensor, parents: Tensor) -> None:
        """Go on with these windows, given on the host, each beam continuing its parent."""


class Cached:
    """Feeds only the newest token, and keeps the keys and values of the earlier ones."""

    def __init__(self, decoder: Decoder, memories: list[Memory]) -> None:
        self._decoder, self._memories = decoder, memories
        self._row = memories[0].row.cpu()
        self._past: dict[int, Tensor] = {}  # by layer: [windows, beams, 2, heads, length, dim]

    def states(self, prefixes: Tensor) -> Tensor:
        place = self._decoder.encoded_places(prefixes.shape[2] - 1, prefixes.shape[2])
        attends = [self._attender(layer) for layer in range(len(self._memories))]
        return self._decoder.decode(prefixes[..., -1], place, attends, self._memories)[0]

    def follow(self, windows: Tensor, parents: Tensor) -> None:
        count, device = len(self._past[0]), parents.device
        kept = (windows.to(device) if len(windows) < count else torch.arange(count, device=device))[
            :, None
        ]
        self._past = {layer: past[kept, parents] for layer, past in self._past.items()}
        if len(windows) < count:
            renumbered = windows.new_full((count,), -1)
            renumbered[windows] = torch.arange(len(windows))
            items = (renumbered[self._row] >= 0).nonzero()[:, 0]
            self._row = renumbered[self._row[items]]
            chosen = items.to(device), self._row.to(device)
            self._memories = [memory.select(*chosen) for memory in self._memories]

    def _attender(self, layer: int) -> SelfAttend:
        def attend(projected: Tensor) -> Tensor:
            past = projected[:, :, 1:, :, None]
            if layer in self._past:
                past = torch.cat([self._past[layer], past], 4)
            self._past[layer] = past
            q = projected[:, :, 0, :, None].flatten(0, 1)
            k, v = past.flatten(0, 1).unbind(1)
            out = F.scaled_dot_product_attention(q, k, v)
            return out[:, :, 0].unflatten(0, projected.shape[:2])

        return attend


def beam_search(
    decoder: Decoder, stepper: Stepper, windows: int, beam: int, most_pairs: int
) -> list[list[Decoded]]:
    """The likeliest sequence for each window. A window leaves once its best beam has ended."""
    device = decoder.term_embedding.device
    results: list[list[Decoded]] = [[] for _ in range(windows)]
    active = torch.arange(windows)
    prefixes = torch.full((windows, 1, 1), END, device=device)
    totals = torch.zeros(windows, 1, 1, device=device)  # log-probability after each token
    while len(active):
        scores = _allowed_scores(decoder, stepper.states(prefixes), prefixes, most_pairs)
        candidates = (totals[..., -1:] + scores).flatten(1)
        best, choice = candidates.topk(min(beam, candidates.shape[1]))
        parents, tokens = choice // scores.shape[2], choice % scores.shape[2]
        rows = torch.arange(len(active), device=device)[:, None]
        prefixes = torch.cat([prefixes[rows, parents], tokens[..., None]], 2)
        totals = torch.cat([totals[rows, parents], best[..., None]], 2)
        done = (tokens[:, 0] == END).cpu()  # most steps wait for the device only here
        going = (~done).nonzero()[:, 0]
        if len(going) < len(active):
            finished = (
                x[done].tolist() for x in (active, prefixes[:, 0].cpu(), totals[:, 0].cpu())
            )
            for window, sequence, total in zip(*finished, strict=True):
                results[window] = _pairs(sequence, total, decoder.terms)
            active, kept = active[going], going.to(device)
            prefixes, totals, parents = prefixes[kept], totals[kept], parents[kept]
        stepper.follow(going, parents)
    return results


def _allowed_scores(decoder: Decoder, states: Tensor, prefixes: Tensor, most_pairs: int) -> Tensor:
    """Log-probabilities of the next token, -inf where the grammar forbids it."""
    first_status, length = 1 + decoder.terms, prefixes.shape[2]
    terms, statuses = prefixes[..., 1::2], prefixes[..., 2::2]
    scores = torch.full(
        (*states.shape[:2], first_status + decoder.statuses), -torch.inf, device=states.device
    )
    uses = torch.zeros_like(scores)
    if length % 2:
        scores[..., :first_status] = decoder.term_output(states).float().log_softmax(-1)
        uses.scatter_add_(2, terms, uses.new_ones(terms.shape))
        forbidden = (uses >= decoder.statuses) | (length > 2 * most_pairs)
        forbidden[..., END] = False
    else:
        scores[..., first_status:] = decoder.status_output(states).float().log_softmax(-1)
        forbidden = uses.scatter_add_(2, statuses, (terms[..., :-1] == terms[..., -1:]).float()) > 0
    scores.masked_fill_(forbidden, -torch.inf)
    if length > 1:  # a beam that has ended waits, at no cost
        ended = prefixes[..., -1] == END
        scores.masked_fill_(ended[..., None], -torch.inf)
        scores[..., END].masked_fill_(ended, 0.0)
    return scores


def _pairs(sequence: list[int], totals: list[float], terms: int) -> list[Decoded]:
    return [
        Decoded(
            sequence[at] - 1,
            sequence[at + 1] - 1 - terms,
            math.exp(totals[at + 1] - totals[at - 1]),
        )
        for at in range(1, sequence.index(END, 1), 2)
    ]
