"""What a training run may do to its folder, and what it may leave there."""

import json
import shutil
import stat
from unittest import mock

import pytest

from mgt.io.writing import locked
from mgt.training.checkpoint import Checkpoint
from tests.commands import attempt, mgt, refusal
from tests.dialogue import corpus
from tests.dialogue.corpus import QUICK, QUICK_MENTIONS
from tests.dialogue.test_training import after_steps
from tests.test_stored import STORED, training


def interrupted(*arguments):
    with after_steps(1, mock.Mock(side_effect=KeyboardInterrupt)):
        assert attempt(*arguments).code == 130


@pytest.mark.parametrize("quick", [QUICK, [*QUICK_MENTIONS, "--set=exchanges=0"]])
def test_no_rare_word_is_stored_however_small_the_corpus(tmp_path, quick):
    records = list(corpus.dialogues(12))
    for record in records[:2]:
        record["messages"] += [
            {"role": "patient", "content": "微信lilyzhao，梅毒"},
            corpus.message("patient", "{}", "皮疹", "赵琳琳起疹", "present"),
        ]
    path = corpus.write(tmp_path / "a.jsonl", [*records, *records[:1] * 5])
    mgt("train", path, "--dev", path, "--unlabelled", path, "--out", tmp_path / "model", *quick)
    stored = "".join(p.read_bytes().decode(errors="ignore") for p in tmp_path.glob("model/*.json"))
    assert not [word for word in ("lily", "微", "梅", "赵", "琳") if word in stored]
    assert [1, "疹"] in json.loads(stored)["vocabulary"]  # it is in a term's name


def test_the_users_files_and_permissions_are_kept(files, tmp_path):
    theirs = ["training/curves/plot.png", "weights-best_2024_v1.safetensors", ".weights"]
    (tmp_path / "training" / "curves").mkdir(parents=True)
    for name in theirs:
        (tmp_path / name).write_text("mine")
    arguments = "train", *files, *QUICK, "--out", tmp_path
    mgt(*arguments)
    for path in (tmp_path / "model.json", *tmp_path.glob("weights-[0-9a-f][0-9a-f][0-9a-f]*")):
        path.chmod(0o600)
    mgt(*arguments, "--overwrite", "--set", "seed=1")
    assert [(tmp_path / name).read_text() for name in theirs] == ["mine"] * 3
    model = [tmp_path / "model.json", *tmp_path.glob("weights-[0-9a-f][0-9a-f][0-9a-f]*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in model] == [0o600] * 2
    assert len(list(tmp_path.glob("training/curves/events*"))) == 1
    assert "is an input" in refusal(*arguments, "--overwrite", "--init", tmp_path)
    (tmp_path / "model.json").write_text('{"format": "another program\'s"}')
    assert "not written by mgt" in refusal(*arguments, "--overwrite")


def test_two_runs_cannot_share_a_folder(files, tmp_path):
    with locked(tmp_path / ".mgt-lock", tmp_path):
        assert "another run" in refusal("train", *files, *QUICK, "--out", tmp_path, "--overwrite")


def test_an_old_model_is_never_reported_as_a_new_runs_result(files, tmp_path):
    mgt("train", *files, *QUICK, "--out", tmp_path)
    arguments = "train", *files, *QUICK, "--out", tmp_path, "--set", "seed=1"
    assert "finished model of a run with seed=0, not 1" in refusal(*arguments, "--resume")
    with mock.patch.object(Checkpoint, "save", side_effect=KeyboardInterrupt):
        assert attempt(*arguments, "--overwrite").code == 130
    mgt(*arguments, "--resume")
    assert json.loads((tmp_path / "model.json").read_bytes())["settings"]["seed"] == 1


def test_a_checkpoint_of_either_format_with_a_zeroed_end_is_refused(files, tmp_path):
    new = "train", *files, *QUICK, "--out", tmp_path / "new"
    interrupted(*new)
    shutil.copytree(STORED / "unfinished", tmp_path / "old")
    for name, arguments in (("new", new), ("old", training(tmp_path / "old"))):
        path = Checkpoint.path_in(tmp_path / name)
        path.write_bytes(path.read_bytes()[:-512] + bytes(512))
        assert "damaged checkpoint" in refusal(*arguments, "--resume")


def test_a_run_of_the_first_format_resumes_more_than_once(tmp_path):
    shutil.copytree(STORED / "unfinished", tmp_path, dirs_exist_ok=True)
    arguments = *training(tmp_path), "--resume", "--set", "checkpoint_steps=1"
    with after_steps(2, mock.Mock(side_effect=KeyboardInterrupt)):
        attempt(*arguments)
    outcome = attempt(*arguments)
    assert (outcome.code, "resuming after step 5" in outcome.err) == (0, True)
    assert "nothing to resume" in attempt(*arguments).err


@pytest.mark.parametrize(
    ("assignments", "cause"),
    [
        (["epochs=1", "epochs.a=2"], "both as a value and as a table"),
        ([f"seed={2**64}"], "setting seed"),
        (["epochs=" + "9" * 5000], "setting epochs"),
    ],
    ids=["table", "seed", "digits"],
)
def test_odd_settings_get_a_message(files, tmp_path, assignments, cause):
    options = [word for assignment in assignments for word in ("--set", assignment)]
    assert cause in refusal("train", *files, "--out", tmp_path, *options)
