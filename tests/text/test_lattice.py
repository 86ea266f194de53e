import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from mgt import InputError, Message, Segmenter, build_lattice, read_lexicon
from mgt.text.lattice import CHARACTER, ROLE, TURN_CHARACTERS, WORD
from mgt.text.vocabulary import NUMBER, UNKNOWN_CHARACTER, UNKNOWN_WORD, Vocabulary


def test_a_turn_is_a_role_token_its_characters_and_its_words():
    lattice = build_lattice(
        [Message("doctor", "咳嗽吗"), Message("patient", "不"), Message("patient", "好")]
    )
    assert list(
        zip(lattice.tokens, lattice.kind, lattice.head, lattice.tail, lattice.turn, strict=True)
    ) == [
        ("doctor", ROLE, 0, 0, 0),
        ("咳嗽", WORD, 1, 2, 0),
        ("咳", CHARACTER, 1, 1, 0),
        ("嗽", CHARACTER, 2, 2, 0),
        ("吗", WORD, 3, 3, 0),
        ("吗", CHARACTER, 3, 3, 0),
        ("patient", ROLE, 4, 4, 1),
        ("不", WORD, 5, 5, 1),
        ("不", CHARACTER, 5, 5, 1),
        ("好", WORD, 7, 7, 1),
        ("好", CHARACTER, 7, 7, 1),
    ]


TEXTS = st.text(
    st.sampled_from("发热不咳嗽 \t\r\n😷𠮷Aaİß１3.，\u200d") | st.characters(codec="utf-8"),
    max_size=20,
)


@given(st.lists(st.builds(Message, st.sampled_from(["doctor", "patient"]), TEXTS), max_size=5))
def test_every_token_slices_back_to_the_users_text(messages):
    lattice = build_lattice(messages, Segmenter(["发热", "a a", "😷"]))
    for index in np.flatnonzero(lattice.kind != ROLE):
        start, width = lattice.offset[index], lattice.tail[index] - lattice.head[index] + 1
        assert messages[lattice.message[index]].text[start : start + width] == lattice.tokens[index]
    for kind in (CHARACTER, WORD):
        assert "".join(lattice.without(kind).without(ROLE).tokens) == "".join(
            m.text for m in messages
        )
    assert lattice.layout().tokens == len(lattice.tokens)


def test_a_very_long_speech_goes_on_in_new_turns():
    lattice = build_lattice([Message("patient", "咳嗽" * 400 + "x" * 2000)])
    assert np.bincount(lattice.turn[lattice.kind == CHARACTER]).max() == TURN_CHARACTERS
    assert (lattice.kind == CHARACTER).sum() == 2800


def test_terms_with_symbols_and_spaces_stay_whole_in_any_case():
    segmenter = Segmenter(["β受体阻滞剂", "mmol/L", "维生素 D", "ct"])
    words = segmenter.cut("吃β受体阻滞剂和维生素 d，5mmol/L，做ＣＴ，doctor")
    assert {"β受体阻滞剂", "维生素 d", "mmol/L", "ＣＴ", "doctor"} <= set(words)


def test_segmenters_do_not_affect_each_other():
    first, second = Segmenter(["吃奶差"]), Segmenter()
    assert first.cut("吃奶差") == ["吃奶差"] != second.cut("吃奶差")
    assert pickle.loads(pickle.dumps(first)).cut("吃奶差") == ["吃奶差"]


def test_a_spawned_worker_segments():
    loader = DataLoader(
        ["吃奶差"],
        None,
        num_workers=1,
        multiprocessing_context="spawn",
        collate_fn=Segmenter(["吃奶差"]).cut,
    )
    assert list(loader) == [["吃奶差"]]


def test_jieba_prints_nothing_and_leaves_its_cache_alone(tmp_path):
    (tmp_path / "jieba.cache").write_bytes(b"poison")
    program = "import mgt; assert len(mgt.Segmenter().cut('\\u54b3\\u55fd')) == 1"
    done = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir() if p.is_file()] == [
        ("jieba.cache", b"poison")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff发热\t120\r\n\r\n 维生素 D \r\n1,25-二羟 5 n\r",
        '# terms\n"发热",120\n维生素 D,\n"1,25-二羟",5',
        "发热;1\n维生素 D;2\n1,25-二羟;3\n;",
        "医学词表\n发热 n\n维生素 D\n1,25-二羟 nz",
        '儿科 2026\n术语,词频\n发热,1\n维生素 D,2\n"1,25-二羟",3',
    ],
)
def test_a_lexicon_loads_as_people_save_it(tmp_path, text):
    (path := tmp_path / "terms.txt").write_bytes(text.encode())
    assert read_lexicon(path) == ["发热", "维生素 D", "1,25-二羟"]


def test_a_spreadsheets_title_and_total_are_no_terms(tmp_path, caplog):
    (path := tmp_path / "terms.tsv").write_text(
        "儿科\t\n\t\n发热\t1\n咳\t2\n吐\t3\n合计\t6", "utf-8"
    )
    assert read_lexicon(path) == ["发热", "咳", "吐"]
    assert "'儿科' is taken as a title" in caplog.text


def test_a_last_letter_is_a_tag_only_in_a_tagged_list(tmp_path):
    (path := tmp_path / "terms.txt").write_text("维生素 d\n乙肝", "utf-8")
    assert read_lexicon(path) == ["维生素 d", "乙肝"]
    path.write_text("发热 v\n乙肝 nz\n剧烈 a", "utf-8")
    assert read_lexicon(path) == ["发热", "乙肝", "剧烈"]
    for length in (601, 200_000):
        path.write_text("热" * length, "utf-8")
        with pytest.raises(InputError, match="over the limit"):
            read_lexicon(path)


@pytest.mark.corpus
def test_thuocl_loads_whole(data):
    assert len(read_lexicon(data / "thuocl" / "THUOCL_medical.txt")) == 18_749


def test_a_vocabulary_has_no_rare_word_name_or_number():
    texts = ["咳嗽"] * 293 + ["李白 13800138000 三十八"] * 6 + ["荨麻疹"]
    vocabulary = Vocabulary().extended(
        [build_lattice([Message("patient", f"{t} {n}")]) for n, t in enumerate(texts)], 5, ()
    )
    assert {text for kind, text in vocabulary.entries if kind == WORD} == {"咳嗽", " "}
    unseen = build_lattice([Message("patient", "疹38")])
    assert vocabulary.ids(unseen)[1:4].tolist() == [UNKNOWN_WORD, UNKNOWN_CHARACTER, NUMBER]
