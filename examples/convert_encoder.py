"""Give torch's own encoder lattice attention, and train it a step."""

import torch
from torch import nn

import lattice_attn

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = nn.TransformerEncoderLayer(64, 4, dropout=0.0, batch_first=True)
model = nn.TransformerEncoder(layer, num_layers=2).to(device)

# Two samples: their characters, then the words over them. The second ends in padding.
head = torch.tensor([[0, 1, 2, 3, 0, 2], [0, 1, 2, 1, 0, 0]], device=device)
tail = torch.tensor([[0, 1, 2, 3, 1, 3], [0, 1, 2, 2, 0, 0]], device=device)
padding = torch.arange(6, device=device) >= torch.tensor([[6], [4]], device=device)
x, target = torch.randn(2, 2, 6, 64, device=device)
before = model(x, src_key_padding_mask=padding).detach()

lattice_attn.convert(model)
optimiser = torch.optim.AdamW(model.parameters())
with lattice_attn.use_layout(model, lattice_attn.Layout.from_padded(head, tail, padding)):
    after = model(x, src_key_padding_mask=padding)
    (after - target)[~padding].square().mean().backward()
optimiser.step()
print(f"largest difference after converting: {(after - before)[~padding].abs().max():.1e}")
