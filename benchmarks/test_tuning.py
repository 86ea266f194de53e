"""The Triton backend's open choices, each beside the one that it makes now. It needs a GPU."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks import lattices
from benchmarks.measuring import DEVICE, ON_GPU, REHEARSAL, sized

pytestmark = pytest.mark.skipif(not (ON_GPU or REHEARSAL), reason="needs a GPU")

OTHERS = {
    torch.bfloat16: {
        "no register cap": {"forward_registers": None},
        "128 registers": {"forward_registers": 128},
        "8 warps": {"warps": 8},
    },
    torch.float32: {"tf32x3": {"exact_precision": "tf32x3"}},
}


@pytest.mark.parametrize("mask", ["hierarchical", "full"])
@pytest.mark.parametrize("dtype", OTHERS, ids=str)
def test_choices(dtype, mask, corpus, measure):
    import ptxsim
    from lattice_attn.backends.fused import tuning

    tokens = sized(262_144, None, 100)
    spans = (
        lattices.fixed_samples(tokens, 512, corpus)
        if mask == "full"
        else lattices.dialogues(tokens, corpus)
    )
    layout = spans.layout(mask).to(DEVICE)
    inputs = lattices.inputs_for(layout, sized(64, None, 16), dtype)

    def work(choices):
        with mock.patch.object(tuning, "CHOICES", choices):
            return lattices.both_passes(layout, *inputs, backend="triton")

    changes = {"ours": {}, **OTHERS[dtype]}
    works = {name: partial(work, tuning.CHOICES._replace(**x)) for name, x in changes.items()}
    with nullcontext() if ON_GPU else ptxsim.device():
        expected, tolerance = works["ours"](), 1e-5 if dtype == torch.float32 else 1e-2
        for name, other in works.items():
            for found, true in zip(other(), expected, strict=True):
                assert (found - true).float().norm() <= tolerance * true.float().norm(), name
        measure(
            f"{mask}, {str(dtype).removeprefix('torch.')}, {tokens:,} tokens", works, memory=False
        )
