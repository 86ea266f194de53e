"""`lattice_attention` beside its peers, with links, u and v."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import lattices, peers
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
    flat: bool = False
    position: str = "absmin"
    dim: int = 64
    dtype: torch.dtype = USUAL_DTYPE
    dropout_p: float = 0.0
    deterministic: bool = False
    backward: bool = True

    def spans(self, corpus):
        if self.flat:
            return lattices.flat(self.tokens // 320, 200)
        if self.sample_tokens:
            return lattices.fixed_samples(self.tokens, self.sample_tokens, corpus)
        if self.long_turn:
            return lattices.with_long_turn(self.tokens, self.long_turn, corpus)
        return lattices.dialogues(self.tokens, corpus)


OTHER_DTYPES = {torch.bfloat16, torch.float32, torch.float16} - {USUAL_DTYPE}
CASES = {
    "large": Case(LARGE),
    "medium": Case(8192),
    "forward": Case(backward=False),
    "small": Case(512),
    "one_sentence": Case(48, mask="full", sample_tokens=48),
    "full512": Case(mask="full", sample_tokens=512),
    "full4096": Case(65_536 if ON_GPU else 8192, mask="full", sample_tokens=4096),
    "adjacent": Case(mask="adjacent"),
    "interlace": Case(mask="interlace"),
    "long_turn": Case(long_turn=1500),
    "overlapping": Case(mask="full", flat=True),
    "fourpos": Case(position="fourpos"),
    "fourpos_overlapping": Case(MEDIUM // 4, mask="full", flat=True, position="fourpos"),
    "dropout": Case(dropout_p=0.1),
    "deterministic": Case(deterministic=True),
    **{f"dim{dim}": Case(dim=dim) for dim in (20, 32, 128)},
    **{
        str(dtype).removeprefix("torch."): Case(dtype=dtype)
        for dtype in sorted(OTHER_DTYPES, key=str)
    },
}
PEERS = {
    "bucketed": peers.bucketed,
    "compiled": partial(peers.bucketed, compiled=True),
    "flex": peers.flex,
    "nxnxd": peers.published,
    "flash": peers.flash_without_positions,
}


@pytest.mark.parametrize("name", CASES)
def test_attention(name, corpus, wanted, measure):
    case = CASES[name]
    spans = case.spans(corpus)
    layout = spans.layout(case.mask, case.position).to(DEVICE)
    row = (layout.tokens, 4, case.dim)
    widths = [len(layout.widths)] * 2 if case.position == "fourpos" else []
    table = [*widths, 2 * layout.radius + 1, *row[1:]]
    torch.manual_seed(0)
    *inputs, d_out = (
        torch.randn(shape, device=DEVICE, dtype=case.dtype).requires_grad_(case.backward)
        for shape in (row, row, row, table, row[1:], row[1:], row)
    )

    def results(attend):
        out = attend(*inputs)
        if not case.backward:
            return [out]
        return [out.detach(), *torch.autograd.grad(out, inputs, d_out, allow_unused=True)]

    ours, plain = (peers.ours(spans, layout, rate) for rate in (case.dropout_p, 0.0))
    works = {"ours": partial(results, ours)}
    if case.deterministic:
        works["ours"] = partial(_deterministically, works["ours"])
    if case.deterministic or case.dropout_p:
        works["plain"] = partial(results, plain)
    expected, tolerance = results(plain), 1e-4 if case.dtype == torch.float32 else 5e-2
    for peer in wanted(peer for peer in PEERS if _can_run(peer, case, spans)):
        try:
            found = results(PEERS[peer](spans, layout, 0.0))
        except torch.OutOfMemoryError:
            continue
        for own, true in zip(found, expected, strict=True):
            assert peer == "flash" or (own - true).float().norm() <= tolerance * true.float().norm()
        works[peer] = partial(results, PEERS[peer](spans, layout, case.dropout_p))
    # Attention reads or writes 4 tensors forward, and 8 backward.
    origin, target = d_out.new_zeros(2, 6 if case.backward else 2, *row)
    works["floor"] = partial(target.copy_, origin)
    source = "/".join(Path(corpus).parts[-2:]) if corpus and not case.flat else "generated"
    workload = f"{name}: {layout.tokens:,} tokens, {source}"
    measure(workload, works, not_peers=["plain", "flash", "floor"])


def _deterministically(work):
    torch.use_deterministic_algorithms(True)
    try:
        work()
    finally:
        torch.use_deterministic_algorithms(False)


def _can_run(peer, case, spans):
    lengths = np.bincount(spans.sample)
    pair_bytes = len(lengths) * int(lengths.max()) ** 2 * 4 * case.dim * case.dtype.itemsize
    sixteen_bits = case.dtype != torch.float32
    return not case.deterministic and {
        "nxnxd": pair_bytes <= PAIR_BYTES,
        "flex": not case.dropout_p and (ON_GPU or not case.backward),
        "flash": ON_GPU and sixteen_bits and case.dim % 8 == 0 and not case.dropout_p,
    }.get(peer, True)


@pytest.mark.parametrize("copies", [1, 10])
def test_growth(copies, corpus, measure):
    """The same turns, and ten times as many."""
    spans = lattices.dialogues(LARGE // 10, corpus)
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

    measure(f"growth: the same turns x{copies}, {layout.tokens:,} tokens", {"ours": work})
