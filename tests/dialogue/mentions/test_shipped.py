"""The shipped model, on sentences as a first user would type them."""

import csv
import io
import json
import pickle
import random
from pathlib import Path

import pytest
from opencc import OpenCC

from benchmarks import statuses
from mgt import Evidence, Extractor, InputError
from mgt.dialogue.mentions.terms import kinds_in
from mgt.dialogue.prediction.extractor import SHIPPED
from mgt.dialogue.term_lists import read_terms
from mgt.text.lattice import WORD
from mgt.text.plain import name_key, plain
from mgt.text.vocabulary import NUMERIC
from tests.commands import mgt, refusal

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "consultation.txt"
CASES = ROOT / "benchmarks" / "cases" / "dev.tsv"


@pytest.fixture(scope="module")
def extractor():
    return Extractor.load()


def statuses_of(findings):
    return {finding.term: finding.status for finding in findings}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("孩子发烧，不咳嗽", {"发热": "present", "咳嗽": "absent"}),
        ("孩子咳嗽，不发烧", {"咳嗽": "present", "发热": "absent"}),
        ("医生：没有咳嗽是吧？\n患者：是的", {"咳嗽": "absent"}),
        ("医生：有没有发热？\n患者：有。", {"发热": "present"}),
        ("医生：有没有发热？\n患者：没有。", {"发热": "absent"}),
        ("医生：有没有发热？\n患者：不清楚", {"发热": "uncertain"}),
        ("孩子拉肚子，他爸爸在咳嗽", {"腹泻": "present"}),
        ("医生：咳嗽吗\n患者：不咳\n患者：说错了，有点咳嗽", {"咳嗽": "present"}),
        ("孩子高烧", {"高热": "present", "发热": "present"}),
        ("孩子没有高烧", {"高热": "absent"}),
        ("发票怎么开", {}),
        ("晚上感觉还行", {}),
    ],
)
def test_the_words_decide_the_status(extractor, text, wanted):
    assert statuses_of(extractor.extract(text)) == wanted


def test_it_passes_most_invented_exchanges(extractor):
    passed = statuses.cases(CASES, extractor)["all"]
    assert passed["passed"] >= 0.88 * passed["of"]


def test_the_way_of_typing_changes_nothing_and_evidence_slices_the_users_text(extractor):
    draw, traditional = random.Random(0), OpenCC("s2tw").convert

    def retyped(text):
        wide = (chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in traditional(text))
        return "".join(c + draw.choice(["", "", " ", "\u3000", "\u200b"]) for c in wide)

    clean = [messages for _, messages, _ in statuses.read_cases(CASES)][::3]
    other = [[m | {"content": retyped(m["content"])} for m in messages] for messages in clean]
    found = zip(extractor.extract_many(clean), extractor.extract_many(other), other, strict=True)
    for first, second, messages in found:
        assert [(f.term, f.status, f.confidence) for f in first] == [
            (f.term, f.status, f.confidence) for f in second
        ]
        for a, b in zip(first, second, strict=True):
            assert [plain(at.text) for at in a.evidence] == [plain(at.text) for at in b.evidence]
            assert b.evidence
            assert all(messages[e.turn]["content"][e.start : e.end] == e.text for e in b.evidence)


def test_a_mention_of_no_term_keeps_its_own_words(extractor, tmp_path):
    (finding,) = extractor.extract("我膝盖疼")
    assert (finding.term, finding.status, finding.category) == ("膝盖疼", "present", "unlisted")
    assert finding.evidence == (Evidence(0, 1, 4, "膝盖疼"),)
    assert (
        statuses_of(extractor.extract("我去年中风，现在舌头疼")).keys().isdisjoint({"抽搐", "头痛"})
    )
    (path := tmp_path / "visit.txt").write_text("患者：我膝盖疼", "utf-8")
    assert "膝盖疼 (unlisted)" in mgt("extract", path)
    assert (
        next(csv.DictReader(io.StringIO(mgt("extract", path, "--format=csv"))))["category"]
        == "unlisted"
    )


