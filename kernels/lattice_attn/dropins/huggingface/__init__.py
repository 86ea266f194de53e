"""Hugging Face's encoders. Only this package imports transformers."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from lattice_attn.dropins.huggingface import speech, text

HUB_OPTIONS = (
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def prepare(model: nn.Module, position: str | None, backend: str) -> list[Callable[[], None]]:
    """The changes that convert `model`. Nothing has changed yet if one is refused."""
    changes: list[Callable[[], None]] = []
    for module in model.modules():
        if text.is_encoder(module):
            text.check(module)
            changes.append(partial(text.convert, model, module, position, backend))
        elif speech.is_encoder(module):
            speech.check(module)
            changes.append(partial(speech.convert, module, backend))
    return changes


def from_pretrained(
    kind: Any, name: str | os.PathLike[str], convert: Callable[..., Any], options: dict[str, Any]
) -> Any:
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    config = options.get("config") or transformers.AutoConfig.from_pretrained(name, **hub)
    saved = getattr(config, text.SETTINGS, None)
    if saved is None:
        return convert(kind.from_pretrained(name, **options))
    concrete = kind
    if not issubclass(kind, transformers.PreTrainedModel):  # an Auto class
        with torch.device("meta"):
            concrete = type(kind.from_config(config, attn_implementation="eager"))

    def build(_: type, *arguments: Any, **named: Any) -> Any:
        return convert(concrete(*arguments, **named), **saved)

    # transformers then loads the position weights like any others, however they are stored.
    loader = type(
        concrete.__name__, (concrete,), {"__new__": build, "__module__": concrete.__module__}
    )
    return loader.from_pretrained(name, **options | {"attn_implementation": "eager"})  # type: ignore[attr-defined]
