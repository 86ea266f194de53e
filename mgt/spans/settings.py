"""The span model's settings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import field_validator

from mgt.records import Report
from mgt.spans.conll import TOKEN
from mgt.spans.scoring import TUMOUR
from mgt.training.settings import Amount, Count, LoopSettings, Share, Size, validate

CANTEMIST_QUESTIONS = {
    TUMOUR: "La morfología o histología de las neoplasias hace referencia "
    "a la forma y estructura de las células tumorales"
}
ICD_O = r"(\d{4})/(\d{1,2})(?:/(H))?"
ANY_CODE = r"([^.]*)\.?(.*)"  # as in ICD-10: a category, and what follows its dot
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
# The defaults of format 1, under which its checkpoints began.
FIRST_FORMAT = {
    "encoder": MULTILINGUAL_BERT,
    "learning_rate": 1e-4,
    "code_weight": 1.0,
    "empty_rate": 0.1,
    "rename_rate": 0.0,
}
ANY_CORPUS = {
    "encoder": MULTILINGUAL_BERT,
    "questions": {},
    "learning_rate": 5e-5,
    "code_weight": 1.0,
    "empty_rate": 1.0,
}
FEWEST_STEPS = 100  # in an epoch, or a small corpus would hardly move the weights
SMALLEST_BATCH = 256


class SpanSettings(LoopSettings):
    """The defaults are CANTEMIST's preset."""

    epochs: Count = 4
    batch_tokens: Size = 2048
    learning_rate: Amount = 8e-5
    pretrain_learning_rate: Amount = 5e-5
    head_learning_rate: Amount = 1e-3
    encoder: str = "FacebookAI/xlm-roberta-base"
    questions: dict[str, str] = CANTEMIST_QUESTIONS
    code_pattern: str = ICD_O
    parts_per: Literal["span", "token"] = "span"
    code_weight: Amount = 0.5
    passage_tokens: Size = 320
    passages: Literal["sentences", "overlapping"] = "sentences"
    mention_tokens: Size = 64
    head_width: Size = 384
    empty_rate: Share = 0.15
    rename_rate: Share = 0.6
    freeze_embeddings: bool = True
    threshold: Share | None = None
    name_weight: Amount = 10.0
    spelling_weight: Amount = 8.0
    min_reports: Size = 3

    @field_validator("questions", mode="before")
    @classmethod
    def _may_be_none(cls, questions: object) -> object:
        return {} if questions in ("", "none") else questions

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


def choose_settings(
    train: Sequence[Report], given: Mapping[str, Any], valid_codes: Iterable[str] = ()
) -> SpanSettings:
    """`given` over what suits the data. Questions, or CANTEMIST's type alone, keep the preset."""
    mentions = [mention for report in train for mention in report.mentions]
    asks = "questions" in given and validate(SpanSettings, given).questions
    chosen: dict[str, Any] = {}
    if not asks and {mention.type for mention in mentions} != {TUMOUR}:
        largest = SpanSettings.model_fields["batch_tokens"].default
        size = sum(len(TOKEN.findall(report.text)) for report in train) // FEWEST_STEPS
        chosen = ANY_CORPUS | {"batch_tokens": min(largest, max(size, SMALLEST_BATCH))}
    codes = {*valid_codes, *(mention.code for mention in mentions if mention.code)}
    if 2 * sum(bool(re.fullmatch(ICD_O, code)) for code in codes) < len(codes):
        chosen["code_pattern"] = ANY_CODE
    return validate(SpanSettings, chosen | dict(given))
