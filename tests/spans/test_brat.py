import json

import pytest

from mgt import InputError, Mention
from mgt.records import Report
from mgt.spans import brat
from mgt.spans.scoring import score_mentions
from tests.commands import mgt, refusal


def test_offsets_survive_a_bom_crlf_and_combining_accents(tmp_path):
    text = "\ufeffInforme\r\nmeta\u0301stasis\r\nósea 😷 tumor"
    mentions = (Mention(10, 27, text[10:27], "T", "8000/6"), Mention(30, 35, "tumor", "T"))
    brat.write(Report("a.1", text, mentions), tmp_path)
    assert list(brat.read_labelled(tmp_path)) == [Report("a.1", text, mentions)]
    with pytest.raises(InputError, match="holds another text"):
        brat.write(Report("a.1", "otro"), tmp_path)
    annotations = tmp_path / "a.1.ann"
    annotations.write_bytes(b"\xef\xbb\xbf" + annotations.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert next(brat.read_labelled(tmp_path)).mentions == mentions


def test_mentions_that_cannot_be_learned_are_reported_with_file_and_line(tmp_path, caplog):
    for name, second in (("a", "T2\tT 0 2;9 14\tun tumor"), ("b", "T2\tT 1 4\ttumor")):
        (tmp_path / f"{name}.txt").write_text("un grave tumor")
        (tmp_path / f"{name}.ann").write_text(
            f"T1\tT 9 14\ttumor\n{second}\nR1\tOf Arg1:T1 Arg2:T2\n"
        )
    assert [(r.id, len(r.mentions)) for r in brat.read_labelled(tmp_path)] == [("a", 1)]
    assert "a.ann:2: a discontinuous mention" in caplog.text
    assert "b.ann:2: the mention reads 'tumor' but the text at its offsets is 'n g'" in caplog.text
    (tmp_path / "b.ann").write_text("\nT1 oops")
    with pytest.raises(InputError, match=r"b.ann:2: not a brat line"):
        list(brat.read_labelled(tmp_path))


def test_a_list_of_codes_may_be_a_spreadsheets_export(tmp_path):
    (path := tmp_path / "codes.csv").write_text('Code,Name\n8000/3,"Neoplasia, maligna"\n8000/6,\n')
    assert brat.read_codes(path) == {"8000/3": ["Neoplasia, maligna"], "8000/6": []}
    path.write_text("ICD-O 3\n\nName;Code\nNeoplasia;8000/3\nTumor;8000/3\n")
    assert brat.read_codes(path) == {"8000/3": ["Neoplasia", "Tumor"]}


def test_scores_count_each_span_once_and_take_either_gold_code():
    def at(*found):
        return {"a": [Mention(start, start + 1, "", "T", code) for start, code in found]}

    gold = at((0, "8000/6"), (2, "8140/3"), (2, "8010/3"), (4, "8041/3"))
    scores = score_mentions(
        gold,
        at((0, "8000/6"), (0, "8000/6"), (2, "8010/3"), (4, "8000/3"), (6, "8000/3"))
        | {"b": gold["a"]},
    )
    assert {name: (s["precision"], s["recall"]) for name, s in scores.items()} == {
        "ner": (3 / 4, 1),
        "norm": (2 / 4, 2 / 3),
        "ner_no_metastasis": (2 / 3, 1),
        "norm_no_metastasis": (1 / 3, 1 / 2),
    }
    assert all(s["f1"] == 1 for s in score_mentions(gold, gold).values())


def test_folders_that_share_no_report_are_refused(tmp_path):
    for name in "ab":
        brat.write(Report(name, ""), tmp_path / name)
    assert "has the name of one in" in refusal("spans", "score", tmp_path / "a", tmp_path / "b")


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("gold", "predicted", "task", "official"),
    [
        ("scorer-cases/gs-data", "scorer-cases/toy-data", "ner", [0.846, 0.917, 0.880]),
        ("scorer-cases/gs-data", "scorer-cases/toy-data", "norm", [0.769, 0.833, 0.800]),
        ("test-set.tar.gz", "scorer-cases/test_predict.tar.gz", "ner", [0.866, 0.854, 0.860]),
        ("test-set.tar.gz", "test-set.tar.gz", "norm", [1, 1, 1]),
    ],
)
def test_the_official_scorers_values(data, gold, predicted, task, official):
    scores = json.loads(
        mgt("spans", "score", data / "cantemist" / gold, data / "cantemist" / predicted, "--json")
    )
    assert [round(value, 3) for value in scores[task].values()] == official
