import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from lattice_attn import LatticeMultiheadAttention, Layout, convert, use_layout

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


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_right_inside_the_block_and_refused_outside(reentrant):
    model, x = trained(), X.clone().requires_grad_()
    with use_layout(model, LAYOUT):
        (expected,) = torch.autograd.grad((model(x) * X).sum(), x)
        (checkpoint(model, x, use_reentrant=reentrant) * X).sum().backward()
        late = checkpoint(model, x, use_reentrant=reentrant)
    torch.testing.assert_close(x.grad, expected)
    with pytest.raises(RuntimeError, match="no layout"):
        late.sum().backward()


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
