"""The state of an unfinished run, in one safetensors file that is replaced in one step."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from mgt.errors import InputError
from mgt.io.model_folder import save_tensors

FORMAT_VERSION = 1
# These change how a run is carried out, not what it learns, so a resumed run may differ in them.
FREE_SETTINGS = {
    "accumulate",
    "activation_checkpointing",
    "checkpoint_steps",
    "compile",
    "cuda_graphs",
    "evaluate_every",
    "precision",
    "workers",
}

Groups = Mapping[str, Mapping[str, Tensor]]


@dataclass
class Position:
    """The next batch to train on, and the best dev score before it."""

    stage: int = 0
    epoch: int = 0
    batch: int = 0
    step: int = 0
    best: float | None = None


class Checkpoint:
    """`identity` holds the settings and a digest of the data; a resumed run must have the same."""

    def __init__(self, out: Path, identity: Mapping[str, Any]) -> None:
        self.path = self.path_in(out)
        self._identity = {key: v for key, v in identity.items() if key not in FREE_SETTINGS}

    @staticmethod
    def path_in(out: Path) -> Path:
        return out / "training" / "checkpoint.safetensors"

    def save(self, position: Position, groups: Groups) -> None:
        tensors = {
            f"{group}/{name}": value
            for group, values in groups.items()
            for name, value in values.items()
        }
        state = {
            "format_version": FORMAT_VERSION,
            "identity": self._identity,
            "position": asdict(position),
        }
        save_tensors(self.path, tensors, {"run": json.dumps(state)})

    def load(self) -> tuple[Position, dict[str, dict[str, Tensor]]]:
        try:
            with safe_open(self.path, "pt") as file:
                state = json.loads(file.metadata()["run"])
            tensors = load_file(self.path)
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path}: damaged checkpoint ({error}); start again with --overwrite"
            ) from None
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path}: written by a newer release; upgrade mgt-attention")
        for key, value in state["identity"].items():
            if (now := self._identity.get(key, value)) != value:
                change = "other data" if key == "data" else f"{key}={value}, not {now}"
                raise InputError(
                    f"cannot resume: the run began with {change}. Repeat its command, "
                    "or start again with --overwrite"
                )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor.clone()
        return Position(**state["position"]), groups
