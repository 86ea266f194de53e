"""A FLAT layer (8 heads of 20, batch 10), patched and as published: forward with backward."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import lattice_attn
from benchmarks import workloads
from benchmarks.measuring import DEVICE, ON_GPU
from examples.flat_stand_in import Encoder

BATCH = 10


@pytest.mark.parametrize("contender", ["ours", "nxnxd"])
@pytest.mark.parametrize("characters", [50, 100, 200, 700])
def test_flat(characters, contender, measure):
    if contender == "nxnxd" and characters > (300 if ON_GPU else 200):
        pytest.skip("it would need tens of gigabytes")
    spans = workloads.flat(BATCH, characters)
    lengths = np.bincount(spans.sample)
    pos_s, pos_e = (
        pad_sequence(list(torch.from_numpy(x).split(lengths.tolist())), True).to(DEVICE)
        for x in (spans.head, spans.tail)
    )
    seq_len = torch.full((BATCH,), characters, device=DEVICE)
    lex_num = torch.as_tensor(lengths - characters, device=DEVICE)
    encoder = Encoder(max_seq_len=characters).to(DEVICE)
    x, d_out = torch.randn(2, *pos_s.shape, 160, device=DEVICE)
    if contender == "ours":
        lattice_attn.flat.patch(encoder)

    def step():
        encoder(x, seq_len, lex_num, pos_s, pos_e).backward(d_out)

    measure(f"{characters} characters", contender, step, size=characters)
