"""The mention model's settings."""

from typing import Literal

from mgt.dialogue.settings import EncoderSettings
from mgt.training.settings import Amount, Count, Rate, Share, Size


class MentionSettings(EncoderSettings):
    """The defaults are the `default` recipe."""

    epochs: Count = 6
    batch_tokens: Size = 2048
    learning_rate: Amount = 1.2e-3
    encoder: str = ""
    encoder_learning_rate: Amount = 6e-5
    frozen_layers: Count = 0
    embeddings_from: str = ""
    encoder_layers: Size = 4
    feed_forward: Size = 512
    turn_layers: Count = 1
    reach: Size = 48
    words: Literal["all", "names"] = "names"
    exchanges: Amount = 2.0
    name_swaps: Share = 0.4
    unknown_characters: Rate = 0.02
    unknown_words: Rate = 0.3
    min_confidence: Share = 0.2
