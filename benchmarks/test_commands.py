"""Whole commands in a new process, start-up included."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from benchmarks import workloads
from benchmarks.measuring import REHEARSAL, sized
from mgt.spans import corpora

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
COMMANDS = {
    "mgt --help": ["-m", "mgt", "--help"],
    "import torch": ["-c", "import torch"],
    "import lattice_attn": ["-c", "import lattice_attn"],
    "a first forward and backward, with empty caches": [EXAMPLES / "attention_function.py"],
    "compiling the seven kernels for sm90, with empty caches": ["-m", "benchmarks.compile_report"],
    "mgt extract, one dialogue": ["-m", "mgt", "extract", EXAMPLES / "consultation.txt"],
}


def python(*arguments, cwd=ROOT, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment, cwd=cwd)


def in_release(release, *arguments):
    python(
        *arguments,
        cwd=release,
        PYTHONPATH=os.pathsep.join(map(str, [release, release / "kernels"])),
    )


def written(path, dialogues):
    """As JSON Lines, with their span labels."""
    with path.open("w", encoding="utf-8") as file:
        for dialogue in dialogues:
            messages = [
                {
                    "role": message.role,
                    "content": message.text,
                    "spans": [
                        {"start": span.start, "end": span.end, **span.label._asdict()}
                        for span in message.spans or ()
                    ],
                }
                for message in dialogue.messages
            ]
            print(json.dumps(messages), file=file)
    return path


@pytest.mark.parametrize("name", COMMANDS)
def test_start_up(name, measure, tmp_path_factory):
    if REHEARSAL and "compiling" in name:
        pytest.skip("it has no toy size")

    def work():
        cache = {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
        python(*COMMANDS[name], **(cache if "empty" in name else {}))

    measure(name, {"ours": work}, memory=False)


@pytest.mark.parametrize(
    ("command", "count"), [("extract", sized(2000, 1000, 2)), ("evaluate", sized(400, 400, 2))]
)
def test_many_dialogues(command, count, corpus, release, measure, tmp_path):
    path = written(tmp_path / "dialogues.jsonl", workloads.consultations(count, corpus))
    options = {"extract": ["--format", "jsonl"], "evaluate": ["--json"]}[command]
    works = {"ours": partial(python, "-m", "mgt", command, path, *options)}
    if release:
        works["release 0.1.0"] = partial(in_release, release, *works["ours"].args)
    measure(f"mgt {command}, {count:,} dialogues", works, memory=False, once=True)


def test_train(corpus, measure, tmp_path):
    dialogues = workloads.consultations(sized(120, 120, 3), corpus)
    train = written(tmp_path / "train.jsonl", dialogues[: -len(dialogues) // 6])
    dev = written(tmp_path / "dev.jsonl", dialogues[-len(dialogues) // 6 :])
    options = ["--out", tmp_path / "model", "--init", "default", "--set", "epochs=1"]
    works = {"ours": lambda: python("-m", "mgt", "train", train, "--dev", dev, *options)}
    measure("mgt train, an epoch of fine-tuning on 100 dialogues", works, memory=False, once=True)


@pytest.mark.parametrize("count", [1, 50])
def test_spans_predict(count, span_inputs, release, measure, tmp_path, tmp_path_factory):
    model, source = (Path(path).resolve() for path in span_inputs)
    for report in islice(corpora.read_texts(source), count):
        (tmp_path / f"{report.id}.txt").write_text(report.text, "utf-8")
    command = "-m", "mgt", "spans", "predict", tmp_path, "--model"
    works = {"ours": partial(python, *command, model)}
    if release:
        older = in_first_format(model, tmp_path_factory.mktemp("model"))
        works["release 0.1.0"] = partial(in_release, release, *command, older)
    measure(
        f"mgt spans predict, {count} report{'s' * (count > 1)}", works, memory=False, once=count > 1
    )


def in_first_format(model, folder):
    """The same weights less the speller, for 0.1.0. It must have questions and no lexicon."""
    from mgt.io import model_folder
    from mgt.spans.model import KIND, SPELLER

    with model_folder.opened(model, KIND) as (description, weights):
        for newer in ("cuda_graphs", "min_reports", "passages", "rename_rate", "spelling_weight"):
            del description["settings"][newer]
        del description["sha256"]
        kept = {name: x for name, x in weights.items() if not name.startswith(SPELLER)}
        model_folder.save(folder, KIND, description | {"format_version": 1}, kept)
    return folder
