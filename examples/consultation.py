"""From a Chinese consultation to its lattice, and through `LatticeAttention` and back."""

from pathlib import Path

import torch

import mgt
from lattice_attn import LatticeAttention

text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
lattice = mgt.build_lattice(mgt.as_dialogue(text).messages, mgt.Segmenter(["流鼻涕", "拉肚子"]))
for token, head, tail in list(zip(lattice.tokens, lattice.head, lattice.tail, strict=True))[:7]:
    print(f"[{head}, {tail}] {token}")

device = "cuda" if torch.cuda.is_available() else "cpu"  # a GPU runs the Triton kernels
layout = lattice.layout("hierarchical").to(device)
layer = LatticeAttention(embed_dim=256, num_heads=4).to(device)
x = torch.randn(layout.tokens, 256, device=device, requires_grad=True)

y = layer(x, layout)
y.square().mean().backward()
print(layout)
print(f"{lattice.turns} turns, output {list(y.shape)}, gradient norm {x.grad.norm():.2e}")
