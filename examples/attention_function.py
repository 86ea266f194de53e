"""Call the function with your own projections and table, and check it against the reference."""

import torch

from lattice_attn import Layout, lattice_attention

device = "cuda" if torch.cuda.is_available() else "cpu"

# Two turns. Each has a role token, its characters, and a word over two of them.
layout = Layout.from_spans(
    head=[0, 1, 2, 3, 1, 4, 5, 6, 5],
    tail=[0, 1, 2, 3, 2, 4, 5, 6, 6],
    turn=[0, 0, 0, 0, 0, 1, 1, 1, 1],
    is_role=[1, 0, 0, 0, 0, 1, 0, 0, 0],
).to(device)

heads, dim = 4, 64
q, k, v = torch.randn(3, layout.tokens, heads, dim, device=device, requires_grad=True)
table = torch.randn(2 * layout.radius + 1, heads, dim, device=device, requires_grad=True)

out = lattice_attention(q, k, v, table, layout)
out.square().sum().backward()
reference = lattice_attention(q, k, v, table, layout, backend="reference")
print(f"largest difference from the reference: {(out - reference).abs().max():.1e}")
