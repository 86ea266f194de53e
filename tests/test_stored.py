"""What format version 1 wrote must keep opening, and keep its meaning. Never regenerate these."""

import shutil
from pathlib import Path

import pytest
import torch

from lattice_attn import use_layout
from mgt import Extractor, SpanTagger, as_dialogue
from mgt.dialogue.model.samples import Packed, Sample
from mgt.dialogue.training.first_release import shipped_then
from tests.commands import assignments, attempt

STORED = Path(__file__).parent / "stored" / "1"


def training(out):
    sizes = assignments(width=8, heads=2, feed_forward=8, encoder_layers=2, decoder_layers=1)
    loop = assignments(
        epochs=3,
        pretrain_epochs=0,
        batch_tokens=100,
        checkpoint_steps=4,
        precision="fp32",
        adam_epsilon=1e-5,
        dropout=0,
        answer_swaps=0,
        short_windows=0,
    )
    data = STORED / "dialogues.jsonl"
    return "train", data, "--dev", data, "--out", out, *sizes, *loop


@torch.no_grad()
def read(folder):
    """The first few numbers that the model makes of a question."""
    extractor = Extractor.load(folder, "cpu")
    encoded = extractor.model.prepare(as_dialogue("医生：孩子发烧吗？\n患者：没有").messages)
    packed = Packed([Sample(encoded, (0, 2), [(0, 2)])], extractor.model.settings)
    return extractor.predictor.reader.encode(packed)[0, :3].tolist()


def test_a_dialogue_model():
    assert read(STORED / "dialogue") == pytest.approx([-0.31832, 1.37177, 0.37866], abs=1e-4)


def test_a_checkpoint(tmp_path):
    shutil.copytree(STORED / "unfinished", tmp_path, dirs_exist_ok=True)
    assert "resuming after step 4" in attempt(*training(tmp_path), "--resume").err
    assert read(tmp_path) == pytest.approx(read(STORED / "dialogue"), abs=1e-3)


def test_a_checkpoint_that_started_from_the_shipped_model_finds_its_words():
    model = shipped_then()
    assert (len(model.labels.terms), model.settings.decoder_layers) == (148, 3)
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(6.2e6, rel=0.01)


def test_a_span_model():
    pytest.importorskip("transformers")
    (mention,) = SpanTagger.load(STORED / "joint", "cpu", "fp32").predict("Hay metástasis óseas.")
    assert (mention.text, mention.code) == ("metástasis", "8000/6")


def test_a_span_models_checkpoint(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(shutil.copytree(STORED / "joint-unfinished", tmp_path / "run"))
    sizes = assignments(passage_tokens=64, mention_tokens=14, head_width=8, batch_tokens=256)
    loop = assignments(precision="fp32", dropout=0, adam_epsilon=1e-5, evaluate_every=4)
    files = "train.tar.gz", "--dev", "train.tar.gz", "--encoder", "encoder", "--out", "out"
    question = "--set", "questions.MORFOLOGIA_NEOPLASIA=tumor"
    assert (
        "epoch 4/4" in attempt("spans", "train", *files, *sizes, *loop, *question, "--resume").err
    )
    weights = SpanTagger.load("out", "cpu").models[0].heads.edge.weight[0, :3].tolist()
    assert weights == pytest.approx([-0.106576, -0.261601, 0.258157], abs=1e-5)


def test_pickled_modules_and_layouts():
    layouts = torch.load(STORED / "layouts.pt")
    stored = torch.load(STORED / "modules.pt", weights_only=False)
    x, layout = stored["x"], layouts["layout"]
    with use_layout(stored["converted"], layout):
        torch.testing.assert_close(
            [stored["converted"](x), stored["own"](x, layout)], stored["outputs"]
        )
    padded = torch.cat([x, x[:3]])
    torch.testing.assert_close(stored["own"](padded, layouts["padded"])[:6], stored["outputs"][1])
