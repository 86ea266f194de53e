"""`mgt extract -o`, data frames and Hub names, with a small trained model."""

import io
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from mgt import Extractor, InputError, as_dialogue
from mgt.cli.main import main
from tests.commands import attempt, mgt, refusal
from tests.dialogue import corpus

TEXTS = ["", "医生：孩子发烧吗？\n患者：没有", "宝宝咳嗽两天了"]
FOUND = [[], [("发热", "absent")], [("咳嗽", "present")]]


def pairs(column):
    return [[(finding["term"], finding["status"]) for finding in row] for row in column]


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "html"])
def test_a_stopped_run_goes_on_to_the_same_file(learned, tmp_path, suffix):
    records, source = list(corpus.dialogues(3)), tmp_path / "in.jsonl"
    command = "extract", corpus.write(source, records), "--model", learned, "-o"
    for _ in range(2):  # its own results are replaced unasked
        mgt(*command, whole := tmp_path / f"whole.{suffix}")
    corpus.write(source, [*records, 3])
    assert "in.jsonl:4" in refusal(*command, output := tmp_path / f"out.{suffix}")
    assert not output.exists()
    assert "resuming after 3" in attempt(*command, output, "--resume", "--skip-bad").err
    assert output.read_bytes() == whole.read_bytes()
    assert "in.jsonl:4" in Path(f"{output}.skipped").read_text()


def test_an_input_or_a_strangers_file_is_never_the_output(tmp_path):
    (tmp_path / "data").mkdir()
    source = corpus.write(tmp_path / "data" / "d.jsonl", corpus.dialogues(1))
    labelled = corpus.write(tmp_path / "gold.jsonl", [{"id": "1", "findings": [], "messages": []}])
    assert "is an input" in refusal("extract", source.parent, "-o", source, "--overwrite")
    assert "--overwrite" in refusal("extract", source, "-o", labelled)
    assert "no such file" in refusal("extract", source, tmp_path / "missing.txt")
    assert "use .csv" in refusal("extract", source, "-o", tmp_path / "out.xlsx")


def test_skipping_everything_is_a_failure(tmp_path):
    assert "no record" in refusal("extract", corpus.write(tmp_path / "a.jsonl", [3]), "--skip-bad")


def test_escapes_do_not_reach_the_terminal(tmp_path):
    (tmp_path / "\x1b[2J.pdf").touch()
    (tmp_path / "\x1b[2J.txt").write_text("?")
    said = refusal("extract", tmp_path)
    assert (said.count("[2J"), said.count("\x1b")) == (2, 0)


def test_csv_has_one_line_end_where_standard_output_would_add_another(learned, tmp_path):
    source = corpus.write(tmp_path / "a.jsonl", corpus.dialogues(1))
    windows = io.TextIOWrapper(io.BytesIO(), newline="\r\n")
    arguments = ["mgt", "extract", str(source), "--model", str(learned), "--format", "csv"]
    with (
        mock.patch.multiple(sys, argv=arguments, stdout=windows),
        mock.patch("mgt.cli.main.logging.getLogger"),
        pytest.raises(SystemExit),
    ):
        main()
    assert windows.buffer.getvalue().startswith(
        b"id,term,status,category,confidence,evidence\r\nd0"
    )


def test_a_frame_comes_back_as_it_came_with_its_findings(learned):
    extractor = Extractor(learned)
    frame = extractor(pd.DataFrame({"text": TEXTS, "ward": 3}, index=[5, 5, 9]))
    assert (list(frame), list(frame.index)) == (["text", "ward", "findings"], [5, 5, 9])
    assert pairs(frame["findings"]) == pairs(extractor({"text": TEXTS})["findings"]) == FOUND
    table = pa.table({"text": TEXTS})
    assert pairs(extractor(table)["findings"].to_pylist()) == FOUND
    assert extractor(table[:0]).schema == extractor(table[:1]).schema == extractor(table).schema
    named = Extractor(learned, columns={"text": "主诉"})
    assert pairs(named(pd.DataFrame({"主诉": [None, *TEXTS[1:]]}))["findings"]) == FOUND


def test_datasets(learned):
    extractor, dataset = Extractor(learned), datasets.Dataset.from_dict({"text": TEXTS})
    for result in (
        dataset.map(extractor, batched=True, batch_size=1, writer_batch_size=1),
        dataset.map(extractor),
        extractor(dataset),
        extractor.extract_table(dataset),
    ):
        assert pairs(result["findings"]) == FOUND
    assert list(map(len, extractor.extract_many(dataset))) == [0, 1, 1]


def test_a_table_of_messages_is_read_whole_or_not_at_all(learned):
    extractor = Extractor(learned)
    said = {"角色": ["医生", "患者"] * 2, "内容": ["孩子发烧吗？", "没有", "孩子发烧吗？", "有的"]}
    frame = pd.DataFrame({"就诊号": [7, 7, 8, 8]} | said)
    result = extractor.extract_table(frame)
    assert list(result["id"]) == ["7", "8"]
    assert pairs(result["findings"]) == [[("发热", "absent")], [("发热", "present")]]
    assert len(list(extractor.extract_many(frame.to_dict("records")))) == 2
    with pytest.raises(InputError, match="extract_table"):
        extractor(frame)
    with pytest.raises(InputError, match="speaker=谁"):
        extractor(frame.rename(columns={"角色": "谁"}))


def test_a_hub_name_is_downloaded_and_a_mistyped_path_is_not(learned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    source = corpus.write(tmp_path / "a.jsonl", corpus.dialogues(1))
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(learned)) as download:
        assert "not a model folder" in refusal("extract", source, "--model", "runs/mien")
        download.assert_not_called()
        found = mgt("extract", source, "--model", "clinic/model@v2")
        assert found == mgt("extract", source, "--model", learned)
        assert download.call_args == mock.call(
            "clinic/model", revision="v2", allow_patterns=["model.json", "weights-*.safetensors"]
        )
        download.side_effect = OSError("offline")
        with pytest.raises(InputError, match="Hugging Face Hub: offline"):
            Extractor.load("hf://runs/model")


def test_a_model_with_chinese_statuses_is_scored_and_tuned_as_the_same_statuses(learned, tmp_path):
    folder = shutil.copytree(learned, tmp_path / "model")
    description = json.loads((folder / "model.json").read_bytes())
    description["labels"]["statuses"] = ["阴性", "阳性", "未知"]
    (folder / "model.json").write_text(json.dumps(description))
    extractor, records = Extractor(folder), list(corpus.dialogues(9))
    assert extractor.evaluate(records) == Extractor(learned).evaluate(records)
    tuned = extractor.model.labels.extended(list(map(as_dialogue, records)), {})
    assert tuned.statuses == ["absent", "present", "uncertain"]
    description["lexicon"] = [3]
    (folder / "model.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match="damaged model"):
        Extractor(folder)
