"""The Multi-Granularity Transformer. Every variant is a value of its settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.model.decoder import Decoder
from mgt.dialogue.model.decoder_inputs import MemoryPages, Targets
from mgt.dialogue.model.encoder import Encoder, layer_runner
from mgt.dialogue.model.samples import Encoded, EncoderInput
from mgt.dialogue.settings import DialogueSettings
from mgt.io import model_folder
from mgt.nn.batching import Movable, Room
from mgt.nn.span_heads import SpanHeads, SpanTargets
from mgt.records import Message
from mgt.text.lattice import CHARACTER, WORD, Lattice, build_lattice
from mgt.text.segmenter import Segmenter
from mgt.text.vocabulary import DOCTOR, PATIENT, Vocabulary


@dataclass(frozen=True)
class LabelledBatch(Movable):
    encoder: EncoderInput
    pages: MemoryPages
    targets: Targets
    counts: dict[str, int]
    unjudged: Tensor | None
    characters: Tensor | None = None  # those that have span labels
    spans: SpanTargets | None = None

    @property
    def tokens(self) -> int:
        return len(self.encoder.ids)

    def padded(self, room: Room) -> "LabelledBatch":
        return LabelledBatch(
            self.encoder.padded(room),
            self.pages.padded(room),
            self.targets.padded(room),
            self.counts,
            None if self.unjudged is None else room.rows("rows", self.unjudged),
            None if self.characters is None else room.rows("characters", self.characters),
            self.spans and self.spans.padded(room),
        )


class MGT(nn.Module):
    """`has_spans` says whether the span heads were trained, and `reads_windows` whether the
    decoder learned from windows or only from whole dialogues."""

    def __init__(
        self,
        settings: DialogueSettings,
        segmenter: Segmenter,
        vocabulary: Vocabulary,
        labels: LabelSet,
        has_spans: bool,
        reads_windows: bool,
    ) -> None:
        super().__init__()
        self.settings, self.segmenter = settings, segmenter
        self.vocabulary, self.labels, self.reads_windows = vocabulary, labels, reads_windows
        classes = len(labels.terms), len(labels.statuses)
        self.encoder = Encoder(settings, len(vocabulary))
        self.decoder = Decoder(settings, *classes)
        self.heads = None
        if has_spans:
            width = max(settings.width // 2, 1)
            self.heads = SpanHeads(settings.width, width, classes, settings.mention_tokens, False)

    def prepare(self, messages: Sequence[Message], breaks: Collection[int] = ()) -> Encoded:
        return self.look_up(build_lattice(messages, self.segmenter, breaks))

    def look_up(self, lattice: Lattice) -> Encoded:
        if self.settings.tokens != "both":
            lattice = lattice.without(WORD if self.settings.tokens == "characters" else CHARACTER)
        ids = self.vocabulary.ids(lattice)
        if self.settings.roles == "shared":
            ids[ids == PATIENT] = DOCTOR
        return Encoded(lattice, ids)

    def forward(self, batch: LabelledBatch) -> dict[str, Tensor]:
        states = self.encoder(batch.encoder)
        run = layer_runner(self.settings, len(states))
        decoded, _ = self.decoder(batch.targets, self.decoder.remember(states, batch.pages), run)
        losses = {"findings": self.decoder.loss(decoded, batch.targets.answers, batch.unjudged)}
        if self.heads is not None:
            assert batch.characters is not None
            assert batch.spans is not None
            finding, labelling = self.heads.losses(
                states.index_select(0, batch.characters), batch.spans
            )
            losses["spans"] = self.settings.span_weight * (finding + labelling)
        return losses

    def start_from(self, trained: "MGT") -> None:
        """Take over its weights. The rows of new words, terms and statuses stay as they began."""
        own = self.state_dict()
        for name, weight in trained.state_dict().items():
            if name in own:
                own[name][: len(weight)].copy_(weight)

    def save(self, path: Path, dtype: torch.dtype = torch.float32) -> None:
        description = {
            "settings": self.settings.model_dump(),
            "has_spans": self.heads is not None,
            "reads_windows": self.reads_windows,
            "labels": asdict(self.labels),
            "lexicon": self.segmenter.lexicon.terms,
            "vocabulary": self.vocabulary.entries,
        }
        model_folder.save(path, "dialogue", description, self.state_dict(), dtype)

    @classmethod
    def described_by(cls, description: Mapping[str, Any]) -> "MGT":
        return cls(
            DialogueSettings(**description["settings"]),
            Segmenter(description["lexicon"]),
            Vocabulary(description["vocabulary"]),
            LabelSet(**description["labels"]),
            description["has_spans"],
            description["reads_windows"],
        )

    @classmethod
    def load(cls, path: Path) -> "MGT":
        with (
            model_folder.opened(path, "dialogue") as (description, weights),
            torch.random.fork_rng([]),
        ):
            model = cls.described_by(description)
            model.load_state_dict(weights)
        return model.eval()
