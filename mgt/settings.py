"""Every setting of both models, and the recipes that fill them in."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from mgt.corpora.files import File
from mgt.errors import InputError

Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]


class LoopSettings(BaseModel):
    """What the training loop reads, whichever model it trains."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: Count = 6
    pretrain_epochs: Count = 0
    batch_tokens: Size = 4096
    accumulate: Size = 1
    learning_rate: Amount = 6e-4
    pretrain_learning_rate: Amount = 1e-3
    warmup: Rate = 0.05
    decay: Annotated[float, Field(gt=0, le=1)] = 0.95
    adam_epsilon: Annotated[float, Field(gt=0)] = 1e-8
    weight_decay: Amount = 0.01
    clip_norm: Annotated[float, Field(gt=0)] = 1.0
    average: Rate = 0.0
    dropout: Rate = 0.1
    mask_rate: Rate = 0.15
    seed: Count = 0
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    activation_checkpointing: bool | None = None
    compile: bool = False
    workers: Count | None = None
    checkpoint_steps: Size = 200
    evaluate_every: Size = 1


class DialogueSettings(LoopSettings):
    """The Multi-Granularity Transformer. The defaults are the `default` recipe."""

    pretrain_epochs: Count = 10
    average: Rate = 0.998
    tokens: Literal["both", "characters", "words"] = "both"
    position: Literal["absmin", "fourpos", "absolute"] = "absmin"
    mask: Literal["hierarchical", "adjacent", "interlace", "full"] = "hierarchical"
    roles: Literal["distinct", "shared"] = "distinct"
    context: Literal["window", "dialogue"] = "window"
    full_last_layer: bool = True
    turn_encoding: bool = True
    width: Size = 256
    heads: Size = 4
    feed_forward: Size = 507
    encoder_layers: Size = 3
    decoder_layers: Size = 3
    min_dialogues: Size = 5
    span_weight: Amount = 0.5
    mention_tokens: Size = 16
    match_names: bool = True
    short_windows: Amount = 0.15
    answer_swaps: Count = 8
    unknown_characters: Rate = 0.05
    unknown_words: Rate = 0.1
    span_vote: Share = 0.8
    beam: Size = 5

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} is no multiple of heads={self.heads}")
        if self.context == "dialogue" and self.mask == "full":
            raise ValueError("context=dialogue keeps its cost linear, which mask=full would not")
        return self

    @property
    def layer_masks(self) -> list[str]:
        last = "full" if self.full_last_layer and self.context == "window" else self.mask
        return [*[self.mask] * (self.encoder_layers - 1), last]


class JointSettings(LoopSettings):
    """The joint recognition and normalisation model. The defaults are CANTEMIST's preset."""

    epochs: Count = 4
    batch_tokens: Size = 2048
    learning_rate: Amount = 1e-4
    pretrain_learning_rate: Amount = 5e-5
    head_learning_rate: Amount = 1e-3
    encoder: str = "google-bert/bert-base-multilingual-cased"
    questions: Annotated[dict[str, str], Field(min_length=1)] = {
        "MORFOLOGIA_NEOPLASIA": "La morfología o histología de las neoplasias hace referencia "
        "a la forma y estructura de las células tumorales"
    }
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


AnySettings = TypeVar("AnySettings", bound=LoopSettings)


def read_recipe(recipe: str | Path) -> dict[str, Any]:
    """The values of a TOML file, or of the recipe of that name in the package."""
    named = {
        entry.name.removesuffix(".toml"): entry for entry in (files("mgt") / "recipes").iterdir()
    }
    if str(recipe) in named:
        text = named[str(recipe)].read_text(encoding="utf-8")
    elif Path(recipe).is_file():
        text = File.at(Path(recipe)).text()
    else:
        raise InputError(
            f"no recipe {recipe}: name a TOML file or one of {', '.join(sorted(named))}"
        )
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{recipe}: not valid TOML: {error}") from None


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` strings into values. `TABLE.KEY=VALUE` makes an entry of a table."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, got {assignment!r}")
        table, dot, entry = key.partition(".")
        if dot:
            values.setdefault(table, {})[entry] = value
        else:
            values[key] = value
    return values


def validate(kind: type[AnySettings], values: Mapping[str, Any]) -> AnySettings:
    """Build settings, or say which value is wrong and why."""
    try:
        return kind(**values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, list(kind.model_fields), 1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(kind.model_fields)}"
        raise InputError(f"unknown setting {key}: {hint}")
    cause = problem["msg"].removeprefix("Value error, ")
    raise InputError(f"setting {key}={problem['input']}: {cause}" if key else f"settings: {cause}")
