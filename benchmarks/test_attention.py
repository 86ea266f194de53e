"""`lattice_attention` beside its peers, with links, u and v."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import lattices, peers
from benchmarks.measuring import DEVICE, ON_GPU, sized
from benchmarks.results import source_name

LARGE = sized(262_144, 32_768, 640)
MEDIUM = sized(LARGE, 8192, 640)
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
    "medium": Case(sized(8192, 8192, 320)),
    "forward": Case(backward=False),
    "small": Case(512),
    "one_sentence": Case(48, mask="full", sample_tokens=48),
    "full512": Case(mask="full", sample_tokens=512),
    "full4096": Case(sized(65_536, 8192, 320), mask="full", sample_tokens=4096),
    "adjacent": Case(mask="adjacent"),
    "interlace": Case(mask="interlace"),
    "long_turn": Case(long_turn=sized(1500, 1500, 100)),
    "overlapping": Case(mask="full", flat=True),
    "fourpos": Case(position="fourpos"),
    "fourpos_overlapping": Case(max(MEDIUM // 4, 320), mask="full", flat=True, position="fourpos"),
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
    inputs, d_out = lattices.inputs_for(layout, case.dim, case.dtype, case.backward)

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
    broken = {}
    for peer in wanted(peer for peer in PEERS if _can_run(peer, case, spans)):
        try:
            for own, true in zip(results(PEERS[peer](spans, layout, 0.0)), expected, strict=True):
                assert (
                    peer == "flash"
                    or (own - true).float().norm() <= tolerance * true.float().norm()
                )
        except torch.OutOfMemoryError:
            continue
        except Exception as error:  # the row is still worth having, and the test then fails
            broken[peer] = error
            continue
        works[peer] = partial(results, PEERS[peer](spans, layout, case.dropout_p))
    # Attention reads or writes 4 tensors forward, and 8 backward.
    origin, target = d_out.new_zeros(2, 6 if case.backward else 2, *d_out.shape)
    works["floor"] = partial(target.copy_, origin)
    source = source_name(None if case.flat else corpus)
    workload = f"{name}: {layout.tokens:,} tokens, {source}"
    measure(workload, works, not_peers=["plain", "flash", "floor"], failed=list(broken))
    assert not broken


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
    work = partial(lattices.both_passes, layout, *lattices.inputs_for(layout, 64, USUAL_DTYPE))
    measure(f"growth: the same turns x{copies}, {layout.tokens:,} tokens", {"ours": work})


@pytest.mark.parametrize(
    ("tokens", "limits"),
    [
        (sized(4096, 4096, 256), {"causal": True}),
        (sized(4096, 4096, 256), {"max_distance": 64}),
        (sized(26_214, 4096, 64), {"window": 64}),
        (sized(262_140, 40_960, 640), {"window": 64}),
    ],
    ids=["causal", "clipped", "window", "window_x10"],
)
def test_limits(tokens, limits, corpus, measure):
    """One long sample under `full`. `plain` is the same without the limit."""
    spans, works = lattices.fixed_samples(tokens, tokens, corpus), {}
    for name, own in {"ours": limits, **({} if "window" in limits else {"plain": {}})}.items():
        layout = spans.layout("full", **own).to(DEVICE)
        works[name] = partial(
            lattices.both_passes, layout, *lattices.inputs_for(layout, 64, USUAL_DTYPE)
        )
    ((name, value),) = limits.items()
    measure(f"{name}={value}: one sample of {tokens:,} tokens", works, not_peers=["plain"])
