"""A model folder: `model.json`, and the safetensors file that it names.

The weights carry their checksum in their name and are written first. Replacing `model.json` then
switches from one whole model to the next in a single step.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mgt.errors import InputError
from mgt.io.writing import replacing, take_permissions

FORMAT_VERSION = 2
DESCRIPTION = "model.json"
COMMANDS = {"dialogue": "mgt extract", "mentions": "mgt extract", "joint": "mgt spans predict"}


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
    replaced = stored_checksum(folder)
    tensors = {n: x.to(dtype) if x.is_floating_point() else x for n, x in weights.items()}
    with replacing(folder / DESCRIPTION) as draft:
        unnamed = draft.with_name(f"{draft.name}.weights")
        save_tensors(unnamed, tensors)
        take_permissions(unnamed, folder / _weights_name(replaced) if replaced else draft)
        checksum = _checksum(unnamed)
        unnamed.replace(folder / _weights_name(checksum))
        header = {"format_version": FORMAT_VERSION, "kind": kind, "sha256": checksum}
        draft.write_text(
            json.dumps(header | dict(description), ensure_ascii=False, indent=1), encoding="utf-8"
        )
    if replaced and replaced != checksum:
        (folder / _weights_name(replaced)).unlink(missing_ok=True)


def stored_description(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no model.json. One that another program wrote is refused."""
    path = folder / DESCRIPTION
    if not path.exists():
        return None
    with suppress(ValueError, KeyError, TypeError):
        description: dict[str, Any] = json.loads(path.read_bytes())
        if description["kind"] in COMMANDS and re.fullmatch("[0-9a-f]{64}", description["sha256"]):
            return description
    raise InputError(
        f"{path} is damaged or was not written by mgt; move it, or choose another folder"
    )


def kind_of(folder: Path) -> str | None:
    """None where `opened` will say what is wrong."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / DESCRIPTION).read_bytes())["kind"])
    return None


def stored_checksum(folder: Path) -> str | None:
    description = stored_description(folder)
    return description["sha256"] if description else None


def identity_of(folder: Path) -> str:
    """A digest of the whole model, since its description holds the checksum of its weights."""
    return _checksum(folder / DESCRIPTION)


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
    except (ValueError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder}: damaged model: {error}") from None


def _weights_name(checksum: str) -> str:
    return f"weights-{checksum[:12]}.safetensors"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
