"""The state of an unfinished run, in one safetensors file that is replaced in one step."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from mgt.errors import InputError
from mgt.io.model_folder import save_tensors

FORMAT_VERSION = 2  # version 1 has no checksum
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
    """The checkpoint of the folder `out`, if it has one."""

    def __init__(self, out: Path) -> None:
        self.path = self.path_in(out)

    @staticmethod
    def path_in(out: Path) -> Path:
        return out / "training" / "checkpoint.safetensors"

    def save(
        self, identity: Mapping[str, Any], began_in: int, position: Position, groups: Groups
    ) -> None:
        tensors = {
            f"{group}/{name}": value.detach().cpu()
            for group, values in groups.items()
            for name, value in values.items()
        }
        state = {
            "format_version": FORMAT_VERSION,
            "began_in": began_in,
            "identity": identity,
            "position": asdict(position),
        }
        run = json.dumps(state)
        save_tensors(self.path, tensors, {"run": run, "sha256": _checksum(run, tensors)})

    def began_in(self) -> int:
        """The format version at which the run began."""
        with self._opened() as (state, _):
            return int(state.get("began_in", 1))

    def load(self, identity: Mapping[str, Any]) -> tuple[Position, dict[str, dict[str, Tensor]]]:
        with self._opened() as (state, notes):
            tensors = load_file(self.path)
            if state["format_version"] == 1 and "sha256" not in notes:
                _check_end(tensors)
            elif _checksum(notes["run"], tensors) != notes["sha256"]:
                raise ValueError("it does not match its checksum")
            position, change = (
                Position(**state["position"]),
                change_from(state["identity"], identity),
            )
        if change:
            raise InputError(
                f"cannot resume: the run began with {change}. Repeat its command, "
                "or start again with --overwrite"
            )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor.clone()
        return position, groups

    @contextmanager
    def _opened(self) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
        try:
            with safe_open(self.path, "pt") as file:
                notes = file.metadata()
            state = json.loads(notes["run"])
            if state["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path}: written by a newer release; upgrade mgt-attention")
            yield state, notes
        except InputError:
            raise
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path}: damaged checkpoint ({error}); start again with --overwrite"
            ) from None


def identity_of(settings: Mapping[str, Any], data: Iterable[object]) -> dict[str, Any]:
    """What a resumed run must have again: the settings that matter, and a digest of the data."""
    digest = hashlib.sha256()
    for record in data:
        digest.update(ascii(record).encode())
    fixed = {key: value for key, value in settings.items() if key not in FREE_SETTINGS}
    return fixed | {"data": digest.hexdigest()}


def change_from(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> str | None:
    for key, value in stored.items():
        if (now := identity.get(key, value)) != value:
            return "other data" if key == "data" else f"{key}={value}, not {now}"
    return None


def _checksum(run: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(run.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_end(tensors: Mapping[str, Tensor]) -> None:
    """A crash leaves zeros at a file's end, where the last weight matrix lies and has none."""
    last = max(name for name in tensors if name.endswith(".weight"))
    if not tensors[last].flatten()[-8:].any():
        raise ValueError("it ends in zeros")
