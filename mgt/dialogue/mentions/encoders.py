"""What the span heads read from: a small lattice encoder, or a pretrained one."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import lattice_attn
from lattice_attn.positions import sinusoid
from mgt.dialogue.mentions.passages import SEATS, PassageInput
from mgt.dialogue.mentions.settings import MentionSettings
from mgt.dialogue.model.encoder import EncoderLayer, layer_runner
from mgt.errors import InputError
from mgt.nn.devices import in_compute_dtype
from mgt.nn.layers import Dropout, replace_dropout, replace_linear
from mgt.text.collator import WORD_ID
from mgt.text.lattice import CHARACTER
from mgt.text.plain import name_key
from mgt.text.vocabulary import DOCTOR, NUMBER, PATIENT, SPECIAL, UNKNOWN_WORD, Vocabulary


class LatticeEncoder(nn.Module):
    """The first layers read within turns. The others read what is near, across turns."""

    longest = 16_384  # positions in a passage, which only bounds the memory

    def __init__(self, settings: MentionSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.settings, self.width = settings, settings.width
        self.embedding = nn.Embedding(vocabulary_size, self.width)
        self.seat = nn.Embedding(SEATS, self.width)
        nn.init.normal_(self.embedding.weight, std=self.width**-0.5)
        nn.init.normal_(self.seat.weight, std=self.width**-0.5 / 2)
        self.dropout = Dropout(settings.dropout)
        # Dropout on attention weights is left out, since it slows a step on a CPU.
        self.layers = nn.ModuleList(
            EncoderLayer(settings, attention_dropout=0.0) for _ in range(settings.encoder_layers)
        )

    @torch.no_grad()
    def start_nearsighted(self) -> None:
        """Let each head begin by looking to one side, the nearer the lower its layer.

        From a flat start, much of a short run goes on learning which character comes next.
        """
        reach, heads = self.settings.reach, self.settings.heads
        distance = torch.arange(-reach, reach + 1)
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, EncoderLayer)
            positions = layer.attention.positions
            assert positions is not None
            number = torch.arange(heads)
            towards = distance[:, None] * (1 - 2 * (number % 2))
            scale = 2.0**depth * 3.0 ** (number // 2) / 1.5
            wanted = -((towards - 1).abs() / scale + 2 * (towards < 1)).clamp(max=8)
            features = positions.fuse(sinusoid(distance, self.width)).relu()
            ridge = features.T @ features + 0.1 * torch.eye(self.width)
            weights = torch.linalg.solve(ridge, features.T @ (wanted - wanted.mean(0)))
            # With v all ones, a head's score is the sum of its table row over the root of its size.
            size = self.width // heads
            positions.position_bias.fill_(1)
            positions.project.weight += weights.T.repeat_interleave(size, 0) / size**0.5

    def forward(self, batch: PassageInput) -> Tensor:
        """`[tokens, width]`."""
        x = (self.embedding(batch.ids) + self.seat(batch.seats)) * self.width**0.5
        x, run = self.dropout(in_compute_dtype(x)), layer_runner(self.settings, len(x))
        by_turn = min(self.settings.turn_layers, len(self.layers) - 1)
        for depth, layer in enumerate(self.layers):
            x = run(layer, x, batch.by_turn if depth < by_turn else batch.nearby)
        return x

    @torch.no_grad()
    def borrow_embeddings(self, vocabulary: Vocabulary, known: dict[str, Tensor]) -> None:
        """Start each token from the main directions of its characters' pretrained embeddings."""
        vectors = torch.stack(list(known.values())).float()
        vectors -= vectors.mean(0)
        directions = torch.linalg.svd(vectors, full_matrices=False).Vh[: self.width]
        reduced = dict(zip(known, vectors @ directions.T, strict=True))
        for row, (_, text) in enumerate(vocabulary.entries, len(SPECIAL)):
            if all(character in reduced for character in text):
                total = torch.stack([reduced[character] for character in text]).sum(0)
                self.embedding.weight[row, : len(total)] = total / total.norm()


