"""Running MGT over the windows of many dialogues, in packed batches."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mgt.dialogue.model.decoder_inputs import MemoryPages
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.model.samples import Encoded, Packed, Sample
from mgt.dialogue.prediction.beam import Cached, Stepper, beam_search
from mgt.dialogue.prediction.repeats import encode_without_repeats
from mgt.dialogue.prediction.vote import Sighting, vote
from mgt.dialogue.windows import windows_in
from mgt.nn.batching import under_budget
from mgt.nn.devices import predicting_on, prediction_tokens
from mgt.records import Label
from mgt.text.lattice import Turns

SPAN_FLOOR = 0.1


@dataclass(frozen=True)
class Reading:
    """What the model makes of one window."""

    turns: Turns
    labels: dict[Label, float] = field(default_factory=dict)  # with confidences, in order
    sightings: Sequence[Sighting] = ()


class Reader:
    def __init__(self, model: MGT, beam: int | None = None, precision: str = "auto") -> None:
        self.model, self.beam = model, beam or model.settings.beam
        self._precision = precision
        heads_vote = model.heads is not None and model.reads_windows
        self._vote_weight = model.settings.span_vote * heads_vote

    @property
    def batch_tokens(self) -> int:
        return prediction_tokens(self.device)

    @property
    def device(self) -> torch.device:
        return self.model.encoder.embedding.weight.device

    def windows_of(self, dialogue: Encoded) -> list[Turns]:
        """The windows whose fold gives the dialogue's findings."""
        turns = dialogue.lattice.turns
        return (
            windows_in(dialogue.lattice) if self.model.reads_windows or not turns else [(0, turns)]
        )

    def read(self, requests: Sequence[tuple[Encoded, Sequence[Turns]]]) -> list[list[Reading]]:
        """For each dialogue, a reading of each of its windows."""
        samples = [s for dialogue, windows in requests for s in self.samples(dialogue, windows)]
        batches = under_budget(samples, lambda sample: sample.size, self.batch_tokens)
        with predicting_on(self.device, self._precision):
            readings = iter(
                [r for b in batches for r in self._read(Packed(b, self.model.settings))]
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
        return encode_without_repeats(self.model.encoder, packed, self.device)

    def stepper(self, states: Tensor, pages: MemoryPages) -> Stepper:
        return Cached(self.model.decoder, self.model.decoder.remember(states, pages))

    def _read(self, packed: Packed) -> list[Reading]:
        decoder, labels = self.model.decoder, self.model.labels
        states, pages = self.encode(packed), packed.memory().to(self.device)
        stepper = self.stepper(states, pages)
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
        characters = packed.characters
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
