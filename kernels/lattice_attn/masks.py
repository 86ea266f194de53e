"""Which token sees which. `Mask.sees` is the definition, and the planner takes the same fields."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lattice_attn.checks import check_choice

UNLIMITED = 2**30  # no two positions are so far apart


class Spans(NamedTuple):
    """The columns of `Layout.spans`."""

    head: Tensor
    tail: Tensor
    sample: Tensor  # -1 at padding
    turn_role: Tensor  # 2 * turn + is_role


class Mask(NamedTuple):
    """A token sees its own turn, and some tokens have links to the turns beside it."""

    by_turn: bool  # otherwise the whole sample is one turn
    from_roles: bool = False  # only role tokens have links
    to_roles: bool = False  # links lead only to role tokens
    ahead: bool = False  # links lead to the next turn, as well as to the one before
    causal: bool = False
    before: int = UNLIMITED  # the window
    after: int = UNLIMITED
    max_distance: int = UNLIMITED  # hides nothing, but longer distances count as this one

    @classmethod
    def of(cls, name: str, causal: bool, window: Any, max_distance: int | None) -> "Mask":
        check_choice("mask", name, list(MASKS))
        check_choice("causal", causal, (False, True))
        sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
        if len(sides) != 2:
            raise ValueError(f"window must be one number or (before, after), got {window!r}")
        before, after = (_limit("window", side) for side in sides)
        return cls(
            *MASKS[name][:4], bool(causal), before, after, _limit("max_distance", max_distance)
        )

    @property
    def name(self) -> str:
        return next(name for name, mask in MASKS.items() if mask[:4] == self[:4])

    @property
    def has_window(self) -> bool:
        return self.before < UNLIMITED or self.after < UNLIMITED

    @property
    def is_narrowed(self) -> bool:
        """Whether it hides pairs within a turn."""
        return self.causal or self.has_window

    @property
    def clips(self) -> bool:
        return self.max_distance < UNLIMITED

    def sees(self, query: Spans, key: Spans) -> Tensor:
        """For columns that broadcast against each other."""
        seen = (query.sample == key.sample) & (query.sample >= 0) & self.is_in_reach(query, key)
        if not self.by_turn:
            return seen
        back = query.turn_role // 2 - key.turn_role // 2
        link = (back.abs() if self.ahead else back) == 1
        if self.from_roles:
            link &= query.turn_role % 2 == 1
        if self.to_roles:
            link &= key.turn_role % 2 == 1
        return seen & ((back == 0) | link)

    def is_in_reach(self, query: Spans, key: Spans) -> Tensor:
        """What `causal` and the window leave."""
        offset = key.head - query.head
        within = (offset >= -self.before) & (offset <= self.after)
        return within & (key.tail <= query.tail) if self.causal else within

    def describe(self) -> str:
        """As the arguments that make it."""
        window = tuple(None if side == UNLIMITED else side for side in (self.before, self.after))
        return (
            f"mask={self.name!r}"
            + ", causal=True" * self.causal
            + f", window={window}" * self.has_window
            + f", max_distance={self.max_distance}" * self.clips
        )


MASKS = {
    "hierarchical": Mask(by_turn=True, from_roles=True, to_roles=True, ahead=True),
    "adjacent": Mask(by_turn=True, from_roles=True),
    "interlace": Mask(by_turn=True, to_roles=True),
    "full": Mask(by_turn=False),
}


def _limit(name: str, value: Any) -> int:
    if value is None:
        return UNLIMITED
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be a whole number from 0 up, or None, got {value!r}")
    return min(int(value), UNLIMITED)
