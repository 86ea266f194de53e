import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from lattice_attn import Capacity, LatticeMultiheadAttention, Layout, convert, use_layout

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")

HEAD = torch.tensor([[0, 1, 2, 0, 1], [0, 1, 0, 0, 0]])
TAIL = torch.tensor([[0, 1, 2, 1, 2], [0, 1, 1, 0, 0]])
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
LAYOUT = Layout.from_padded(HEAD, TAIL, PADDING)
X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
MODES = ["train", "eval", "no_grad"]


def encoder(batch_first=True, **options):
    torch.manual_seed(0)
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=batch_first, **options), 2
    )


def call(model, mode, layout=None, padding=None):
    batch_first = model.layers[0].self_attn.batch_first
    model.train(mode == "train")
    with (
        torch.set_grad_enabled(mode != "no_grad"),
        use_layout(model, layout) if layout else nullcontext(),
    ):
        out = model(X if batch_first else X.transpose(0, 1), src_key_padding_mask=padding)
    return out if batch_first else out.transpose(0, 1)


def trained():
    model = convert(encoder())
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    (call(model, "train", LAYOUT, PADDING) * X).sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": False}, {"norm_first": True, "bias": False}]
)
def test_a_converted_encoder_starts_out_unchanged(mode, options):
    original = encoder(**options)
    model, unpadded = convert(copy.deepcopy(original)), Layout.from_padded(HEAD, TAIL)
    torch.testing.assert_close(call(model, mode, unpadded), call(original, mode), atol=1e-5, rtol=0)
    expected = call(original, mode, padding=PADDING)[~PADDING]
    for layout, padding in ((LAYOUT, PADDING), (unpadded, PADDING), (LAYOUT, None)):
        torch.testing.assert_close(
            call(model, mode, layout, padding)[~PADDING], expected, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("mode", MODES)
def test_after_one_step_the_output_depends_on_the_spans(mode):
    model = trained()
    ours, plain = (call(model, mode, x, PADDING) for x in (LAYOUT, Layout.sequence(2, 5, PADDING)))
    assert (ours - plain).abs().max() > 1e-3


def test_an_old_checkpoint_loads_strictly_and_means_what_it_did():
    model, original = trained(), encoder()
    assert set(original.state_dict()) < set(model.state_dict())
    model.load_state_dict(original.state_dict())
    torch.testing.assert_close(call(model, "eval", Layout.sequence(2, 5)), call(original, "eval"))
    partial = {k: v for k, v in trained().state_dict().items() if "project" not in k}
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(partial)


OTHER = Layout.from_padded(HEAD.flip(0), TAIL.flip(0), PADDING.flip(0))


def gradient_of_two_batches(model, run, nested):
    x = X.clone().requires_grad_()
    with ExitStack() as blocks:
        outputs = []
        for layout in (LAYOUT, OTHER):
            if not nested:
                blocks.close()
            blocks.enter_context(use_layout(model, layout))
            outputs.append(run(x))
        (outputs[0] * outputs[1].flip(0)).sum().backward()
    return x.grad


@pytest.mark.parametrize(("reentrant", "nested"), [(False, False), (False, True), (True, True)])
def test_checkpointing_repeats_each_batch_with_its_own_layout(reentrant, nested):
    model = trained()
    found = gradient_of_two_batches(
        model, partial(checkpoint, model, use_reentrant=reentrant), nested
    )
    torch.testing.assert_close(found, gradient_of_two_batches(model, model, nested))


def test_a_layout_that_checkpointing_cannot_find_again_is_an_error():
    model = trained()
    with pytest.raises(RuntimeError, match="no layout is known"):
        gradient_of_two_batches(model, partial(checkpoint, model, use_reentrant=True), False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_may_open_its_own_block(reentrant):
    model = trained()

    def run(x):
        with use_layout(model, LAYOUT):
            return model(x)

    found = gradient_of_two_batches(model, partial(checkpoint, run, use_reentrant=reentrant), False)
    torch.testing.assert_close(found, gradient_of_two_batches(model, run, False))


def test_each_thread_has_its_own_layout():
    model, both_inside = trained(), threading.Barrier(2, timeout=60)

    def run(layout):
        with use_layout(model, layout):
            both_inside.wait()
            out = model(X)
            both_inside.wait()
        return out

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(run, [LAYOUT, OTHER]))
    torch.testing.assert_close(found, [call(model, "train", x) for x in (LAYOUT, OTHER)])


def test_a_padding_buffer_can_be_refilled_under_inference_mode():
    model, layout = trained().eval(), Layout.from_padded(HEAD, TAIL)
    expected, attention = call(model, "eval", layout, PADDING.flip(0)), model.layers[0].self_attn
    with torch.inference_mode(), use_layout(model, layout):
        padding = PADDING.clone()
        before = attention(X, X, X, padding)[0]
        assert not torch.equal(attention(X, X, X, padding.copy_(PADDING.flip(0)))[0], before)
        torch.testing.assert_close(model(X, src_key_padding_mask=padding), expected)


def test_export_takes_a_layout_as_an_input_and_never_freezes_one():
    class WithLayout(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = trained()

        def forward(self, x, layout):
            with use_layout(self.encoder, layout):
                return self.encoder(x)

    model = WithLayout()
    with use_layout(model, LAYOUT), pytest.raises(RuntimeError, match="would freeze"):
        torch.export.export(model.encoder, (X,))
    first, second = (x.pad_to(Capacity.covering([LAYOUT, OTHER])) for x in (LAYOUT, OTHER))
    exported = torch.export.export(model, (X, first)).module()
    torch.testing.assert_close(exported(X, second), model(X, OTHER))


@pytest.mark.parametrize("assign", [False, True])
def test_an_old_checkpoint_fills_a_model_that_was_converted_on_the_meta_device(
    assign, deterministic
):
    with torch.device("meta"):
        model = convert(encoder())
    if not assign:
        model.to_empty(device="cpu")  # which holds NaN in deterministic mode
    model.load_state_dict(encoder().state_dict(), assign=assign)
    torch.testing.assert_close(call(model, "eval", Layout.sequence(2, 5)), call(encoder(), "eval"))


def test_hooks_survive_and_a_pruned_weight_is_refused():
    model, calls = encoder(), []
    handle = model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    call(convert(model), "train", LAYOUT)
    handle.remove()
    call(model, "train", LAYOUT)
    assert calls == [1]
    model = encoder()
    prune.identity(model.layers[1].self_attn, "in_proj_weight")
    with pytest.raises(ValueError, match="pruned or reparametrised"):
        convert(model)


def test_a_converted_encoder_compiles_a_few_times_over_many_shapes():
    torch.compiler.reset()
    model, counter = trained(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for batch, n in zip([2, 3, 5, 4, 4, 7, 2, 9, 6, 3], range(5, 200, 20), strict=True):
        x, padding = torch.randn(batch, n, 16), torch.arange(n) > torch.randint(n, (batch, 1))
        with use_layout(model, Layout.sequence(batch, n, padding)):
            torch.testing.assert_close(
                *(f(x, src_key_padding_mask=padding) for f in (compiled, model))
            )
    assert counter.frame_count <= 4


def test_ddp_finds_no_unused_parameter(tmp_path):
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        model = nn.parallel.DistributedDataParallel(convert(encoder()))
        for _ in range(2):
            with use_layout(model, LAYOUT):
                (model(X) * X).sum().backward()
        assert all(p.grad is not None for p in model.parameters())
    finally:
        distributed.destroy_process_group()


def test_a_stack_plans_once_for_a_mask_that_the_layout_lacks():
    with mock.patch.object(Layout, "with_padding", autospec=True, return_value=LAYOUT) as plan:
        call(convert(encoder()), "train", Layout.from_padded(HEAD, TAIL), PADDING)
    assert plan.call_count == 1


def test_a_converted_encoder_compiles_whole():
    model = trained()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with use_layout(model, LAYOUT):
        torch.testing.assert_close(*(f(X, src_key_padding_mask=PADDING) for f in (compiled, model)))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("average", [False, True])
def test_the_module_is_called_like_torchs(batch_first, average):
    original = nn.MultiheadAttention(16, 2, batch_first=batch_first)
    module = LatticeMultiheadAttention(16, 2, batch_first=batch_first)
    module.load_state_dict(original.state_dict())
    batched = X if batch_first else X.transpose(0, 1)
    for x, layout in (
        (batched, Layout.sequence(2, 5)),
        (X[0], Layout.from_spans(HEAD[0], TAIL[0])),
    ):
        found = module(x, x, x, average_attn_weights=average, layout=layout)
        torch.testing.assert_close(found, original(x, x, x, average_attn_weights=average))
        assert module(x, x, x, need_weights=False, layout=layout)[1] is None
    x, mask = X[1], torch.tensor([0, 0, 0, -torch.inf, -torch.inf])
    found = module(x, x, x, mask, layout=Layout.sequence(1, 5))
    torch.testing.assert_close([y[:3] for y in found], [y[:3] for y in original(x, x, x, mask)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": X + 1}, "cross-attention"),
        ({"is_causal": True}, "is_causal"),
        ({"attn_mask": torch.zeros(5, 5)}, "attn_mask"),
        ({"key_padding_mask": PADDING * -1e9}, "only 0 and -inf"),
        ({"key_padding_mask": ~PADDING}, "differs from the padding_mask of the layout"),
        ({"key_padding_mask": PADDING.T}, "key_padding_mask has shape"),
        ({"layout": Layout.sequence(5, 2)}, "Check batch_first"),
        ({"layout": None}, "no layout"),
    ],
)
def test_what_the_module_cannot_do_is_refused_by_name(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        LatticeMultiheadAttention(16, 2, batch_first=True)(
            **{"query": X, "key": X, "value": X, "layout": LAYOUT} | change
        )


def test_a_refused_conversion_changes_nothing():
    model = encoder()
    model.layers[1].self_attn = nn.MultiheadAttention(16, 2, add_bias_kv=True)
    with pytest.raises(ValueError, match="add_bias_kv"):
        convert(model)
    with pytest.raises(ValueError, match=r"call lattice_attn\.convert"), use_layout(model, LAYOUT):
        pass
    with pytest.raises(ValueError, match=r"has no nn\.TransformerEncoderLayer"):
        convert(nn.Linear(2, 2))
