"""`convert`, for every kind of model that it knows."""

import os
import sys
from typing import Any, TypeVar

from torch import nn

from lattice_attn.backends.choice import BACKENDS
from lattice_attn.checks import check_choice
from lattice_attn.dropins import torch_encoder
from lattice_attn.layout import POSITIONS

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, position: str | None = "absmin", backend: str = "auto") -> Model:
    """Give every encoder in `model` lattice attention, in place. It then computes what it did.

    It takes `nn.TransformerEncoderLayer`s and Hugging Face's BERT family, which gain a position
    term that starts at zero, and its speech encoders with relative positions, which keep their own.
    Convert before making the optimiser or wrapping in DDP, so that they see the new parameters.
    """
    check_choice("position", position, (*POSITIONS, None))
    check_choice("backend", backend, BACKENDS)
    changes = torch_encoder.prepare(model, position, backend)
    if "transformers" in sys.modules:  # it is optional, and slow to import
        from lattice_attn.dropins import huggingface

        changes += huggingface.prepare(model, position, backend)
    if not changes:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise ValueError(
            f"model ({kind}) has no nn.TransformerEncoderLayer, and is none of the Hugging Face "
            "encoders that can be converted: BERT, RoBERTa, XLM-R, ELECTRA, ERNIE, DistilBERT, "
            "Wav2Vec2-Conformer, Wav2Vec2-BERT and Parakeet"
        )
    for change in changes:
        change()
    return model


def from_pretrained(kind: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    """As `kind.from_pretrained(name, **options)`, converted. `kind` is a class of transformers.

    A converted model that was saved comes back with its position term.
    """
    from lattice_attn.dropins import huggingface

    return huggingface.from_pretrained(kind, name, convert, options)
