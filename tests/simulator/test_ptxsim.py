"""The executor against torch, and against planted faults."""

import re

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")
import triton
import triton.language as tl

import ptxsim

pytestmark = pytest.mark.simulated
TARGETS = pytest.mark.parametrize("sm", [80, 90])


@triton.jit
def matmul(A, B, C, depth, N: tl.constexpr, K: tl.constexpr, FLIP: tl.constexpr, P: tl.constexpr):
    m, n, k = tl.arange(0, 64), tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros([64, N], tl.float32)
    for start in range(0, depth, K):
        if FLIP:  # the operands are stored transposed
            a = tl.load(A + m[:, None] + (start + k) * 64)
            b = tl.load(B + (start + k)[:, None] + n * depth)
        else:
            a = tl.load(A + m[:, None] * depth + start + k)
            b = tl.load(B + (start + k)[:, None] * N + n)
        total = tl.dot(a, b, total, input_precision=P)
    tl.store(C + m[:, None] * N + n, total)


@triton.jit
def softmax(X, Y, n, slack: tl.constexpr):
    at, live = tl.program_id(0) * n + tl.arange(0, 512), tl.arange(0, 512) < n + slack
    x = tl.load(X + at, live, float("-inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x))
    tl.store(Y + at, e / tl.sum(e), live)


@triton.jit
def gather(X, Index, Y):
    at = tl.arange(0, 1024)
    tl.store(Y + at, tl.gather(tl.load(X + at), tl.load(Index + at), 0))


@triton.jit
def scatter(X, Index, Y, ATOMIC: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    if ATOMIC:
        tl.atomic_add(Y + tl.load(Index + at), tl.load(X + at), sem="relaxed")
    else:
        tl.store(Y + tl.load(Index + at), tl.load(X + at))


@triton.jit
def copy(X, Y, shift):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + at, tl.load(X + (at + shift) % (1024 * tl.num_programs(0))))


@triton.jit
def integers(X, Y, Out):
    at = tl.arange(0, 128)
    x, y = tl.load(X + at), tl.load(Y + at, eviction_policy="evict_last")
    results = (
        x // y,
        x % y,
        x * y,
        x >> (y & 15),
        tl.minimum(tl.abs(x), y),
        tl.cumsum(x).to(x.dtype),
    )
    for i in tl.static_range(len(results)):
        tl.store(Out + 128 * i + at, results[i])


def multiply(dtype=torch.bfloat16, n=64, k=64, flip=False, precision="tf32", stages=1):
    a, b, c = torch.randn(64, 256).to(dtype), torch.randn(256, n).to(dtype), torch.empty(64, n)
    stored = (x.T.contiguous() if flip else x for x in (a, b))
    matmul[(1,)](*stored, c, 256, n, k, flip, precision, num_stages=stages)
    if dtype == torch.float32 and precision == "tf32":
        a, b = ((x.view(torch.int32) & -8192).view(dtype) for x in (a, b))
    return c, (a.double() @ b.double()).float()


def shuffled():
    x, index, y = torch.randn(1024), torch.randperm(1024).int(), torch.empty(1024)
    gather[(1,)](x, index, y)
    return y, x[index]


def faults(work, sm=90, old="", new=""):
    """The kinds of fault in `work`, with the pattern `old` replaced throughout its PTX."""

    def edit(ptx):
        assert re.search(old, ptx)
        return re.sub(old, new, ptx)

    with ptxsim.device(sm, strict=False, edit=edit if old else None) as run:
        work()
    return {fault.kind for launch in run.launches for fault in launch.faults}


@TARGETS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stages": 3},
        {"flip": True, "n": 128},
        {"dtype": torch.float16, "n": 32, "k": 32},
        {"dtype": torch.float16, "n": 16, "k": 16, "flip": True},
        {"dtype": torch.float32, "k": 32},
        {"dtype": torch.float32, "n": 16, "k": 16, "precision": "ieee"},
    ],
    ids=str,
)
def test_matmul(sm, options):
    with ptxsim.device(sm) as run:
        torch.testing.assert_close(*multiply(**options), atol=1e-4, rtol=1e-5)
    flops = 0 if "precision" in options else 2 * 64 * 256 * options.get("n", 64)
    assert run.counters()["mma_flops"] == flops


