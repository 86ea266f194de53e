"""From texts to the input of a converted Hugging Face encoder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lattice_attn import Layout
from mgt.errors import InputError
from mgt.text.matching import WordMatcher

WORD_ID = -1  # a converted encoder embeds it as the mean of the subwords under it
NO_LABEL = -100


class LatticeCollator:
    """Each row holds a text's subwords as the tokenizer gives them, then a token for each word.

    A word counts if it starts and ends where subwords do, and covers at least two.

    Args:
        tokenizer: a fast Hugging Face tokenizer.
        words: a list, or a `WordMatcher`.
        max_length: longer texts are cut to so many subwords. Without it they are refused.
    """

    def __init__(
        self, tokenizer: Any, words: WordMatcher | Iterable[str], max_length: int | None = None
    ) -> None:
        if not tokenizer.is_fast:
            raise InputError("tokenizer must be a fast one, which says where each subword lies")
        self.tokenizer, self.max_length = tokenizer, max_length
        self.matcher = words if isinstance(words, WordMatcher) else WordMatcher(words)

    def __call__(self, examples: Sequence[str | Mapping[str, Any]]) -> dict[str, Any]:
        """An example is a text, or has "text" and perhaps "label" or "labels".

        A list under "labels" has one for each subword; words and padding get -100.
        """
        if isinstance(examples, str):
            raise InputError("examples is one string; pass a list of them")
        records = [{"text": x} if isinstance(x, str) else x for x in examples]
        if not records or not all(isinstance(record.get("text"), str) for record in records):
            raise InputError(
                'each example needs a "text". Under Trainer, set remove_unused_columns=False'
            )
        texts = [record["text"] for record in records]
        encoded = self.tokenizer(
            texts,
            truncation=self.max_length is not None,
            max_length=self.max_length,
            return_offsets_mapping=True,
        )
        rows = list(map(self._row, texts, encoded["input_ids"], encoded["offset_mapping"]))
        ids, head, tail, is_real = pad_sequence(rows, batch_first=True).unbind(2)
        batch = {
            "input_ids": ids.masked_fill(is_real == 0, self.tokenizer.pad_token_id or 0),
            "attention_mask": is_real.contiguous(),
            "layout": Layout.from_padded(head, tail, is_real == 0),
        }
        if key := next((key for key in ("labels", "label") if key in records[0]), None):
            lengths = list(map(len, encoded["input_ids"]))
            batch["labels"] = _labels(
                [record[key] for record in records], key, lengths, ids.shape[1]
            )
        return batch

    def _row(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> Tensor:
        """`[tokens, 4]`: id, head, tail, and 1."""
        if len(ids) > self.tokenizer.model_max_length:
            raise InputError(
                f"a text has {len(ids)} subwords, and the encoder reads "
                f"{self.tokenizer.model_max_length}; split it, or pass max_length to cut it"
            )
        starting, ending = dict[int, int](), dict[int, int]()
        for number, (start, stop) in enumerate(offsets):
            if covered := text[start:stop].strip():  # some tokenizers count the space before a word
                start = text.index(covered, start)
                starting.setdefault(start, number)
                ending[start + len(covered) - 1] = number
        words = (
            (WORD_ID, starting[head], ending[tail], 1)
            for head, tail in self.matcher.spans(text)
            if head in starting and ending.get(tail, -1) > starting[head]
        )
        rows = [*((id_, place, place, 1) for place, id_ in enumerate(ids)), *words]
        return torch.from_numpy(np.array(rows, np.int64).reshape(-1, 4))


def _labels(given: Sequence[Any], key: str, lengths: Sequence[int], width: int) -> Tensor:
    labels = list(map(torch.as_tensor, given))
    if key == "label" or labels[0].ndim == 0 or labels[0].is_floating_point():
        return torch.stack(labels)
    padded = torch.full((len(labels), width), NO_LABEL)
    for row, own, length in zip(padded, labels, lengths, strict=True):
        if len(own) != length:
            raise InputError(
                f'a text has {length} subwords, special ones included, but {len(own)} "labels"'
            )
        row[:length] = own
    return padded
