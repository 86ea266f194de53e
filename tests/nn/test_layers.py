import pytest
import torch

from mgt.nn import layers
from mgt.nn.layers import Dropout


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(3,), (32,), (7, 5), (1025,)])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_linear_through_onednn_is_torchs(shape, bias, monkeypatch):
    monkeypatch.setattr(layers, "_mkl_ignores_avx512", lambda: True)
    layer, x = layers.Linear(20, 9, bias), torch.randn(*shape, 40)[..., ::2]
    torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))


def test_the_cpus_dropout_has_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.1)(torch.ones(100_001))
    assert float((dropped == 0).float().mean()) == pytest.approx(0.1, abs=0.004)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])


@pytest.mark.skipif(not layers.has_bf16(), reason="needs a CPU with bf16")
@torch.no_grad()
def test_a_packed_encoder_computes_what_it_did():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(num_hidden_layers=1, initializer_range=0.3, **sizes)
    encoder, ids = transformers.BertModel(config).eval(), torch.randint(100, (2, 9))
    expected = encoder(ids).last_hidden_state
    layers.replace_linear(encoder)
    layers.pack_linear(encoder)
    assert not any(isinstance(module, torch.nn.Linear) for module in encoder.modules())
    assert (encoder(ids).last_hidden_state - expected).norm() < 0.02 * expected.norm()
