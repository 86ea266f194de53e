"""Running MGT over the windows of many dialogues, in packed batches."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mgt.corpora.windows import sliding
from mgt.inference.vote import Sighting, vote
from mgt.models.batch import under_budget
from mgt.models.beam import Cached, Uncached, beam_search
from mgt.models.mgt import MGT
from mgt.models.repeats import distinct_states
from mgt.models.samples import Encoded, Packed, Sample, Turns
from mgt.records import Label
from mgt.text.lattice import CHARACTER

BATCH_TOKENS = {"cpu": 8192}
ACCELERATOR_BATCH_TOKENS = 131_072
SPAN_FLOOR = 0.1


@dataclass(frozen=True)
class Reading:
    """What the model makes of one window."""

    turns: Turns
    labels: dict[Label, float] = field(default_factory=dict)  # with confidences, in order
    sightings: Sequence[Sighting] = ()


class Reader:
    def __init__(self, model: MGT, beam: int | None = None, cached: bool = True) -> None:
        self.model, self.beam, self._cached = model, beam or model.settings.beam, cached
        heads_vote = model.heads is not None and model.reads_windows
        self._vote_weight = model.settings.span_vote * heads_vote
        self.batch_tokens = BATCH_TOKENS.get(self.device.type, ACCELERATOR_BATCH_TOKENS)

    @property
    def device(self) -> torch.device:
        return self.model.encoder.embedding.weight.device

    def windows_of(self, dialogue: Encoded) -> list[Turns]:
        """The windows whose fold gives the dialogue's findings."""
        turns = dialogue.lattice.turns
        return sliding(turns) if self.model.reads_windows or not turns else [(0, turns)]

    def read(self, requests: Sequence[tuple[Encoded, Sequence[Turns]]]) -> list[list[Reading]]:
        """For each dialogue, a reading of each of its windows."""
        samples = [s for dialogue, windows in requests for s in self.samples(dialogue, windows)]
        readings = (
            reading
            for batch in under_budget(samples, lambda sample: sample.size, self.batch_tokens)
            for reading in self._read(Packed(batch, self.model.settings))
        )
        return [
            [next(readings) if first < stop else Reading((first, stop)) for first, stop in windows]
            for _, windows in requests
        ]

    def samples(self, dialogue: Encoded, windows: Iterable[Turns]) -> list[Sample]:
        windows = [(first, stop) for first, stop in windows if first < stop]
        if self.model.settings.context == "window" or not windows:
            return [Sample(dialogue, window, [window]) for window in windows]
        return [Sample(dialogue, (0, dialogue.lattice.turns), windows)]

    def encode(self, packed: Packed) -> Tensor:
        batch = packed.encoder_input(packed.ids()).to(self.device)
        if not self._cached:
            return self.model.encoder(batch)
        levels = [level.to(self.device) for level in distinct_states(packed)]
        return self.model.encoder.without_repeats(batch, levels)

    @torch.no_grad()
    def _read(self, packed: Packed) -> list[Reading]:
        decoder, labels = self.model.decoder, self.model.labels
        states, pages = self.encode(packed), packed.memory().to(self.device)
        stepper = (
            Cached(decoder, decoder.remember(states, pages))
            if self._cached
            else Uncached(decoder, states, pages)
        )
        decoded = iter(
            beam_search(decoder, stepper, pages.windows, self.beam, 2 * labels.most_findings)
        )
        readings = []
        for sample, sightings in zip(packed.samples, self._sightings(packed, states), strict=True):
            turns = [sighting.turn for sighting in sightings]
            for window in sample.windows:
                found = {Label(labels.terms[t], labels.statuses[s]): p for t, s, p in next(decoded)}
                inside = sightings[bisect_left(turns, window[0]) : bisect_left(turns, window[1])]
                if self._vote_weight:
                    found = vote(found, inside, labels, self._vote_weight)
                readings.append(Reading(window, found, inside))
        return readings

    def _sightings(self, packed: Packed, states: Tensor) -> list[list[Sighting]]:
        by_sample: list[list[Sighting]] = [[] for _ in packed.samples]
        if self.model.heads is None:
            return by_sample
        characters = np.flatnonzero(packed.kind == CHARACTER)
        rows, messages = (
            torch.from_numpy(x).to(self.device) for x in (characters, packed.messages()[characters])
        )
        found = self.model.heads.find(states.index_select(0, rows), messages, SPAN_FLOOR)
        first, last = characters[found.spans.cpu().numpy()].T
        offset = packed.column("offset")
        columns = (
            packed.column("turn")[first],
            packed.column("message")[first],
            offset[first],
            offset[last] + 1,
        )
        for sample, *values in zip(
            packed.owner[first].tolist(),
            *(column.tolist() for column in (*columns, found.probability)),
            *(part.exp().cpu().numpy() for part in found.parts),
            strict=True,
        ):
            by_sample[sample].append(Sighting(*values))
        return by_sample
