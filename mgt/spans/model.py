"""Joint recognition and normalisation: a Hugging Face encoder under the span heads."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lattice_attn
from mgt.errors import InputError
from mgt.io import model_folder
from mgt.nn.layers import replace_dropout, replace_linear
from mgt.nn.linking import plain_name
from mgt.nn.pretrained import Tokenizer, configuration_of, unfilled_encoder
from mgt.nn.span_heads import UNLABELLED, SpanHeads, tokens_inside
from mgt.records import Mention, Report
from mgt.spans.batches import PassageBatch, Tokens
from mgt.spans.codebook import Codebook
from mgt.spans.dictionary import Dictionary, Tagged
from mgt.spans.passages import Frame
from mgt.spans.settings import SpanSettings
from mgt.spans.speller import Speller
from mgt.spans.subwords import Splitter

KIND = "joint"  # as model folders name it
SPELLER = "speller."  # before the names of its stored weights


@dataclass(frozen=True)
class Scheme:
    """How a corpus is labelled."""

    types: list[str]
    coded: list[str]  # the types that are given a code, if the model knows any
    overlaps: bool  # whether mentions may share characters

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Scheme":
        mentions = [mention for report in reports for mention in report.mentions]
        spans = (sorted({(m.start, m.end, m.type) for m in r.mentions}) for r in reports)
        types = sorted({mention.type for mention in mentions})
        return cls(
            types,
            sorted({mention.type for mention in mentions if mention.code}) or types,
            any(a[1] > b[0] for own in spans for a, b in pairwise(own)),
        )

    @classmethod
    def asked_by(cls, settings: SpanSettings) -> "Scheme":
        return cls(list(settings.questions), list(settings.questions), True)


class WordMarks(nn.Module):
    """Embeds each word as the mean of its subwords, and marks it and its two ends with its tag."""

    def __init__(self, tags: int, width: int) -> None:
        super().__init__()
        self.source, self.tag = nn.Embedding(2, 3 * width), nn.Embedding(tags, 3 * width)
        nn.init.zeros_(self.source.weight)
        nn.init.zeros_(self.tag.weight)

    def forward(self, embedded: Tensor, words: Tensor) -> Tensor:
        rows, (first, last, source, tag, place) = embedded.flatten(0, 1), words.unbind(1)
        owner, under = tokens_inside(words[:, :2]).unbind(1)
        own, on_first, on_last = (self.source(source) + self.tag(tag)).chunk(3, 1)
        own = own.index_add(0, owner, rows[under] / (last - first + 1)[owner, None])
        rows = rows.index_copy(0, place, own).index_add(0, first, on_first)
        return rows.index_add(0, last, on_last).view_as(embedded)


class SpanModel(nn.Module):
    """Scores a passage's starts, ends and their pairs, and each span's type and code."""

    def __init__(
        self,
        settings: SpanSettings,
        encoder: Any,
        splitter: Splitter,
        codebook: Codebook,
        scheme: Scheme,
        dictionary: Dictionary | None,
        speller: Speller | None,
    ) -> None:
        super().__init__()
        self.settings, self.splitter, self.codebook = settings, splitter, codebook
        self.scheme, self.dictionary, self.speller = scheme, dictionary, speller
        self._given_codes: dict[str, str] = {}
        if getattr(encoder, "pooler", None) is not None:
            encoder.pooler = None  # never trained here, which DDP would refuse
        self._configuration, config = configuration_of(encoder), encoder.config
        self.on_lattice = self._converts(encoder)
        replace_dropout(encoder)
        replace_linear(encoder)
        self.encoder, self.marks = encoder, None
        if dictionary:
            width = encoder.get_input_embeddings().embedding_dim
            self.marks = WordMarks(len(dictionary.tags), width)
        # The least confidence of a mention. Training chooses it, unless the settings do.
        self.threshold = 0.5 if settings.threshold is None else settings.threshold
        self.pad = config.pad_token_id or 0
        self.heads = SpanHeads(
            config.hidden_size,
            settings.head_width,
            codebook.sizes + [len(scheme.types)] * (not settings.questions),
            settings.mention_tokens,
            settings.parts_per == "token",
        )

    def _converts(self, encoder: Any) -> bool:
        """Even with no words, that spares the work on padding. Other encoders run as they are."""
        try:
            lattice_attn.convert(encoder, "absmin" if self.dictionary else None)
        except ValueError:
            if self.dictionary:
                raise InputError(
                    "--lexicon needs an encoder of the BERT family: BERT, RoBERTa, XLM-R, ELECTRA, "
                    f"ERNIE or DistilBERT. {self.settings.encoder} is {encoder.config.model_type}"
                ) from None
            return False
        return True

    @cached_property
    def frames(self) -> dict[str | None, Frame]:
        """A pass over the text for each type that has a question, or else one for all types."""
        questions: dict[Any, Any] = self.settings.questions or {None: None}
        return {kind: Frame.of(q, self.splitter.tokenizer) for kind, q in questions.items()}

    def classes_of(self, mention: Mention) -> list[int]:
        """The parts of its code, and last its type, unless a question gives that."""
        parts = self.codebook.classes_of(mention.code, UNLABELLED)
        return parts if self.settings.questions else [*parts, self.scheme.types.index(mention.type)]

    def label(self, text: str, asked: str | None, parts: list[Tensor]) -> tuple[str, str | None]:
        """The type and the code that these scores of `classes_of` stand for."""
        if asked is None:
            asked, parts = self.scheme.types[int(parts[-1].argmax())], parts[:-1]
        if asked not in self.scheme.coded:
            return asked, None
        if given := self._given_codes.get(plain_name(text)):
            return asked, given
        if self.speller:
            spelled, weight = self.speller.parts(text), self.settings.spelling_weight
            parts = [own + weight * other for own, other in zip(parts, spelled, strict=True)]
        return asked, self.codebook.best(text, parts, self.settings.name_weight)

    def add_words(self, words: Tagged) -> None:
        """With no training. A word keeps the code beside it, which the model may never have met."""
        assert self.dictionary
        self.dictionary = self.dictionary.extended(words)
        self.codebook = self.codebook.with_names(words)
        coded = ((word, tag) for tag in words if tag in self.codebook.names for word in words[tag])
        self._given_codes |= {plain_name(word): code for word, code in coded}

    def plain_inputs(self, batch: PassageBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.ids, "attention_mask": batch.visible}
        if batch.layout:
            inputs["layout"] = batch.layout
        if getattr(self.encoder.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = batch.types
        return inputs

    def encode(self, batch: PassageBatch) -> Tensor:
        """The states of the passages' own subwords, end to end: [tokens, hidden]."""
        inputs = self.plain_inputs(batch)
        if self.marks:
            embedded = self.encoder.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = self.marks(embedded, batch.words)
        states = self.encoder(**inputs).last_hidden_state
        return states.flatten(0, 1).index_select(0, batch.text_tokens)

    @property
    def batch_of(self) -> Callable[[Sequence[tuple[Frame, Tokens]]], PassageBatch]:
        """It holds no weights, so a loader's workers can be given it."""
        pad, positions = self.pad, self.settings.passage_tokens
        return partial(PassageBatch.build, pad=pad, positions=positions, on_lattice=self.on_lattice)

    def forward(self, batch: PassageBatch) -> dict[str, Tensor]:
        assert batch.spans is not None
        finding, labelling = self.heads.losses(self.encode(batch), batch.spans)
        return {"recognition": finding, "normalisation": self.settings.code_weight * labelling}

    def save(self, path: Path) -> None:
        cuts = self.splitter.cuts
        description = {
            "settings": self.settings.model_dump(),
            "encoder": self._configuration,
            "tokenizer": self.splitter.tokenizer.to_str(),
            "cuts": None if cuts is None else list(cuts.items()),
            "threshold": self.threshold,
            "scheme": asdict(self.scheme),
            "codes": self.codebook.names,
            "dictionary": self.dictionary and self.dictionary.describe(),
            "spellings": self.speller and self.speller.features,
        }
        spelling = self.speller.weights if self.speller else {}
        weights = self.state_dict() | {SPELLER + name: x for name, x in spelling.items()}
        model_folder.save(path, KIND, description, weights)

    @classmethod
    def load(cls, path: Path) -> "SpanModel":
        with model_folder.opened(path, KIND) as (stored, weights), torch.random.fork_rng([]):
            # Format 1 has no cuts, scheme, dictionary or speller, and its passages all overlap.
            settings = SpanSettings(**{"passages": "overlapping"} | stored["settings"])
            cuts, scheme, words = map(stored.get, ("cuts", "scheme", "dictionary"))
            book = Codebook(stored["codes"], settings.code_pattern)
            names = [name for name in weights if name.startswith(SPELLER)]
            spelling = {name.removeprefix(SPELLER): weights.pop(name) for name in names}
            model = cls(
                settings,
                unfilled_encoder(stored["encoder"]),
                Splitter(
                    Tokenizer.from_str(stored["tokenizer"]), None if cuts is None else dict(cuts)
                ),
                book,
                Scheme(**scheme) if scheme else Scheme.asked_by(settings),
                Dictionary(**words) if words else None,
                Speller(stored["spellings"], book.sizes, spelling) if spelling else None,
            )
            model.threshold = stored["threshold"]
            model.load_state_dict(weights, assign=True)  # which spares copying them
        return model.eval()
