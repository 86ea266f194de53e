"""A model folder: `model.json`, and the safetensors file that it names.

The weights carry their checksum in their name and are written first. Replacing `model.json` then
switches from one whole model to the next in a single step.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mgt.errors import InputError
from mgt.io.writing import replacing

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
COMMANDS = {"dialogue": "mgt extract", "joint": "mgt spans predict"}


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], notes: dict[str, str] | None = None
) -> None:
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    try:
        with replacing(path) as partial:
            save_file(copies, partial, notes)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def save(
    folder: Path,
    kind: str,
    description: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    dtype: torch.dtype = torch.float32,
) -> None:
    unnamed = folder / ".weights"
    save_tensors(
        unnamed, {n: x.to(dtype) if x.is_floating_point() else x for n, x in weights.items()}
    )
    checksum = _checksum(unnamed)
    stored = unnamed.replace(folder / _weights_name(checksum))
    header = {"format_version": FORMAT_VERSION, "kind": kind, "sha256": checksum}
    text = json.dumps(header | dict(description), ensure_ascii=False, indent=1)
    with replacing(folder / DESCRIPTION) as path:
        path.write_text(text, encoding="utf-8")
    stored.chmod((folder / DESCRIPTION).stat().st_mode)  # safetensors leaves it private
    for old in folder.glob(_weights_name("?" * 12)):
        if old != stored:
            old.unlink()


@contextmanager
def opened(folder: Path, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """The description and the weights. A model that cannot be built from them is called damaged."""
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder}: not a model folder, as it has no {DESCRIPTION}")
    try:
        description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8-sig"))
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder}: has format version {description['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}; upgrade mgt-attention"
            )
        if description["kind"] != kind:
            raise InputError(f"{folder}: holds a model for `{COMMANDS[description['kind']]}`")
        weights = folder / _weights_name(description["sha256"])
        if not weights.is_file():
            raise ValueError(f"{weights.name} is missing")
        if _checksum(weights) != description["sha256"]:
            raise ValueError(f"{weights.name} does not match its checksum")
        yield description, load_file(weights)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{folder}: damaged model: {DESCRIPTION} lacks {error}") from None
    except (ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder}: damaged model: {error}") from None


def _weights_name(checksum: str) -> str:
    return f"weights-{checksum[:12]}.safetensors"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
