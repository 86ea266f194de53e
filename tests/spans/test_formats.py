"""CoNLL and JSON: read, written and scored."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mgt import InputError, Mention
from mgt.io.results import Destination
from mgt.records import Report
from mgt.spans import corpora
from mgt.spans.writers import forms
from tests.commands import mgt, refusal

TEXT = "头痛服药"
SPANS = [(0, 2, "头痛", "SYM"), (3, 4, "药", "DRUG")]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    reports = corpora.read_labelled(tmp_path / name)
    return [(r.text, [(m.start, m.end, m.text, m.type) for m in r.mentions]) for r in reports]


def entities(shift):
    return [{"start_idx": a, "end_idx": z - shift, "type": k, "entity": t} for a, z, t, k in SPANS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.txt", "头 B-SYM\n痛 I-SYM\n服 O\n药 B-DRUG\n"),
        ("a.bmes", "\ufeff头\tB-SYM\r\n痛\tE-SYM \r\n服\tO\r\n药\tS-DRUG\r\n\r\n\r\n"),
        ("a.bio", "-DOCSTART- -X- O\n\n# id = 7\n头 n I-SYM\n痛 n I-SYM\n服 v O\n药 n U_DRUG"),
        ("weibo.dev", "头0\tB-SYM\n痛1\tI-SYM\n服0\tO\n药0\tB-DRUG\n"),
        ("words.conll", "头痛 S-SYM\n服 O\n药 S-DRUG\n"),
        ("v1.json", json.dumps([{"text": TEXT, "entities": entities(1)}], indent=2)),
        ("v2.json", json.dumps([{"text": TEXT, "entities": entities(0)}])),
        (
            "all.jsonl",
            json.dumps({"data": TEXT, "label": [[a, z * 1.0, k] for a, z, _, k in SPANS]}),
        ),
        (
            "relations.jsonl",
            json.dumps(
                {
                    "text": TEXT,
                    "entities": [
                        {"id": 1, "label": k, "start_offset": a, "end_offset": z}
                        for a, z, _, k in SPANS
                    ],
                }
            ),
        ),
    ],
)
def test_each_form_reads_alike(tmp_path, name, content):
    assert read(tmp_path, name, content) == [(TEXT, SPANS)]
    assert [report.text for report in corpora.read_texts(tmp_path / name)] == [TEXT]


def test_words_get_spaces_and_neighbouring_mentions_stay_apart(tmp_path):
    assert read(tmp_path, "a.conll", "B12 B-X\nlow I-X\nK2 B-X\n# O\n\nT3 I-Y\nT4 I-X\n") == [
        ("B12 low K2 #", [(0, 7, "B12 low", "X"), (8, 10, "K2", "X")]),
        ("T3 T4", [(0, 2, "T3", "Y"), (3, 5, "T4", "X")]),
    ]
    assert (
        read(tmp_path, "b.bio", "查 O\nC B-X\nT I-X\n  O\n后 O\n好 O\n转 O\n")[0][0]
        == "查CT 后好转"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "头 B-SYM\n痛\n", "a.txt:2: '痛' is not a token and its label"),
        ("a.txt", "Plan B\nVitamin E\n", "has no labels"),
        ("a.json", '[{"text": "ab"}]', "record 1 has no list"),
        (
            "a.jsonl",
            '{"text": "ab", "label": []}\n{"label": []}',
            'a.jsonl:2: record 2 has no "text"',
        ),
        ("a.jsonl", '{"text": "ab", "label": [[1, 3, "X"]]}', "1-3 marks nothing"),
        ("a.jsonl", '{"text": "ab", "label": ["positive"]}', "is not a span"),
        ("a.json", json.dumps({"text": "服药头痛", "entities": entities(0)}), "reads '头痛'"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("form", ["bio", "bmes", "bioes", "doccano", "cmeee", "cmeee-v1"])
@given(
    st.lists(
        st.lists(
            st.tuples(st.integers(1, 3), st.sampled_from(["A", "B.c", ""])), min_size=1, max_size=4
        ),
        min_size=1,
        max_size=3,
    )
)
def test_what_is_written_reads_back(tmp_path, form, runs):
    reports = []
    for own in runs:
        text, mentions = "", []
        for length, kind in own:
            start, text = len(text), text + "痛痛痒"[:length]
            mentions += [Mention(start, len(text), text[start:], kind)] * bool(kind)
        reports.append(Report("a", text, tuple(mentions)))
    path = tmp_path / ("a.conll" if form.startswith("b") else "a.json")
    Destination(path).write(reports, lambda same: same, forms()[form])
    found = [(report.text, report.mentions) for report in corpora.read_labelled(path)]
    assert found == [(report.text, report.mentions) for report in reports]


def test_scores_are_by_type_across_formats_and_have_no_row_for_codes(tmp_path):
    (gold := tmp_path / "gold.bio").write_text(
        "头 B-SYM\n痛 I-SYM\n服 O\n药 B-DRUG\n\n好 O\n", "utf-8"
    )
    lines = [{"text": "好", "label": []}, {"text": TEXT, "label": [[0, 2, "SYM"], [3, 4, "SYM"]]}]
    (predicted := tmp_path / "out.json").write_text(json.dumps(lines))
    scores = json.loads(mgt("spans", "score", gold, predicted, "--json"))
    assert list(scores) == ["ner", "by_type"]
    assert scores["ner"]["f1"] == 0.5
    assert {kind: x["ner"]["f1"] for kind, x in scores["by_type"].items()} == {
        "DRUG": 0,
        "SYM": 2 / 3,
    }
    table = mgt("spans", "score", gold, predicted)
    assert "DRUG" in table
    assert "Normalisation" not in table
    predicted.write_text('{"text": "别的", "label": []}', "utf-8")
    assert "has the text or the name" in refusal("spans", "score", gold, predicted)


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("path", "sentences"),
    [("weibo/weiboNER_2nd_conll.train", 1350), ("resume/train.char.bmes", 3821)],
)
def test_the_published_corpora(data, path, sentences):
    reports = list(corpora.read_labelled(data / path))
    assert len(reports) == sentences
    assert len({mention.type for report in reports for mention in report.mentions}) == 8
    assert all(len(r.text) == len(r.tokens) for r in reports if "\ufffd" not in r.text)
