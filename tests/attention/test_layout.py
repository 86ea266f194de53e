import copy
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks import lattices
from benchmarks.measuring import peak_bytes
from lattice_attn import Capacity, Layout, lattice_attention
from lattice_attn.plans import Notes
from tests.attention.cases import DEVICE, FAST, MASKS, dialogue, inputs_for, layout_of, run


def assert_same(a, b):
    assert (a.radius, a.widest, a.mask, a.shape) == (b.radius, b.widest, b.mask, b.shape)
    assert torch.equal(a.spans, b.spans)
    assert all(map(torch.equal, a.tile_plan(), b.tile_plan()))


def test_radius_counts_only_visible_pairs_and_widths_are_distinct():
    rows = dialogue([4, 9, 4])
    assert [layout_of(rows, mask=mask).radius for mask in MASKS] == [10, 10, 14, 19]
    assert Layout.from_spans([0, 0, 4, 1], [0, 2, 6, 400]).widths.tolist() == [1, 3, 400]


def test_lists_arrays_and_tensors_of_any_integer_type_agree():
    expected = Layout.from_spans([2, 1, 0], [2, 3, 0], is_role=[False, False, True])
    head, tail = np.array([0, 1, 2], np.uint8)[::-1], torch.tensor([2, 3, 0], dtype=torch.int16)
    assert_same(Layout.from_spans(head, tail, is_role=np.array([0, 0, 1])), expected)


def test_what_padding_holds_is_never_checked():
    layout = Layout.from_padded([[0, -1]], [[1, -100]], [[False, True]], [[0, -1]], [[0, 0]])
    assert (layout.radius, layout.padding.tolist(), layout.shape) == (1, [False, True], (1, 2))


def test_layouts_survive_pickling_copying_and_a_safe_load():
    layout = layout_of(dialogue([4, 70])).to("cpu")
    torch.save(layout, file := io.BytesIO())
    file.seek(0)
    for again in (pickle.loads(pickle.dumps(layout)), copy.deepcopy(layout), torch.load(file)):
        assert_same(again, layout)


def test_a_loader_worker_builds_layouts():
    loader = DataLoader([[0, 1, 2]], None, num_workers=1, collate_fn=spans_of_one_position)
    assert_same(next(iter(loader)), spans_of_one_position([0, 1, 2]))


def spans_of_one_position(places):
    return Layout.from_spans(places, places)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("position", ["absmin", "fourpos"])
def test_a_refilled_layout_keeps_its_memory_and_gives_the_same_results(
    backend, position, deterministic
):
    small, large = (layout_of(dialogue(turns), position=position) for turns in ([3, 2], [45, 6, 4]))
    capacity = Capacity.covering([small, large], headroom=1.1)
    static = large.pad_to(capacity)
    addresses = [x.data_ptr() for x in (static.spans, *static.tiles)]
    run(static, inputs_for(static, heads=1), "torch")  # which keeps what it worked out for `large`
    static.copy_(small)
    assert static.capacity == capacity
    assert addresses == [x.data_ptr() for x in (static.spans, *static.tiles)]
    inputs = inputs_for(static, heads=1, dtype=torch.float32)
    found = run(static, inputs, backend)
    torch.testing.assert_close(found, run(static, inputs, "reference"))
    if position == "absmin":
        own = [x[: small.tokens] if len(x) == static.tokens else x for x in inputs]
        torch.testing.assert_close(found["out"][: small.tokens], run(small, own, "torch")["out"])
    assert not found["out"][small.tokens :].any()


@pytest.mark.parametrize("mask", MASKS)
def test_the_plan_and_the_torch_backend_take_linear_memory(mask):
    def sizes(tokens):
        spans = lattices.dialogues(tokens)
        # One sample, so that `full` has a hundred times as many pairs.
        turn = np.cumsum(spans.is_role)
        head = np.arange(tokens) // 2
        layout = Layout.from_spans(head, head, None, turn, spans.is_role, mask).to(DEVICE)
        inputs = inputs_for(layout, heads=1, dim=8)
        return np.array(
            [
                sum(x.nbytes for x in layout.tile_plan()),
                peak_bytes(lambda: run(layout, inputs, "torch")),
            ]
        )

    assert (sizes(6000) <= 12 * sizes(600)).all()


