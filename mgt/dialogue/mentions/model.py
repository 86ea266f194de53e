"""The mention model: an encoder under the span heads."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.mentions.calibration import Calibration
from mgt.dialogue.mentions.encoders import LatticeEncoder, PretrainedEncoder
from mgt.dialogue.mentions.passages import (
    Passage,
    PassageInput,
    Prepared,
    in_plain_form,
    passages_of,
)
from mgt.dialogue.mentions.settings import MentionSettings
from mgt.dialogue.mentions.terms import Terms
from mgt.io import model_folder
from mgt.nn.batching import Movable, Room
from mgt.nn.span_heads import SpanHeads, SpanTargets
from mgt.records import Dialogue
from mgt.text.lattice import Lattice, build_lattice
from mgt.text.segmenter import LexiconSegmenter, Segmenter
from mgt.text.vocabulary import Vocabulary

KIND = "mentions"  # as model folders name it


@dataclass(frozen=True)
class MarkedBatch(Movable):
    encoder: PassageInput
    characters: Tensor  # those whose mentions are all marked
    spans: SpanTargets
    counts: dict[str, int]

    @property
    def tokens(self) -> int:
        return len(self.encoder.ids)

    def padded(self, room: Room) -> "MarkedBatch":
        characters = room.rows("characters", self.characters)
        return MarkedBatch(
            self.encoder.padded(room), characters, self.spans.padded(room), self.counts
        )


def lattice_of(dialogue: Dialogue, segmenter: Segmenter, breaks: Collection[int] = ()) -> Lattice:
    return build_lattice(dialogue.messages, segmenter, breaks, shortest_word=2)


def segmenter_for(settings: MentionSettings, lexicon: Collection[str]) -> Segmenter:
    return (Segmenter if settings.words == "all" else LexiconSegmenter)(lexicon)


class MentionModel(nn.Module):
    def __init__(
        self,
        settings: MentionSettings,
        segmenter: Segmenter,
        vocabulary: Vocabulary,
        terms: Terms,
        encoder: PretrainedEncoder | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.segmenter = settings, segmenter
        self.vocabulary, self.terms, self.calibration = vocabulary, terms, Calibration()
        self.encoder = encoder or LatticeEncoder(settings, len(vocabulary))
        classes, width = (len(terms.term_ids), len(terms.status_ids)), self.encoder.width
        self.heads = SpanHeads(width, max(width // 2, 1), classes, settings.mention_tokens, False)

    @property
    def has_learned(self) -> bool:
        """A model that was only pre-trained has not."""
        return self.settings.epochs > 0

    def prepare(self, dialogue: Dialogue, breaks: Collection[int] = ()) -> Prepared:
        dialogue = in_plain_form(dialogue)
        lattice = lattice_of(dialogue, self.segmenter, breaks)
        return Prepared(lattice, self.vocabulary.ids(lattice), dialogue)

    def passages(self, dialogue: Prepared) -> list[Passage]:
        return passages_of(dialogue, self.encoder.longest, self.settings.reach)

    def forward(self, batch: MarkedBatch) -> dict[str, Tensor]:
        states = self.encoder(batch.encoder).index_select(0, batch.characters)
        finding, labelling = self.heads.losses(states, batch.spans)
        return {"finding": finding, "labelling": labelling}

    def start_from(self, trained: "MentionModel") -> None:
        """Take over its weights. New words start as unknown ones, and new classes as unlikely."""
        own = self.state_dict()
        for name, weight in trained.state_dict().items():
            new = own[name][len(weight) :]
            if name.startswith("heads.parts"):
                new.copy_(weight.mean(0))
            elif len(new):
                new.copy_(weight[self.vocabulary.unknown_ids()[-len(new) :]])
            own[name][: len(weight)].copy_(weight)
        self.calibration = trained.calibration

    def save(self, path: Path, dtype: torch.dtype = torch.float32) -> None:
        description = {
            "settings": self.settings.model_dump(),
            "encoder": getattr(self.encoder, "configuration", None),
            "calibration": self.calibration,
            **asdict(self.terms),
            "lexicon": self.segmenter.lexicon.terms,
            "vocabulary": self.vocabulary.entries,
        }
        model_folder.save(path, KIND, description, self.state_dict(), dtype)

    @classmethod
    def load(cls, path: Path) -> "MentionModel":
        with model_folder.opened(path, KIND) as (stored, weights), torch.random.fork_rng([]):
            settings, encoder = MentionSettings(**stored["settings"]), None
            if stored["encoder"]:
                encoder = PretrainedEncoder.unfilled(settings, stored["encoder"])
            model = cls(
                settings,
                segmenter_for(settings, stored["lexicon"]),
                Vocabulary(stored["vocabulary"]),
                Terms(LabelSet(**stored["labels"]), stored["learned"], stored["replaced"]),
                encoder,
            )
            model.calibration = Calibration(*map(float, stored["calibration"]))
            model.load_state_dict(weights)
        return model.eval()
