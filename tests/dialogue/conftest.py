import json

import pytest

from mgt import read_dialogues
from tests.commands import assignments, mgt
from tests.dialogue import corpus


@pytest.fixture
def read(tmp_path):
    def from_file(name, text, saved_as="utf-8", **options):
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, indent=1)
        (tmp_path / name).write_bytes(text.encode(saved_as))
        return list(read_dialogues(tmp_path / name, **options))

    return from_file


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """The arguments of `mgt train` that name a small corpus."""
    folder = tmp_path_factory.mktemp("corpus")
    train = corpus.write(folder / "train.jsonl", corpus.dialogues(24))
    return [train, "--dev", corpus.write(folder / "dev.jsonl", corpus.dialogues(5, seed=1))]


@pytest.fixture(scope="package")
def learned(tmp_path_factory):
    """The folder of a small model that has learned the invented corpus."""
    folder = tmp_path_factory.mktemp("learned")
    train = corpus.write(folder / "train.jsonl", corpus.dialogues(200))
    dev = corpus.write(folder / "dev.jsonl", corpus.dialogues(20, seed=1))
    settings = assignments(
        **corpus.TINY,
        epochs=14,
        pretrain_epochs=1,
        learning_rate=4e-3,
        dropout=0,
        precision="fp32",
        short_windows=0,
        answer_swaps=1,
        evaluate_every=7,
    )
    mgt("train", train, "--dev", dev, "--out", folder / "model", *settings)
    return folder / "model"
