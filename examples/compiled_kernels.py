"""Take consultations from text through the compiled kernels in bf16, and compare with fp64.

    python -m examples.compiled_kernels [FILE] [COUNT]      # in a clone

It uses the GPU if there is one. Otherwise the simulator executes what Triton compiles for sm90.
"""

import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch

import mgt
import ptxsim
from lattice_attn import lattice_attention

CONSULTATION = Path(__file__).with_name("consultation.txt")
NAMES = ["output", "q", "k", "v", "table", "content_bias", "position_bias"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def errors(dialogue):
    """Of the output and of each gradient, relative to fp64."""
    layout = mgt.build_lattice(dialogue.messages).layout().to(DEVICE)
    row, table = (layout.tokens, 4, 64), (2 * layout.radius + 1, 4, 64)
    shapes = row, row, row, table, row[1:], row[1:], row
    *inputs, d_out = (torch.randn(shape, device=DEVICE).bfloat16() for shape in shapes)

    def results(backend, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = lattice_attention(*leaves[:4], layout, *leaves[4:], backend=backend)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))

    with nullcontext() if DEVICE == "cuda" else ptxsim.device(sm=90):
        found = results("triton", torch.bfloat16)
    exact = results("torch", torch.float64)
    return {
        n: float((x - y).norm() / y.norm()) for n, x, y in zip(NAMES, found, exact, strict=True)
    }


def main(path=CONSULTATION, count=3):
    torch.manual_seed(0)
    for dialogue in islice(mgt.read_dialogues(path), int(count)):
        found = errors(dialogue)
        print(dialogue.id, *(f"{name} {error:.4f}" for name, error in found.items()), sep="  ")
        if not all(error < 2**-7 for error in found.values()):
            raise AssertionError("that is more than one step of bf16's rounding")


if __name__ == "__main__":
    main(*sys.argv[1:])
