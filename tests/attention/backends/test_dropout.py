import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lattice_attn import Layout, lattice_attention
from lattice_attn.backends import dropout
from tests.attention.cases import DEVICE, FAST, dialogue, inputs_for, layout_of, run


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_the_rate_and_look_independent(rate):
    torch.manual_seed(0)
    noise = dropout.draw_noise(512, 2, torch.device("cpu")).permute(2, 1, 0)
    kept = dropout.kept(*noise, rate, torch.float64)
    assert float(kept.mean()) == pytest.approx(1 - rate, abs=0.003)
    # Rows, columns, heads and mirrored pairs correlate as little as independent draws would.
    z = (kept - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    for rows in (z[0], z[0].T):
        correlation = (rows @ rows.T / 512).fill_diagonal_(0)
        assert float(correlation.std()) == pytest.approx(512**-0.5, rel=0.05)
    assert abs((z[0] * z[1]).mean()) < 0.01
    assert abs((z[0] * z[0].T).mean()) < 0.01


@pytest.mark.parametrize("backend", FAST)
def test_dropout_follows_the_seed_and_differs_by_head_and_call(backend):
    layout = Layout.sequence(1, 12).to(DEVICE)
    x = torch.randn(12, 1, 16, device=DEVICE).expand(-1, 2, -1)

    def attend():
        return lattice_attention(x, x, x, None, layout, dropout_p=0.5, backend=backend)

    torch.manual_seed(1)
    first, second = attend(), attend()
    torch.manual_seed(1)
    assert torch.equal(attend(), first)
    assert not torch.allclose(first, second)
    assert not torch.allclose(first[:, 0], first[:, 1])


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_survives_activation_checkpointing(backend, reentrant):
    layout = layout_of(dialogue([3, 4]))
    inputs = inputs_for(layout, heads=1)
    expected = run(layout, inputs, backend, dropout_p=0.5)["q"]
    q, k, v, table, u, w, d_out = inputs
    torch.manual_seed(0)
    arguments = q.requires_grad_(), k, v, table, layout, u, w, 0.5, None, backend
    checkpoint(lattice_attention, *arguments, use_reentrant=reentrant).backward(d_out)
    torch.testing.assert_close(q.grad, expected)


@pytest.mark.parametrize("backend", [*FAST, "reference"])
def test_dropping_everything_gives_zeros(backend):
    layout = layout_of(dialogue([2, 2]))
    assert not any(
        x.any() for x in run(layout, inputs_for(layout, 1), backend, dropout_p=1.0).values()
    )
