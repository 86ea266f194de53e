"""`lattice_attention` beside its peers, with links, u and v."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import peers, workloads
from benchmarks.measuring import DEVICE, ON_GPU

LARGE = 262_144 if ON_GPU else 32_768
MEDIUM = LARGE if ON_GPU else 8192
USUAL_DTYPE = torch.bfloat16 if ON_GPU else torch.float32
PAIR_BYTES = (16 if ON_GPU else 2) << 30  # the largest n x n x d tensor that is tried


@dataclass(frozen=True)
class Case:
    tokens: int = MEDIUM
    mask: str = "hierarchical"
    sample_tokens: int = 0
    long_turn: int = 0
    position: str = "absmin"
    dim: int = 64
    dtype: torch.dtype = USUAL_DTYPE
    dropout_p: float = 0.0
    deterministic: bool = False
    backward: bool = True

    def spans(self, corpus):
        if self.sample_tokens:
            return workloads.fixed_samples(self.tokens, self.sample_tokens, corpus)
        if self.long_turn:
            return workloads.with_long_turn(self.tokens, self.long_turn, corpus)
        return workloads.dialogues(self.tokens, corpus)


OTHER_DTYPES = {torch.bfloat16, torch.float32, *[torch.float16] * ON_GPU} - {USUAL_DTYPE}
CASES = {
    "large": Case(LARGE),
    "medium": Case(8192),
    "forward": Case(backward=False),
    "small": Case(512),
    "full512": Case(mask="full", sample_tokens=512),
    "full4096": Case(65_536 if ON_GPU else 8192, mask="full", sample_tokens=4096),
    "adjacent": Case(mask="adjacent"),
    "interlace": Case(mask="interlace"),
    "long_turn": Case(long_turn=1500),
    "fourpos": Case(1024, position="fourpos"),
    "dropout": Case(dropout_p=0.1),
    **({"deterministic": Case(deterministic=True)} if ON_GPU else {}),
    **{f"dim{dim}": Case(dim=dim) for dim in (20, 32, 128)},
    **{
        str(dtype).removeprefix("torch."): Case(dtype=dtype)
        for dtype in sorted(OTHER_DTYPES, key=str)
    },
}
CONTENDERS = {
    "ours": peers.ours,
    "bucketed": peers.bucketed,
    "compiled": partial(peers.bucketed, compiled=True),
    "flex": peers.flex,
    "nxnxd": peers.published,
    "flash": peers.flash_without_positions,
    "floor": None,
}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", CASES)
def test_attention(name, contender, corpus, measure):
    case = CASES[name]
    spans = case.spans(corpus)
    if reason := _cannot_run(contender, case, spans):
        pytest.skip(reason)
    layout = spans.layout(case.mask, case.position).to(DEVICE)
    row = (case.tokens, 4, case.dim)
    table = [len(layout.widths)] * 2 * (case.position == "fourpos") + [
        2 * layout.radius + 1,
        *row[1:],
    ]
    torch.manual_seed(0)
    *inputs, d_out = (
        torch.randn(shape, device=DEVICE, dtype=case.dtype).requires_grad_(case.backward)
        for shape in (row, row, row, table, row[1:], row[1:], row)
    )
    source = "/".join(Path(corpus).parts[-2:]) if corpus else "generated"
    workload = f"{name}: {case.tokens:,} tokens, {source}"
    if contender == "floor":  # reading and writing 4 tensors forward, and 8 backward
        origin, target = torch.randn(
            2, 6 if case.backward else 2, *row, device=DEVICE, dtype=case.dtype
        )
        measure(workload, contender, lambda: target.copy_(origin), memory=False, rival=False)
        return

    def results(attend):
        out = attend(*inputs)
        gradients = (
            torch.autograd.grad(out, inputs, d_out, allow_unused=True) if case.backward else ()
        )
        return [out.detach(), *gradients]

    build = CONTENDERS[contender]
    if contender not in ("ours", "flash"):
        expected = results(peers.ours(spans, layout, 0.0))
        tolerance = 1e-4 if case.dtype == torch.float32 else 5e-2
        for found, true in zip(results(build(spans, layout, 0.0)), expected, strict=True):
            assert (found - true).float().norm() <= tolerance * true.float().norm()
    attend = build(spans, layout, case.dropout_p)
    torch.use_deterministic_algorithms(case.deterministic)
    try:
        measure(workload, contender, lambda: results(attend), rival=contender != "flash")
    finally:
        torch.use_deterministic_algorithms(False)


def _cannot_run(contender, case, spans):
    lengths = np.bincount(spans.sample)
    pair_bytes = len(lengths) * int(lengths.max()) ** 2 * 4 * case.dim * case.dtype.itemsize
    reasons = {
        "nxnxd": pair_bytes > PAIR_BYTES and f"R alone would take {pair_bytes >> 30} GiB",
        "flex": (case.dropout_p and "it has no dropout")
        or (case.backward and not ON_GPU and "it has no backward pass on the CPU"),
        "flash": (not ON_GPU or case.dtype == torch.float32 or case.dim % 8 or case.dropout_p)
        and "it needs a GPU, 16 bits, a multiple of 8 dimensions and no dropout",
    }
    if case.deterministic and contender != "ours":
        return "this case is compared with our own time in the large one"
    if case.position == "fourpos" and contender in ("bucketed", "compiled", "flex"):
        return "it has only AbsMin"
    return reasons.get(contender)


@pytest.mark.parametrize("copies", [1, 10])
def test_growth(copies, corpus, measure):
    """The same turns, and ten times as many."""
    spans = workloads.dialogues(LARGE // 10, corpus)
    many = spans._make(np.tile(column, copies) for column in spans)
    shift = np.repeat(np.arange(copies), len(spans.head)) * (spans.sample.max() + 1)
    layout = many._replace(sample=many.sample + shift).layout().to(DEVICE)
    q, table = (
        torch.randn(rows, 4, 64, device=DEVICE, dtype=USUAL_DTYPE, requires_grad=True)
        for rows in (layout.tokens, 2 * layout.radius + 1)
    )
    attend = peers.ours(spans, layout, 0.0)

    def work():
        torch.autograd.grad(attend(q, q, q, table, *table[:2]), (q, table), q)

    measure(f"growth: the same turns x{copies}, {layout.tokens:,} tokens", "ours", work)
