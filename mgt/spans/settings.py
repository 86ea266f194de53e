"""The span model's settings."""

import re
from typing import Literal

from pydantic import Field, field_validator

from mgt.training.settings import Amount, Count, LoopSettings, Share, Size

CANTEMIST_QUESTIONS = {
    "MORFOLOGIA_NEOPLASIA": "La morfología o histología de las neoplasias hace referencia "
    "a la forma y estructura de las células tumorales"
}


class SpanSettings(LoopSettings):
    """The defaults are CANTEMIST's preset."""

    epochs: Count = 4
    batch_tokens: Size = 2048
    learning_rate: Amount = 1e-4
    pretrain_learning_rate: Amount = 5e-5
    head_learning_rate: Amount = 1e-3
    encoder: str = "google-bert/bert-base-multilingual-cased"
    questions: dict[str, str] = Field(CANTEMIST_QUESTIONS, min_length=1)
    code_pattern: str = r"(\d{4})/(\d{1,2})(?:/(H))?"
    parts_per: Literal["span", "token"] = "span"
    code_weight: Amount = 1.0
    passage_tokens: Size = 320
    mention_tokens: Size = 64
    head_width: Size = 384
    empty_rate: Share = 0.1
    freeze_embeddings: bool = True
    threshold: Share | None = None
    name_weight: Amount = 10.0
    min_reports: Size = 3

    @field_validator("code_pattern")
    @classmethod
    def _has_groups(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        if not groups:
            raise ValueError("needs one (group) for each part of a code")
        return pattern
