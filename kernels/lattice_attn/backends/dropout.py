"""Attention dropout without a stored mask.

Each token and head draws two odd 32-bit numbers, one as a query and one as a key. A pair is kept
when their product, modulo 2**32, reaches a threshold. Every backend works out the same mask from
them, forward and backward, and torch's generator alone decides what they are.
"""

import torch
from torch import Tensor


def draw_noise(tokens: int, heads: int, device: torch.device) -> Tensor:
    """`[tokens, heads, 2]`."""
    return torch.randint(-(2**31), 2**31, (tokens, heads, 2), dtype=torch.int32, device=device) | 1


def threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32) - 2**31, 2**31 - 1)


def gain(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(query_noise: Tensor, key_noise: Tensor, dropout_p: float, dtype: torch.dtype) -> Tensor:
    """`[..., queries, keys]`: 1 where a pair is kept and 0 elsewhere."""
    product = query_noise[..., :, None] * key_noise[..., None, :]
    return product.gt_(threshold(dropout_p)).to(dtype)