@TARGETS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_softmax(sm, dtype):
    x, y = torch.randn(2, 3, 301).to(dtype)
    with ptxsim.device(sm):
        softmax[(3,)](x, y, 301, 0)
    torch.testing.assert_close(y, x.float().softmax(1).to(dtype))


@TARGETS
def test_gather(sm):
    with ptxsim.device(sm):
        assert torch.equal(*shuffled())


@TARGETS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_atomics(sm, dtype):
    x, index = torch.randint(-9, 9, (512,)).to(dtype), torch.randint(16, (512,))
    with ptxsim.device(sm):
        scatter[(4,)](x, index, y := x.new_zeros(16), True)
    assert torch.equal(y, x.new_zeros(16).index_add(0, index, x))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype):
    limit = torch.iinfo(dtype).max
    x, y = torch.randint(-limit, limit, (128,)).to(dtype), torch.randint(-99, 99, (128,)).to(dtype)
    with ptxsim.device():
        integers[(1,)](x, y := y | 1, out := x.new_empty(6, 128))
    quotient, sums = x.div(y, rounding_mode="trunc"), x.cumsum(0, dtype=dtype)
    expected = quotient, x.fmod(y), x * y, x >> (y & 15), x.abs().minimum(y), sums
    assert torch.equal(out, torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_are_exact(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = ((every.double() + every.roll(1).double()) / 2).float()
    anything = torch.randint(-(2**31), 2**31, (2**16,)).int().view(torch.float32)
    for x, to in (every, torch.float32), (ties, dtype), (anything, dtype):
        with ptxsim.device():
            copy[(64,)](x, y := torch.empty(2**16, dtype=to), 0)
        torch.testing.assert_close(y, x.to(to), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("modifier", ["", ".ftz"])
def test_subnormals_survive_unless_flushed(modifier):
    @triton.jit
    def double(X, ASM: tl.constexpr):
        x = tl.load(X + tl.arange(0, 128))
        y = tl.inline_asm_elementwise(ASM, "=r,r", [x], tl.int32, True, 1)
        tl.store(X + tl.arange(0, 128), y)

    with ptxsim.device():
        double[(1,)](x := torch.arange(128).int(), f"add{modifier}.f32 $0, $1, $1;")
    assert torch.equal(x, torch.arange(128).int() * (0 if modifier else 2))


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16x2"), (torch.float16, "f16x2")])
def test_a_packed_comparison(dtype, name):
    @triton.jit
    def equal(X, Y, ASM: tl.constexpr):
        x, y = tl.load(X + tl.arange(0, 256)), tl.load(Y + tl.arange(0, 256))
        same = tl.inline_asm_elementwise(ASM, "=r,r,r", [x, y], x.dtype, True, 2)
        tl.store(X + tl.arange(0, 256), same)

    x, y = torch.randint(3, (2, 256)).to(dtype)
    expected = (x == y).to(dtype)
    with ptxsim.device():
        equal[(1,)](x, y, f"set.eq.{name}.{name} $0, $1, $2;")
    assert torch.equal(x, expected)


def test_lanes_that_diverge_meet_again():
    @triton.jit
    def triangle(X, ASM: tl.constexpr):
        x = tl.load(X + tl.arange(0, 128))
        y = tl.inline_asm_elementwise(ASM, "=&r,r", [x], tl.int32, True, 1)
        tl.store(X + tl.arange(0, 128), y - tl.max(y))

    loop = """{ .reg .pred more; .reg .b32 n; mov.b32 n, $1; mov.b32 $0, 0;
        AGAIN: add.s32 $0, $0, n; sub.s32 n, n, 1; setp.gt.s32 more, n, 0; @more bra AGAIN; }"""
    with ptxsim.device():
        triangle[(1,)](x := torch.arange(128).int(), loop)
    assert torch.equal(x, torch.arange(128).cumsum(0) - 127 * 64)


def test_a_kept_kernel_launches_again():
    x, y = torch.randn(2, 2048)
    with ptxsim.device() as run:
        copy[(1,)](x, y, 0)[2, 1, 1](x, y, 16)
    assert torch.equal(y, x.roll(-16))
    counts = run.launches[1].counters()
    assert counts["global_load_sectors"] == counts["global_store_sectors"] == 2048 * 4 // 32


def test_bank_conflicts():
    def wavefronts(index):
        with ptxsim.device() as run:
            gather[(1,)](torch.randn(1024), index.int(), torch.empty(1024))
        return run.counters()["shared_load_wavefronts"] / run.counters()["shared_load"]

    assert wavefronts(torch.zeros(1024)) == 1
    assert wavefronts(torch.arange(1024) // 4 % 32 * 32) == 32  # a lane holds four in a row


def test_a_declared_allocation():
    @triton.jit
    def indirect(Pointer):
        tl.store(tl.load(Pointer).to(tl.pointer_type(tl.float32)), 1.0)

    x = torch.zeros(1)
    with ptxsim.device() as run:
        with pytest.raises(ptxsim.KernelFault, match="global-bounds"):
            indirect[(1,)](torch.tensor([x.data_ptr()]))
        run.declare(x)
        indirect[(1,)](torch.tensor([x.data_ptr()]))
    assert x == 1


@pytest.mark.parametrize("opcode", ["frobnicate.b32", "add.cc.s32"])
def test_an_unknown_instruction_or_modifier_is_refused(opcode):
    with pytest.raises(ptxsim.Unsupported, match=opcode):
        faults(shuffled, 90, r"add\.s32", opcode)


@TARGETS
def test_a_removed_barrier(sm):
    assert "shared-race" in faults(shuffled, sm, r"bar\.sync\s+0;")
    assert faults(multiply, sm, r"bar\.sync\s+0;") & {"shared-race", "async-race"}


def test_a_removed_wait_or_fence():
    assert "async-race" in faults(lambda: multiply(stages=3), 80, r"cp\.async\.wait_group\s+\d+;")
    assert "async-race" in faults(multiply, 90, r"wgmma\.wait_group.*;")
    assert faults(multiply, 90, r"fence\.proxy.*;") == {"proxy-fence"}


def test_a_mask_that_is_off_by_one():
    x, y = torch.randn(2, 3, 301)
    assert faults(lambda: softmax[(3,)](x, y, 301, 1)) == {"global-bounds", "program-race"}


def test_a_dropped_predicate():
    x, y = torch.randn(2, 1, 301)
    found = faults(lambda: softmax[(1,)](x, y, 301, 0), 90, r"@%p\d+ (ld\.global)", r"\1")
    assert found == {"global-bounds"}


def test_the_gaps_of_a_view_are_out_of_bounds():
    x, y = torch.randn(1024, 2)[:, 0], torch.empty(1024)
    assert faults(lambda: copy[(1,)](x, y, 0)) == {"global-bounds"}


def test_a_misaligned_vector():
    x, y = torch.randn(2, 1025)
    assert faults(lambda: copy[(1,)](x, x.clone(), 0)[1, 1, 1](y, x, 0)) == {"misaligned"}


def test_shared_memory_that_is_missing_or_unwritten():
    x, y = torch.randn(2, 1024)
    assert faults(lambda: gather[(1,)](x, torch.full((1024,), 1024).int(), y)) == {"shared-bounds"}
    assert faults(shuffled, 90, r".*st\.shared.*;") == {"undefined"}


def test_races_in_global_memory():
    x, index = torch.randn(2048), torch.arange(128).repeat(2)
    assert faults(lambda: scatter[(2,)](x, index, torch.zeros(128), False)) == {"program-race"}
    assert faults(lambda: copy[(2,)](x, x, 1024)) == {"program-race"}
    assert faults(lambda: copy[(1,)](x, x, 128)) == {"warp-race"}
