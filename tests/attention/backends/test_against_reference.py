"""The fast backends against the fp64 reference. Without a GPU, Triton's run in its interpreter."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from lattice_attn import Layout, lattice_attention
from lattice_attn.backends.blocked import cpu, geometry, passes, steps
from tests.attention.cases import (
    DEVICE,
    FAST,
    MASKS,
    assert_matches,
    dialogue,
    errors,
    inputs_for,
    layout_of,
    needs_triton,
    run,
)

POSITIONS = ["absmin", "fourpos"]
SIXTEEN_BITS = [
    ("torch", torch.float16),
    ("torch", torch.bfloat16),
    pytest.param("triton", torch.float16, marks=needs_triton),
    pytest.param("triton", torch.bfloat16, marks=pytest.mark.gpu),  # wrong in the interpreter
]


@st.composite
def any_spans(draw, most):
    """Overlapping, repeated and shuffled spans, with gaps in the turns and any number of roles."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    tokens, extent = random.integers(1, most), random.choice([4, 40, 150])
    head = random.integers(-5, extent, tokens)
    width = random.choice([0, 1, 2, 5, 40], tokens, p=[0.5, 0.2, 0.15, 0.13, 0.02])
    sample, turn = random.choice([0, 7], tokens), random.choice([0, 1, 2, 4], tokens)
    return np.stack([head, head + width, sample, turn, random.random(tokens) < 0.15], 1)


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("mask", MASKS)
@settings(max_examples=20)
@given(rows=any_spans(200))
def test_torch_on_any_spans(mask, position, rows):
    layout = layout_of(rows, mask=mask, position=position)
    assert_matches(layout, inputs_for(layout, dim=8), "torch")


@pytest.mark.parametrize("mask", MASKS)
@settings(max_examples=10)
@given(rows=any_spans(100))
def test_torch_looks_distances_up_as_it_would_work_them_out(mask, rows):
    layout = layout_of(rows, mask=mask)
    with mock.patch.object(geometry, "LOOKUPS", 0):
        assert_matches(layout, inputs_for(layout, dim=8), "torch")


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("mask", MASKS)
def test_torch_in_bf16_fills_its_steps_up_to_few_shapes(mask, position, monkeypatch):
    monkeypatch.setattr(steps, "CPU_BF16_PAIRS", 0)
    monkeypatch.setattr(cpu, "has_bf16", lambda: True)
    layout = layout_of(dialogue([4] * 19 + [23]), mask=mask, position=position)
    inputs = inputs_for(layout, dtype=torch.bfloat16)
    found, plain = (errors(layout, inputs, b, dropout_p=0.1) for b in ("torch", "reference"))
    assert all(found[name] <= 2 * plain[name] for name in plain), (found, plain)


@needs_triton
@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("mask", MASKS)
@settings(max_examples=30 if DEVICE == "cuda" else 3)
@given(rows=any_spans(200 if DEVICE == "cuda" else 20))
def test_triton_on_any_spans(mask, position, rows):
    layout = layout_of(rows, mask=mask, position=position)
    assert_matches(layout, inputs_for(layout, heads=1), "triton")


LIMITS = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window": st.sampled_from([None, 0, 3, (30, 4), (0, 70), (None, 2)]),
        "max_distance": st.sampled_from([None, 0, 2, 20]),
    }
)


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("mask", MASKS)
@settings(max_examples=20)
@given(rows=any_spans(400), limits=LIMITS)
def test_torch_on_any_spans_under_any_limits(mask, position, rows, limits):
    layout = layout_of(rows, mask=mask, position=position, **limits)
    assert_matches(layout, inputs_for(layout, 1, 8, spare_rows=len(rows) % 3), "torch")


@needs_triton
@pytest.mark.parametrize("mask", MASKS)
@settings(max_examples=30 if DEVICE == "cuda" else 3)
@given(rows=any_spans(200 if DEVICE == "cuda" else 20), limits=LIMITS)
def test_triton_on_any_spans_under_any_limits(mask, rows, limits):
    layout = layout_of(rows, mask=mask, **limits)
    assert_matches(layout, inputs_for(layout, heads=1), "triton")


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(
    "limits", [{"causal": True, "max_distance": 9}, {"window": (70, 4)}], ids=str
)
def test_a_long_turn_under_limits(backend, limits):
    layout = layout_of(dialogue([3, 100]), **limits)
    assert_matches(layout, inputs_for(layout, heads=1, dim=40), backend, dropout_p=0.1)


