"""Joint recognition and normalisation: a Hugging Face encoder under the span heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mgt.errors import InputError
from mgt.io import model_folder
from mgt.nn.batching import Movable
from mgt.nn.layers import replace_dropout
from mgt.nn.pretrained import Tokenizer, configuration_of, load_encoder, unfilled_encoder
from mgt.nn.span_heads import SpanHeads, SpanTargets
from mgt.spans.codebook import Codebook
from mgt.spans.passages import Frame
from mgt.spans.settings import SpanSettings

KIND = "joint"  # as model folders name it


@dataclass(frozen=True)
class PassageBatch(Movable):
    """Questions with their passages, padded to one length."""

    ids: Tensor  # [passages, length]
    types: Tensor
    visible: Tensor
    text_tokens: Tensor  # flat places of the passages' own tokens
    counts: dict[str, int]
    spans: SpanTargets | None = None
    masked_ids: Tensor | None = None

    @classmethod
    def build(cls, passages: Sequence[tuple[Frame, NDArray[np.int64]]], pad: int) -> "PassageBatch":
        longest = max(len(frame.before) + len(ids) + len(frame.after) for frame, ids in passages)
        # Few distinct shapes keep the matrix libraries' kernel caches warm.
        ids, types, visible, is_text = np.zeros((4, len(passages), -(-longest // 8) * 8), np.int64)
        ids[:] = pad
        for row, (frame, text) in enumerate(passages):
            start = len(frame.before)
            stop = start + len(text) + len(frame.after)
            ids[row, :stop] = np.r_[frame.before, text, frame.after]
            types[row, :start], types[row, start:stop] = frame.before_types, frame.passage_type
            visible[row, :stop] = is_text[row, start : start + len(text)] = 1
        tensor = torch.from_numpy
        return cls(tensor(ids), tensor(types), tensor(visible), tensor(np.flatnonzero(is_text)), {})


class SpanModel(nn.Module):
    """Reads a question and a passage; scores starts, ends, their pairs, and each code's parts."""

    def __init__(
        self, settings: SpanSettings, encoder: Any, tokenizer: Tokenizer, codebook: Codebook
    ) -> None:
        super().__init__()
        self.settings, self.tokenizer, self.codebook = settings, tokenizer, codebook
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(encoder, "pooler", None) is not None:
            encoder.pooler = None  # never trained here, which DDP would refuse
        replace_dropout(encoder)
        self.encoder = encoder
        self.threshold = 0.5  # the least confidence of a mention; training chooses it
        self.pad = encoder.config.pad_token_id or 0
        self.heads = SpanHeads(
            encoder.config.hidden_size,
            settings.head_width,
            codebook.sizes,
            settings.mention_tokens,
            settings.parts_per == "token",
        )

    @cached_property
    def frames(self) -> dict[str, Frame]:
        return {kind: Frame.of(q, self.tokenizer) for kind, q in self.settings.questions.items()}

    def inputs(self, batch: PassageBatch) -> dict[str, Tensor]:
        inputs = {"input_ids": batch.ids, "attention_mask": batch.visible}
        if getattr(self.encoder.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = batch.types
        return inputs

    def encode(self, batch: PassageBatch) -> Tensor:
        """The states of the passages' own tokens, end to end: [tokens, hidden]."""
        states = self.encoder(**self.inputs(batch)).last_hidden_state
        return states.flatten(0, 1).index_select(0, batch.text_tokens)

    def forward(self, batch: PassageBatch) -> dict[str, Tensor]:
        assert batch.spans is not None
        finding, labelling = self.heads.losses(self.encode(batch), batch.spans)
        return {"recognition": finding, "normalisation": self.settings.code_weight * labelling}

    def save(self, path: Path) -> None:
        description = {
            "settings": self.settings.model_dump(),
            "encoder": configuration_of(self.encoder),
            "tokenizer": self.tokenizer.to_str(),
            "threshold": self.threshold,
            "codes": self.codebook.names,
        }
        model_folder.save(path, KIND, description, self.state_dict())

    @classmethod
    def load(cls, path: Path) -> "SpanModel":
        with model_folder.opened(path, KIND) as (description, weights), torch.random.fork_rng([]):
            settings = SpanSettings(**description["settings"])
            encoder = unfilled_encoder(description["encoder"])
            codebook = Codebook(description["codes"], settings.code_pattern)
            model = cls(settings, encoder, Tokenizer.from_str(description["tokenizer"]), codebook)
            model.threshold = description["threshold"]
            model.load_state_dict(weights)
        return model.eval()


def load_pretrained(settings: SpanSettings, with_language_head: bool) -> tuple[Any, Any]:
    """The Hugging Face model that `settings.encoder` names, and its tokenizer."""
    model, tokenizer = load_encoder(settings.encoder, settings.dropout, with_language_head)
    config = model.config
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", np.inf))
    if settings.passage_tokens > longest:
        raise InputError(
            f"passage_tokens={settings.passage_tokens} is more than the {longest} tokens that "
            f"{settings.encoder} reads; lower it with --set"
        )
    return model, tokenizer
