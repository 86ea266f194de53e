import json

import pytest

from mgt import InputError, Mention
from mgt.records import Report
from mgt.spans import brat, corpora
from mgt.spans.scoring import score_mentions
from tests.commands import mgt, refusal


def test_offsets_survive_a_bom_crlf_and_combining_accents(tmp_path):
    text = "\ufeffInforme\r\nmeta\u0301stasis\r\nósea 😷 tumor"
    mentions = (Mention(10, 27, text[10:27], "T", "8000/6"), Mention(30, 35, "tumor", "T"))
    brat.write(Report("a.1", text, mentions), tmp_path)
    assert list(corpora.read_labelled(tmp_path)) == [Report("a.1", text, mentions)]
    with pytest.raises(InputError, match="holds another text"):
        brat.write(Report("a.1", "otro"), tmp_path)
    annotations = tmp_path / "a.1.ann"
    annotations.write_bytes(b"\xef\xbb\xbf" + annotations.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert next(corpora.read_labelled(tmp_path)).mentions == mentions


def test_mentions_that_cannot_be_learned_are_reported_with_file_and_line(tmp_path, caplog):
    for name, second in (("a", "T2\tT 0 2;9 14\tun tumor"), ("b", "T2\tT 1 4\ttumor")):
        (tmp_path / f"{name}.txt").write_text("un grave tumor")
        (tmp_path / f"{name}.ann").write_text(
            f"T1\tT 9 14\ttumor\n{second}\nR1\tOf Arg1:T1 Arg2:T2\n"
        )
    assert [(r.id, len(r.mentions)) for r in corpora.read_labelled(tmp_path)] == [("a", 1)]
    assert "a.ann:2: a discontinuous mention" in caplog.text
    assert "b.ann:2: the mention reads 'tumor' but the text at its offsets is 'n g'" in caplog.text
    (tmp_path / "b.ann").write_text("\nT1 oops")
    with pytest.raises(InputError, match=r"b.ann:2: not a brat line"):
        list(corpora.read_labelled(tmp_path))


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
    assert "has the text or the name of one in" in refusal(
        "spans", "score", tmp_path / "a", tmp_path / "b"
    )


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


def scored(tmp_path, gold, predicted, text=None):
    for name, annotations in (("gold", gold), ("predicted", predicted)):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "a.ann").write_text(annotations, "utf-8")
        if text:
            (tmp_path / name / "a.txt").write_bytes(text.encode())
    scores = json.loads(mgt("spans", "score", tmp_path / "gold", tmp_path / "predicted", "--json"))
    return {name: round(x["f1"], 3) for name, x in scores.items() if name != "by_type"}


def test_a_link_to_a_terminology_is_the_code_and_a_note_beside_it_is_not(tmp_path):
    fever = "T1\tSign 0 5\tfever\n"
    gold = f"{fever}N1\tReference T1 ICD10:R50.9\tFever\n#1\tAnnotatorNotes T1\tcheck this\n"
    for code, norm in (("R50.9", 1), ("R05", 0), ("", 0)):
        assert scored(tmp_path, gold, f"{fever}#1\tAnnotatorNotes T1\t{code}") == {
            "ner": 1,
            "norm": norm,
        }
    assert scored(tmp_path, fever, fever) == {"ner": 1}


def test_a_discontinuous_mention_is_not_the_span_around_it(tmp_path):
    text, pieces = "tumores y varias lesiones", "T1\tT 0 7;17 25\ttumores lesiones"
    assert scored(tmp_path, pieces, f"T1\tT 0 25\t{text}", text) == {"ner": 0}
    assert scored(tmp_path, pieces, pieces, text) == {"ner": 1}


def test_a_mention_over_a_line_end_is_written_and_read_as_brat_has_it(tmp_path):
    text = "carcinoma\r\nductal"
    report = Report("a", text, (Mention(0, 17, text, "T"),))
    assert brat.annotations_of(report) == "T1\tT 0 9;11 17\tcarcinoma ductal\n"
    brat.write(report, tmp_path / "own")
    assert list(corpora.read_labelled(tmp_path / "own")) == [report]
    whole = "T1\tT 0 17\tcarcinoma ductal"
    assert scored(tmp_path, whole, brat.annotations_of(report), text) == {"ner": 1}


def test_as_the_official_scorer_it_drops_other_types_and_mentions_without_a_code(tmp_path):
    def line(number, kind="MORFOLOGIA_NEOPLASIA", code="8140/3"):
        return f"T{number}\t{kind} {number} {number + 1}\tx\n#1\tAnnotatorNotes T{number}\t{code}\n"

    predicted = line(1) + line(2, code="") + line(3, kind="OTHER")
    assert scored(tmp_path, line(1) + line(2), predicted) == {"ner": 1, "norm": 0.667}
