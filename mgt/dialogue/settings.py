"""The decoder model's settings, and those that it shares with the mention model."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from mgt.training.settings import Amount, Count, LoopSettings, Rate, Share, Size

RECIPES = Path(__file__).parent / "recipes"


class EncoderSettings(LoopSettings):
    average: Rate = 0.998
    width: Size = 256
    heads: Size = 4
    feed_forward: Size = 507
    encoder_layers: Size = 3
    min_dialogues: Size = 5
    mention_tokens: Size = 16
    unknown_characters: Rate = 0.05
    unknown_words: Rate = 0.1

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} is no multiple of heads={self.heads}")
        return self


class DialogueSettings(EncoderSettings):
    """The Multi-Granularity Transformer. The defaults are the `decoder` recipe."""

    pretrain_epochs: Count = 10
    tokens: Literal["both", "characters", "words"] = "both"
    position: Literal["absmin", "fourpos", "absolute"] = "absmin"
    mask: Literal["hierarchical", "adjacent", "interlace", "full"] = "hierarchical"
    roles: Literal["distinct", "shared"] = "distinct"
    context: Literal["window", "dialogue"] = "window"
    full_last_layer: bool = True
    turn_encoding: bool = True
    decoder_layers: Size = 3
    span_weight: Amount = 0.5
    match_names: bool = True
    short_windows: Amount = 0.15
    answer_swaps: Count = 8
    span_vote: Share = 0.8
    beam: Size = 5

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.context == "dialogue" and self.mask == "full":
            raise ValueError("context=dialogue keeps its cost linear, which mask=full would not")
        return self

    @property
    def layer_masks(self) -> list[str]:
        last = "full" if self.full_last_layer and self.context == "window" else self.mask
        return [*[self.mask] * (self.encoder_layers - 1), last]