class PretrainedEncoder(nn.Module):
    """A converted encoder of the BERT family, with a row for each entry of our vocabulary."""

    def __init__(self, settings: MentionSettings, model: Any) -> None:
        super().__init__()
        if getattr(model, "pooler", None) is not None:
            model.pooler = None  # never trained here, which DDP would refuse
        self.configuration = _pretrained().configuration_of(model)
        try:
            lattice_attn.convert(model)
        except (TypeError, ValueError) as error:
            raise InputError(f"--encoder {settings.encoder}: {error}") from None
        replace_dropout(model)
        replace_linear(model)
        if settings.activation_checkpointing:
            model.gradient_checkpointing_enable()
        self.model, self.width = model, model.config.hidden_size
        self.longest = model.config.max_position_embeddings - 2  # RoBERTa reserves two
        if settings.frozen_layers:
            stack = getattr(model, "encoder", None) or model.transformer
            for part in (model.embeddings, *stack.layer[: settings.frozen_layers]):
                part.requires_grad_(False)

    @classmethod
    def unfilled(cls, settings: MentionSettings, configuration: Any) -> "PretrainedEncoder":
        return cls(settings, _pretrained().unfilled_encoder(configuration))

    @classmethod
    def adapt(cls, settings: MentionSettings) -> tuple["PretrainedEncoder", Vocabulary]:
        """Keep the embeddings of single characters, and let token types tell the seats apart."""
        model, tokenizer = _pretrained().load_encoder(settings.encoder, settings.dropout)
        characters = _character_ids(tokenizer)
        special = [tokenizer.unk_token_id] * len(SPECIAL)
        special[DOCTOR], special[PATIENT] = tokenizer.cls_token_id, tokenizer.sep_token_id
        if None in special or not hasattr(model, "embeddings"):
            raise InputError(f"--encoder {settings.encoder}: is not of the BERT family")
        rows = [*special, *characters.values()]
        model.set_input_embeddings(_rows_of(model.get_input_embeddings(), rows))
        model.config.vocab_size = len(rows)
        if types := getattr(model.embeddings, "token_type_embeddings", None):
            model.embeddings.token_type_embeddings = _rows_of(types, [0] * SEATS)
            model.config.type_vocab_size = SEATS
        return cls(settings, model), Vocabulary([(CHARACTER, text) for text in characters])

    def forward(self, batch: PassageInput) -> Tensor:
        is_word = (batch.ids == UNKNOWN_WORD) | (batch.ids == NUMBER)
        inputs = {"input_ids": batch.ids.masked_fill(is_word, WORD_ID)[None]}
        if hasattr(self.model.embeddings, "token_type_embeddings"):
            inputs["token_type_ids"] = batch.seats[None]
        return self.model(**inputs, layout=batch.nearby).last_hidden_state[0]


def character_embeddings(name: str) -> dict[str, Tensor]:
    """Those of a pretrained encoder, for Chinese and Latin script."""
    model, tokenizer = _pretrained().load_encoder(name, 0.0)
    weight = model.get_input_embeddings().weight.detach()
    return {
        text: weight[row]
        for text, row in _character_ids(tokenizer).items()
        if text.isascii() or text.encode("gb2312", "ignore")
    }


def _character_ids(tokenizer: Any) -> dict[str, int]:
    """Its tokens that are one character, in the form in which we read text."""
    tokens = sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1])
    return {text: index for text, index in tokens if len(text) == 1 and name_key(text) == text}


def _pretrained() -> Any:
    return import_module("mgt.nn.pretrained")  # which needs transformers


def _rows_of(embedding: nn.Embedding, rows: Sequence[int]) -> nn.Embedding:
    return nn.Embedding.from_pretrained(embedding.weight.detach()[list(rows)], freeze=False)
