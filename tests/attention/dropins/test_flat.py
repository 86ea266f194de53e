import copy
import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from examples.flat_stand_in import MODES, Encoder
from lattice_attn import Layout
from lattice_attn.dropins import flat
from tests.attention.cases import DEVICE, needs_triton

# The longest sample is exactly max_seq_len + 1 wide, so any lookup beyond a real pair's would fail.
POS_S = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 2, 4], [0, 1, 2, 1, 0, 0, 0, 0, 0]], device=DEVICE)
POS_E = torch.tensor([[0, 1, 2, 3, 4, 5, 1, 5, 5], [0, 1, 2, 2, 0, 0, 0, 0, 0]], device=DEVICE)
SEQ_LEN, LEX_NUM = torch.tensor([[6, 3], [3, 1]], device=DEVICE)
LIVE = (torch.arange(9, device=DEVICE) < (SEQ_LEN + LEX_NUM)[:, None])[..., None]


def results(encoder):
    torch.manual_seed(1)
    x, d_out = torch.randn(2, 2, 9, 8, device=DEVICE)
    out = encoder(x.requires_grad_(), SEQ_LEN, LEX_NUM, POS_S, POS_E) * LIVE
    encoder.zero_grad()
    out.backward(d_out)
    return {"out": out, "x": x.grad} | {name: p.grad for name, p in encoder.named_parameters()}


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_patched_encoder_keeps_outputs_gradients_and_keys(mode, shared, monkeypatch):
    monkeypatch.setattr(flat, "PAIRS_AT_ONCE", 100)  # so that the table takes several chunks
    original = Encoder(8, 2, 2, 5, mode, shared, scaled=shared, k_proj=shared, ff_final=shared).to(
        DEVICE
    )
    patched = flat.patch(copy.deepcopy(original))
    assert list(patched.state_dict()) == list(original.state_dict())
    with mock.patch.object(Layout, "from_padded", wraps=Layout.from_padded) as plan:
        torch.testing.assert_close(results(patched), results(original), atol=1e-5, rtol=1e-4)
    assert plan.call_count == 1


@needs_triton
def test_the_patch_runs_on_the_triton_kernels():
    original = Encoder(8, 1, 1, 5).to(DEVICE)
    patched = flat.patch(copy.deepcopy(original), backend="triton")
    torch.testing.assert_close(results(patched), results(original), atol=1e-5, rtol=1e-4)


def test_copies_of_a_patched_encoder_use_their_own_weights():
    patched = flat.patch(Encoder(8, 2, 1, 5).to(DEVICE))
    expected = results(patched)["out"]
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    torch.nn.init.zeros_(patched.layer_0.attn.w_v.weight)
    for again in copies:
        torch.testing.assert_close(results(again)["out"], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_each_layer_keeps_every_gradient(reentrant):
    encoder = flat.patch(Encoder(8, 2, 3, 5).to(DEVICE))
    expected = results(encoder)
    for layer in (encoder.layer_0, encoder.layer_1):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=reentrant)
    torch.testing.assert_close(results(encoder), expected)


def test_other_versions_of_flat_are_refused_by_name(monkeypatch):
    encoder = Encoder(8, 2, 1, 5)
    monkeypatch.setattr(
        type(encoder.four_pos_fusion_embedding), "forward", lambda *_: torch.zeros(1, 2, 1, 1)
    )
    with pytest.raises(ValueError, match="FLAT V3"):
        flat.patch(encoder)
    monkeypatch.setattr(
        type(encoder.layer_0.attn), "forward", lambda _, key, query, value, seq_len: 0
    )
    with pytest.raises(ValueError, match="lattice=False"):
        flat.patch(encoder)


def test_what_is_not_flat_is_refused():
    with pytest.raises(ValueError, match="has no num_layers"):
        flat.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="max_seq_len is 4"):
        results(flat.patch(Encoder(8, 2, 1, 4).to(DEVICE)))


@pytest.mark.corpus
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("mode", ["ff", "ff_two"])
def test_the_stand_in_matches_flats_own_recordings(mode, patched, data):
    with np.load(data / "flat" / f"{mode}.npz") as file:
        saved = {key: torch.from_numpy(file[key]) for key in file if key != "four_pos_fusion"}
    weights = {key[7:]: value for key, value in saved.items() if key.startswith("weight/")}
    options = {key: saved[key].item() for key in ("num_heads", "max_seq_len", "scaled", "k_proj")}
    final = "layer_0.attn.ff_final.bias" in weights
    encoder = Encoder(saved["x"].shape[2], mode=mode, ff_final=final, **options)
    assert not encoder.load_state_dict(weights, strict=False).unexpected_keys
    encoder.four_pos_fusion_embedding.pe.copy_(saved["pe"])
    if patched:
        flat.patch(encoder)
    x, places = saved["x"].requires_grad_(), {key: saved[key] for key in ("pos_s", "pos_e")}
    R = encoder.four_pos_fusion_embedding(*places.values())
    out = encoder.layer_0.attn(
        x, x, x, saved["seq_len"], lex_num=saved["lex_num"], rel_pos_embedding=R, **places
    )
    out = (
        out * (torch.arange(x.shape[1]) < (saved["seq_len"] + saved["lex_num"])[:, None])[..., None]
    )
    out.backward(saved["grad_out"])
    found = {"out": out, "grad_x": x.grad} | {
        f"grad/{n}": encoder.get_parameter(n).grad for n in weights
    }
    torch.testing.assert_close(found, {key: saved[key] for key in found}, atol=1e-4, rtol=1e-4)
