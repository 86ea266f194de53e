"""The compiled kernels against fp64, executed by ptxsim, which also looks for races and strays."""

import re

import numpy as np
import pytest
import torch

from lattice_attn import Capacity, lattice_attention
from tests.attention.cases import MASKS, dialogue, errors, inputs_for, layout_of, run

pytest.importorskip("triton", reason="Triton is not installed")
import ptxsim

pytestmark = pytest.mark.simulated
TARGETS = pytest.mark.parametrize("sm", [80, 90])

# Single tiles, split tiles, an empty turn, short and long links, and a span wider than a tile.
ROWS = np.r_[dialogue([3, 75, 0, 9, 1, 20]), dialogue([5, 5], 1, sample=1), [(2, 70, 0, 1, 0)]]
ORDINARY = np.r_[ROWS[:-1], [(6, 6, 1, 1, 1)]]  # with no wide span, and one turn of two roles


def assert_close_to_fp64(layout, sm, heads=2, dim=64, dtype=torch.bfloat16, offset=0, **options):
    """Within twice the error of the reference in that type, or 1e-5 in fp32."""
    inputs = inputs_for(layout, heads, dim, dtype)
    inputs[2] += offset
    with ptxsim.device(sm) as device:
        found = errors(layout, inputs, "triton", **options)
    plain = errors(layout, inputs, "reference", **options)
    limits = {name: 1e-5 if dtype == torch.float32 else 2 * e for name, e in plain.items()}
    assert all(found[name] <= limits[name] for name in limits), (found, limits)
    return device.launches


@TARGETS
@pytest.mark.parametrize("mask", MASKS)
def test_every_mask(sm, mask):
    for rows in (ROWS, ORDINARY):
        assert_close_to_fp64(layout_of(np.random.default_rng(0).permutation(rows), mask=mask), sm)


@TARGETS
def test_an_offset_in_the_values_does_not_reach_the_score_gradients(sm):
    assert_close_to_fp64(layout_of(ORDINARY), sm, offset=30)


@TARGETS
def test_overlapping_and_repeated_spans(sm):
    random = np.random.default_rng(0)
    head, zeros = random.integers(0, 150, 250), np.zeros(250, int)
    tail = head + random.choice([0, 1, 2, 5, 40], 250, p=[0.5, 0.2, 0.15, 0.13, 0.02])
    assert_close_to_fp64(layout_of(np.stack([head, tail, zeros, zeros, zeros], 1)), sm)


@TARGETS
def test_fourpos(sm):
    assert_close_to_fp64(layout_of(ROWS, mask="interlace", position="fourpos"), sm, dim=20)


@TARGETS
def test_dropout_in_deterministic_mode(sm):
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        assert_close_to_fp64(layout_of(ORDINARY, mask="adjacent"), sm, dropout_p=0.25)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("sm", "position"), [(80, "absmin"), (90, "absmin"), (90, "fourpos")])
def test_causal_windows_and_clipped_distances(sm, position):
    rows = np.r_[ROWS, dialogue([200], sample=2)]
    for mask, window, clip in ("hierarchical", 3, 2), ("full", (150, 9), 20), ("interlace", 60, 99):
        limits = {"causal": True, "window": window, "max_distance": clip}
        assert_close_to_fp64(layout_of(rows, mask=mask, position=position, **limits), sm, heads=1)


def test_far_pairs_on_both_sides():
    assert_close_to_fp64(layout_of(dialogue([200, 3]), max_distance=20), 90, heads=1)


def test_a_wide_head_in_fp16():
    assert_close_to_fp64(layout_of(ORDINARY), 90, heads=1, dim=128, dtype=torch.float16)


@TARGETS
def test_new_sizes_launch_the_same_compiled_kernels(sm):
    layouts = [layout_of(dialogue(turns)) for turns in ([70, 2], [2], [16, 17, 1], [130, 5, 64])]
    layouts.append(layouts[1].pad_to(Capacity.covering(layouts, headroom=1.3)))
    launches = [launch for layout in layouts for launch in assert_close_to_fp64(layout, sm)]
    compiled = {(launch.name, id(launch.profile[0][0])) for launch in launches}
    assert len(compiled) == 7, compiled


def test_other_strides_and_alignments_get_kernels_of_their_own():
    layout = layout_of(dialogue([4, 9]))
    q, k, v, table, *_ = inputs_for(layout, 1, 16, torch.bfloat16)
    with ptxsim.device():
        expected = lattice_attention(q, k, v, table, layout, backend="triton")
        for stride, offset in (48, 0), (16, 1), (17, 0):
            moved = q.new_zeros(len(q) * stride + offset).as_strided(
                q.shape, (stride, 16, 1), offset
            )
            found = lattice_attention(moved.copy_(q), k, v, table, layout, backend="triton")
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [(r"bar\.sync\s+0;", "", "race"), (r"@%p\d+ (ld\.global)", r"\1", "global-bounds")],
    ids=["no barriers", "unmasked loads"],
)
def test_a_planted_fault_is_caught(pattern, replacement, fault):
    layout = layout_of(dialogue([4, 9]))
    with (
        ptxsim.device(edit=lambda ptx: re.sub(pattern, replacement, ptx)),
        pytest.raises(ptxsim.KernelFault, match=fault),
    ):
        run(layout, inputs_for(layout, 2, 64, torch.bfloat16), "triton")
