"""The loop's settings, and how recipes and `--set` fill any model's in."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mgt.errors import InputError
from mgt.io.files import File

Count = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, Field(ge=1, lt=2**63)]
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
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    activation_checkpointing: bool | None = None
    compile: bool = False
    cuda_graphs: bool = True
    workers: Count | None = None
    checkpoint_steps: Size = 200
    evaluate_every: Size = 1


AnySettings = TypeVar("AnySettings", bound=LoopSettings)


def read_recipe(recipe: str | Path, shipped: Path | None = None) -> dict[str, Any]:
    """The values of a TOML file, or of the recipe of that name in the folder `shipped`."""
    named = {path.stem: path for path in sorted(shipped.iterdir())} if shipped else {}
    path = named.get(str(recipe), Path(recipe))
    if not path.is_file():
        others = f" or one of {', '.join(named)}" if named else ""
        raise InputError(f"no recipe {recipe}: name a TOML file{others}")
    text = File.at(path).text()
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{recipe}: not valid TOML: {error}") from None


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` strings into values. `TABLE.KEY=VALUE` makes an entry of a table."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, got {assignment!r}")
        table, dot, entry = key.partition(".")
        if table in values and isinstance(values[table], dict) != bool(dot):
            raise InputError(f"--set {assignment}: {table} is set both as a value and as a table")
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
    raise InputError(
        f"setting {key}={problem['input']!s:.80}: {cause}" if key else f"settings: {cause}"
    )
