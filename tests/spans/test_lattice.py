"""Many types in one pass, with a lexicon. The encoders are tiny, and made here."""

import json
import random
from unittest import mock

import pytest
import torch

from mgt import InputError, Mention, SpanTagger
from mgt.records import Report
from mgt.spans import corpora
from mgt.spans.dictionary import HeldOut, read_words
from mgt.spans.json_spans import doccano_line
from mgt.spans.passages import FIRM_END, sentences_of, stretches
from mgt.spans.subwords import Splitter
from tests.commands import assignments, mgt, refusal

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CHARACTERS = "甲乙丙丁戊己庚辛壬癸子丑寅卯辰巳午未申酉"
LATIN = "abcdefghijklmnopqrstuvwxyz0123456789"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *"年查。.", *LATIN]
VOCABULARY += [*(f"##{letter}" for letter in LATIN), "ctmri", "h1n1"]
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
QUICK = assignments(
    passage_tokens=48,
    mention_tokens=8,
    head_width=32,
    precision="fp32",
    freeze_embeddings=False,
    learning_rate=3e-3,
    head_learning_rate=1e-2,
    dropout=0,
    evaluate_every=100,
)


def tokenizer():
    return transformers.BertTokenizer({w: i for i, w in enumerate(VOCABULARY)}, do_lower_case=False)


def training(folder, reports, kind="bert", **sizes):
    sizes = sizes or SIZES | {"max_position_embeddings": 48}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(VOCABULARY), **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "encoder")
    tokenizer().save_pretrained(folder / "encoder")
    (data := folder / "train.jsonl").write_text("".join(map(doccano_line, reports)), "utf-8")
    paths = "--dev", data, "--encoder", folder / "encoder", "--out", folder / "model"
    return "spans", "train", data, *paths, *QUICK


def marked(text, *names):
    spans = ((text.index(name), name, kind) for name, kind in names)
    return Report(text[:12], text, tuple(Mention(a, a + len(n), n, kind) for a, n, kind in spans))


