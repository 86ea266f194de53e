import copy
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import prune

from benchmarks import lattices
from lattice_attn import Capacity, LatticeAttention, Layout
from lattice_attn.backends import dropout, operators
from lattice_attn.backends.contract import Call
from tests.attention.cases import DEVICE, FAST, dialogue, inputs_for, layout_of


def layer_and_input(layout, **options):
    torch.manual_seed(0)
    layer = LatticeAttention(16, 2, **options).to(DEVICE)
    return layer, torch.randn(*layout.shape or [layout.tokens], 16, device=DEVICE)


@pytest.mark.parametrize("position", ["absmin", "fourpos", None])
def test_every_parameter_learns_and_nan_in_padding_reaches_none(position):
    padding = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]], device=DEVICE).bool()
    layout = Layout.sequence(2, 4, padding, position=position or "absmin")
    layer, x = layer_and_input(layout, position=position)
    out = layer(x.masked_fill(padding[..., None], torch.nan), layout)
    out.square().sum().backward()
    assert not out[padding].any()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())
    alone = Layout.sequence(1, 2, position=position or "absmin").to(DEVICE)
    torch.testing.assert_close(out[1:, :2], layer(x[1:, :2], alone))


def test_weights_reproduce_the_output():
    layout = layout_of(dialogue([3, 4]))
    layer, x = layer_and_input(layout)
    out, weights = layer.forward_with_weights(x, layout)
    v = F.linear(x, layer.in_proj_weight, layer.in_proj_bias)[:, 32:].view(-1, 2, 8)
    torch.testing.assert_close(
        layer.out_proj(torch.einsum("hij,jhd->ihd", weights, v).flatten(1)), out
    )
    torch.testing.assert_close(layer(x, layout), out)


def test_copies_eval_and_autocast():
    layout = layout_of(dialogue([3, 4]))
    layer, x = layer_and_input(layout, dropout=0.5)
    assert not torch.equal(layer(x, layout), layer(x, layout))
    expected = layer.eval()(x, layout)
    for again in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(again(x, layout), expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = layer(x, layout)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert (out - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("backend", FAST)
def test_one_compilation_serves_layouts_of_one_capacity(backend):
    layouts = [layout_of(dialogue(turns)) for turns in ([3, 4], [6, 2, 1])]
    layouts = [layout.pad_to(Capacity.covering(layouts)) for layout in layouts]
    layer, x = layer_and_input(layouts[0], backend=backend)
    torch.compiler.reset()
    counter = CompileCounterWithBackend(
        "inductor" if backend == "torch" or DEVICE == "cuda" else "aot_eager"
    )
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for layout in layouts:
        found, expected = (
            (
                out := f(x, layout),
                *torch.autograd.grad(out.square().sum(), list(layer.parameters())),
            )
            for f in (compiled, layer)
        )
        torch.testing.assert_close(found, expected)
    assert counter.frame_count == 1


# With duck sizing torch would tie together any two sizes that are equal in the first batch.
@torch.fx.experimental._config.patch(use_duck_shape=False)
def test_one_dynamic_compilation_serves_layouts_of_any_size():
    layer, _ = layer_and_input(layout_of([]))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (
        (3000, "default"),
        (700, "fail_on_recompile"),
        (5000, "fail_on_recompile"),
    ):
        layout = lattices.dialogues(tokens, seed=tokens).layout().to(DEVICE)
        x = torch.randn(layout.tokens, 16, device=DEVICE)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x, layout), layer(x, layout))


def test_export_takes_the_layout_as_an_input():
    layouts = [layout_of(dialogue(turns)) for turns in ([3, 4], [6, 2, 1])]
    first, second = (layout.pad_to(Capacity.covering(layouts)) for layout in layouts)
    layer, x = layer_and_input(first, backend="torch")
    torch.export.save(torch.export.export(layer, (x, first)), file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(x, second), layer(x, second))


@pytest.mark.parametrize("backend", FAST)
def test_opcheck(backend):
    layout = layout_of(dialogue([3, 2]))
    leaves = [x.requires_grad_() for x in inputs_for(layout, heads=1)[:6]]
    noise = dropout.draw_noise(layout.tokens, 1, DEVICE)
    tiles = layout.tile_plan() if backend == "triton" else None
    call = Call(*leaves, noise, layout.spans, tiles, layout.mask, False, 0.1, 0.25, True)
    arguments = (*operators.for_operator(call), backend)
    assert set(torch.library.opcheck(operators.forward_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("position", ["absmin", "fourpos"])
@pytest.mark.filterwarnings("ignore")
def test_pruning_and_dynamic_quantisation(position):
    layout = layout_of(dialogue([3, 4]), position=position).to("cpu")
    layer, x = (value.to("cpu") for value in layer_and_input(layout, position=position))
    quantised = torch.ao.quantization.quantize_dynamic(layer, {torch.nn.Linear})
    assert (quantised(x, layout) - layer(x, layout)).norm() < 0.05 * layer(x, layout).norm()
    prune.l1_unstructured(layer.positions.fuse, "weight", 0.5)
    for _ in range(2):
        layer(x, layout).square().sum().backward()
    assert (layer.positions.fuse.weight_orig.grad != 0).float().mean() <= 0.5


def test_tracing_is_refused():
    layout = Layout.sequence(1, 3)
    layer, x = LatticeAttention(8, 2).requires_grad_(False), torch.zeros(3, 8)
    with pytest.raises(RuntimeError, match="ONNX"), warnings.catch_warnings(action="ignore"):
        torch.jit.trace(lambda x: layer(x, layout), x)


def test_bad_arguments_are_refused_by_name():
    layout = Layout.sequence(2, 3)
    with pytest.raises(ValueError, match="embed_dim must be a positive multiple of num_heads"):
        LatticeAttention(10, 4)
    with pytest.raises(
        ValueError, match=r"x has shape \[3, 2, 8\] but this layout takes \[2, 3, 8\]"
    ):
        LatticeAttention(8, 2)(torch.zeros(3, 2, 8), layout)
    with pytest.raises(ValueError, match="layout was built with position='absmin'"):
        LatticeAttention(8, 2, position="fourpos")(torch.zeros(2, 3, 8), layout)


def test_a_huge_gap_needs_clipped_distances():
    layer, x, places = LatticeAttention(8, 2), torch.randn(2, 8), [0, 2**29 - 1]
    with pytest.raises(ValueError, match=r"536,870,911 positions apart.*max_distance"):
        layer(x, Layout.from_spans(places, places))
    near = Layout.from_spans([0, 4], [0, 4])
    far = Layout.from_spans(places, places, max_distance=4)
    torch.testing.assert_close(layer(x, far), layer(x, near))


def test_importing_does_not_load_the_compiler():
    program = "import sys, lattice_attn; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
