"""A tiny encoder, made here, learns a few invented reports."""

import json
import random
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mgt import Mention, SpanTagger
from mgt.records import Report
from mgt.spans import brat, corpora
from mgt.spans.codebook import Codebook
from mgt.spans.passages import overlapping
from mgt.spans.settings import SpanSettings
from tests.commands import assignments, mgt, refusal

transformers = pytest.importorskip("transformers")

TUMOUR = "MORFOLOGIA_NEOPLASIA"
LONG = "tumor de células pequeñas y redondas con áreas de muy alto grado"
SENTENCES = {
    "Se halla un carcinoma ductal infiltrante.": {
        "carcinoma": "8010/3",
        "carcinoma ductal infiltrante": "8500/3",
    },
    "Hay metástasis óseas.": {"metástasis": "8000/6"},
    f"La biopsia da {LONG}.": {LONG: "8806/34/H"},
    "Sin fiebre ni tos.": {},
    "Acude a revisión.": {},
}
SMALL = assignments(
    passage_tokens=64,
    mention_tokens=14,
    head_width=32,
    batch_tokens=256,
    precision="fp32",
    empty_rate=1,
    freeze_embeddings=False,
)
QUESTION = assignments(**{f"questions.{TUMOUR}": "tumor"})


def report(name, count):
    text, mentions = "", []
    for sentence in random.Random(name).choices(list(SENTENCES), k=count):
        for words, code in SENTENCES[sentence].items():
            start = len(text) + sentence.index(words)
            mentions.append(Mention(start, start + len(words), words, TUMOUR, code))
        text += sentence + "\r\n"
    return Report(name, text, tuple(mentions))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    words = sorted(set(re.findall(r"\w+|\.", " ".join(SENTENCES))) - {"metástasis"})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "metá", "##stasis", *words]
    tokenizer = transformers.BertTokenizer(
        {w: i for i, w in enumerate(vocabulary)}, do_lower_case=False
    )
    tokenizer.save_pretrained(folder / "encoder")
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=64, **sizes
    )
    transformers.BertForMaskedLM(config).save_pretrained(folder / "encoder")
    for name in "abcdefghijklmnop":
        brat.write(report(name, 20), folder / "train")
    brat.write(report("long", 120), folder / "test")
    brat.write(Report("empty", ""), folder / "test")
    return folder


def training(folder, out, *more):
    return (
        "spans",
        "train",
        folder / "train",
        "--dev",
        folder / "train",
        "--encoder",
        folder / "encoder",
        "--out",
        out,
        *SMALL,
        *more,
    )


@pytest.fixture(scope="module")
def model(folder):
    settings = assignments(
        epochs=40,
        pretrain_epochs=1,
        learning_rate=3e-3,
        head_learning_rate=1e-2,
        evaluate_every=40,
        dropout=0,
    )
    mgt(
        *training(
            folder,
            folder / "model",
            *QUESTION,
            *settings,
            "--unlabelled",
            folder / "test" / "long.txt",
        )
    )
    return folder / "model"


def test_nested_long_and_accented_mentions_go_out_to_brat_and_back(folder, model, tmp_path):
    mgt("spans", "predict", folder / "test", "--model", model, "-o", tmp_path)
    found = {r.id: r for r in corpora.read_labelled(tmp_path)}
    expected = report("long", 120)
    assert found["long"].text == expected.text
    assert sorted(found["long"].mentions, key=repr) == sorted(expected.mentions, key=repr)
    assert found["empty"].mentions == ()
    assert json.loads(mgt("spans", "score", folder / "test", tmp_path, "--json"))["norm"]["f1"] == 1
    assert "--overwrite" in refusal(
        "spans", "predict", folder / "test", "--model", model, "-o", folder / "test"
    )


def test_only_untouched_predictions_are_ever_replaced(folder, model, tmp_path):
    gold = shutil.copytree(folder / "test", tmp_path / "gold")
    command = "spans", "predict", gold, "--model", model, "--overwrite", "-o"
    assert "not predicted by mgt" in refusal(*command, gold)
    assert "is an input" in refusal(*command, gold / "long.txt", "--format", "jsonl")
    assert "is a file" in refusal(*command, gold / "long.txt")
    (gold / "long.txt").write_text("Hay metástasis óseas.", "utf-8")
    for _ in range(2):
        mgt(*command, tmp_path / "out")
    (tmp_path / "out" / "long.ann").write_text("")
    assert "has been edited" in refusal(*command, tmp_path / "out")


