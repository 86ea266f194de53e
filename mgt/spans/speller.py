"""A small model that tells the parts of a mention's code from its spelling alone.

The encoder meets a rare code a few times at most. This learns from every listed name too, and
in seconds.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mgt.nn.linking import plain_name
from mgt.records import Report
from mgt.spans.codebook import UNSPECIFIED, Codebook
from mgt.spans.privacy import widespread
from mgt.spans.subwords import UNSPACED

WORD = re.compile(rf"[{UNSPACED}]|[^\W\d{UNSPACED}]+|\d+")
LETTERS = 4  # in each piece of a word
WIDTH, DROPOUT, LEARNING_RATE = 256, 0.2, 0.01
EPOCHS, BATCH, FEWEST_STEPS = 10, 256, 100


@dataclass(frozen=True)
class Speller:
    """It adds up a vector for each word, piece of a word and pair of words, and classifies that."""

    features: Sequence[str]
    sizes: list[int]  # the number of classes of each part
    weights: Mapping[str, Tensor]  # which stay on the CPU, as mentions come one at a time

    @classmethod
    def fit(cls, book: Codebook, reports: Sequence[Report], min_reports: int) -> "Speller | None":
        """A feature of the mentions is kept, as text, only if `min_reports` reports have it."""
        listed = [
            (UNSPECIFIED.sub("", name), code) for code, own in book.names.items() for name in own
        ]
        common = widespread(reports, lambda m: _features(m.text) if m.code else (), min_reports)
        features = sorted(common.union(*(_features(name) for name, _ in listed)))
        votes = Counter((plain_name(m.text), m.code) for r in reports for m in r.mentions)
        # A spelling keeps all its codes, so that where it has several the context decides.
        examples = listed + [
            (text, code)
            for (text, code), count in votes.items()
            if code in book.names
            for _ in range(1 + math.isqrt(count))
        ]
        if not (examples and features):
            return None
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            weights = {
                "table": torch.randn(len(features), WIDTH) * 0.01,
                "output": torch.randn(sum(book.sizes), WIDTH) / math.sqrt(3 * WIDTH),
                "bias": torch.zeros(sum(book.sizes)),
            }
            speller = cls(features, book.sizes, weights)
            speller._learn(examples, book)
        return cls(
            features, book.sizes, {name: weight.detach() for name, weight in weights.items()}
        )

    def parts(self, text: str) -> list[Tensor]:
        """The log-probabilities of each part's classes. All are zero if no feature is known."""
        if not len(rows := self._rows(text)):
            return [torch.zeros(size) for size in self.sizes]
        with torch.autocast("cpu", enabled=False):
            return [part[0].log_softmax(0) for part in self._logits([rows]).split(self.sizes, 1)]

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return {feature: row for row, feature in enumerate(self.features)}

    def _rows(self, text: str) -> Tensor:
        rows = [self._row_of[feature] for feature in _features(text) if feature in self._row_of]
        return torch.tensor(sorted(rows), dtype=torch.int64)

    def _logits(self, texts: list[Tensor], dropout: float = 0.0) -> Tensor:
        counts = torch.tensor([len(rows) for rows in texts])
        shares = F.dropout(counts.rsqrt().repeat_interleave(counts), dropout)
        rows, starts, weights = torch.cat(texts), counts.cumsum(0) - counts, self.weights
        sums = F.embedding_bag(
            rows, weights["table"], starts, mode="sum", per_sample_weights=shares
        )
        return F.linear(F.dropout(sums, dropout), weights["output"], weights["bias"])

    def _learn(self, examples: Sequence[tuple[str, str]], book: Codebook) -> None:
        texts = [self._rows(text) for text, _ in examples]
        classes = torch.tensor([book.classes_of(code, -1) for _, code in examples])
        epochs = max(EPOCHS, FEWEST_STEPS // math.ceil(len(texts) / BATCH))
        batches = [part for _ in range(epochs) for part in torch.randperm(len(texts)).split(BATCH)]
        adam = torch.optim.AdamW([w.requires_grad_() for w in self.weights.values()], fused=True)
        for step, batch in enumerate(batches):
            adam.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / len(batches))
            logits = self._logits([texts[index] for index in batch.tolist()], DROPOUT)
            losses = map(F.cross_entropy, logits.split(self.sizes, 1), classes[batch].T)
            torch.stack(list(losses)).sum().backward()
            adam.step()
            adam.zero_grad()


def _features(text: str) -> set[str]:
    words = WORD.findall(plain_name(text))
    marked = [f"<{word}>" for word in words]
    pieces = (word[at : at + LETTERS] for word in marked for at in range(len(word) - LETTERS + 1))
    return {*marked, *pieces, *map(" ".join, pairwise(["<", *words, ">"]))}
