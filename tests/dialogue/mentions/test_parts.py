"""The parts that need no trained weights."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.statuses import read_cases
from mgt import Dialogue, InputError, Message
from mgt.dialogue.labels import LabelSet
from mgt.dialogue.mentions.calibration import Calibration
from mgt.dialogue.mentions.findings import verdicts_of
from mgt.dialogue.mentions.linking import Linker
from mgt.dialogue.mentions.model import lattice_of
from mgt.dialogue.mentions.passages import Prepared, in_plain_form, passages_of
from mgt.dialogue.mentions.reading import Sighting
from mgt.dialogue.mentions.terms import UNRELATED, Terms
from mgt.dialogue.scoring import fold
from mgt.dialogue.term_lists import read_terms
from mgt.dialogue.training import grammar
from mgt.dialogue.training.subjects import Subjects
from mgt.dialogue.training.variations import varied
from mgt.records import Label, Span
from mgt.text.plain import origins, plain
from mgt.text.segmenter import Segmenter

KNOWN = Terms(
    LabelSet(["发热", "抽搐"], aliases={"发热": ["发烧"], "抽搐": ["抽风"]}), {"烧": "发热"}
)
STATUSES = ["absent", "present", "uncertain", "doctor-absent", "doctor-present"]


def test_plain_form():
    assert plain("甚麼 發燒\u200b３８.５℃，\n睡不著") == "甚么发烧38.5°C,,睡不着"
    assert plain("反覆咳嗽，瞭解，覆蓋") == "反复咳嗽,了解,覆盖"
    message = Message("patient", "不 發　燒", (Span(2, 5, Label("发热", "absent")),))
    (moved,) = in_plain_form(Dialogue("", (message,))).messages
    assert (moved.text, moved.spans[0].start, moved.spans[0].end) == ("不发烧", 1, 3)


@given(st.text(max_size=20))
def test_each_plain_character_has_its_origin(text):
    places = origins(text)
    assert len(places) == len(plain(text))
    assert all(c in plain(text[place]) for c, place in zip(plain(text), places, strict=True))


@given(
    st.lists(st.integers(0, 90), min_size=1, max_size=8), st.integers(8, 120), st.integers(1, 64)
)
def test_passages_fit_and_own_each_token_once(lengths, longest, reach):
    messages = (
        Message(("doctor", "patient")[n % 2], ("咳嗽了" * 30)[:size])
        for n, size in enumerate(lengths)
    )
    dialogue = Dialogue("", tuple(messages))
    lattice = lattice_of(dialogue, Segmenter())
    passages = passages_of(Prepared(lattice, lattice.kind, dialogue), longest, reach)
    assert [t for p in passages for t in range(*p.core)] == list(range(len(lattice.kind)))
    for passage in passages:
        assert passage.span[0] <= passage.core[0] <= passage.core[1] <= passage.span[1]
        assert np.ptp(passage.column("head")) < longest


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([UNRELATED, *STATUSES])), max_size=6)
)
def test_sure_mentions_give_the_statuses_of_the_fold(said):
    classes = np.array([UNRELATED, *STATUSES])
    sightings = [
        Sighting(n, 0, 1, n, t, t, t, 1.0, 1.0 * (classes == s)) for n, (t, s) in enumerate(said)
    ]
    related = [Label(*label) for label in said if label[1] != UNRELATED]
    assert {(v.term, v.status) for v in verdicts_of(sightings, STATUSES)} == set(fold([related]))


def test_calibration_learns_how_often_findings_are_right():
    outcomes = [(0.99, 0.99, n % 10 > 0) for n in range(500)] + [
        (0.99, 0.6, n % 10 > 5) for n in range(500)
    ]
    fitted = Calibration().fit(outcomes)
    assert [fitted.confidence(0.99, status) for status in (0.99, 0.6)] == pytest.approx(
        [0.9, 0.4], abs=0.02
    )
    assert Calibration().fit([]) == Calibration()


@pytest.mark.parametrize(
    ("mention", "chances", "term"),
    [
        ("发热", [1, 1, 1], "fever"),  # a name of the model's for what the user calls 发烧
        ("烧得", [1, 98, 1], "fever"),
        ("中风", [45, 1, 54], None),
        ("低血压", [98, 1, 1], None),
        ("轻度高血压", [98, 1, 1], "高血压"),
        ("ＣＯＰＤ", [98, 1, 1], "copd"),
    ],
)
def test_linking(mention, chances, term):
    linker = Linker(KNOWN, {"fever": ["发烧"], "抽搐": [], "高血压": [], "copd": []})
    assert linker.link(mention, np.log(np.array(chances) / 100))[0] == term


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "发热\t发烧\t高烧\nvitamin D 缺乏\n"),
        ("a.csv", "\ufeff术语,别名\r\n发热,发烧、高烧\r\nvitamin D 缺乏,\r\n"),
        ("a.txt", "# 我的词表\n发热：发烧，高烧\n\nvitamin D 缺乏"),
        ("a.txt", "发热 发烧\nvitamin D 缺乏\n發熱　高烧"),
        ("a.csv", "序号,标准名,别名\n1,发热,发烧;高烧\n2,vitamin D 缺乏,\n"),
        ("a.csv", "类别,别名,术语,备注\n症状,发烧、高烧,发热,已核\n疾病,,vitamin D 缺乏,\n"),
        ("a.json", '{"症状": {"发热": ["发烧", "高烧"], "vitamin D 缺乏": []}}'),
    ],
)
def test_a_list_of_terms_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_terms(tmp_path / name) == {"发热": ["发烧", "高烧"], "vitamin D 缺乏": []}


def test_a_list_of_terms_in_a_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["term", "aliases"], ["发热", "发烧", "高烧"], [], ["咳嗽"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_terms(tmp_path / "a.xlsx") == {"发热": ["发烧", "高烧"], "咳嗽": []}


def test_a_faulty_list_of_terms_is_named(caplog):
    assert read_terms({"a": ["b", "c"], "b": ["c"]}) == {"a": ["b", "c"], "b": []}
    assert "c names both a and b" in caplog.text
    for terms, cause in (
        ([" "], "lists no term"),
        ({"a": [1]}, "must be text"),
        ("none.tsv", "no such file"),
    ):
        with pytest.raises(InputError, match=cause):
            read_terms(terms)


def test_every_pattern_gives_an_exchange():
    generator = grammar.Grammar(Subjects(KNOWN), random.Random(0))
    for pattern in grammar.sources()[1]:
        messages = generator.exchange(pattern=pattern)
        assert messages
        for message in messages:
            assert not set(message.text) & set("[]{}"), message.text
            assert all(0 <= span.start < span.end <= len(message.text) for span in message.spans)


def test_a_pattern_binds_its_names_and_statuses():
    generator = grammar.Grammar(Subjects(KNOWN), random.Random(0))
    pattern = grammar.parse("D:(有|有){D1-}、[发烧+]吗 / P:没有{D1-}")
    question, answer = generator.exchange(pattern=pattern)
    name = answer.text.removeprefix("没有")
    assert (question.role, answer.role, question.text) == ("doctor", "patient", f"有{name}、发烧吗")
    assert [span.label.status for span in question.spans] == ["absent", "present"]
    assert question.spans[1].label.term == "发热"


def test_a_swap_renames_a_term_everywhere_and_keeps_the_negation():
    label = Label("发热", "absent")
    said = (
        Message("doctor", "发烧吗", (Span(0, 2, label),)),
        Message("patient", "他不烧啊", (Span(1, 3, label),)),
    )
    swapped = list(
        varied([Dialogue("", said)] * 20, Subjects(KNOWN), STATUSES, 1, 0, random.Random(0))
    )
    changed = [dialogue.messages for dialogue in swapped if dialogue.messages != said]
    assert len(changed) > 10
    for question, answer in changed:
        (asked,), (told,) = question.spans, answer.spans
        assert asked.label == told.label
        assert asked.label.status == "absent"
        assert (answer.text[: told.start], answer.text[told.end :]) == ("他不", "啊")


def test_no_scored_exchange_stands_in_the_training_source(request):
    source = plain("".join(path.read_text("utf-8") for path in grammar.SOURCES.glob("*.txt")))
    source = source.translate(dict.fromkeys(map(ord, "[]+-?x")))
    for path in (request.config.rootpath / "benchmarks" / "cases").glob("*.tsv"):
        for _, messages, _ in read_cases(path):
            line = plain("/".join(f"{m['role'][0].upper()}:{m['content']}" for m in messages))
            assert f",{line.replace('?', '')}," not in source
