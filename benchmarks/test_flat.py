"""A FLAT layer (8 heads of 20, batch 10), patched and as published: forward with backward."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import lattice_attn
from benchmarks import lattices
from benchmarks.measuring import DEVICE, ON_GPU, sized
from examples.flat_stand_in import Encoder

BATCH = 10


@pytest.mark.parametrize("characters", sized([50, 100, 200, 700], [50, 100, 200, 700], [20]))
def test_flat(characters, wanted, measure):
    spans = lattices.flat(BATCH, characters)
    lengths = np.bincount(spans.sample)
    pos_s, pos_e = (
        pad_sequence(list(torch.from_numpy(x).split(lengths.tolist())), True).to(DEVICE)
        for x in (spans.head, spans.tail)
    )
    seq_len = torch.full((BATCH,), characters, device=DEVICE)
    lex_num = torch.as_tensor(lengths - characters, device=DEVICE)
    encoder = Encoder(max_seq_len=characters).to(DEVICE)
    x, d_out = torch.randn(2, *pos_s.shape, 160, device=DEVICE)
    encoders = {"ours": lattice_attn.flat.patch(deepcopy(encoder))}
    if characters <= (300 if ON_GPU else 200):  # beyond, it would need tens of gigabytes
        encoders["nxnxd"] = encoder

    def step(name):
        encoders[name](x, seq_len, lex_num, pos_s, pos_e).backward(d_out)

    works = {name: partial(step, name) for name in wanted(encoders)}
    measure(f"{characters} characters", works, size=characters)
