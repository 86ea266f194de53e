"""What the interpreter cannot show. On a GPU the other attention tests run there too."""

import pytest
import torch

from benchmarks import lattices
from lattice_attn import Capacity, LatticeAttention, Layout, lattice_attention
from tests.attention.cases import MASKS, dialogue, errors, inputs_for, layout_of, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mask", MASKS)
def test_a_batch_that_fills_the_gpu_has_no_race(mask):
    layout = lattices.dialogues(65_536).layout(mask).to("cuda")
    inputs = inputs_for(layout, 4, 64)
    truth = run(layout, inputs, "torch", torch.float64, dropout_p=0.1)
    for name, found in run(layout, inputs, "triton", dropout_p=0.1).items():
        assert (found - truth[name]).norm() <= 1e-5 * truth[name].norm(), name


@pytest.mark.parametrize("dim", [8, 20, 31, 64, 80, 128, 256])
def test_head_sizes_in_bf16(dim):
    layout = layout_of(dialogue([4, 70, 12, 20]))
    inputs = inputs_for(layout, 3, dim, torch.bfloat16)
    found, plain = errors(layout, inputs, "triton"), errors(layout, inputs, "reference")
    assert all(found[name] <= 2 * plain[name] for name in plain), (found, plain)


def test_deterministic_gradients_repeat_bit_for_bit(deterministic):
    layout = lattices.dialogues(65_536).layout().to("cuda")
    inputs = inputs_for(layout, 4, 64, torch.bfloat16)
    first, second = run(layout, inputs, "triton"), run(layout, inputs, "triton")
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_offsets_past_two_to_the_31_and_over_65535_tiles():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    samples, n = 2**31 // (32 * 256) + 8, 32
    small = Layout.sequence(1, n).to("cuda")
    x = torch.randn(samples * n, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    table = inputs_for(small, 4, 64, torch.bfloat16)[3]
    last = x[-n:].detach().requires_grad_()
    out = lattice_attention(x, x, x, table, Layout.sequence(samples, n).to("cuda"))
    expected = lattice_attention(last, last, last, table, small)
    torch.testing.assert_close(out[-n:], expected)
    out.backward(x.detach())
    expected.backward(last.detach())
    assert (x.grad[-n:] - last.grad).norm() < 0.01 * last.grad.norm()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    layout = layout_of(dialogue([4, 70]))
    inputs = inputs_for(layout)
    found = run(layout.to("cuda:1"), [x.to("cuda:1") for x in inputs], "triton")
    torch.testing.assert_close(found, run(layout, inputs, "triton"), check_device=False)


def test_tf32_is_used_only_when_allowed(monkeypatch):
    layout = layout_of(dialogue([30]))
    inputs = inputs_for(layout, 2, 64)
    assert errors(layout, inputs, "triton")["out"] < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < errors(layout, inputs, "triton")["out"] < 1e-2


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_call_never_waits_for_the_gpu(backend):
    layout = lattices.dialogues(2000).layout().pin_memory().to("cuda", non_blocking=True)
    layer, x = LatticeAttention(64, 2, 0.1, backend=backend).cuda(), torch.randn(2000, 64).cuda()
    layer(x, layout).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, layout).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.in_proj_weight.grad.isfinite().all()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_one_cuda_graph_serves_many_layouts_with_fresh_dropout(dropout):
    layouts = [lattices.dialogues(tokens, seed=tokens).layout() for tokens in (900, 1500)]
    static = layouts[0].pad_to(Capacity.covering(layouts)).to("cuda")
    layer, x = LatticeAttention(64, 2, dropout).cuda(), torch.randn(static.tokens, 64).cuda()

    def step():
        out = layer(x, static)
        return out.detach(), *torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for layout in layouts:
        static.copy_(layout)
        graph.replay()
        if dropout:
            before = captured[0].clone()
            graph.replay()
            assert not torch.equal(captured[0], before)
        else:
            torch.testing.assert_close(captured, step(), atol=1e-4, rtol=1e-4)
