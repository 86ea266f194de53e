"""Training the mention model: from nothing, from the shipped one, and on a pretrained encoder."""

import json
import shutil
from unittest import mock

import pytest
import torch

from mgt import Extractor
from mgt.dialogue.mentions.model import MentionModel
from mgt.dialogue.model.mgt import MGT
from tests.commands import assignments, attempt, mgt, refusal
from tests.dialogue import corpus
from tests.dialogue.corpus import QUICK_MENTIONS
from tests.dialogue.test_training import after_steps

LEARNING = [
    *QUICK_MENTIONS,
    *assignments(epochs=12, evaluate_every=12, learning_rate=6e-3, dropout=0),
]
LEARNING += assignments(batch_tokens=200, exchanges=0.2, name_swaps=0)
ASKED = "患者：宝宝拉肚子两天了\n医生：孩子发烧吗？\n患者：{}\n医生：多喝水"


def statuses_of(folder, text):
    return {finding.term: finding.status for finding in Extractor.load(folder).extract(text)}


def trained(folder, records, *options):
    path = corpus.write(folder / "train.jsonl", records)
    dev = corpus.write(folder / "dev.jsonl", corpus.dialogues(8, seed=1))
    mgt("train", path, "--dev", dev, "--out", folder / "model", *options)
    return folder / "model"


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder, text = (
        tmp_path_factory.mktemp("bert"),
        json.dumps(list(corpus.dialogues(99)), ensure_ascii=False),
    )
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *sorted(set(text + "?") - {" "})]
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(tokens), max_position_embeddings=64, initializer_range=0.1, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("labelled", [list, corpus.labelled_as_a_whole], ids=["spans", "whole"])
def test_it_learns_from_nothing(tmp_path, labelled):
    (aliases := tmp_path / "terms.tsv").write_text("发热\t发烧\n腹泻\t拉肚子\n咳嗽\n呕吐", "utf-8")
    folder = trained(tmp_path, labelled(corpus.dialogues(200)), "--terms", aliases, *LEARNING)
    for answer, status in (("没有", "absent"), ("有的", "present"), ("不清楚", "uncertain")):
        assert statuses_of(folder, ASKED.format(answer)) == {"腹泻": "present", "发热": status}
    scores = json.loads(mgt("evaluate", tmp_path / "dev.jsonl", "--model", folder, "--json"))
    assert (scores["context"], scores["windows"], scores["full"]["f1"]) == ("dialogue", 8, 1)


def test_a_run_can_start_from_one_that_only_pretrained(tmp_path):
    records = list(corpus.dialogues(200))
    first = trained(tmp_path, records, *QUICK_MENTIONS, *assignments(epochs=0, exchanges=0.2))
    assert MentionModel.load(first).settings.pretrain_epochs > 0
    folder = trained(
        first, records, "--init", shutil.copytree(first, tmp_path / "start"), *LEARNING
    )
    assert statuses_of(folder, ASKED.format("没有")) == {"腹泻": "present", "发热": "absent"}


def test_it_learns_on_a_pretrained_encoder_and_needs_it_no_more(tmp_path, tiny_bert):
    source = shutil.copytree(tiny_bert, tmp_path / "bert")
    rate = assignments(encoder_learning_rate=4e-3)
    folder = trained(tmp_path, corpus.dialogues(200), "--encoder", source, *LEARNING, *rate)
    shutil.rmtree(source)
    longer_than_its_positions = ASKED.format("没有") + "。多喝水" * 40
    assert statuses_of(folder, longer_than_its_positions) == {"腹泻": "present", "发热": "absent"}
    (tuned := tmp_path / "tuned").mkdir()
    folder = trained(tuned, corpus.dialogues(9, 2), "--init", folder, "--set", "epochs=1")
    assert statuses_of(folder, ASKED.format("有的"))["发热"] == "present"


def test_embeddings_can_start_from_an_encoders_and_a_teacher_can_label(tmp_path, tiny_bert):
    texts = corpus.write(
        tmp_path / "more.jsonl", [{"messages": [{"role": "patient", "content": "耳鸣"}]}]
    )
    options = "--unlabelled", texts, "--teacher", "default", *assignments(embeddings_from=tiny_bert)
    model = MentionModel.load(trained(tmp_path, corpus.dialogues(9), *QUICK_MENTIONS, *options))
    assert (1, "{") in model.vocabulary.entries


def test_fine_tuning_learns_the_users_terms_and_keeps_what_the_model_knew(tmp_path):
    names = {"fever": ["发烧"], "鸡眼": ["长鸡眼"], "咳嗽": ["咳嗽"]}
    answers = {"present": ["有的"], "absent": ["没有"], "past": ["以前犯过"]}
    records = corpus.dialogues(40, 0, names, answers)
    folder = trained(
        tmp_path, records, "--init", "default", *assignments(evaluate_every=99, precision="fp32")
    )
    assert statuses_of(folder, "医生：孩子长鸡眼吗？\n患者：以前犯过") == {"鸡眼": "past"}
    assert statuses_of(folder, "孩子发烧，不拉肚子，他爸流鼻涕") == {
        "fever": "present",
        "腹泻": "absent",
    }


def test_an_interruption_and_loader_workers_change_no_weight(files, tmp_path):
    arguments = (
        "train",
        *files,
        *QUICK_MENTIONS,
        *assignments(epochs=2, pretrain_epochs=1, checkpoint_steps=1),
    )
    mgt(*arguments, "--out", tmp_path / "whole")
    with after_steps(4, mock.Mock(side_effect=KeyboardInterrupt)):
        assert attempt(*arguments, "--out", tmp_path / "broken").code == 130
    assert (
        "resuming"
        in attempt(*arguments, "--out", tmp_path / "broken", "--resume", "--set=workers=1").err
    )
    whole, broken = (MentionModel.load(tmp_path / name) for name in ("whole", "broken"))
    torch.testing.assert_close(broken.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert broken.calibration == whole.calibration


def test_labels_that_the_text_never_names_get_a_decoder(tmp_path):
    coded = corpus.labelled_as_a_whole(
        corpus.dialogues(9, names={"R50": ["发烧"], "R05": ["咳嗽"]})
    )
    assert isinstance(Extractor.load(trained(tmp_path, coded, *QUICK_MENTIONS)).model, MGT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--init", "default", "--recipe", "paper"], "of the other kind"),
        (["--init", "default", "--set", "width=64"], "width=256, which cannot change"),
        (["--recipe", "paper", "--encoder", "x"], "for the mention model"),
        (["--teacher", "default"], "there are none"),
        (["--set", "model=best"], "mentions or decoder"),
    ],
)
def test_options_that_do_not_fit_are_refused(files, tmp_path, arguments, message):
    assert message in refusal("train", *files, "--out", tmp_path, *arguments)
