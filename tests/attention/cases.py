"""Inputs for the attention tests, and the comparison with the fp64 reference."""

import numpy as np
import pytest
import torch

from lattice_attn import Layout, lattice_attention
from lattice_attn.backends.choice import HAS_TRITON

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MASKS = ["hierarchical", "adjacent", "interlace", "full"]
NAMES = ["out", "q", "k", "v", "table", "content_bias", "position_bias"]
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
FAST = ["torch", pytest.param("triton", marks=needs_triton)]


def dialogue(turn_lengths, seed=0, sample=0):
    """Rows of head, tail, sample, turn, is_role: a role token, characters and words per turn."""
    random, rows, at = np.random.default_rng(seed), [], 0
    for turn, length in enumerate(turn_lengths):
        rows.append((at, at, sample, turn, 1))
        stop, at = at + 1 + length, at + 1
        rows += [(place, place, sample, turn, 0) for place in range(at, stop)]
        while at < stop:
            tail = min(at + random.integers(4), stop - 1)
            rows.append((at, tail, sample, turn, 0))
            at = tail + 1
    return np.array(rows).reshape(-1, 5)


def layout_of(rows, **options):
    return Layout.from_spans(*np.array(rows, int).reshape(-1, 5).T, **options).to(DEVICE)


def inputs_for(layout, heads=2, dim=16, dtype=torch.float32, seed=0, spare_rows=0):
    """q, k, v, table, content_bias, position_bias, and last the output's gradient."""
    generator = torch.Generator().manual_seed(seed)
    widths = [len(layout.widths)] * 2 if layout.position == "fourpos" else []
    row = (layout.tokens, heads, dim)
    table = (*widths, 2 * (layout.radius + spare_rows) + 1, heads, dim)
    shapes = [row, row, row, table, (heads, dim), (heads, dim), row]
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def run(layout, inputs, backend, dtype=None, **options):
    """The output and every gradient, by name."""
    *leaves, d_out = (None if x is None else x.detach().to(dtype or x.dtype) for x in inputs)
    given = {
        name: x.requires_grad_() for name, x in zip(NAMES[1:], leaves, strict=True) if x is not None
    }
    torch.manual_seed(0)
    out = lattice_attention(*leaves[:4], layout, *leaves[4:], backend=backend, **options)
    gradients = torch.autograd.grad(out, list(given.values()), d_out)
    return dict(zip(["out", *given], [out.detach(), *gradients], strict=True))


def errors(layout, inputs, backend, **options):
    """The relative error of each result against the reference in fp64."""
    truth = run(layout, inputs, "reference", torch.float64, **options)
    found = run(layout, inputs, backend, **options)
    # A true gradient of zero, as when a token sees only itself, is held to the inputs' size.
    return {
        name: float((found[name] - true).norm() / true.norm().clamp(min=1))
        for name, true in truth.items()
    }


def assert_matches(layout, inputs, backend, **options):
    found = errors(layout, inputs, backend, **options)
    assert all(error <= 1e-5 for error in found.values()), found
