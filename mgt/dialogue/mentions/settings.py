"""The mention model's settings."""

from typing import Literal

from mgt.dialogue.settings import EncoderSettings
from mgt.training.settings import Amount, Count, Share, Size


class MentionSettings(EncoderSettings):
    """The defaults are the `default` recipe."""

    epochs: Count = 10
    batch_tokens: Size = 2048
    learning_rate: Amount = 1e-3
    encoder: str = ""
    encoder_learning_rate: Amount = 6e-5
    frozen_layers: Count = 0
    embeddings_from: str = ""
    encoder_layers: Size = 4
    feed_forward: Size = 512
    turn_layers: Count = 2
    reach: Size = 64
    words: Literal["all", "names"] = "all"
    exchanges: Amount = 0.7
    name_swaps: Share = 0.4
    min_confidence: Share = 0.2
