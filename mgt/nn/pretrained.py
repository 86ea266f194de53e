"""Opening Hugging Face encoders. transformers is optional, so import this only to use one."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mgt.errors import InputError, MgtError

try:
    import transformers
    from tokenizers import Tokenizer as Tokenizer
    from transformers.initialization import no_init_weights
except ModuleNotFoundError:
    raise MgtError(
        "a pretrained encoder needs transformers. In the clone of mgt-attention, run: "
        'pip install ".[spans]"'
    ) from None


def load_encoder(name: str, dropout: float, with_language_head: bool = False) -> tuple[Any, Any]:
    """The model of a folder or Hub name, and its tokenizer."""
    kind = transformers.AutoModelForMaskedLM if with_language_head else transformers.AutoModel
    try:
        with _quietly():
            config = transformers.AutoConfig.from_pretrained(name)
            if config.is_encoder_decoder:
                raise ValueError(f"{config.model_type} has a decoder too; choose one such as BERT")
            # Dropout on attention weights would rule out the fused attention kernel on the CPU.
            rates = dict.fromkeys(["attention_probs_dropout_prob", "attention_dropout"], 0.0)
            rates |= dict.fromkeys(["hidden_dropout_prob", "dropout"], dropout)
            config.update({key: rate for key, rate in rates.items() if hasattr(config, key)})
            # Unless told not to, transformers downloads kernels on a GPU, and runs them.
            has_kernels = hasattr(transformers.PreTrainedModel, "use_kernels")
            options = {"use_kernels": False} if has_kernels else {}
            model = kind.from_pretrained(name, config=config, dtype=torch.float32, **options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            if not tokenizer.is_fast:
                raise ValueError("it has no fast tokenizer, which says where each token lies")
            if with_language_head and tokenizer.mask_token_id is None:
                raise ValueError("it has no mask token, so it cannot be pre-trained")
            return model, tokenizer
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the encoder {name}: {str(error).splitlines()[0]}") from None


def longest_input(encoder: Any, tokenizer: Any) -> int:
    """In tokens. XLNet has no limit, and RoBERTa counts its positions from after its padding."""
    limit = getattr(encoder.config, "max_position_embeddings", -1)
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        limit -= padding + 1
    return min(limit, tokenizer.model_max_length) if limit > 0 else tokenizer.model_max_length


def configuration_of(encoder: Any) -> dict[str, Any]:
    return json.loads(encoder.config.to_json_string(use_diff=False))


def unfilled_encoder(configuration: Mapping[str, Any]) -> Any:
    """Its weights are for the caller to load."""
    with no_init_weights():
        return transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**configuration)
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list the heads that are rightly left behind, under a progress bar."""
    logs = transformers.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
