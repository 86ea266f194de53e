import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lattice_attn
from mgt import InputError, LatticeCollator, WordMatcher

WORDS = ["支气管", "气管炎", "支气管炎", "咳", "ct片", "t片"]


@given(
    st.text("ab😀咳", max_size=12), st.lists(st.text("ab😀咳", min_size=1, max_size=3), max_size=6)
)
def test_every_match_is_found(text, words):
    places = range(len(text))
    expected = [
        (head, tail) for head in places for tail in places if text[head : tail + 1] in words
    ]
    assert pickle.loads(pickle.dumps(WordMatcher(words))).spans(text) == expected


def test_capitals_and_full_width_forms_match():
    assert WordMatcher(["CT片", " "]).spans("拍了ｃｔ片") == [(2, 4)]
    with pytest.raises(InputError, match="one string"):
        WordMatcher("咳嗽")


@pytest.fixture
def folder(tmp_path):
    """A tiny BERT with its tokenizer."""
    transformers = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ct", *"得了支气管炎咳片总嗽"]
    transformers.BertTokenizer(
        {t: n for n, t in enumerate(tokens)}, model_max_length=20
    ).save_pretrained(tmp_path)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(tokens), **sizes)
    ).save_pretrained(tmp_path)
    return tmp_path


def collator(folder, **options):
    from transformers import AutoTokenizer

    return LatticeCollator(AutoTokenizer.from_pretrained(folder), WORDS, **options)


def test_a_row_has_subwords_and_then_the_words_that_cover_several(folder):
    batch = collator(folder)(
        [{"text": "支气管炎咳", "labels": range(7)}, {"text": "CT片", "labels": range(4)}]
    )
    assert batch["input_ids"].tolist() == [
        [2, 8, 9, 10, 11, 12, 3, -1, -1, -1],
        [2, 5, 13, 3, -1, 0, 0, 0, 0, 0],
    ]
    spans = batch["layout"].spans[batch["input_ids"].flatten() < 0, :2]
    assert spans.tolist() == [[1, 3], [1, 4], [2, 4], [1, 2]]
    assert batch["labels"][1].tolist() == [0, 1, 2, 3, *[-100] * 6]
    assert torch.equal(batch["layout"].padding, batch["attention_mask"].flatten() == 0)


def test_a_long_text_is_refused_or_cut_as_asked(folder):
    with pytest.raises(InputError, match="max_length"):
        collator(folder)(["支气管" * 9])
    assert (collator(folder, max_length=7)(["支气管" * 9])["input_ids"] < 0).sum() == 1
    with pytest.raises(InputError, match="remove_unused_columns"):
        collator(folder)([{"label": 1}])


def test_it_trains_under_trainer_with_checkpointing_and_resumes(folder):
    from transformers import AutoModelForSequenceClassification as Classifier
    from transformers import Trainer, TrainingArguments

    data = [{"text": "得了支气管炎", "label": 1}, {"text": "总咳嗽", "label": 0}] * 4

    def train(**options):
        torch.manual_seed(0)
        arguments = TrainingArguments(
            folder / "run",
            max_steps=30,
            save_steps=20,
            learning_rate=1e-2,
            gradient_checkpointing=True,
            remove_unused_columns=False,
            per_device_train_batch_size=4,
            use_cpu=True,
            report_to=[],
        )
        model = lattice_attn.from_pretrained(Classifier, folder)
        trainer = Trainer(model, arguments, collator(folder), data)
        trainer.train(**options)
        return trainer

    trainer = train()
    assert trainer.predict(data).predictions.argmax(1).tolist() == [1, 0] * 4
    assert trainer.model.bert.encoder.layer[0].attention.self.positions.project.weight.any()
    resumed = train(resume_from_checkpoint=folder / "run" / "checkpoint-20")
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())


def test_the_example(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(folder)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bert_with_dictionary.py"))
    assert "with 4 words" in capsys.readouterr().out
