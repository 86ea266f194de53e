"""Prediction with nothing shared or cached, which `Reader` is checked against."""

import torch
from torch import Tensor

from mgt.dialogue.model.decoder import Decoder
from mgt.dialogue.model.decoder_inputs import MemoryPages, Targets
from mgt.dialogue.prediction.reading import Reader


class Uncached:
    """Decodes every prefix afresh, as training does."""

    def __init__(self, decoder: Decoder, states: Tensor, pages: MemoryPages) -> None:
        self._decoder, self._states, self._pages = decoder, states, pages
        self._windows = torch.arange(pages.windows)

    def states(self, prefixes: Tensor) -> Tensor:
        windows, beams, length = prefixes.shape
        owners = self._windows.repeat_interleave(beams).numpy()
        written = prefixes[..., 1:].flatten(0, 1).tolist()
        targets = Targets.build(written, owners, self._pages.to(torch.device("cpu")))
        memories = self._decoder.remember(self._states, self._pages)
        states, _ = self._decoder(targets.to(prefixes.device), memories)
        return states.view(windows, beams, -1, states.shape[-1])[:, :, length - 1]

    def follow(self, windows: Tensor, parents: Tensor) -> None:
        self._windows = self._windows[windows.cpu()]


class PlainReader(Reader):
    def encode(self, packed):
        return self.model.encoder(packed.encoder_input(packed.ids()).to(self.device))

    def stepper(self, states, pages):
        return Uncached(self.model.decoder, states, pages)
