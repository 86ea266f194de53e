"""A small encoder with FLAT V1's interface and parameter names, in its n x n x d form.

FLAT's code has no licence, so the example, the tests and the benchmark patch this in its place.
Modes `ff` and `ff_two` are checked against outputs recorded from FLAT. The other three are only in
the spirit of FLAT's: the patch treats every mode alike, as a function of the four distances.
"""

import torch
from torch import nn

from lattice_attn.positions import sinusoid

MODES = ("ff", "ff_two", "ff_linear", "attn", "gate")


class Fusion(nn.Module):
    def __init__(self, hidden, max_seq_len, mode):
        super().__init__()
        self.max_seq_len, self.mode = max_seq_len, mode
        self.register_buffer("pe", sinusoid(torch.arange(-max_seq_len, max_seq_len + 1), hidden))
        inputs = hidden * (2 if mode == "ff_two" else 4)
        outputs = {"attn": 4, "gate": inputs}.get(mode, hidden)
        activation = nn.ReLU() if mode in ("ff", "ff_two") else nn.Identity()
        self.pos_fusion_forward = nn.Sequential(nn.Linear(inputs, outputs), activation)

    def forward(self, pos_s, pos_e):
        ends = [(pos_s, pos_s), (pos_s, pos_e), (pos_e, pos_s), (pos_e, pos_e)]
        rows = [self.max_seq_len + a[:, :, None] - b[:, None] for a, b in ends]
        rows = torch.stack(rows[::3] if self.mode == "ff_two" else rows, -1)
        encoded = nn.functional.embedding(rows, self.pe)  # [batch, n, n, distances, hidden]
        fused = self.pos_fusion_forward(encoded.flatten(-2))
        if self.mode in ("attn", "gate"):
            return (fused.unflatten(-1, (4, -1)).softmax(-2) * encoded).sum(-2)
        return fused


class Attention(nn.Module):
    def __init__(self, hidden, num_heads, scaled, k_proj, ff_final, dropout):
        super().__init__()
        self.num_heads, self.scaled, self.dropout = num_heads, scaled, nn.Dropout(dropout)
        self.q_proj, self.k_proj, self.v_proj, self.r_proj = True, k_proj, True, True
        for name in ("w_q", "w_k", "w_v", "w_r", "w_final", *["ff_final"] * ff_final):
            self.add_module(name, nn.Linear(hidden, hidden))
        self.u, self.v = (
            nn.Parameter(torch.randn(num_heads, hidden // num_heads) / 4) for _ in "uv"
        )

    def forward(self, key, query, value, seq_len, lex_num, pos_s, pos_e, rel_pos_embedding):
        key = self.w_k(key) if self.k_proj else key
        projected = self.w_q(query), key, self.w_v(value), self.w_r(rel_pos_embedding)
        q, k, v, R = (x.unflatten(-1, (self.num_heads, -1)) for x in projected)
        scores = torch.einsum("bihd,bjhd->bhij", q + self.u, k)
        scores = scores + torch.einsum("bihd,bijhd->bhij", q + self.v, R)
        scores = scores / q.shape[-1] ** 0.5 if self.scaled else scores
        padding = torch.arange(q.shape[1], device=q.device) >= (seq_len + lex_num)[:, None]
        weights = self.dropout(scores.masked_fill(padding[:, None, None], -torch.inf).softmax(-1))
        out = torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
        return self.ff_final(out) if hasattr(self, "ff_final") else out


class Layer(nn.Module):
    def __init__(self, hidden, attention, fusion):
        super().__init__()
        self.attn, self.four_pos_fusion_embedding = attention, fusion
        self.feed_forward = nn.Sequential(
            nn.Linear(hidden, 3 * hidden), nn.ReLU(), nn.Linear(3 * hidden, hidden)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(2))

    def forward(self, x, seq_len, lex_num, pos_s, pos_e, R):
        R = self.four_pos_fusion_embedding(pos_s, pos_e) if R is None else R
        seen = self.attn(
            x, x, x, seq_len, pos_s=pos_s, pos_e=pos_e, lex_num=lex_num, rel_pos_embedding=R
        )
        x = self.norms[0](x + seen)
        return self.norms[1](x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(
        self,
        hidden=160,
        num_heads=8,
        num_layers=1,
        max_seq_len=200,
        mode="ff_two",
        shared=True,
        scaled=False,
        k_proj=False,
        ff_final=False,
        dropout=0.0,
    ):
        super().__init__()
        self.num_layers = num_layers
        self.four_pos_fusion_embedding = Fusion(hidden, max_seq_len, mode) if shared else None
        for index in range(num_layers):
            attention = Attention(hidden, num_heads, scaled, k_proj, ff_final, dropout)
            fusion = self.four_pos_fusion_embedding or Fusion(hidden, max_seq_len, mode)
            self.add_module(f"layer_{index}", Layer(hidden, attention, fusion))

    def forward(self, x, seq_len, lex_num, pos_s, pos_e):
        shared = self.four_pos_fusion_embedding
        R = shared(pos_s, pos_e) if shared else None
        for index in range(self.num_layers):
            x = getattr(self, f"layer_{index}")(x, seq_len, lex_num, pos_s, pos_e, R)
        return x