@pytest.mark.parametrize("backend", [*FAST, "reference"])
def test_a_table_for_all_heads_and_huge_gaps_under_max_distance(backend):
    places = [-(2**29) + 1, 0, 1, 2**29 - 1]
    layout = Layout.from_spans(places, places, max_distance=2).to(DEVICE)
    inputs = inputs_for(layout, heads=3)
    shared = inputs[3][:, :1]
    assert len(shared) == 5
    expected = run(layout, [*inputs[:3], shared.repeat(1, 3, 1), *inputs[4:]], "reference")
    expected["table"] = expected["table"].sum(1, keepdim=True)
    torch.testing.assert_close(run(layout, [*inputs[:3], shared, *inputs[4:]], backend), expected)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_value_spoils_only_its_own_sample(backend, position):
    layout = layout_of(np.r_[dialogue([4]), dialogue([5], sample=1)], position=position)
    q, k, v, table, *_ = inputs_for(layout, heads=1)
    expected = lattice_attention(q, k, v, table, layout, backend=backend)
    v[1, 0, 3], others = torch.inf, layout.spans[:, 2] == 1
    found = lattice_attention(q, k, v, table, layout, backend=backend)
    torch.testing.assert_close(found[others], expected[others])
    assert not found[~others, 0, 3].isfinite().any()


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("mask", MASKS)
def test_dialogue_with_dropout_and_a_longer_table(backend, mask):
    rows = np.r_[dialogue([3, 45, 0, 9]), dialogue([5, 5], 1, sample=1)]
    layout = layout_of(np.random.default_rng(0).permutation(rows), mask=mask)
    assert_matches(layout, inputs_for(layout, spare_rows=3), backend, dropout_p=0.25)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("n", [1, 2, 31, 33, 62, 63, 64, 65, 127, 129])
