"""Where the decoder looked as it wrote each finding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mgt.dialogue.model.decoder_inputs import ROW, Targets
from mgt.dialogue.model.samples import Encoded, Packed
from mgt.dialogue.prediction.reading import Reader, Reading
from mgt.records import Finding, Label
from mgt.text.lattice import ROLE


class Focus(NamedTuple):
    """A token that the decoder read, and its last layer's weight on it, averaged over the heads."""

    text: str
    is_role: bool
    for_term: float
    for_status: float


@torch.no_grad()
def focus_of(
    reader: Reader, dialogue: Encoded, readings: Sequence[Reading], findings: Sequence[Finding]
) -> list[list[Focus]]:
    """For each finding, the tokens of the window that was surest of it."""
    if not findings:
        return []
    model = reader.model
    labels = [Label(finding.term, finding.status) for finding in findings]
    surest = [max(readings, key=lambda reading: reading.labels.get(label, -1)) for label in labels]
    packed = Packed(reader.samples(dialogue, [reading.turns for reading in surest]), model.settings)
    pages = packed.memory()
    sequences = [model.labels.sequence(reading.labels) for reading in surest]
    targets = Targets.build(sequences, np.arange(len(sequences)), pages)
    memories = model.decoder.remember(reader.encode(packed), pages.to(reader.device))
    weights = model.decoder(targets.to(reader.device), memories)[1].mean(1).cpu()
    texts = [text for sample in packed.samples for text in dialogue.lattice.tokens[sample.tokens]]
    focus = []
    for rows, label, reading in zip(targets.grid, labels, surest, strict=True):
        row, step = divmod(2 * list(reading.labels).index(label), ROW)
        items = targets.item_row == rows[row]
        own = targets.item_page[items]
        read = ~pages.blank[own]
        tokens = pages.read[pages.state[own][read]].tolist()
        pairs = weights[items][:, step : step + 2].mT[read].tolist()
        focus.append(
            [
                Focus(texts[t], packed.kind[t] == ROLE, *w)
                for t, w in zip(tokens, pairs, strict=True)
            ]
        )
    return focus
