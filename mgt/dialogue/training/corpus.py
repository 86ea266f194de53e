"""What a training run is given to learn from."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mgt.dialogue.scoring import is_labelled
from mgt.errors import InputError
from mgt.records import Dialogue

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: Sequence[Dialogue]
    dev: Sequence[Dialogue] = ()
    unlabelled: Sequence[Dialogue] = ()
    lexicon: Sequence[str] = ()  # words to keep whole
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    terms: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a label may use any name
    names: Sequence[str] = ()  # of other symptoms and diseases, to swap in

    def checked(self) -> "Corpus":
        """Without the dialogues that dev has too."""
        for name, dialogues in (("training", self.train), ("dev", self.dev)):
            if bare := [dialogue.id for dialogue in dialogues if not is_labelled(dialogue)]:
                raise InputError(
                    f"{len(bare)} of {len(dialogues)} {name} dialogues have no labels, the first "
                    f'being {bare[0]}. Give one without findings "labels": [], or pass it as '
                    "--unlabelled"
                )
        return replace(
            self,
            train=self._apart_from_dev(self.train, "training"),
            unlabelled=self._apart_from_dev(self.unlabelled, "unlabelled"),
        )

    def _apart_from_dev(self, dialogues: Sequence[Dialogue], name: str) -> Sequence[Dialogue]:
        held_out = set(map(text_of, self.dev))
        kept = [dialogue for dialogue in dialogues if text_of(dialogue) not in held_out]
        if 2 * len(kept) < len(dialogues):
            log.warning(
                "most %s dialogues are also in dev, so dev scores will flatter the model", name
            )
            return dialogues
        if len(kept) < len(dialogues):
            log.warning(
                "%d %s dialogues are also in dev and are left out", len(dialogues) - len(kept), name
            )
        return kept


def text_of(dialogue: Dialogue) -> tuple[str, ...]:
    return tuple(message.text for message in dialogue.messages)
