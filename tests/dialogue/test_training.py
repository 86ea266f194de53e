import errno
import json
import signal
import subprocess
import sys
from itertools import pairwise
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from mgt import Extractor, as_dialogue, read_dialogues
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.training.answer_swaps import with_swapped_answers
from mgt.io import model_folder
from mgt.training import checkpoint
from mgt.training.optimiser import Optimiser
from tests.commands import assignments, attempt, mgt, refusal
from tests.dialogue import corpus
from tests.dialogue.corpus import QUICK

# Where a true gradient is 0, as for the keys' bias, a tiny epsilon makes a step of rounding noise.
# On the CPU, since two processes cannot share a GPU, and a GPU's atomics add in any order.
TWO_STAGES = [
    "--device=cpu",
    *QUICK,
    *assignments(
        epochs=2,
        pretrain_epochs=1,
        batch_tokens=200,
        checkpoint_steps=2,
        adam_epsilon=1e-5,
        precision="fp32",
    ),
]


def weights(folder):
    return MGT.load(folder).state_dict()


def after_steps(count, then):
    """Patch the optimiser to call `then` with its weights once it has taken `count` steps."""
    real, calls = Optimiser.step, iter(range(1, 10**6))

    def step(self, *arguments):
        norm = real(self, *arguments)
        if next(calls) == count:
            then(self._weights)
        return norm

    return mock.patch.object(Optimiser, "step", step)


@pytest.mark.parametrize(
    "variant",
    [
        {"tokens": "characters", "position": "absolute", "mask": "full"},
        {"tokens": "characters", "position": "absolute", "roles": "shared"},
        {"tokens": "words", "position": "absolute"},
        {"position": "fourpos", "mask": "full"},
        {"mask": "adjacent"},
        {"mask": "interlace", "context": "dialogue", "precision": "bf16"},
    ],
    ids=lambda variant: "-".join(variant.values()),
)
@pytest.mark.parametrize("recipe", ["paper", "decoder"])
def test_every_variant_trains_and_scores(files, tmp_path, recipe, variant):
    mgt(
        "train",
        *files,
        "--out",
        tmp_path,
        "--recipe",
        recipe,
        *QUICK,
        *assignments(pretrain_epochs=1, **variant),
    )
    model = MGT.load(tmp_path)
    assert variant.items() <= model.settings.model_dump().items()
    assert (model.heads is not None) == (recipe == "decoder" and variant.get("tokens") != "words")
    assert json.loads(mgt("evaluate", files[2], "--model", tmp_path, "--json"))["windows"] == 5
    assert any((tmp_path / "training" / "curves").iterdir())


@pytest.mark.parametrize("match_names", [True, False])
def test_labels_on_whole_dialogues_are_enough(tmp_path, match_names):
    path = corpus.write(tmp_path / "whole.jsonl", corpus.labelled_as_a_whole(corpus.dialogues(60)))
    settings = assignments(
        epochs=20,
        learning_rate=5e-3,
        dropout=0,
        match_names=match_names,
        batch_tokens=200,
        precision="fp32",
        evaluate_every=20,
    )
    mgt("train", path, "--dev", path, "--out", tmp_path / "model", *QUICK, *settings)
    scores = json.loads(mgt("evaluate", path, "--model", tmp_path / "model", "--json"))
    assert (scores["context"], scores["windows"]) == ("dialogue", 0)
    assert scores["dialogue"]["term"]["f1"] > 0.9
    found = Extractor.load(tmp_path / "model").extract_many(read_dialogues(path))
    coughs = [f for findings in found for f in findings if f.term == "咳嗽"]
    assert {evidence.text for finding in coughs for evidence in finding.evidence} == {"咳嗽"}


def test_a_swapped_answer_brings_its_own_status():
    dialogues = list(map(as_dialogue, corpus.dialogues(60)))
    swapped = list(with_swapped_answers(dialogues, 2, seed=0))
    assert len(swapped) == 120
    for dialogue in swapped:
        asked, answer = next(pair for pair in pairwise(dialogue.messages) if "吗" in pair[0].text)
        assert answer.text in corpus.ANSWERS[asked.spans[0].label.status]
        assert asked.spans[0].label in dialogue.windows[0].labels


