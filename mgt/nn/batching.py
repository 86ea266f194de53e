"""What batches of both models share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import torch

Item = TypeVar("Item")


@dataclass(frozen=True)
class Movable:
    """A record whose tensors, layouts and nested records move to a device together."""

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return self._map(lambda value: value.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda value: value.pin_memory())

    def _map(self, change: Callable[[Any], Any]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self, **{name: change(v) for name, v in values.items() if hasattr(v, "pin_memory")}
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
