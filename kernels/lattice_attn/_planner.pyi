from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE: int
LINK_LANES: int

class Grouping:
    spans: NDArray[np.int32]
    widths: list[int]
    radius: int

    def __init__(
        self,
        head: NDArray[np.int64] | None,
        tail: NDArray[np.int64] | None,
        sample: NDArray[np.int64] | None,
        turn: NDArray[np.int64] | None,
        is_role: NDArray[np.bool_] | None,
        padding: NDArray[np.bool_] | None,
        mask: Sequence[int],
        fourpos: bool,
        /,
    ) -> None: ...
    def tiles(self) -> dict[str, Any]: ...
    def blocks(self) -> dict[str, NDArray[np.int32]]: ...
