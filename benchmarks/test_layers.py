"""Whether mgt's own CPU layers pay, beside torch's."""

from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.measuring import ON_GPU
from mgt.nn import layers

pytestmark = pytest.mark.skipif(ON_GPU, reason="they differ from torch's only on a CPU")
X = torch.randn(4096, 256)


def test_dropout(measure):
    works = {"ours": partial(layers.Dropout(0.1), X), "torch": partial(nn.Dropout(0.1), X)}
    measure("dropout on 4,096 x 256", works, memory=False)


@pytest.mark.skipif(not layers._mkl_ignores_avx512(), reason="it is torch's own on this CPU")
@torch.no_grad()
def test_linear(measure):
    works = {"ours": partial(layers.Linear(256, 768), X), "torch": partial(nn.Linear(256, 768), X)}
    measure("a linear layer on 4,096 x 256, in fp32", works, memory=False)


@pytest.mark.skipif(not layers.has_bf16(), reason="needs a CPU with bf16")
@torch.no_grad()
def test_packed_linear(measure):
    plain, x = nn.Linear(768, 3072).bfloat16(), torch.randn(2560, 768).bfloat16()
    works = {"ours": layers.PackedLinear(plain, True), "torch": nn.Sequential(plain, nn.GELU())}
    works = {name: partial(layer, x) for name, layer in works.items()}
    measure("a linear layer with GELU on 2,560 x 768, in bf16", works, memory=False)