def found(tagger, text):
    return [(mention.text, mention.type) for mention in tagger.predict(text)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Names and filler are the same random characters, so only the lexicon tells them apart."""
    folder, draw = tmp_path_factory.mktemp("lexicon"), random.Random(0)

    def word(least, most):
        return "".join(draw.choices(CHARACTERS, k=draw.randint(least, most)))

    names = {word(4, 5): draw.choice(["DRUG", "SIGN"]) for _ in range(400)}
    listed = [f"{name}\t12\t{kind.lower()}" for name, kind in names.items()]
    (folder / "words.tsv").write_text("\n".join([*listed, "甲乙丙丁\t3\tdrug"]), "utf-8")
    reports = [marked(word(1, 6) + name + word(1, 6), (name, kind)) for name, kind in names.items()]
    mgt(*training(folder, reports), "--lexicon", folder / "words.tsv", "--set", "epochs=6")
    return folder / "model"


def test_an_unseen_name_is_found_because_the_lexicon_lists_it(model, tmp_path):
    tagger = SpanTagger.load(model)
    assert found(tagger, "子丑甲乙丙丁寅卯") == [("甲乙丙丁", "DRUG")]
    assert found(tagger, "子丑丁丙乙甲寅卯") == []
    (words := tmp_path / "more.txt").write_text("丁丙乙甲\tsign\n", "utf-8")
    assert found(SpanTagger.load(model, lexicon=words), "子丑丁丙乙甲寅卯") == [
        ("丁丙乙甲", "SIGN")
    ]


def test_all_types_take_one_pass_and_a_long_text_loses_nothing(model):
    tagger = SpanTagger.load(model)
    (own,) = tagger.models
    with mock.patch.object(own, "encode", wraps=own.encode) as encode:
        tagger.predict("子丑甲乙丙丁寅卯")
    assert [len(call.args[0].ids) for call in encode.call_args_list] == [1]
    for joint in ("", "。"):
        mentions = tagger.predict(joint.join(["子丑甲乙丙丁寅"] * 40))
        assert [m.start for m in mentions] == [2 + (7 + len(joint)) * n for n in range(40)]


@pytest.mark.parametrize("output", ["out.bmes", "out.json", "out.jsonl", "out"])
def test_conll_is_predicted_and_scored_through_any_form(model, tmp_path, output):
    rows = "子 O\n甲 B-DRUG\n乙 M-DRUG\n丙 M-DRUG\n丁 E-DRUG\n寅 O\n\n卯 O\n辰 O\n\n"
    (gold := tmp_path / "test.txt").write_text(rows, "utf-8")
    command = "spans", "predict", gold, "--model", model, "-o", tmp_path / output
    mgt(*command)
    assert json.loads(mgt("spans", "score", gold, tmp_path / output, "--json"))["ner"]["f1"] == 1
    if output == "out.bmes":
        assert (tmp_path / output).read_text("utf-8") == rows.replace(" ", "\t")
        assert "--overwrite" in refusal(*command)  # it could be people's labels


@pytest.mark.parametrize("ids", [["../a"], ["a", "a"], ["痛" * 90]], ids=["path", "twice", "long"])
def test_an_id_that_cannot_name_a_brat_file_is_refused(model, tmp_path, ids):
    (texts := tmp_path / "a.json").write_text(json.dumps([{"id": x, "text": "甲"} for x in ids]))
    assert "the id" in refusal("spans", "predict", texts, "--model", model, "-o", tmp_path / "out")
    assert not (tmp_path / "a.ann").exists()


def test_a_mention_that_ends_inside_a_token_is_found_exactly(tmp_path):
    reports = [
        marked("COPD3年", ("COPD", "DISEASE")),
        marked("查CTMRI", ("CT", "TEST"), ("MRI", "SCAN")),
        marked("查ctmri。", ("ct", "TEST"), ("mri", "SCAN")),
    ]
    mgt(*training(tmp_path, reports), "--set", "epochs=80")
    tagger = SpanTagger.load(tmp_path / "model")
    for report in reports:
        assert found(tagger, report.text) == [(m.text, m.type) for m in report.mentions]
    with pytest.raises(InputError, match="trained without --lexicon"):
        SpanTagger.load(tmp_path / "model", lexicon="jieba")


def test_codes_of_any_form_need_no_recipe_and_a_type_without_codes_gets_none(tmp_path):
    spans = [(0, 2, "SIGN", "R50.9"), (3, 5, "SIGN", "R05"), (6, 8, "DRUG", None)]
    mentions = [dict(zip(("start", "end", "type", "code"), span, strict=True)) for span in spans]
    command = training(tmp_path, [])
    (tmp_path / "train.jsonl").write_text(
        json.dumps({"text": "甲乙查丙丁查子丑", "mentions": mentions})
    )
    mgt(*command, "--set", "epochs=60")
    predicted = SpanTagger.load(tmp_path / "model").predict("甲乙查丙丁查子丑")
    assert [(m.start, m.end, m.type, m.code) for m in predicted] == spans


def test_a_word_added_later_keeps_a_code_that_training_never_met(tmp_path):
    mention = {"start": 0, "end": 2, "type": "SIGN", "code": "R50.9"}
    command = training(tmp_path, [])
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "甲乙查", "mentions": [mention]}))
    (codes := tmp_path / "codes.txt").write_text("R50.9\nK52.1\n")
    (words := tmp_path / "words.tsv").write_text("甲乙\tK52.1\n", "utf-8")
    mgt(*command, "--codes", codes, "--lexicon", "mentions", *assignments(epochs=40, min_reports=1))
    taggers = (SpanTagger.load(tmp_path / "model", lexicon=more) for more in ((), words))
    assert [tagger.predict("甲乙查")[0].code for tagger in taggers] == ["R50.9", "K52.1"]


def test_all_reports_can_train_once_the_threshold_is_known(tmp_path):
    command = list(training(tmp_path, [marked("甲乙查", ("甲乙", "X"))]))
    del command[3:5]  # --dev and its file
    assert "--set threshold=" in refusal(*command)
    (unusable := tmp_path / "dev").mkdir()
    (unusable / "a.txt").write_text("甲乙查", "utf-8")
    (unusable / "a.ann").write_text("T1\tX 0 2\t丙丁\n", "utf-8")
    assert "no usable dev" in refusal(*command, "--dev", unusable, "--set", "threshold=0.7")
    mgt(*command, *assignments(threshold=0.7, epochs=40))
    tagger = SpanTagger.load(tmp_path / "model")
    assert (tagger.models[0].threshold, found(tagger, "甲乙查")) == (0.7, [("甲乙", "X")])


def test_models_vote_if_they_have_the_same_types(model, tmp_path):
    (text := tmp_path / "a.txt").write_text("子丑甲乙丙丁寅卯", "utf-8")
    line = json.loads(mgt("spans", "predict", text, "--model", model, "--model", model))
    assert [(m["text"], m["type"]) for m in line["mentions"]] == [("甲乙丙丁", "DRUG")]
    mgt(*training(tmp_path, [marked("甲乙查", ("甲乙", "DRUG"))]), "--set", "epochs=1")
    with pytest.raises(InputError, match="only one has the type SIGN"):
        SpanTagger.load([model, tmp_path / "model"])


def test_tokens_are_cut_between_letters_and_digits_and_cover_the_text_in_order():
    text = "h1n1 ＣＴ😷查"
    subwords = Splitter(tokenizer().backend_tokenizer, {}).split(text)
    assert [text[a:z] for a, z in zip(subwords.starts, subwords.ends, strict=True)] == [
        *text.replace(" ", "")
    ]
    assert [VOCABULARY[i] for i in subwords.ids] == [
        "h",
        "##1",
        "##n",
        "##1",
        "c",
        "t",
        "[UNK]",
        "查",
    ]


@pytest.mark.parametrize("space", ["▁", "Ġ"])
def test_punctuation_is_cut_from_a_token_that_holds_it(space):
    pieces = ["<unk>", *(space + piece for piece in ("", "grado", "2).", "2")), *"2)."]
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    )
    kinds = tokenizers.pre_tokenizers
    backend.pre_tokenizer = kinds.Metaspace() if space == "▁" else kinds.ByteLevel()
    ids = Splitter(backend, {}).split("grado 2).").ids
    assert [pieces[id_] for id_ in ids] == [f"{space}grado", f"{space}2", ")", "."]


def test_a_report_never_meets_its_own_mentions_in_training():
    reports = [marked(f"{first}甲乙", ("甲乙", "X")) for first in CHARACTERS[2:]]
    reports.append(alone := marked("子丙丁", ("丙丁", "Y")))
    held_out, split = (
        HeldOut({}, reports, True, 1),
        Splitter(tokenizer().backend_tokenizer, {}).split,
    )
    assert held_out.words_in(reports[0], split(reports[0].text))[:, :2].tolist() == [[1, 2]]
    assert len(held_out.words_in(alone, split(alone.text))) == 0
    assert len(held_out.whole.words_in(alone.text, split(alone.text))) == 1
    assert "丙丁" not in str(HeldOut({}, reports, True, 3).whole.describe())


def test_a_word_has_its_tag_or_code_and_not_its_frequency(tmp_path):
    (jieba := tmp_path / "a.txt").write_text("头痛 120 n\n北京 ns\n发热 7\n", "utf-8")
    (table := tmp_path / "b.csv").write_text("fever,386661006\ncough,25\nrash,R21\nR05,tos\n")
    assert read_words([jieba, table], {"386661006", "R05"}) == {
        "n": {"头痛"},
        "ns": {"北京"},
        "": {"发热", "cough"},
        "386661006": {"fever"},
        "R21": {"rash"},
        "R05": {"tos"},
    }


def test_passages_part_at_firm_sentence_ends_and_overlap_elsewhere():
    text = "aa bbbbb. Cc e. Coli\ndd"
    subwords = Splitter(tokenizer().backend_tokenizer, {}).split(text)
    sentences = sentences_of(text, subwords, [], FIRM_END)
    assert sentences == [(0, 8), (8, 18)]
    assert list(stretches(sentences, 8, 4)) == [(0, 8, 0, 8), (8, 16, 8, 14), (12, 18, 14, 18)]


REPORTS = [marked(f"{first}甲乙" * 30, ("甲乙", "X")) for first in "查年子丑寅"]
OTHERS = {
    "electra": SIZES | {"embedding_size": 16},
    "distilbert": {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32},
    "xlnet": {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32},
    "mobilebert": SIZES
    | {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "roberta": SIZES | {"max_position_embeddings": 48, "pad_token_id": 1},
}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("xlnet", []),
        ("electra", ["--lexicon", "mentions", *assignments(activation_checkpointing=True)]),
        ("distilbert", ["--lexicon", "mentions", *assignments(workers=1, precision="bf16")]),
        ("mobilebert", ["--set", "pretrain_epochs=1"]),
        ("roberta", [*assignments(passage_tokens=46, pretrain_epochs=1), "--lexicon", "mentions"]),
    ],
)
def test_other_encoders_train_and_predict(tmp_path, kind, more):
    mgt(*training(tmp_path, REPORTS, kind, **OTHERS[kind]), "--set", "epochs=1", *more)
    mgt(
        "spans",
        "predict",
        tmp_path / "train.jsonl",
        "--model",
        tmp_path / "model",
        "-o",
        tmp_path / "a",
    )
    assert [report.text for report in corpora.read_labelled(tmp_path / "a")] == sorted(
        r.text for r in REPORTS
    )


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("roberta", [], "more than the 46 tokens"),
        ("xlnet", ["--lexicon", "mentions"], "--lexicon needs an encoder of the BERT family"),
        ("t5", [], "t5 has a decoder too"),
    ],
)
def test_an_encoder_that_cannot_serve_is_refused(tmp_path, kind, more, message):
    sizes = OTHERS.get(kind, {"d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1})
    assert message in refusal(*training(tmp_path, REPORTS, kind, **sizes), *more)