def test_two_processes_reach_the_weights_of_one(files, tmp_path):
    # So small a budget leaves some steps with one example, and so one process with none.
    arguments = ["train", *files, *TWO_STAGES, *assignments(dropout=0, batch_tokens=100, epochs=1)]
    alone = attempt(*arguments, "--out", tmp_path / "one")
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [sys.executable, "-m", *launcher, "-m", "mgt", *arguments, "--out", tmp_path / "two"]
    both = subprocess.run(
        [*command, "--set", "accumulate=2"], capture_output=True, text=True, timeout=240
    )
    assert both.returncode == 0, both.stderr
    assert_same_up_to_rounding(tmp_path / "one", tmp_path / "two")
    reports = [
        [line.split(" (")[0] for line in err.splitlines() if " epoch " in line]
        for err in (alone.err, both.stderr)
    ]
    assert reports[0] == reports[1]


def assert_same_up_to_rounding(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=2e-5, rtol=0)


def test_checkpointing_and_loader_workers_change_nothing(files, tmp_path):
    mgt("train", *files, *TWO_STAGES, "--out", tmp_path / "plain")
    mgt(
        "train",
        *files,
        *TWO_STAGES,
        "--out",
        tmp_path / "other",
        *assignments(activation_checkpointing=True, workers=1),
    )
    assert_same_up_to_rounding(tmp_path / "plain", tmp_path / "other")


KILLED = """
import os, signal
from mgt.cli.main import main
from tests.dialogue.test_training import after_steps
with after_steps(9, lambda _: os.kill(os.getpid(), signal.SIGKILL)):
    main()
"""


def test_no_interruption_changes_the_weights(files, tmp_path, request):
    mgt("train", *files, *TWO_STAGES, "--out", tmp_path / "whole")
    arguments = ["train", *files, *TWO_STAGES, "--out", tmp_path / "broken", "--resume"]
    with after_steps(3, mock.Mock(side_effect=KeyboardInterrupt)):
        assert attempt(*arguments).code == 130
    assert "unfinished run: add --resume" in refusal(*arguments[:-1])
    assert "began with seed=0, not 1" in refusal(*arguments, "--set", "seed=1")
    assert "other data" in refusal(
        *arguments, "--unlabelled", corpus.write(tmp_path / "more.jsonl", corpus.dialogues(9, 5))
    )

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(model_folder, "save_file", full_disk):
        assert "No space left" in refusal(*arguments)
    killed = subprocess.run([sys.executable, "-c", KILLED, *arguments], cwd=request.config.rootpath)
    assert killed.returncode == -signal.SIGKILL
    assert "resuming after step 10" in attempt(*arguments).err
    torch.testing.assert_close(
        weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


@pytest.mark.parametrize("step", [6, 7])  # just before a checkpoint, and just after one
def test_a_non_finite_loss_stops_the_run_and_keeps_a_good_checkpoint(files, tmp_path, step):
    with after_steps(
        step, lambda weights: weights["encoder.embedding.weight"].data.fill_(torch.nan)
    ):
        assert "no longer finite" in refusal("train", *files, *TWO_STAGES, "--out", tmp_path)
    assert all(
        x.isfinite().all() for x in load_file(checkpoint.Checkpoint.path_in(tmp_path)).values()
    )
    mgt("train", *files, *TWO_STAGES, "--out", tmp_path, "--resume")


def test_a_finished_model_is_replaced_only_when_asked(files, tmp_path):
    arguments = "train", *files, *QUICK, "--out", tmp_path
    mgt(*arguments)
    before = (tmp_path / "model.json").read_bytes()
    assert "--overwrite" in refusal(*arguments)
    assert "nothing to resume" in attempt(*arguments, "--resume").err
    assert (tmp_path / "model.json").read_bytes() == before
    mgt(*arguments, "--overwrite", "--set", "seed=1")
    assert (tmp_path / "model.json").read_bytes() != before


def test_the_epoch_with_the_best_dev_score_is_kept(files, tmp_path):
    scores = [{"full": {"f1": f1}, "term": {"f1": f1}} for f1 in (0.2, 0.9, 0.5)]
    with (
        mock.patch("mgt.dialogue.scoring.summarise", side_effect=scores),
        mock.patch.object(MGT, "save") as save,
    ):
        mgt("train", *files, *QUICK, "--set", "epochs=3", "--out", tmp_path)
    assert save.call_count == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epoch=1"], "unknown setting epoch: did you mean epochs?"),
        (["--set", "epochs=many"], "setting epochs=many"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--set", "heads=7"], "no multiple of heads"),
        (assignments(context="dialogue", mask="full"), "linear"),
        (["--recipe", "best"], "one of decoder, default, paper"),
    ],
)
def test_bad_settings_are_refused_by_name(files, tmp_path, arguments, message):
    assert message in refusal("train", *files, "--out", tmp_path, *arguments)
