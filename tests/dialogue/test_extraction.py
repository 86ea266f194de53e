"""A small decoder model learns the invented corpus, and is used through each interface."""

import csv
import io
import json
import subprocess
import sys

import pytest

from mgt import Evidence, Extractor, as_dialogue
from tests.commands import assignments, mgt, refusal
from tests.dialogue import corpus

TRANSCRIPT = "患者：宝宝拉肚子两天了\n医生：孩子发烧吗？\n患者：{}\n医生：多喝水"


def pairs(findings):
    return [(finding.term, finding.status) for finding in findings]


@pytest.mark.parametrize(
    ("answer", "status"), [("没有", "absent"), ("有的", "present"), ("不清楚", "uncertain")]
)
def test_the_next_turn_decides_the_status(learned, answer, status):
    findings = Extractor.load(learned).extract(TRANSCRIPT.format(answer))
    assert pairs(findings) == [("腹泻", "present"), ("发热", status)]
    assert [f.evidence for f in findings] == [
        (Evidence(0, 2, 5, "拉肚子"),),
        (Evidence(1, 2, 4, "发烧"),),
    ]
    assert all(0.5 < finding.confidence <= 1 for finding in findings)


def test_evidence_counts_the_users_own_messages(learned):
    said = [
        ("system", "发烧"),
        ("doctor", ""),
        ("doctor", "孩子咳嗽吗？"),
        ("user", "没有"),
        ("doctor", "多喝水"),
    ]
    (finding,) = Extractor.load(learned).extract([{"role": r, "content": text} for r, text in said])
    assert finding.evidence == (Evidence(2, 2, 4, "咳嗽"),)


def test_results_do_not_depend_on_the_batch_and_any_length_works(learned):
    extractor = Extractor.load(learned)
    texts = [
        TRANSCRIPT.format("没有"),
        [],
        "医生：",
        "\n".join([TRANSCRIPT.format("有的")] * 40),
        "患者：" + "😷咳嗽" * 300,
    ]
    together = list(extractor.extract_many(texts))
    assert list(map(pairs, together)) == [pairs(extractor.extract(text)) for text in texts]
    assert together[1] == []
    assert {"腹泻", "发热"} <= {finding.term for finding in together[3]}


def test_evaluate(learned, tmp_path):
    path = corpus.write(tmp_path / "test.jsonl", corpus.dialogues(30, seed=2))
    scores = json.loads(mgt("evaluate", path, "--model", learned, "--json", "--by", "status"))
    assert scores["windows"] == scores["dialogue"]["dialogues"] == 30
    assert (
        min(
            scores["full"]["f1"],
            scores["dialogue"]["full"]["f1"],
            scores["by_status"]["absent"]["f1"],
        )
        > 0.95
    )
    assert "发热" in mgt("evaluate", path, "--model", learned, "--by", "term")
    sure = json.loads(mgt("evaluate", path, "--model", learned, "--json", "--min-confidence", 1))
    assert sure["full"]["recall"] < 0.5
    (bare := tmp_path / "bare.txt").write_text("医生：你好", "utf-8")
    assert "has no labels" in refusal("evaluate", bare, "--model", learned)


def test_every_format_keeps_users_text_as_text(learned, tmp_path):
    name = "=1+1<script>[red]\x1b[2J"
    record = next(corpus.dialogues(1)) | {"id": name}
    record["messages"][-1]["content"] = "<img src=x>"
    arguments = "extract", corpus.write(tmp_path / "in.jsonl", [record]), "--model", learned
    result = json.loads(mgt(*arguments, "--format", "jsonl"))
    assert result["id"] == name
    assert set(result["findings"][0]["evidence"][0]) == {"turn", "start", "end", "text"}
    assert next(csv.DictReader(io.StringIO(mgt(*arguments, "--format", "csv"))))["id"] == "'" + name
    assert mgt(*arguments).startswith("=1+1<script>[red] [2J")
    mgt(*arguments, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in page
    assert not any(live in page for live in ("<script", "<img", "http://", "https://"))
    assert f'<mark class="{result["findings"][0]["status"]}"' in page


def test_the_decoders_attention_sums_to_one(learned):
    (result,) = Extractor.load(learned).results(
        [as_dialogue(TRANSCRIPT.format("没有"))], with_focus=True
    )
    for focus in result.focus:
        assert (
            "".join(t.text for t in focus if not t.is_role)
            == "宝宝拉肚子两天了孩子发烧吗？没有多喝水"
        )
        assert [sum(t.for_term for t in focus), sum(t.for_status for t in focus)] == pytest.approx(
            [1, 1]
        )


def test_fine_tuning_adds_terms_statuses_and_words_and_keeps_the_old(learned, tmp_path):
    names, answers = corpus.NAMES | {"皮疹": ["起疹子"]}, corpus.ANSWERS | {"past": ["以前犯过"]}
    train, dev = (
        corpus.write(tmp_path / f"{n}.jsonl", corpus.dialogues(n, n, names, answers))
        for n in (150, 5)
    )
    settings = assignments(
        epochs=8, learning_rate=3e-3, dropout=0, precision="fp32", evaluate_every=8
    )
    mgt("train", train, "--dev", dev, "--out", tmp_path / "tuned", "--init", learned, *settings)
    findings = Extractor.load(tmp_path / "tuned").extract(
        TRANSCRIPT.format("以前犯过").replace("发烧", "起疹子")
    )
    assert pairs(findings) == [("腹泻", "present"), ("皮疹", "past")]
    assert "width=32, which cannot change" in refusal(
        "train",
        train,
        "--dev",
        dev,
        "--out",
        tmp_path / "x",
        "--init",
        learned,
        "--set",
        "width=64",
    )


def test_help_imports_nothing_heavy():
    program = "import sys, mgt.cli.main; print({'torch', 'numpy', 'jieba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