def test_a_full_disk_or_a_bad_report_leaves_whole_reports_and_a_way_on(model, tmp_path):
    texts, out = tmp_path / "texts", tmp_path / "out"
    texts.mkdir()
    for name, text in (("a", "Hay metástasis.".encode()), ("b", b"Sin tos."), ("c", b"\xff")):
        (texts / f"{name}.txt").write_bytes(text)
    command = "spans", "predict", texts, "--model", model, "-o", out
    with mock.patch("os.fsync", side_effect=[None, None, OSError("No space left")]):
        assert "No space left" in refusal(*command)
    assert sorted(p.name for p in (out / "predictions.partial").iterdir()) == ["a.ann", "a.txt"]
    assert "c.txt: not UTF-8" in refusal(*command)
    with mock.patch.object(SpanTagger, "_tag") as tag:
        mgt(*command, "--resume", "--skip-bad")
    tag.assert_not_called()
    assert [report.id for report in corpora.read_labelled(out)] == ["a", "b"]
    assert "c.txt" in (out / "predictions.skipped").read_text()


def test_a_rare_mention_is_not_stored_as_a_name():
    def reports(words, count):
        mention = Mention(0, len(words), words, "T", "8000/3")
        return [Report("", f"{words} {number}", (mention,)) for number in range(count)]

    train = reports("tumor", 3) + reports("tumor de Ana Ruiz", 2) * 2
    defaults = SpanSettings()
    book = Codebook.build({}, train, defaults.code_pattern, defaults.min_reports)
    assert book.names == {"8000/3": ["tumor"]}


def test_python_jsonl_and_html(model, tmp_path):
    text = "Sin fiebre ni tos.\nHay metástasis óseas."
    (mention,) = SpanTagger.load(model).predict(text)
    assert (text[mention.start : mention.end], mention.code) == ("metástasis", "8000/6")
    (path := tmp_path / "a.txt").write_bytes(text.encode())
    # A new process, in which nothing that training imported is at hand.
    command = [sys.executable, "-m", "mgt", "spans", "predict", path, "--model", model]
    line = json.loads(subprocess.check_output(command))
    assert (line["id"], line["mentions"][0]["start"]) == ("a", mention.start)
    path.write_bytes(f"{text} Acude a revisión. <b>".encode())
    page = mgt("spans", "predict", path, "--model", model, "--format", "html")
    assert "metástasis</mark><sup>8000/6</sup>" in page
    assert "&lt;b&gt;" in page


def test_a_corpus_with_its_own_types_and_codes(folder, tmp_path):
    text = "Hay metástasis óseas. Sin fiebre ni tos.\n"
    own = (
        Mention(4, 14, "metástasis", "Cancer", "C79.5"),
        Mention(26, 32, "fiebre", "Sign", "R50.9"),
    )
    brat.write(Report("a", text, own), tmp_path / "train")
    (tmp_path / "encoder").symlink_to(folder / "encoder")
    arguments = training(tmp_path, tmp_path / "model")
    arguments += ("--set", "questions.Cancer=tumor")
    assert "no question for the entity type Sign" in refusal(*arguments)
    arguments += ("--set", "questions.Sign=Acude a revisión")
    assert "does not fit the setting code_pattern" in refusal(
        *arguments, "--set", "code_pattern=(C)"
    )
    settings = assignments(
        code_pattern=r"(\w+)\.(\d)",
        parts_per="token",
        epochs=150,
        learning_rate=5e-3,
        head_learning_rate=5e-3,
        evaluate_every=150,
        dropout=0,
    )
    mgt(*arguments, *settings)
    found = SpanTagger.load(tmp_path / "model").predict(text)
    assert [(m.text, m.type, m.code) for m in found] == [(m.text, m.type, m.code) for m in own]


def test_a_code_is_the_best_valid_one_and_a_known_name_helps():
    valid = {"8000/3": [], "8140/6": ["Adenocarcinoma metastásico"], "8140/3": []}
    book = Codebook.build({code: valid[code] for code in list(valid)[:2]}, [], r"(\d+)/(\d)", 1)
    parts = [torch.tensor(p).log() for p in ([0.3, 0.7], [0.9, 0.1])]  # alone they say 8140/3
    assert book.best("tumor", parts, 10) == "8000/3"
    assert book.best("adenocarcinoma METASTASICO", parts, 10) == "8140/6"


@given(st.integers(0, 200), st.integers(1, 10), st.integers(1, 30))
def test_every_short_run_lies_whole_in_a_passage(length, overlap, extra):
    passages = list(overlapping(0, length, overlap + extra, overlap))
    assert all(stop - start <= overlap + extra for start, stop in passages)
    for first in range(length):
        assert any(a <= first and min(first + overlap, length) <= z for a, z in passages)


def test_without_transformers_the_message_has_the_install_command(tmp_path):
    (tmp_path / "a.txt").touch()
    program = (
        "import sys; sys.modules['transformers'] = None; from mgt.cli.main import main; main()"
    )
    arguments = ["spans", "predict", tmp_path, "--model", tmp_path]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.stderr.startswith("error: ")
    assert 'pip install ".[spans]"' in done.stderr