def test_lengths_around_a_tile(backend, n):
    layout = layout_of([(i // 2, i // 2 + i % 2, 0, 0, 0) for i in range(n)])
    assert_matches(layout, inputs_for(layout, heads=1), backend)
    if n in (62, 63, 64):  # the limit on positions, as against tokens
        layout = Layout.sequence(1, n).to(DEVICE)
        assert_matches(layout, inputs_for(layout, heads=1), backend)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("n", [2, 63, 65])
def test_very_negative_scores_do_not_let_empty_slots_in(backend, n):
    layout = Layout.sequence(1, n).to(DEVICE)
    q, k, v, *_, d_out = inputs_for(layout, heads=1)
    found = run(layout, [q * 0 + 64, k * 0 - 64, v, None, None, None, d_out], backend)
    torch.testing.assert_close(found["out"], v.mean(0).expand_as(v))
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("heads", "dim"), [(1, 8), (8, 20), (3, 31), (1, 64), (1, 80), (1, 128)])
def test_head_sizes(backend, heads, dim):
    layout = layout_of(dialogue([3, 42 if dim == 80 else 6]))
    assert_matches(layout, inputs_for(layout, heads, dim), backend)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("position", POSITIONS)
def test_spans_wider_than_a_tile_and_long_gaps(backend, position):
    rows = [
        (0, 300, 0, 0, 1),
        (1, 1, 0, 0, 0),
        (2, 64, 0, 0, 0),
        (2, 65, 0, 0, 0),
        (5000, 5001, 0, 0, 0),
    ]
    layout = layout_of([*rows, (5002, 5002, 0, 1, 1), (5003, 5200, 0, 1, 0)], position=position)
    assert_matches(layout, inputs_for(layout, heads=1, dim=4), backend)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("absent", [(3, 4, 5), (3, 5), (4,), (5,)])
def test_optional_arguments(backend, absent):
    layout = layout_of(dialogue([4, 3]))
    inputs = [None if i in absent else x for i, x in enumerate(inputs_for(layout, heads=1))]
    assert_matches(layout, inputs, backend, scale=-0.3 * (len(absent) != 2))


@pytest.mark.parametrize("mask", MASKS)
def test_torch_cuts_a_long_turn_and_outgrows_its_stash(mask):
    layout = layout_of(dialogue([400, 5, 90]), mask=mask)
    assert layout.tokens > 4 * passes.STASHED_KEYS
    assert_matches(layout, inputs_for(layout, heads=1, dim=4), "torch", dropout_p=0.1)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("stashed_keys", [0, 128])
def test_torch_works_out_again_what_a_large_call_cannot_keep(mask, stashed_keys, monkeypatch):
    monkeypatch.setattr(passes, "STASHED_KEYS", stashed_keys)
    monkeypatch.setattr(steps, "HELD_ELEMENTS", 0)
    layout = layout_of(dialogue([4, 9, 2]), mask=mask)
    assert_matches(layout, inputs_for(layout), "torch", dropout_p=0.1)


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("elements", [1, 2500])
def test_torch_takes_a_large_blocks_heads_a_few_at_a_time(position, elements, monkeypatch):
    monkeypatch.setattr(steps, "CPU_STEP_ELEMENTS", elements)
    layout = layout_of([*dialogue([4, 18, 2]), (900, 900, 0, 2, 0)], position=position)
    assert_matches(layout, inputs_for(layout, heads=3), "torch", dropout_p=0.1)


def test_torch_holds_a_small_calls_operands_only_while_autograd_holds_the_call():
    layout = layout_of(dialogue([4, 9]))
    q, k, v, table, *_, d_out = inputs_for(layout)
    attend = partial(lattice_attention, q.requires_grad_(), k, v, table, layout, backend="torch")
    before, out = len(passes._held_steps), attend()
    (first,) = torch.autograd.grad(out, q, d_out, retain_graph=True)
    assert len(passes._held_steps) == before + 1
    assert torch.equal(first, *torch.autograd.grad(out, q, d_out))
    out = checkpoint(attend, use_reentrant=False)
    assert len(passes._held_steps) == before
    assert torch.equal(first, *torch.autograd.grad(out, q, d_out))


@pytest.mark.parametrize("backend", [*FAST, "reference"])
def test_padding_gives_zeros_even_if_it_holds_nan(backend, deterministic):
    padding = torch.tensor([[0, 1, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]], device=DEVICE).bool()
    layout = Layout.sequence(3, 4, padding)
    inputs = inputs_for(layout)
    clean = run(layout, inputs, "reference")
    for index in (0, 1, 2, 6):
        inputs[index][layout.padding] = torch.nan
    found = run(layout, inputs, backend)
    torch.testing.assert_close(found, clean)
    assert not any(found[name][layout.padding].any() for name in ("out", "q", "k", "v"))


@pytest.mark.parametrize("backend", [*FAST, "reference"])
@pytest.mark.parametrize("position", POSITIONS)
def test_empty_batches(backend, position):
    for layout in (
        Layout.from_spans([], [], position=position),
        Layout.sequence(2, 0, position=position),
    ):
        found = run(layout.to(DEVICE), inputs_for(layout), backend)
        assert found["out"].shape == (0, 2, 16)
        assert not found["table"].any()


@pytest.mark.parametrize("backend", FAST)
def test_strided_inputs_and_an_expanded_gradient(backend):
    layout = layout_of(dialogue([4, 3]))
    q, k, v, table, u, w, d_out = inputs_for(layout)
    fused = torch.stack([q, k], 1)
    v, table = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (v, table))
    for expanded in (d_out[:1].expand_as(q), d_out[:1, :1, :1].expand_as(q)):
        assert_matches(
            layout, [fused[:, 0], fused[:, 1], v, table, u, w.mT.contiguous().mT, expanded], backend
        )


@pytest.mark.parametrize(("backend", "dtype"), SIXTEEN_BITS)
@pytest.mark.parametrize("offset", [0, 30])
def test_sixteen_bits_err_at_most_twice_as_much_as_plain_pytorch(
    backend, dtype, offset, monkeypatch
):
    monkeypatch.setattr(steps, "CPU_BF16_PAIRS", 1000)  # so that both kinds of step are taken
    layout = layout_of(dialogue([4, 70, 12, 20]))
    inputs = inputs_for(layout, heads=1, dim=64, dtype=dtype)
    inputs[2] += offset  # an offset that the values share must not reach the score gradients
    found, plain = errors(layout, inputs, backend), errors(layout, inputs, "reference")
    assert all(found[name] <= 2 * plain[name] for name in plain), (found, plain)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("size", [1.0, 1e-12, 1e12])
def test_deterministic_gradients_are_right_at_any_scale_and_repeat(backend, size, deterministic):
    layout = layout_of(dialogue([4, 9]))
    inputs = inputs_for(layout, heads=1)
    truth = run(layout, inputs, "reference", torch.float64)["table"]
    inputs[-1] *= size
    first, second = run(layout, inputs, backend), run(layout, inputs, backend)
    assert (first["table"] / size - truth).norm() <= 1e-5 * truth.norm()
    assert all(torch.equal(first[name], second[name]) for name in first)


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_deterministic_mode_lets_a_loss_scaler_see_overflow(deterministic):
    layout = layout_of(dialogue([4]))
    inputs = inputs_for(layout, heads=1)
    inputs[-1][1] = torch.inf
    assert not run(layout, inputs, "triton")["table"].isfinite().all()
