"""Patch a FLAT encoder: the same weights and outputs, without the n x n x d tensor."""

import torch
from flat_stand_in import Encoder  # in your project, FLAT's own Transformer_Encoder

import lattice_attn

device = "cuda" if torch.cuda.is_available() else "cpu"
encoder = Encoder(hidden=160, num_heads=8).to(device)

# 重庆人和药店: six characters, then the words 重庆, 人和药店 and 药店.
pos_s = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 2, 4]], device=device)
pos_e = torch.tensor([[0, 1, 2, 3, 4, 5, 1, 5, 5]], device=device)
seq_len, lex_num = torch.tensor([6], device=device), torch.tensor([3], device=device)
x = torch.randn(1, 9, 160, device=device)

before = encoder(x, seq_len, lex_num, pos_s, pos_e)
lattice_attn.flat.patch(encoder)
after = encoder(x, seq_len, lex_num, pos_s, pos_e)
after.square().sum().backward()
print(f"largest difference after patching: {(after - before).abs().max():.1e}")
