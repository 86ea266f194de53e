from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE: int
LINK_LANES: int

def plan(
    head: NDArray[np.int64] | None,
    tail: NDArray[np.int64] | None,
    sample: NDArray[np.int64] | None,
    turn: NDArray[np.int64] | None,
    is_role: NDArray[np.bool_] | None,
    padding: NDArray[np.bool_] | None,
    mask_number: int,
    fourpos: bool,
    /,
) -> dict[str, Any]: ...
