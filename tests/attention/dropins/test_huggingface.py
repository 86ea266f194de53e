"""Tiny encoders with random weights."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import lattice_attn
from lattice_attn import Capacity, LatticeAttention, Layout, convert

transformers = pytest.importorskip("transformers")
AutoModel, Classifier = transformers.AutoModel, transformers.AutoModelForSequenceClassification

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
FAMILY = ["bert", "roberta", "xlm-roberta", "electra", "ernie", "distilbert"]
IDS = torch.randint(3, 30, (3, 9), generator=torch.Generator().manual_seed(0))
REAL = torch.arange(9) < torch.tensor([[9], [5], [2]])
HEAD = torch.tensor([0, 1, 2, 3, 4, 5, 1, 2, 0]).expand(3, -1)
WITH_WORDS = Layout.from_padded(HEAD, HEAD + torch.tensor([0] * 6 + [1, 3, 0]), ~REAL)
SPEECH = {
    "conformer": ("wav2vec2-conformer", {}),
    "w2v-bert": (
        "wav2vec2-bert",
        {"left_max_position_embeddings": 9, "right_max_position_embeddings": 2},
    ),
    "w2v-bert relative": ("wav2vec2-bert", {"position_embeddings_type": "relative"}),
    "w2v-bert adapter": ("wav2vec2-bert", {"add_adapter": True, "output_hidden_size": 16}),
    "parakeet": ("parakeet_encoder", {"num_mel_bins": 16, "subsampling_conv_channels": 4}),
}


def text_model(kind="bert", auto=AutoModel, **settings):
    torch.manual_seed(0)
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, vocab_size=30, **SIZES | inner | settings)
    return auto.from_config(config).eval()


def trained(model):
    for name, weight in convert(model).named_parameters():
        if ".positions." in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model


def states(model, ids=IDS, **named):
    return model(ids, **named).last_hidden_state


@pytest.mark.parametrize("kind", FAMILY)
def test_a_converted_text_encoder_starts_out_equal(kind):
    original = text_model(kind)
    model = convert(copy.deepcopy(original))
    assert set(original.state_dict()) < set(model.state_dict())
    torch.testing.assert_close(states(model), states(original), atol=1e-5, rtol=0)
    ids = IDS.masked_fill(~REAL, original.config.pad_token_id)
    expected = original(ids, REAL.long(), output_hidden_states=True)
    for named in ({}, {"layout": Layout.sequence(3, 9)}, {"output_hidden_states": True}):
        found = model(ids, REAL.long(), **named)
        torch.testing.assert_close(found[0][REAL], expected[0][REAL], atol=1e-5, rtol=0)
    torch.testing.assert_close(found.hidden_states[1][REAL], expected.hidden_states[1][REAL])


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_packed_batch_is_its_samples_one_by_one(kind):
    model, (sample, place) = trained(text_model(kind)), REAL.nonzero().T
    packed = states(model, IDS[REAL][None], layout=Layout.from_spans(place, place, sample))
    alone = [states(model, ids[real][None]) for ids, real in zip(IDS, REAL, strict=True)]
    torch.testing.assert_close(packed, torch.cat(alone, 1))


def test_a_word_is_the_mean_of_its_subwords_and_its_span_matters():
    model, ids = trained(text_model()), IDS.clone()
    ids[0, 6:8] = -1
    embedded = model.get_input_embeddings()(IDS)
    embedded[0, 6], embedded[0, 7] = embedded[0, 1:3].mean(0), embedded[0, 2:6].mean(0)
    found = states(model, ids, layout=WITH_WORDS)
    torch.testing.assert_close(
        found, states(model, None, inputs_embeds=embedded, layout=WITH_WORDS)
    )
    points = Layout.from_padded(HEAD, HEAD, ~REAL)
    assert (found - states(model, None, inputs_embeds=embedded, layout=points)).abs().max() > 1e-3


def test_the_weights_can_be_had():
    weights = convert(text_model())(IDS, REAL, output_attentions=True).attentions[1]
    expected = text_model(attn_implementation="eager")(
        IDS, REAL, output_attentions=True
    ).attentions[1]
    torch.testing.assert_close(weights.transpose(1, 2)[REAL], expected.transpose(1, 2)[REAL])


def test_a_model_that_shares_the_configuration_stays_as_it_was():
    original = text_model()
    expected = states(original, attention_mask=REAL)
    convert(type(original)(original.config))
    assert torch.equal(states(original, attention_mask=REAL), expected)


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_saving_loading_and_copying_keep_the_position_term(kind, tmp_path):
    model = trained(text_model(kind, Classifier))
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    loaded = lattice_attn.from_pretrained(Classifier, tmp_path)
    assert type(loaded) is type(model)
    for again in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(*(m(IDS, layout=WITH_WORDS).logits for m in (again, model)))
    bare = lattice_attn.from_pretrained(AutoModel, tmp_path)
    assert torch.equal(states(bare), states(model.base_model))
    with pytest.raises((RuntimeError, ValueError), match=r"lattice_attn\.from_pretrained"):
        states(AutoModel.from_pretrained(tmp_path))


def test_from_pretrained_converts_a_plain_model(tmp_path):
    text_model().save_pretrained(tmp_path)
    model = lattice_attn.from_pretrained(AutoModel, tmp_path)
    torch.testing.assert_close(states(model, layout=Layout.sequence(3, 9)), states(text_model()))


class WithHead(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.head = transformers.BertModel(config), LatticeAttention(16, 2)
        self.post_init()


def test_as_a_head_the_module_is_initialised_or_loaded(tmp_path, deterministic):
    text_model().save_pretrained(tmp_path / "plain")
    model = WithHead.from_pretrained(tmp_path / "plain")  # raw memory holds NaN in this mode
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert 0.05 < model.head.in_proj_weight.std() < 0.5
    torch.nn.init.ones_(model.head.positions.content_bias)
    model.save_pretrained(tmp_path / "whole")
    torch.testing.assert_close(
        WithHead.from_pretrained(tmp_path / "whole").state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_two_batches_keeps_the_gradients(reentrant):
    def gradients(model):
        torch.manual_seed(0)
        (
            states(model.train(), layout=WITH_WORDS) * states(model, attention_mask=REAL.flip(0))
        ).sum().backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    model = trained(text_model())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model), gradients(trained(text_model())))


def test_a_converted_model_compiles_a_few_times_over_many_shapes():
    torch.compiler.reset()
    model, counter = trained(text_model()), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for batch, n in zip([2, 3, 5, 4, 4, 7, 2, 9], range(5, 160, 20), strict=True):
        ids, real = torch.randint(30, (batch, n)), torch.arange(n) <= torch.randint(n, (batch, 1))
        named = {"attention_mask": real, "layout": Layout.sequence(batch, n, ~real)}
        torch.testing.assert_close(*(states(f, ids, **named)[real] for f in (compiled, model)))
    assert counter.frame_count <= 4


def test_export_takes_a_layout_and_refuses_to_freeze_one():
    model, layouts = trained(text_model()), [WITH_WORDS, Layout.sequence(3, 9, ~REAL)]
    first, second = (layout.pad_to(Capacity.covering(layouts)) for layout in layouts)
    exported = torch.export.export(model, (IDS,), {"layout": first}).module()
    torch.testing.assert_close(*(states(m, layout=second) for m in (exported, model)))
    with pytest.raises(RuntimeError, match="pass layout="):
        torch.export.export(model, (IDS, REAL))


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"attention_mask": torch.zeros(3, 1, 9, 9)}, "an extra bias"),
        ({"encoder_hidden_states": torch.zeros(3, 9, 16)}, "cross-attention"),
        ({"past_key_values": object()}, "cache"),
        ({"layout": Layout.sequence(9, 3)}, "does not fit"),
        ({"layout": WITH_WORDS, "attention_mask": REAL.flip(0)}, "differs"),
        ({"layout": Layout.from_padded(HEAD + 510, HEAD + 510)}, "from 0 to 511"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused_by_name(named, message):
    with pytest.raises(ValueError, match=message):
        convert(text_model())(IDS, **named)


def test_a_model_that_cannot_be_served_is_refused_by_name():
    for model, message in (
        (text_model(is_decoder=True), "cache"),
        (text_model(is_decoder=True, add_cross_attention=True), "cross-attention"),
        (text_model("gpt2"), r"model \(gpt2\)"),
        (speech_model("conformer", position_embeddings_type="rotary")[0], "rotary"),
    ):
        with pytest.raises(ValueError, match=message):
            convert(model)


def speech_model(name, **settings):
    """The model, a batch, and its attention mask."""
    torch.manual_seed(0)
    kind, own = SPEECH[name]
    if name == "conformer":
        own = {
            "conv_dim": [8],
            "conv_stride": [4],
            "conv_kernel": [4],
            "num_conv_pos_embedding_groups": 2,
        }
    config = transformers.AutoConfig.for_model(
        kind, intermediate_size=32, **SIZES | {"initializer_range": 0.2} | own | settings
    )
    model = AutoModel.from_config(config).eval()
    for key, weight in model.named_parameters():
        if "bias_u" in key or "bias_v" in key:
            torch.nn.init.normal_(weight)
    shape = {"conformer": (300,), "parakeet": (300, 16)}.get(name, (75, 160))
    lengths = torch.tensor([[shape[0]], [shape[0] // 3]])
    return model, torch.randn(2, *shape), (torch.arange(shape[0]) < lengths).long()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", SPEECH)
def test_a_converted_speech_encoder_keeps_its_weights_outputs_and_gradients(name, padded):
    original, x, mask = speech_model(name)
    model = convert(copy.deepcopy(original))
    assert list(model.state_dict()) == list(original.state_dict())
    found, expected = (m(x, attention_mask=mask if padded else None) for m in (model, original))
    frames = found[0].shape[1]
    real = torch.arange(frames) < torch.tensor([[frames], [frames // 3 if padded else frames]])
    torch.testing.assert_close(found[0][real], expected[0][real], atol=1e-5, rtol=0)
    torch.testing.assert_close(found.get("attention_mask"), expected.get("attention_mask"))
    d_out, gradients = torch.randn_like(found[0][real]), []
    for m, out in ((model, found), (original, expected)):
        out[0][real].backward(d_out)
        gradients.append(
            torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None])
        )
    assert (gradients[0] - gradients[1]).norm() <= 1e-5 * gradients[1].norm()


@pytest.mark.parametrize("name", ["conformer", "w2v-bert", "parakeet"])
def test_no_tensor_of_a_speech_encoder_is_quadratic_in_frames(name):
    model, x, mask = speech_model(name, num_hidden_layers=1)
    copies, sizes = 3000 // model(x)[0].shape[1], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            out = operator(*arguments, **named or {})
            sizes.append(out.numel() if torch.is_tensor(out) else 0)
            return out

    with Sizes(), torch.no_grad():
        convert(model)(
            x.repeat_interleave(copies, 1), attention_mask=mask.repeat_interleave(copies, 1)
        )
    assert max(sizes) < 3000**2 / 2
