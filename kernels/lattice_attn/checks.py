"""Argument checks. Each error names the argument and the cause."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lattice_attn.torch_private import assert_on_device

FLAGS = ("is_role", "padding_mask")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_rate(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def host_columns(ndim: int, **given: Any) -> dict[str, NDArray[Any]]:
    """The columns that are not None, as int64 or bool arrays of one shape on the host."""
    columns = {name: c for name, c in given.items() if c is not None or name in ("head", "tail")}
    for name, column in columns.items():
        if not isinstance(column, Tensor):
            try:
                # `require` copies only what torch cannot share, such as a reversed view.
                column = torch.from_numpy(np.require(column, requirements=["C", "W"]))
            except (TypeError, ValueError):
                raise TypeError(
                    f"{name} must be a tensor, an array or a list of integers"
                ) from None
        if column.ndim != ndim:
            form = "[tokens]; use from_padded for a batch" if ndim == 1 else "[batch, n]"
            raise ValueError(f"{name} has shape {list(column.shape)} but must be {form}")
        columns[name] = column
        if column.shape != columns["head"].shape:
            raise ValueError(
                f"{name} has shape {list(column.shape)} but head has {list(columns['head'].shape)}"
            )
        if column.numel():
            _check_type(name, column.dtype)
    # One copy for all that are on a device, so that the host waits for it once.
    if remote := [name for name, column in columns.items() if not column.is_cpu]:
        device = columns[remote[0]].device
        stacked = torch.stack([columns[name].to(device, torch.int64) for name in remote]).cpu()
        columns |= dict(zip(remote, stacked, strict=True))
    return {
        name: np.ascontiguousarray(column.numpy(), np.bool_ if name in FLAGS else np.int64)
        for name, column in columns.items()
    }


def _check_type(name: str, dtype: torch.dtype) -> None:
    if name == "padding_mask" and dtype != torch.bool:
        raise TypeError(f"padding_mask must be boolean, True at padding, got {dtype}")
    if dtype.is_floating_point or dtype.is_complex or (dtype == torch.bool and name not in FLAGS):
        raise TypeError(
            f"{name} must hold {'booleans' if name in FLAGS else 'integers'}, got {dtype}"
        )


def require(condition: Tensor, message: str) -> None:
    """A check that does not make the host wait for a device."""
    if condition.is_cpu and not torch.compiler.is_compiling():
        if not condition:
            raise ValueError(message)
    else:
        assert_on_device(condition, message)