def test_a_plan_is_made_only_for_the_backend_that_asks():
    layout = layout_of(dialogue([4, 70])).to("cpu")
    layout = Layout.from_spans(*layout.spans[:, :2].T)
    q = torch.randn(layout.tokens, 1, 4)
    assert (layout.tiles, Notes.on(layout.spans).blocks) == (None, None)
    lattice_attention(q, q, q, None, layout, backend="torch")
    assert layout.tiles is None
    again = pickle.loads(pickle.dumps(layout.plan_for("triton")))
    with mock.patch("lattice_attn.plans.Grouping", side_effect=AssertionError):
        assert again.plan_for("torch").plan_for("triton").tiles.split == 2


@pytest.mark.parametrize("position", ["absmin", "fourpos"])
def test_hidden_tiles_and_keys_are_never_planned(position):
    def pairs(tokens, **limits):
        layout = lattices.fixed_samples(tokens, tokens).layout("full", position, **limits)
        blocks = Notes.on(layout.plan_for("torch").spans).blocks.blocks
        tiles = layout.tile_plan().tiles
        return np.array([tiles[:, 1].sum(), tiles[:, 3].sum(), (blocks[:, 1] * blocks[:, 3]).sum()])

    assert (pairs(40_000, window=(30, 4)) <= 11 * pairs(4000, window=(30, 4))).all()
    assert (pairs(4096, causal=True) <= 0.6 * pairs(4096)).all()


def test_short_turns_fill_their_tiles():
    layout = lattices.dialogues(20_000).layout()
    single = layout.tile_plan().slots[layout.tile_plan().split * 64 :, 0]
    assert (single >= 0).float().mean() > 0.95


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Layout.from_spans([0, 3], [0, 2]), "tail is 2 at token 1, before its head 3"),
        (lambda: Layout.from_spans([0, 1], [0]), r"tail has shape \[1\] but head has \[2\]"),
        (lambda: Layout.from_spans([0.5], [1]), "head must hold integers"),
        (lambda: Layout.from_spans(["a"], [1]), "head must be a tensor"),
        (lambda: Layout.from_spans([0], None), "tail must be a tensor"),
        (lambda: Layout.from_spans([[0]], [[0]]), "use from_padded"),
        (lambda: Layout.from_spans([0], [2**40]), "tail .* beyond the limit"),
        (lambda: Layout.from_spans([0], [0], sample=[-1]), "sample is -1"),
        (lambda: Layout.from_spans([0], [0], turn=[-1], is_role=[1]), "turn is -1"),
        (lambda: Layout.from_spans([0], [0], mask="raca"), "mask must be one of 'hierarchical'"),
        (lambda: Layout.from_spans([0], [0], position="x"), "position must be one of"),
        (
            lambda: Layout.from_padded([[0]], [[0]], [[1]]),
            "padding_mask must be boolean, True at padding",
        ),
        (lambda: Layout.from_spans([0], [0], turn=[0]), "turn is given without is_role"),
        (lambda: Layout.sequence(1, 2, window=-1), "window must be a whole number"),
        (lambda: Layout.sequence(1, 2, window=(1, 2, 3)), "window must be one number or"),
        (lambda: Layout.sequence(1, 2, max_distance=1.5), "max_distance must be a whole number"),
        (lambda: Layout.sequence(2, -1), "n must be a whole number"),
        (lambda: Layout.sequence(2, 3, torch.zeros(3, 2).bool()), "padding_mask has shape"),
        (
            lambda: Layout.sequence(1, 9).pad_to(Layout.sequence(1, 5).capacity),
            "capacity.tokens is 5",
        ),
        (lambda: Layout.sequence(1, 9).copy_(Layout.sequence(1, 9)), "pad_to"),
    ],
)
def test_bad_spans_are_refused_by_name(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
