"""What batches of both models share."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lattice_attn import Capacity, Layout

Item = TypeVar("Item")


@dataclass(frozen=True)
class Movable:
    """A record whose tensors, layouts and nested records move to a device together."""

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self, **{name: v.to(device) for name, v in values.items() if hasattr(v, "to")}
        )


def under_budget(
    items: Iterable[Item], size: Callable[[Item], int], budget: int
) -> Iterator[list[Item]]:
    """Consecutive groups whose sizes add up to at most `budget`. A larger item goes alone."""
    group: list[Item] = []
    total = 0
    for item in items:
        tokens = size(item)
        if group and total + tokens > budget:
            yield group
            group, total = [], 0
        group.append(item)
        total += tokens
    if group:
        yield group


class Room:
    """Sizes to which batches are padded, so that one CUDA graph serves them all. They only grow."""

    HEADROOM = 1.15

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.sizes: dict[str, int] = {}

    def size(self, name: str, need: int) -> int:
        if need > self.sizes.get(name, -1):
            self.sizes[name] = math.ceil(need * self.HEADROOM)
        return self.sizes[name]

    def rows(self, name: str, x: Tensor, fill: float = 0) -> Tensor:
        """`x` with at least one more row, all `fill`."""
        return filled(x, self.size(name, len(x) + 1), fill)

    def layout(self, name: str, layout: Layout) -> Layout:
        needs = Capacity.covering([layout], tokens=self.tokens)._asdict()
        sizes = {field: self.size(f"{name} {field}", need) for field, need in needs.items()}
        return layout.pad_to(Capacity(**sizes | {"tokens": self.tokens}))


def filled(x: Tensor, rows: int, fill: float = 0) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, rows - len(x)), value=fill)