def test_a_users_terms_need_no_training(tmp_path):
    (terms := tmp_path / "terms.tsv").write_text(
        "fever\t发烧\nECG\t心电图\n膝痛\t膝盖疼\n头痛\n", "utf-8"
    )
    text = "患者：我膝盖疼，舌头疼，还咳嗽\n医生：发热吗？\n患者：没有"
    text += "\n医生：做过心电图吗？\n患者：做过"
    (path := tmp_path / "visit.txt").write_text(text, "utf-8")
    findings = json.loads(mgt("extract", path, "--terms", terms, "--format=jsonl"))["findings"]
    assert [(f["term"], f["status"], f.get("category")) for f in findings] == [
        ("膝痛", "present", None),
        ("舌头疼", "present", "unlisted"),
        ("咳嗽", "present", "unlisted"),
        ("fever", "absent", None),
        ("ECG", "present", None),
    ]
    in_python = Extractor.load(terms={"fever": "发烧"}).extract("宝宝不发热")
    assert statuses_of(in_python) == {"fever": "absent"}
    assert "is an input" in refusal("extract", path, "--terms", terms, "-o", terms, "--overwrite")
    old = ROOT / "tests" / "stored" / "1" / "dialogue"
    assert "only its own terms" in refusal("extract", path, "--terms", terms, "--model", old)


def test_it_pickles_for_other_processes(extractor):
    assert pickle.loads(pickle.dumps(extractor)).extract("孩子咳嗽") == extractor.extract(
        "孩子咳嗽"
    )


def test_evaluate_scores_the_datas_own_terms(extractor):
    labels = [{"term": "发烧", "status": "阳性"}, {"term": "耳鸣", "status": "absent"}]
    record = {
        "messages": [{"role": "patient", "content": "发热，咳嗽，没有耳鸣"}],
        "labels": labels,
    }
    assert extractor.evaluate([record])["dialogue"]["full"]["f1"] == 1


def test_findings_under_the_floor_are_left_out(extractor):
    text = EXAMPLE.read_text("utf-8")
    findings = extractor.extract(text)
    assert {"咳嗽": "present", "发热": "absent", "呕吐": "absent"}.items() <= statuses_of(
        findings
    ).items()
    floor = sorted(finding.confidence for finding in findings)[2]
    surer = Extractor.load(min_confidence=floor).extract(text)
    assert surer == [finding for finding in findings if finding.confidence >= floor] != findings
    with pytest.raises(InputError, match="from 0 to 1"):
        Extractor.load(min_confidence=90)


def test_results_depend_neither_on_the_batch_nor_on_where_passages_are_cut(extractor, monkeypatch):
    long = "\n".join(
        ["医生：多喝水，注意休息\n患者：好的，谢谢医生"] * 60
        + [EXAMPLE.read_text("utf-8").strip()] * 2
    )
    texts = [long, [], "医生：", "患者： ", "患者：" + "😷咳嗽" * 300, "孩子不吐"]

    def found(results):
        return [[(f.term, f.status, f.evidence) for f in findings] for findings in results]

    together = found(extractor.extract_many(texts))
    assert together == found(map(extractor.extract, texts))
    assert together[1:4] == [[], [], []]
    monkeypatch.setattr(extractor.model.encoder, "longest", 400)
    assert found([extractor.extract(long)]) == together[:1]


def test_its_folder_is_small_and_its_list_is_clean(extractor):
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 15e6
    model, listed = extractor.model, read_terms(SHIPPED / "terms.tsv")
    assert {term: list(names) for term, names in model.terms.listed.items()} == listed
    assert kinds_in(listed) == dict.fromkeys(["低热", "中等度热", "高热"], "发热")
    assert len(set(map(name_key, listed))) == len(listed)
    words = {text for kind, text in model.vocabulary.entries if kind == WORD}
    assert not any(map(NUMERIC.search, {*words, *model.terms.learned}))
