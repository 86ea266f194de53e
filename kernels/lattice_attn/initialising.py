"""Parameters that are never left as raw memory, whoever builds or loads the model."""

from typing import Any

import torch
from torch import Tensor, nn

LOADED = "_is_hf_initialized"  # transformers' mark on what it has loaded or initialised


class Initialised(nn.Module):
    """A module with parameters of its own, which no other library knows how to initialise.

    transformers' `from_pretrained` builds a model on the meta device, loads what the checkpoint
    has, and initialises the rest of those layers that it knows. Its mark on a module is the only
    sign of that moment.
    """

    def starting_values(self) -> dict[str, Tensor]:
        """New values for the parameters that the submodules do not set for themselves."""
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self, keep_loaded: bool = False) -> None:
        for name, value in self.starting_values().items():
            parameter = self.get_parameter(name)
            if not (keep_loaded and getattr(parameter, LOADED, False)):
                parameter.copy_(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == LOADED and value and not getattr(self, LOADED, False):
            self.reset_parameters(keep_loaded=True)
        super().__setattr__(name, value)
