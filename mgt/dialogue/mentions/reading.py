"""Running the mention model over many dialogues, in packed batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mgt.dialogue.mentions.linking import Linker
from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.mentions.passages import PackedPassages, Prepared
from mgt.dialogue.mentions.terms import Names
from mgt.nn.batching import under_budget
from mgt.nn.devices import predicting_on, prediction_tokens

SPAN_FLOOR = 0.05
SURE = 0.5
RECENT_TURNS, RECENT_MENTIONS = 2, 6
NAMED = 0.95  # the chance that a listed name, found by its spelling alone, is a mention


class Sighting(NamedTuple):
    """A mention, at `text[start:end]` of a message in plain form."""

    message: int
    start: int
    end: int
    turn: int
    text: str
    term: str | None  # of the list
    thing: str  # shared by the mentions of one finding
    probability: float
    statuses: NDArray[np.float64]  # probabilities, first that it is unrelated


class MentionReader:
    def __init__(
        self, model: MentionModel, names: Names | None = None, precision: str = "auto"
    ) -> None:
        self.model, self._precision = model, precision
        self._linker = Linker(model.terms, model.terms.listed if names is None else names)
        self._is_present = np.array([s.endswith("present") for s in model.terms.status_ids])

    @property
    def device(self) -> torch.device:
        return self.model.heads.edge.weight.device

    @property
    def batch_tokens(self) -> int:
        return prediction_tokens(self.device)

    def read(self, dialogues: Sequence[Prepared]) -> list[list[Sighting]]:
        """Each dialogue's mentions, in order."""
        found: dict[Prepared, list[Sighting]] = {dialogue: [] for dialogue in dialogues}
        named: dict[Prepared, list[Sighting]] = {dialogue: [] for dialogue in dialogues}
        names = {dialogue: self._names_in(dialogue) for dialogue in dialogues}
        passages = [passage for dialogue in found for passage in self.model.passages(dialogue)]
        with predicting_on(self.device, self._precision):
            for batch in under_budget(passages, lambda p: p.size, self.batch_tokens):
                packed = PackedPassages(batch, self.model.settings)
                for dialogue, is_named, sighting in self._sightings(packed, names):
                    (named if is_named else found)[dialogue].append(sighting)
        return [
            list(self._with_broader(_resolved(_disjoint(found[d], named[d])))) for d in dialogues
        ]

    def _with_broader(self, sightings: Sequence[Sighting]) -> Iterator[Sighting]:
        """Who has a high fever has a fever. To deny a high fever says nothing of a fever."""
        for sighting in sightings:
            yield sighting
            if term := self._linker.broader.get(sighting.thing):
                statuses = sighting.statuses * self._is_present
                statuses[0] = 1 - statuses.sum()
                yield sighting._replace(term=term, thing=term, statuses=statuses)

    def _names_in(self, prepared: Prepared) -> NDArray[np.int64]:
        edges = [
            prepared.edges_of(number, *place)
            for number, message in enumerate(prepared.dialogue.messages)
            if message.role != "ignored"
            for place in self._linker.unlearned_names(message.text)
        ]
        return np.array(edges, np.int64).reshape(-1, 2)

    def _sightings(
        self, packed: PackedPassages, names: dict[Prepared, NDArray[np.int64]]
    ) -> Iterator[tuple[Prepared, bool, Sighting]]:
        heads, device, characters = self.model.heads, self.device, packed.characters
        if not len(characters):
            return
        shifts = packed.offsets[:-1] - [passage.span[0] for passage in packed.samples]
        given = []
        for passage, shift in zip(packed.samples, shifts, strict=True):
            edges = names[passage.dialogue]
            given.append(edges[(edges[:, 0] >= passage.span[0]) & (edges[:, 1] < passage.span[1])])
            given[-1] = characters.searchsorted(given[-1] + shift)
        rows, messages, named = (
            torch.from_numpy(x).to(device)
            for x in (characters, packed.messages()[characters], np.concatenate(given))
        )
        states = self.model.encoder(packed.encoder_input(packed.ids()).to(device))
        states = states.index_select(0, rows)
        found = heads.find(states, messages, SPAN_FLOOR)
        terms, statuses = (
            torch.cat(both).cpu().numpy()
            for both in zip(found.parts, heads.label(states, named), strict=True)
        )
        edges = characters[torch.cat([found.spans, named]).cpu().numpy()]
        owners = packed.owner[edges[:, 0]]
        chances, statuses = found.probability.tolist(), np.exp(statuses.astype(np.float64))
        for row, (first, last) in enumerate((edges - shifts[owners, None]).tolist()):
            passage, is_named = packed.samples[owners[row]], row >= len(chances)
            if not passage.core[0] <= first < passage.core[1]:
                continue
            lattice = passage.dialogue.lattice
            message, turn = int(lattice.message[first]), int(lattice.turn[first])
            start, end = int(lattice.offset[first]), int(lattice.offset[last]) + 1
            text = passage.dialogue.dialogue.messages[message].text[start:end]
            link, chance = self._linker.link(text, terms[row]), NAMED if is_named else chances[row]
            sighting = Sighting(message, start, end, turn, text, *link, chance, statuses[row])
            yield passage.dialogue, is_named, sighting


def _disjoint(found: Sequence[Sighting], named: Sequence[Sighting]) -> list[Sighting]:
    """The likeliest of those that overlap, with the chances of its rivals for the same thing.

    A listed name comes first, unless it is only a part of a sure mention of no other term, as
    头疼 is of 舌头疼.
    """
    sure = {place: s for s in found if s.probability > SURE for place in _places(s)}
    whole = [
        s
        for s in named
        if (around := sure.get((s.message, s.start))) is None
        or around.start == s.start
        or around.end < s.end
        or around.term not in (None, s.term)
    ]
    kept: list[Sighting] = []
    taken: dict[tuple[int, int], int] = {}
    for sighting in (*whole, *sorted(found, key=lambda s: -s.probability)):
        rival = next((taken[place] for place in _places(sighting) if place in taken), None)
        if rival is None:
            taken.update(dict.fromkeys(_places(sighting), len(kept)))
            kept.append(sighting)
        elif kept[rival].thing == sighting.thing:
            together = min(kept[rival].probability + sighting.probability, 1.0)
            kept[rival] = kept[rival]._replace(probability=together)
    return sorted(kept, key=lambda sighting: sighting[:2])


def _resolved(sightings: Sequence[Sighting]) -> list[Sighting]:
    """One character that repeats the end of a recent mention, as 疼 does 腰疼, means that thing."""
    resolved: list[Sighting] = []
    for sighting in sightings:
        for earlier in () if sighting.term else reversed(resolved[-RECENT_MENTIONS:]):
            if (
                sighting.turn - earlier.turn <= RECENT_TURNS
                and len(sighting.text) == 1
                and earlier.text.endswith(sighting.text)
            ):
                sighting = sighting._replace(term=earlier.term, thing=earlier.thing)
                break
        resolved.append(sighting)
    return resolved


def _places(sighting: Sighting) -> list[tuple[int, int]]:
    return [(sighting.message, offset) for offset in range(sighting.start, sighting.end)]
