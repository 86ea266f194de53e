"""Converted encoders beside transformers' own attention. The weights are random."""

import random
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import lattice_attn
from benchmarks import workloads
from benchmarks.measuring import DEVICE, ON_GPU, sized

transformers = pytest.importorskip("transformers")

PASSES = pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
IMPLEMENTATIONS = ("sdpa", "eager")
SPEECH = {
    "Wav2Vec2-Conformer": ("wav2vec2-conformer", {"hidden_size": 1024, "num_attention_heads": 16}),
    "Wav2Vec2-BERT": ("wav2vec2-bert", {}),
    "Parakeet": ("parakeet_encoder", {}),
}


def contenders(kind, **settings):
    """The same weights: converted, and under each attention that transformers has for them."""
    config, models = transformers.AutoConfig.for_model(kind, **settings), {}
    for name in IMPLEMENTATIONS:
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(deepcopy(config), attn_implementation=name)
        models[name] = model.to(DEVICE).eval()
    return {"ours": lattice_attn.convert(deepcopy(models["sdpa"])), **models}


def run(forward, module, backward):
    with torch.set_grad_enabled(backward), torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU):
        out = forward(module)
    if backward:
        out.backward(out.detach())
        module.zero_grad()
    return out.detach()


def compare(title, forward, modules, backward, measure):
    works = {name: partial(run, forward, module, backward) for name, module in modules.items()}
    found, expected = works["ours"]().float(), works["sdpa"]().float()
    assert (found - expected).norm() <= (5e-2 if ON_GPU else 1e-5) * expected.norm()
    measure(f"{title}, {'forward with backward' if backward else 'forward'}", works)


@PASSES
@pytest.mark.parametrize("name", SPEECH)
def test_speech_attention(name, backward, measure):
    """One layer's attention with its projections, on what its encoder passes it."""
    kind, settings = SPEECH[name]
    frames, calls = sized(3000, 3000, 50), {}
    shape = {"Wav2Vec2-BERT": (frames, 160), "Parakeet": (8 * frames, 80)}.get(
        name, (320 * frames + 80,)
    )
    x, attentions = torch.randn(1, *shape, device=DEVICE), {}

    def intercept(module, _, named):
        calls[module] = named
        raise StopIteration

    for contender, model in contenders(kind, num_hidden_layers=1, **settings).items():
        attention = attentions[contender] = getattr(model, "encoder", model).layers[0].self_attn
        with (
            attention.register_forward_pre_hook(intercept, with_kwargs=True),
            torch.no_grad(),
            pytest.raises(StopIteration),
        ):
            model(x)
    compare(f"{name}, {frames:,} frames", lambda m: m(**calls[m])[0], attentions, backward, measure)


@PASSES
@pytest.mark.parametrize("batch", [1, sized(64, 16, 2)])
def test_bert(batch, backward, corpus, measure):
    """BERT base with no words, on messages as they come, a token for each character."""
    messages = [m.text for d in workloads.consultations(20, corpus) for m in d.messages]
    texts = random.Random(0).sample(messages, batch)
    rows = [torch.randint(1, 20_000, (min(len(text), 510) + 2,)) for text in texts]
    ids = pad_sequence(rows, batch_first=True).to(DEVICE)
    real, models = ids != 0, contenders("bert", num_hidden_layers=sized(12, 12, 1))
    title = f"BERT, {batch} x {ids.shape[1]}, {real.float().mean():.0%} of it text"
    compare(title, lambda m: m(ids, real)[0] * real[..., None], models, backward, measure)
